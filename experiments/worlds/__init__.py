"""The tables of docs/study.md."""
