"""Score a rule that does not learn, as a method for reports. With no RULE, play uniformly.

RULE is `path.py:name`, a function of an observation and a key. Its other parameters need defaults,
and become flags that can be swept or searched.

    python -m sweep.rule rules.py:base_stock --env LostSales --seeds 16 --sweep level=20:35:16
"""

import importlib
import sys
from collections.abc import Sequence
from pathlib import Path

import sweep
from sweep import cli
from sweep.messages import blaming, one_line_errors


@one_line_errors()
def main(argv: Sequence[str] | None = None) -> None:
    words, rule = list(sys.argv[1:] if argv is None else argv), sweep.uniform
    if words and not words[0].startswith("-"):
        source, _, name = words.pop(0).rpartition(":")
        sys.path.append(str(Path(source).parent.resolve()))
        unloadable = ImportError, AttributeError, ValueError, SyntaxError
        with blaming("cannot load the rule, as path.py:name", unloadable):
            rule = getattr(importlib.import_module(Path(source).name.removesuffix(".py")), name)
    cli.command({"rule": rule}, {"__doc__": __doc__, "__file__": rule.__name__}, words)


if __name__ == "__main__":
    main()
