"""What a report and a test both take: folders, a metric, and the flags that pick cells."""

import glob
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from sweep.arguments import ASSIGNMENTS, Parser
from sweep.store.run import Run, load

SEVERAL: dict[str, Any] = ASSIGNMENTS | {"metavar": "NAME"}


def add_arguments(parser: Parser) -> None:
    parser.add_argument(
        "runs", nargs="*", type=_labelled, metavar="[LABEL=]RUN", help="a run folder"
    )
    add = parser.add_argument_group("picking a cell of a sweep").add_argument
    scores = "auc, final_return, episodes, NAME or NAME_final; the first picks and ranks"
    add("--metric", **SEVERAL, help=scores)
    add("--lower-is-better", action="store_true", help="for the first metric")
    add("--split-by", **SEVERAL, help="a method for each value, as booleans and names have")
    add("--tune-over", **SEVERAL, help="pick the best value of a boolean or a name instead")
    add("--where", **ASSIGNMENTS, help="keep only those cells")
    add("--one-setting", action="store_true", help="pick the same for all tasks")


def parse(parser: Parser, argv: Sequence[str] | None) -> dict[str, Any]:
    options = vars(parser.parse(argv))
    words = options["metric"] or ["auc"]
    # --metric takes every word after it, so it may have taken the folders too.
    count = len(words) if options["runs"] else next(_folders_among(words), len(words))
    options["runs"] += map(_labelled, words[count:])
    options["metric"] = [name for word in words[:count] for name in word.split(",") if name]
    if not (options["runs"] and options["metric"]):
        parser.error("the following arguments are required: [LABEL=]RUN")
    return options


def folders(runs: Any) -> list[tuple[str | None, Run]]:
    """From one folder or `Run`, a list of them, or a dict from labels to them."""
    pairs = list(runs.items()) if isinstance(runs, Mapping) else listed(runs)
    pairs = [pair if isinstance(pair, tuple) else (None, pair) for pair in pairs]
    return [(k, x if isinstance(x, Run) else load(x)) for k, own in pairs for x in listed(own)]


def listed(items: Any) -> list:
    return [items] if isinstance(items, str | os.PathLike | Run) else list(items)


def _folders_among(words: list[str]) -> Iterator[int]:
    for index, word in enumerate(words[1:], start=1):
        if Path(_labelled(word)[1][0], "config.json").exists():
            yield index


def _labelled(word: str) -> tuple[str | None, list[str]]:
    """A path that exists is never split. A label may hold `=` too, as in `lam=0.9=runs/a`."""
    for start in [0, *(index + 1 for index, char in enumerate(word) if char == "=")]:
        path = Path(word[start:]).expanduser()
        # The shell does not expand a pattern that follows a label.
        if found := [str(path)] if path.exists() else sorted(glob.glob(str(path))):
            return word[:start].removesuffix("=") or None, found
    return None, [word.split("=", 1)[-1]]
