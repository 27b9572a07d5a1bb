"""Playing saved policies: `play` scores them as a table, and `cli` is its command line."""

from sweep.play.scoring import play

__all__ = ["play"]
