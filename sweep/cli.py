"""The command line of every algorithm file. It only collects text; `launch` reads it."""

import atexit
import gc
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from common import BaseConfig
from sweep import launch
from sweep.arguments import Parser
from sweep.messages import one_line_errors
from sweep.report import overview
from sweep.store.contract import Algorithm, homes
from sweep.train.options import Options, Running


def main(
    config_type: type[BaseConfig],
    init: Callable,
    update: Callable,
    act: Callable | None = None,
    argv: Sequence[str] | None = None,
) -> None:
    """Read the command line, train every run of its grid, and write the run folder.

    The file's `make_task` and `policy_step` are used too: `Algorithm` states the whole contract.
    """
    names = {"Config": config_type, "init": init, "update": update, "act": act}
    script = vars(sys.modules["__main__"])
    is_script = any(x is init or x is update for x in script.values())
    command(names, script if is_script else homes(names)[0], argv)


@one_line_errors()
def command(names: Mapping[str, Any], home: Mapping[str, Any], argv: Sequence[str] | None) -> None:
    # Importing and tracing make many lasting objects, which the collector would keep visiting.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    algorithm = Algorithm.of(names)
    given = vars(_parser(algorithm.Config(), home).parse(argv))
    if given.pop("help"):
        defaults = algorithm.Config(**{name: given[name] for name in given.keys() & {"env"}})
        return _parser(defaults, home).print_help()
    sys.path.append(str(Path.cwd()))  # so that --env module:Class finds a module here
    run = launch.start(algorithm, home, given)
    if jax.process_index() == 0:
        print(overview.table(run, algorithm.Config))


def _parser(config: BaseConfig, home: Mapping[str, Any]) -> Parser:
    parser = Parser(description=home.get("__doc__"), usage="%(prog)s [options]")
    parser.add_argument("-h", "--help", action="store_true", help="show --env's defaults too")
    parser.add_assignments("--env-params", "one value for each of the environment's fields")
    drawn = "draw those for each episode, from [log:]LOW:HIGH or a,b,c; add @N for every N steps"
    parser.add_assignments("--randomise", drawn)
    parser.add_assignments("--sweep", "a,b,c or [log:]FIRST:LAST:COUNT; --search needs no COUNT")
    parser.add_argument("--cells", metavar="FILE", help="a CSV or JSON list of settings to run")
    what = {name: kind for name, kind in Options.kinds().items() if name not in Running.kinds()}
    parser.add_fields("what to run", Options(), what)
    parser.add_fields("where and how", Running(), Running.kinds())
    title = f"the algorithm, with its defaults for {config.env} (--no-X turns a flag off)"
    parser.add_fields(title, config, config.field_types())
    return parser
