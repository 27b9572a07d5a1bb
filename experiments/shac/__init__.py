"""The tables of docs/shac.md."""
