"""argparse, as every command of ours uses it."""

import argparse
import re
import sys
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from common import check_bounds
from envs.errors import hint
from sweep import values
from sweep.messages import UsageError, blaming, flag

ASSIGNMENTS: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
ASSIGNMENTS["metavar"] = "NAME=VALUES"


class Parser(argparse.ArgumentParser):
    """Raises `UsageError`, suggests the nearest flag, and reads `--a_b` as `--a-b`."""

    def __init__(self, **options: Any) -> None:
        options |= {"allow_abbrev": False, "conflict_handler": "resolve"}
        super().__init__(formatter_class=argparse.RawDescriptionHelpFormatter, **options)
        self._negative_number_matcher = re.compile(r"-\.?\d")  # argparse takes -1e-3 for a flag

    def error(self, message: str) -> NoReturn:
        raise UsageError(message.removeprefix("argument "))

    def parse(self, argv: Sequence[str] | None) -> argparse.Namespace:
        words = sys.argv[1:] if argv is None else argv
        words = [re.sub(r"^--[\w-]+", lambda name: name[0].replace("_", "-"), w) for w in words]
        args, unknown = self.parse_known_args(words)
        if unknown:
            word = unknown[0].partition("=")[0]
            raise UsageError(f"{word}: unknown argument; {hint(word, self._option_string_actions)}")
        for name in vars(args).keys() & {
            "env_params",
            "eval_params",
            "randomise",
            "sweep",
            "where",
        }:
            with blaming(flag(name)):
                setattr(args, name, values.assignments(getattr(args, name)))
        return args

    def add_assignments(self, name: str, help: str) -> None:
        self.add_argument(name, help=help, **ASSIGNMENTS)

    def add_fields(self, title: str, defaults: Any, kinds: Mapping[str, Any]) -> None:
        """A flag for each of those fields of a dataclass. It collects text, and only if given."""
        group = self.add_argument_group(title, argument_default=argparse.SUPPRESS)
        for name, kind in kinds.items():
            text = defaults.__dataclass_fields__[name].metadata.get("help", "")
            if (default := getattr(defaults, name)) is not None:
                text += " (on by default)" * default if kind is bool else f" (default: {default})"
            choices = typing.get_args(kind) if typing.get_origin(kind) is typing.Literal else ()
            shown = "|".join(map(str, choices)) or getattr(kind, "__name__", "value").upper()
            details: Any = {"metavar": shown, "help": text.replace("%", "%%")}
            if kind is dict:
                details |= {"nargs": "+", "action": "extend", "metavar": "NAME=VALUE"}
            elif (
                kind is bool and self._get_positional_actions()
            ):  # which it would take as its value
                details = {"action": "store_true", "help": text}
            elif kind is bool:
                details |= {"nargs": "?", "const": True}
                off: Any = {"dest": name, "action": "store_false", "help": argparse.SUPPRESS}
                group.add_argument(flag(f"no_{name}"), **off)
            group.add_argument(flag(name), **details)


def argument(kind: Any, **bounds: float) -> Callable[[str], Any]:
    """`values.read` as the `type` of an argparse argument, with the bounds of a `setting`."""

    def convert(text: str) -> Any:
        try:
            check_bounds("", value := values.read(text, kind), bounds)
        except ValueError as error:
            raise argparse.ArgumentTypeError(getattr(error, "cause", error)) from None
        return value

    return convert
