"""The tables and figures of the IAE paper: docs/reproduction.md."""
