"""The command line of every algorithm file. It only collects text; `launch` reads it."""

import argparse
import atexit
import dataclasses
import gc
import sys
import typing
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from common import BaseConfig
from sweep import launch, values
from sweep.arguments import Parser
from sweep.errors import UsageError, flag, one_line_errors
from sweep.report import overview
from sweep.store.contract import Algorithm, homes
from sweep.store.run import Run
from sweep.train.grid import Request
from sweep.train.options import WHAT, Options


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


def command(names: Mapping[str, Any], home: Mapping[str, Any], argv: Sequence[str] | None) -> None:
    # Importing and tracing make many lasting objects, which the collector would keep visiting.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    with one_line_errors():
        algorithm = Algorithm.of(names)
        given = vars(_parser(algorithm, home).parse(argv))
        if given.pop("help"):
            _parser(algorithm, home, given.get("env")).print_help()
            return
        pairs = [assignments(name, given.pop(name)) for name in ("env_params", "sweep")]
        cells = given.pop("cells")
        sys.path.append(str(Path.cwd()))  # so that --env module:Class finds a module here
        _, run = launch.start(algorithm, home, Request(given, pairs[0], pairs[1], cells))
        show(run, algorithm.Config.printed)


def show(run: Run | None, printed: Mapping[str, str]) -> None:
    if run:
        print(f"{overview.table(run, printed)}\nresults in {run.path}")


def add_options(parser: Parser, without: Collection[str]) -> dict[str, Any]:
    """Add the flags of `Options`, and return their groups by title."""
    groups, kinds = {}, Options.kinds()
    for field in dataclasses.fields(Options):
        if field.name in without:
            continue
        title, text = field.metadata["group"], field.metadata["help"]
        if title not in groups:
            groups[title] = parser.add_argument_group(title)
        details = {"metavar": field.metadata["metavar"]}
        if kinds[field.name] is bool:
            details = {"action": "store_true"}
        elif field.default is not None:
            text += f" (default: {field.default})"
        groups[title].add_argument(
            flag(field.name), help=text, default=argparse.SUPPRESS, **details
        )
    return groups


def assignments(name: str, words: list[str]) -> dict[str, str]:
    try:
        return values.assignments(words)
    except ValueError as error:
        raise UsageError(f"{flag(name)}: {error}") from error


def _parser(algorithm: Algorithm, home: Mapping[str, Any], env: str | None = None) -> Parser:
    parser = Parser(description=home.get("__doc__"), usage="%(prog)s [options]", add_help=False)
    parser.add_argument(
        "-h", "--help", action="store_true", help="show this, with --env's defaults"
    )
    what = add_options(parser, without=algorithm.Config.field_types())[WHAT]
    for name, metavar, text in (
        ("--env-params", "NAME=VALUE", "the environment's fields"),
        ("--sweep", "NAME=VALUES", "a,b,c or [log:]FIRST:LAST:COUNT; --search needs no COUNT"),
    ):
        what.add_argument(name, nargs="+", action="extend", default=[], metavar=metavar, help=text)
    what.add_argument("--cells", metavar="FILE", help="a CSV or JSON list of settings to run")
    _add_settings(parser, algorithm.Config, env or algorithm.default_env)
    return parser


def _add_settings(parser: Parser, config_type: type[BaseConfig], env: str) -> None:
    defaults = config_type.for_env(env)
    group = parser.add_argument_group(f"the algorithm, with its defaults for {defaults.env}")
    metadata = {field.name: field.metadata for field in dataclasses.fields(config_type)}
    for name, kind in config_type.field_types().items():
        text = f"{metadata[name].get('help', '')} (default: {getattr(defaults, name)})"
        choices = typing.get_args(kind) if typing.get_origin(kind) is typing.Literal else ()
        details: dict = {
            "default": argparse.SUPPRESS,
            "help": text.replace("%", "%%"),
            "metavar": "|".join(map(str, choices)) or getattr(kind, "__name__", "value").upper(),
        }
        if kind is bool:
            details |= {"nargs": "?", "const": True}
            off = {"action": "store_false", "default": argparse.SUPPRESS, "help": argparse.SUPPRESS}
            group.add_argument(flag(f"no_{name}"), dest=name, **off)  # type: ignore[arg-type]
            details["help"] += f"; {flag(f'no_{name}')} turns it off"
        group.add_argument(flag(name), **details)
