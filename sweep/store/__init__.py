"""The run folder: its manifest, code, checkpoints and results."""
