"""The tasks of the paper on independence-aware advantage estimation."""
