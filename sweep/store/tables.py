"""Tables that people type, or open in a spreadsheet and save again."""

from __future__ import annotations

import csv
import re
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd


_FORMULA = r"[=+\-@\t\r]"
_DELIMITERS = "\t,;|"
_NUMBER = re.compile(r"[-+−]?[\d.,'’\s]*\d([eE][-+]?\d+)?")
_THOUSANDS = r"[-+]?[1-9]\d{{0,2}}({0}\d{{3}})+"


def as_csv(frame: pd.DataFrame, **options: Any) -> bytes:
    """A spreadsheet would run a name such as `=x` as a formula; a leading quote keeps it text."""
    quoted = frame.replace(re.compile(f"^({_FORMULA})"), r"'\1", regex=True)
    header = [re.sub(f"^(?={_FORMULA})", "'", str(name)) for name in frame.columns]
    return quoted.to_csv(index=False, header=header, **options).encode()


def read(path: Path, names: Collection[str], numbers: Collection[str] = ()) -> pd.DataFrame:
    """Text by line number, with numbers spelled as 1234.5. A bad file raises `ValueError`.

    The header is the first line with one of `names`. With `numbers`, every name must be there, and
    those columns are floats.
    """
    import pandas as pd

    lines, known = path.read_text("utf-8-sig").splitlines(), {*map(_plain, names)}

    def matches(line: str, delimiter: str) -> int:
        return len(known & {*map(_plain, line.split(delimiter))})

    is_header = (any(matches(line, mark) for mark in _DELIMITERS) for line in lines)
    start = next((index for index, found in enumerate(is_header) if found), 0)
    heading = lines[start] if lines else ""
    # A table of one column has no delimiter, and gets the first.
    delimiter = max(_DELIMITERS, key=lambda mark: (matches(heading, mark), heading.count(mark)))
    header, *rows = [*csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)] or [[]]
    header = [re.sub(f"^'(?={_FORMULA})", "", name) for name in header]
    by_line = {line: [*map(str.strip, row)] for line, row in enumerate(rows, start + 2)}
    by_line = {line: row for line, row in by_line.items() if any(row)}
    for line in (line for line, row in by_line.items() if any(row[len(header) :])):
        raise ValueError(f"line {line} has more values than its header has names")
    cells = [(row + [""] * len(header))[: len(header)] for row in by_line.values()]
    table = pd.DataFrame(cells, [*by_line], [spelled(name, names) for name in header], object)
    table = table.loc[:, ~table.columns.astype(str).str.fullmatch(r"|Unnamed: \d+")]  # an index
    if table.columns.has_duplicates:
        raise ValueError(f"it has two columns {table.columns[table.columns.duplicated()][0]}")
    table = table.loc[(table != "").any(axis=1)]
    if numbers:
        if lacking := [name for name in names if name not in table]:
            raise ValueError(f"it has no column {lacking[0]}")
        table = table[[*names]]
    table = _with_points(table.replace(f"^'(?={_FORMULA})", "", regex=True), delimiter)
    for name in numbers:
        table[name] = values = pd.to_numeric(texts := table[name], errors="coerce")
        for line, text in texts[values.isna() & ~texts.str.lower().isin(["", "nan"])].items():
            raise ValueError(f"line {line}: {name} is {text!r}, which is not a number")
    return table


def _with_points(table: pd.DataFrame, delimiter: str) -> pd.DataFrame:
    """A number that can be read only one way, such as 0,5, settles what the marks mean."""
    numbers = filter(_NUMBER.fullmatch, table.to_numpy().ravel())
    found = {x: re.sub(r"['’\s]", "", x).replace("−", "-") for x in numbers}
    unsure = [x for x, plain in found.items() if re.fullmatch(r"[-+]?[1-9]\d{0,2}[.,]\d{3}", plain)]
    sure = {re.sub(r"[^.,]", "", found[x]) for x in found.keys() - unsure} - {""}
    points = {x[-1] if x.count(x[-1]) == 1 else ",."[x[-1] == ","] for x in sure}
    usual = {",": ".", ";": ","}.get(delimiter, ".")
    for text in (x for x in unsure if len(points) != 1 and usual not in x):
        line = table.index[(table == text).any(axis=1)][0]
        remedy = "leave out marks for thousands, or add a decimal place"
        raise ValueError(f"line {line}: {text} is ambiguous; {remedy}")
    point = points.pop() if len(points) == 1 else usual
    group = re.escape(",."[point == ","])
    for text, plain in found.items():
        if re.fullmatch(_THOUSANDS.format(group), plain.partition(point)[0]):
            plain = re.sub(group, "", plain)
        found[text] = plain.replace(",", ".")
    return table.map(lambda text: found.get(text, text))


def spelled(heading: str, names: Collection[str]) -> str:
    """The one of `names` that a heading such as `Total steps` means, or else the heading."""
    return next((name for name in names if _plain(name) == _plain(heading)), heading.strip())


def _plain(name: str) -> str:
    return re.sub("[- ]", "_", name.strip('-" ')).lower()
