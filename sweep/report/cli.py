"""Compare run folders: a table, learning curves, sensitivities, and aggregates across tasks.

LABEL=RUN names a method, and one label over several folders makes one method. Folders with no
label merge if they differ only in their seeds or swept values. The first method is the
reference for the probability of improvement.

    python -m sweep.report GAE=runs/ppo_gae IAE=runs/ppo_iae --out results/grid
"""

import glob
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from sweep.arguments import Parser, argument
from sweep.messages import one_line_errors
from sweep.report.study import Report


@one_line_errors()
def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(prog="python -m sweep.report", description=__doc__)
    add, several = parser.add_argument, dict[str, Any](nargs="+", default=[])
    add("runs", nargs="*", type=_labelled, metavar="[LABEL=]RUN", help="a run folder")
    add("--out", default="results/report", metavar="DIR", help="(default: %(default)s)")
    scores = "auc, final_return, episodes, NAME or NAME_final; the first picks and ranks"
    add("--metric", nargs="+", action="extend", metavar="NAME", help=scores)
    add("--lower-is-better", action="store_true", help="for the first metric")
    add("--reference", metavar="FILE.csv", help="task, low, high: the scale")
    add("--diagnostics", **several, metavar="NAME", help="logged metrics to draw")
    add("--task-names", **several, metavar="TASK=NAME", help="what to call tasks")
    for limits in ("--xlim", "--ylim"):
        add(limits, nargs=2, type=argument(float), metavar=("LOW", "HIGH"), help="of the curves")
    add("--log-scale", action="store_true", help="for the curves' scores")
    add("--lines", **several, type=_level, metavar="[LABEL=]Y", help="levels to mark")
    add("--xlabel", metavar="TEXT", help="of the curves")
    add("--ylabel", metavar="TEXT", help="of the curves and the tests")
    add("--test-xlabel", metavar="TEXT", help="in place of the tested parameter's name")
    inches = argument(float, at_least=1, at_most=30)
    add("--size", nargs=2, type=inches, metavar=("WIDTH", "HEIGHT"), help="of a panel, in inches")
    options = vars(parser.parse(argv))
    words = options["metric"] or ["auc"]
    # --metric takes every word after it, so it may have taken the folders too.
    count = len(words) if options["runs"] else next(_folders_among(words), len(words))
    options["runs"] += map(_labelled, words[count:])
    options["metric"] = [name for word in words[:count] for name in word.split(",") if name]
    if not (options["runs"] and options["metric"]):
        parser.error("the following arguments are required: [LABEL=]RUN")
    options["task_names"] = dict(x.rpartition("=")[::2] for x in options["task_names"])
    out, options["lines"] = options.pop("out"), dict(options["lines"])
    (report := Report(**options)).write(out)
    print(f"{report}\nreport in {out}")


def _folders_among(words: list[str]) -> Iterator[int]:
    for index, word in enumerate(words[1:], start=1):
        if Path(_labelled(word)[1][0], "config.json").exists():
            yield index


def _level(word: str) -> tuple[str, float]:
    name, _, level = word.rpartition("=")
    return name or level, argument(float)(level)


def _labelled(word: str) -> tuple[str | None, list[str]]:
    """A path that exists is never split. A label may hold `=` too, as in `lam=0.9=runs/a`."""
    for start in [0, *(index + 1 for index, char in enumerate(word) if char == "=")]:
        path = Path(word[start:]).expanduser()
        # The shell does not expand a pattern that follows a label.
        if found := [str(path)] if path.exists() else sorted(glob.glob(str(path))):
            return word[:start].removesuffix("=") or None, found
    return None, [word.split("=", 1)[-1]]
