"""Online learning with one setting: docs/streaming.md."""
