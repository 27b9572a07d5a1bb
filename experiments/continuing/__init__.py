"""Tasks that never end."""
