"""A value, or text typed for it, read as a setting's type. A bad one raises `ValueError`."""

import ast
import numbers
import os
import re
import typing
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sweep.text import say

MAX_RANGE = 1_000_000
_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0"), False
)


def read(value: Any, kind: Any) -> Any:
    """Python's own numbers go through `parse` too, so that one rule checks both."""
    if kind is Path:
        return Path(value).expanduser()
    if getattr(value, "shape", None) == ():
        value = value.item()
    if isinstance(value, str | numbers.Real | os.PathLike) or kind in (int, float, bool, str):
        return parse(str(value), kind)
    return tuple(value) if isinstance(value, list) else value


def read_list(listed: Any, kind: Any) -> list[Any]:
    if isinstance(listed, str):
        return parse_list(listed, kind)
    values = [read(value, kind) for value in (listed if isinstance(listed, Iterable) else [listed])]
    if not values:
        raise ValueError("needs at least one value")
    return list(dict.fromkeys(values))


def parse(text: str, kind: Any) -> Any:
    text = text.strip()
    if kind is bool:
        if text.lower() not in _BOOLEANS:
            raise ValueError(f"{text!r} is not true or false")
        return _BOOLEANS[text.lower()]
    if kind is float:
        return _number(text)
    if kind is int:
        if not (value := _number(text)).is_integer():
            raise ValueError(f"{text!r} is not a whole number")
        return int(value)
    if typing.get_origin(kind) is typing.Literal:
        choices = {str(choice).lower(): choice for choice in typing.get_args(kind)}
        if text.lower() not in choices:
            raise ValueError(f"{text!r} is not one of {', '.join(choices)}")
        return choices[text.lower()]
    if kind is str:
        return text
    try:
        value = ast.literal_eval(text)
    except (ValueError, SyntaxError):
        raise ValueError(f"{text!r} is not a Python literal") from None
    return tuple(value) if isinstance(value, list) else value


def _number(text: str) -> float:
    """1e6, 1_000_000, 1,000,000, 2^-15 or 2**-15."""
    plain = text.replace(",", "") if re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+", text) else text
    base, is_power, exponent = plain.replace("**", "^").partition("^")
    try:
        if plain != text:
            say(f"note: {text} is read as the one number {plain}; only --sweep takes a list")
        if not is_power:
            return float(plain)
        sign = -1 if base.startswith("-") else 1  # -2^2 is -(2^2)
        return sign * float(abs(float(base)) ** float(exponent))
    except (ValueError, TypeError, ArithmeticError):
        hint = "; only --sweep takes a list" if re.fullmatch(r"[-\d.e]+,[-\d.e,]+", text) else ""
        raise ValueError(f"{text!r} is not a number{hint}") from None


def parse_list(text: str, kind: Any) -> list[Any]:
    """`a,b,c`, or `log:FIRST:LAST:COUNT` for a log-spaced range. Repeats are dropped."""
    if kind in (int, float) and ":" in text:
        values = _log_range(text)
        values = [round(value) for value in values] if kind is int else values
    else:
        items = re.findall(r"\([^)]*\)|[^,]+", text if "(" in text else text.strip("[]"))
        values = [parse(item, kind) for item in items if item.strip()]
    if not values:
        raise ValueError("needs at least one value")
    return list(dict.fromkeys(values))


def _log_range(text: str) -> list[float]:
    prefix, *parts = text.split(":")
    if prefix != "log" or len(parts) != 3:
        raise ValueError(f"{text!r} is not a range; write log:FIRST:LAST:COUNT")
    first, last, count = _number(parts[0]), _number(parts[1]), parse(parts[2], int)
    if not (0 < first < np.inf and 0 < last < np.inf):
        raise ValueError("the ends of a log-spaced range must be positive and finite")
    if not 2 <= count <= MAX_RANGE:
        raise ValueError(f"a range takes from 2 to {MAX_RANGE:,} values, not {count:,}")
    return [float(f"{value:.12g}") for value in np.geomspace(first, last, count)]


def assignments(words: Sequence[str]) -> dict[str, str]:
    """`name=text` words as a dict. Spaces after a comma or around `=` are forgiven."""
    result: dict[str, str] = {}
    name = None
    for word in re.sub(r"\s*=\s*", "=", "\n".join(words)).splitlines():
        if "=" in word:
            name, _, text = word.partition("=")
            name = name.strip("- ").replace("-", "_")
            if name in result:
                raise ValueError(f"{name} is given twice")
            result[name] = text.rstrip(", ")
        elif name is None:
            raise ValueError(f"{word!r} is not of the form name=value")
        else:
            result[name] += "," + word.rstrip(", ")
    return result
