"""Where the twins win, and what they cost elsewhere: docs/twins.md."""
