"""Finish an unfinished run with its folder's copies of the code, whatever has changed since.

This runs that code, so finish only folders that you trust.

    python -m sweep.finish runs/lander
"""

from collections.abc import Sequence

from sweep import cli, launch
from sweep.arguments import Parser
from sweep.errors import one_line_errors
from sweep.train.options import Options

_IN_THE_FOLDER = (
    *("seeds", "first_seed", "init_from", "init_cell", "out", "resume", "log_points"),
    *("eval_episodes", "search", "search_seeds", "search_metric", "search_each_env"),
    *("search_in_full", "lower_is_better"),
)


def main(argv: Sequence[str] | None = None) -> None:
    with one_line_errors():
        parser = Parser(prog="python -m sweep.finish", description=__doc__)
        parser.add_argument("out", metavar="RUN", help="a run folder")
        cli.add_options(parser, without=_IN_THE_FOLDER)
        options = Options.read(vars(parser.parse(argv)))
        assert options.out
        cli.show(launch.finish(options.out, options), {})


if __name__ == "__main__":
    main()
