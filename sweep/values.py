"""A value, or text typed for it, read as a setting's type. A bad one raises `ValueError`."""

import ast
import re
import typing
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from envs.reading.fields import Vector

MAX_RANGE = 1_000_000
_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True}
_BOOLEANS |= {"false": False, "no": False, "off": False, "0": False}


class Range(NamedTuple):
    """Every number between two ends, for a search to draw from."""

    low: float
    high: float
    is_log: bool

    def at(self, share: float) -> float:
        """Whole numbers each get a full share, the ends too."""
        start, stop = self.low, self.high + (is_whole := isinstance(self.low, int))
        value = start * (stop / start) ** share if self.is_log else start + share * (stop - start)
        digits = 4 + max(int(np.log10(max(abs(start), abs(stop)) / (stop - start))), 0)
        return int(value // 1) if is_whole else min(max(float(f"{value:.{digits}g}"), start), stop)


def read(value: Any, kind: Any) -> Any:
    """Python's own numbers are read as text too, so that one rule checks both."""
    if kind is object:
        return value
    value = value.item() if getattr(value, "shape", None) == () else value
    text = str(value).strip()
    if kind is bool or typing.get_origin(kind) is typing.Literal:
        choices = {str(x).lower(): x for x in typing.get_args(kind)} or _BOOLEANS
        if text.lower() not in choices:
            wanted = "true or false" if kind is bool else f"one of {', '.join(choices)}"
            raise ValueError(f"{text!r} is not {wanted}")
        return choices[text.lower()]
    if kind is int and re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", text):
        raise ValueError(f"{text} is ambiguous; leave out marks for thousands")
    if kind is int and not _number(text).is_integer():
        raise ValueError(f"{text!r} is not a whole number")
    if kind in (int, float):
        return kind(_number(text))
    if kind in (str, Path):
        return text if kind is str else Path(value).expanduser()
    try:
        value = ast.literal_eval(text) if isinstance(value, str) else value
    except (ValueError, SyntaxError):
        raise ValueError(f"{text!r} is not a Python literal") from None
    if isinstance(kind, Vector):
        return kind(value)
    return tuple(value) if isinstance(value, list) else value


def _number(text: str) -> float:
    """1e6, 1_000_000, 1,000,000, 2^-15 or 2**-15."""
    if re.fullmatch(r"[1-9]\d{0,2}(,\d{3})*,000", text):  # 128,256 is far likelier a list
        text = text.replace(",", "")
    base, is_power, exponent = text.replace("**", "^").partition("^")
    try:
        sign = -1 if base.startswith("-") else 1  # -2^2 is -(2^2)
        return sign * abs(float(base)) ** float(exponent) if is_power else float(text)
    except (ValueError, ArithmeticError):
        hint = "; only --sweep takes a list" if re.fullmatch(r"[-\d.e]+,[-\d.e,]+", text) else ""
        raise ValueError(f"{text!r} is not a number{hint}") from None


def items(listed: Any) -> list[Any]:
    """Of a list, or of its text `a,b,c`."""
    if isinstance(listed, str):
        has_groups = "(" in listed or listed.count("[") > 1 and "[[" not in listed
        text = listed if has_groups else listed.removeprefix("[").removesuffix("]")
        found = re.findall(r"\([^)]*\)|\[[^]]*\]|[^,]+", text)
        listed = filter(str.strip, found)
    if not (listed := list(listed) if isinstance(listed, Iterable) else [listed]):
        raise ValueError("needs at least one value")
    return listed


def read_list(listed: Any, kind: Any) -> Any:
    """`items` with no repeats, or `[log:]FIRST:LAST:COUNT`. With no COUNT that is a `Range`."""
    is_typed = isinstance(listed, str) and kind in (int, float)
    if is_typed and (joined := re.search(r"[\d.]+,0\d+", listed)):  # as in 0,001 and 1,024
        remedy = "a comma separates values, so write a decimal point and no marks for thousands"
        raise ValueError(f"{joined[0]} is ambiguous; {remedy}")
    if not (is_typed and ":" in listed):
        return list(dict.fromkeys(read(item, kind) for item in items(listed)))
    parts = listed.lower().split(":")
    is_log = parts[0].strip() == "log"
    if len(parts := parts[is_log:]) not in (2, 3) or parts[0].isalpha():
        raise ValueError(f"{listed!r} is not a range; write log:FIRST:LAST:COUNT, or omit log:")
    first, last = _number(parts[0]), _number(parts[1])
    if is_log and not (0 < first < np.inf and 0 < last < np.inf):
        raise ValueError("the ends of a log-spaced range must be positive and finite")
    if len(parts) == 2:
        if not 0 < last - first < np.inf:
            raise ValueError(f"{listed!r} must run from a lower to a higher finite number")
        return Range(read(first, kind), read(last, kind), is_log)
    if not 2 <= (count := read(parts[2], int)) <= MAX_RANGE:
        raise ValueError(f"a range takes from 2 to {MAX_RANGE:,} values, not {count:,}")
    spaced = (np.geomspace if is_log else np.linspace)(first, last, count)
    return list(dict.fromkeys(round(x) if kind is int else float(f"{x:.12g}") for x in spaced))


def assignments(words: Sequence[str]) -> dict[str, str]:
    """`name=text` words as a dict. Spaces after a comma or around `=` are forgiven."""
    result, name = dict[str, str](), None
    for word in re.sub(r"\s*=\s*", "=", "\n".join(words)).splitlines():
        if "=" in word:
            name, _, text = word.partition("=")
            if (name := name.strip("- ").replace("-", "_")) in result:
                raise ValueError(f"{name} is given twice")
            result[name] = text.rstrip(", ")
        elif name is None:
            raise ValueError(f"{word!r} is not of the form name=value")
        else:
            result[name] += "," + word.rstrip(", ")
    return result
