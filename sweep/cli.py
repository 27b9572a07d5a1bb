"""The command line of every algorithm file."""

import argparse
import dataclasses
import inspect
import sys
import typing
from collections.abc import Callable, Sequence
from pathlib import Path

from common.loop import POINTS

from common import BaseConfig
from sweep import devices, runner
from sweep.algorithm import Algorithm
from sweep.errors import Parser, UsageError, flag, one_line_errors
from sweep.grid import make_grid
from sweep.values import argument


def main(
    config_type: type[BaseConfig],
    init: Callable,
    update: Callable,
    act: Callable,
    argv: Sequence[str] | None = None,
) -> None:
    """Read the command line, train every run of its grid, and write the run folder."""
    algorithm = Algorithm(config_type, init, update, act)
    with one_line_errors():
        parser = _parser(algorithm)
        args = parser.parse(argv)
        settings = {name: getattr(args, name) for name in config_type.field_types() if name in args}
        if args.help:
            _parser(algorithm, settings.get("env")).print_help()
            return
        if args.out is None and (args.resume or args.distributed):
            raise UsageError(f"{'--resume' if args.resume else '--distributed'}: needs --out DIR")
        sys.path.append(str(Path.cwd()))  # so that --env module:Class finds a module here
        devices.start()
        devices.join(args)
        runner.run(algorithm, make_grid(algorithm, settings, args), args)


def _parser(algorithm: Algorithm, env: str | None = None) -> Parser:
    description = inspect.getdoc(inspect.getmodule(algorithm.config_type))
    parser = Parser(description=description, usage="%(prog)s [options]", add_help=False)
    parser.add_argument(
        "-h", "--help", action="store_true", help="show this, with --env's defaults"
    )
    count, index = {"type": argument(int, 1), "metavar": "N"}, {"type": argument(int, 0)}
    pairs = {"nargs": "+", "action": "extend", "default": []}
    options: dict[str, dict[str, dict]] = {
        "what to run": {
            "--seeds": count | {"default": 1, "help": "seeds for each cell (default: 1)"},
            "--first-seed": index | {"default": 0, "metavar": "K", "help": "(default: 0)"},
            "--env-params": pairs | {"metavar": "NAME=VALUE", "help": "the environment's fields"},
            "--sweep": pairs | {"metavar": "NAME=VALUES", "help": "a,b,c or log:FIRST:LAST:COUNT"},
        },
        "the run folder": {
            "--out": {"type": Path, "metavar": "DIR", "help": "(default: a new one under runs/)"},
            "--resume": {"action": "store_true", "help": "carry on in --out, or start there"},
            "--checkpoint-seconds": {
                "type": argument(float, 0),
                "default": 300,
                "metavar": "S",
                "help": "time between checkpoints (default: 300)",
            },
            "--log-points": count | {"default": POINTS, "help": f"in a curve (default: {POINTS})"},
            "--tensorboard": {"action": "store_true", "help": "log live to DIR/tensorboard"},
        },
        "hardware": {
            "--wave-size": count | {"help": "most runs in memory at once (default: what fits)"},
            "--distributed": {"action": "store_true", "help": "share the runs among machines"},
            "--coordinator": {"metavar": "HOST:PORT", "help": "process 0; Slurm needs none"},
            "--num-processes": count | {"help": "with --coordinator"},
            "--process-id": index | {"metavar": "I", "help": "with --coordinator"},
        },
    }
    for title, flags in options.items():
        group = parser.add_argument_group(title)
        for name, details in flags.items():
            group.add_argument(name, **details)
    _add_settings(parser, algorithm.config_type, env or algorithm.default_env)
    return parser


def _add_settings(parser: Parser, config_type: type[BaseConfig], env: str) -> None:
    defaults = config_type.for_env(env)
    group = parser.add_argument_group(f"the algorithm, with its defaults for {defaults.env}")
    metadata = {field.name: field.metadata for field in dataclasses.fields(config_type)}
    for name, kind in config_type.field_types().items():
        text = f"{metadata[name].get('help', '')} (default: {getattr(defaults, name)})"
        choices = typing.get_args(kind) if typing.get_origin(kind) is typing.Literal else ()
        details: dict = {
            "type": argument(kind),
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
