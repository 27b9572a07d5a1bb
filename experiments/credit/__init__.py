"""Where IAE wins, and what it costs elsewhere: docs/iae.md."""
