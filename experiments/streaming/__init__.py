"""Online learning with one setting: docs/online.md."""
