"""The tasks of the paper on incremental policy gradient."""
