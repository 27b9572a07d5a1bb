"""Compare run folders: a table, learning curves, sensitivities, and aggregates across tasks.

LABEL=RUN names a method, and one label over several folders makes one method. Folders with no
label merge if they differ only in their seeds or swept values. A swept boolean or name makes a
method of each value. The others are compared with the first method.

    python -m sweep.report GAE=runs/ppo_gae IAE=runs/ppo_iae --out results/grid
"""

from collections.abc import Sequence
from typing import Any

from sweep.arguments import Parser, argument
from sweep.messages import one_line_errors
from sweep.report import request
from sweep.report.study import Report


@one_line_errors()
def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(prog="python -m sweep.report", description=__doc__)
    request.add_arguments(parser)
    add, several = parser.add_argument, dict[str, Any](nargs="+", default=[])
    add("--out", default="results/report", metavar="DIR", help="(default: %(default)s)")
    add("--reference", metavar="FILE.csv", help="task, low, high: the scale")
    add("--diagnostics", **several, metavar="NAME", help="logged metrics to draw")
    add("--task-names", **several, metavar="TASK=NAME", help="what to call tasks")
    add("--method-names", **several, metavar="METHOD=NAME", help="what to call methods")
    for limits in ("--xlim", "--ylim"):
        add(limits, nargs=2, type=argument(float), metavar=("LOW", "HIGH"), help="of the curves")
    add("--log-scale", action="store_true", help="for the curves' scores")
    add("--lines", **several, type=_level, metavar="[LABEL=]Y", help="levels to mark")
    add("--xlabel", metavar="TEXT", help="of the curves")
    add("--ylabel", metavar="TEXT", help="of the curves and the tests")
    add("--test-xlabel", metavar="TEXT", help="in place of the tested parameter's name")
    inches = argument(float, at_least=1, at_most=30)
    add("--size", nargs=2, type=inches, metavar=("WIDTH", "HEIGHT"), help="of a panel, in inches")
    options = request.parse(parser, argv)
    for names in ("task_names", "method_names"):
        options[names] = dict(x.rpartition("=")[::2] for x in options[names])
    out, options["lines"] = options.pop("out"), dict(options["lines"])
    (report := Report(**options)).write(out)
    print(f"{report}\nreport in {out}")


def _level(word: str) -> tuple[str, float]:
    name, _, level = word.rpartition("=")
    return name or level, argument(float)(level)
