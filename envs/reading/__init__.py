"""How any environment is read: its spaces, actions, structure, resets, draws and older forms."""
