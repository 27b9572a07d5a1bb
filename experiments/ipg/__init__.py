"""The figures of the IPG paper: docs/reproduction.md."""
