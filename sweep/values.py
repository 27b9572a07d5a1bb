"""A value, or text typed for it, read as a setting's type. A bad one raises `ValueError`."""

import ast
import numbers
import os
import re
import typing
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

MAX_RANGE = 1_000_000
_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0"), False
)


class Range(NamedTuple):
    """Every number between two ends, for a search to draw from."""

    first: float
    last: float
    is_log: bool
    is_whole: bool

    def at(self, share: float) -> float:
        """Whole numbers each get a full share, the ends too."""
        low, high = self.first, self.last
        start, stop = low, high + self.is_whole
        value = start * (stop / start) ** share if self.is_log else start + share * (stop - start)
        digits = 4 + max(int(np.log10(max(abs(start), abs(stop)) / (stop - start))), 0)
        return (
            int(value // 1) if self.is_whole else min(max(float(f"{value:.{digits}g}"), low), high)
        )


def read(value: Any, kind: Any) -> Any:
    """Python's own numbers go through `parse` too, so that one rule checks both."""
    if kind is object:
        return value
    if kind is Path:
        return Path(value).expanduser()
    if getattr(value, "shape", None) == ():
        value = value.item()
    if isinstance(value, str | numbers.Real | os.PathLike) or kind in (int, float, bool, str):
        return parse(str(value), kind)
    return tuple(value) if isinstance(value, list) else value


def read_list(listed: Any, kind: Any) -> Any:
    if isinstance(listed, str):
        return parse_list(listed, str if kind is object else kind)
    values = [read(value, kind) for value in (listed if isinstance(listed, Iterable) else [listed])]
    if not values:
        raise ValueError("needs at least one value")
    return values if kind is object else list(dict.fromkeys(values))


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
    if re.fullmatch(r"[1-9]\d{0,2}(,\d{3})*,000", text):  # 128,256 is far likelier a list
        text = text.replace(",", "")
    base, is_power, exponent = text.replace("**", "^").partition("^")
    try:
        if not is_power:
            return float(text)
        sign = -1 if base.startswith("-") else 1  # -2^2 is -(2^2)
        return sign * float(abs(float(base)) ** float(exponent))
    except (ValueError, TypeError, ArithmeticError):
        hint = "; only --sweep takes a list" if re.fullmatch(r"[-\d.e]+,[-\d.e,]+", text) else ""
        raise ValueError(f"{text!r} is not a number{hint}") from None


def parse_list(text: str, kind: Any) -> list[Any] | Range:
    """`a,b,c`, or `[log:]FIRST:LAST[:COUNT]`. Repeats are dropped."""
    if kind in (int, float) and ":" in text:
        return _range(text, kind)
    items = re.findall(r"\([^)]*\)|[^,]+", text if "(" in text else text.strip("[]"))
    if not (values := [parse(item, kind) for item in items if item.strip()]):
        raise ValueError("needs at least one value")
    return list(dict.fromkeys(values))


def _range(text: str, kind: type) -> list[Any] | Range:
    parts = text.lower().split(":")
    is_log = parts[0].strip() == "log"
    if len(parts := parts[is_log:]) not in (2, 3) or parts[0].isalpha():
        raise ValueError(f"{text!r} is not a range; write log:FIRST:LAST:COUNT, or omit log:")
    first, last = _number(parts[0]), _number(parts[1])
    if is_log and not (0 < first < np.inf and 0 < last < np.inf):
        raise ValueError("the ends of a log-spaced range must be positive and finite")
    if len(parts) == 2:
        if not 0 < last - first < np.inf:
            raise ValueError(f"{text!r} must run from a lower to a higher finite number")
        return Range(parse(parts[0], kind), parse(parts[1], kind), is_log, kind is int)
    if not 2 <= (count := parse(parts[2], int)) <= MAX_RANGE:
        raise ValueError(f"a range takes from 2 to {MAX_RANGE:,} values, not {count:,}")
    spaced = (np.geomspace if is_log else np.linspace)(first, last, count)
    return list(dict.fromkeys(round(x) if kind is int else float(f"{x:.12g}") for x in spaced))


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
