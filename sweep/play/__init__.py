"""Playing saved policies: `play` scores them as a table, and `play.main` is its command line."""

from sweep.play.cli import main
from sweep.play.scoring import play

__all__ = ["main", "play"]

vars(play)["main"] = main  # as `sweep.play`, the function hides this package
