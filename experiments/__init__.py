"""One script for each table or figure. Run one as `python -m experiments.SUBJECT.NAME`."""
