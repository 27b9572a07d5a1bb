"""CSV files that may pass through a spreadsheet, in any locale."""

import csv
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from sweep.store import files

if TYPE_CHECKING:
    import pandas as pd

_FORMULA = r"[=+\-@\t\r]"
_GROUPED = r"-?[1-9]\d{{0,2}}(?:{}\d{{3}})+"


def write(path: Path, frame: "pd.DataFrame", **options: Any) -> None:
    """A spreadsheet would run a name such as `=x` as a formula; a leading quote keeps it text."""
    quoted = frame.replace(re.compile(f"^({_FORMULA})"), r"'\1", regex=True)
    with files.atomic(path) as file:
        quoted.to_csv(file, index=False, **options)


class Sheet:
    """A CSV file as text. Its header is the first line that names all the `required` columns."""

    def __init__(self, path: Path, required: list[str]) -> None:
        import pandas as pd

        lines = path.read_text("utf-8-sig").splitlines()
        start, delimiter, header = _header(lines, required)
        rows = list(csv.reader(lines[start + 1 :], delimiter=delimiter, skipinitialspace=True))
        numbered = {start + 2 + i: row for i, row in enumerate(rows) if "".join(row).strip()}
        named = max(index for index, name in enumerate(header) if name) + 1
        for line, row in numbered.items():
            if len(row) < named or "".join(row[len(header) :]).strip():
                raise ValueError(f"line {line} has {len(row)} values for {len(header)} columns")
        spellings = {name.lower(): name for name in required}
        self.columns = {
            spellings.get(name.lower(), name): pd.Series(
                [row[index].strip() for row in numbered.values()], list(numbered), object
            )
            for index, name in enumerate(header)
            if name
        }
        self._comma_is_decimal = delimiter == ";"
        for mark in ",.":  # a number that can only be read one way settles it
            sure = re.compile(rf"-?(\d*\{mark}(\d{{1,2}}|\d{{4,}})|0\{mark}\d+)([eE][-+]?\d+)?")
            if any(any(map(sure.fullmatch, self.columns[name])) for name in required):
                self._comma_is_decimal = mark == ","

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def text(self, name: str) -> "pd.Series":
        return self.columns[name].str.replace(f"^'(?={_FORMULA})", "", regex=True)

    def number(self, text: str) -> float:
        """NaN for an empty cell. Text that is no number raises `ValueError`."""
        text = re.sub(r"[\s'’]", "", text).replace("−", "-")
        group, point = ".," if self._comma_is_decimal else ",."
        if re.fullmatch(_GROUPED.format(re.escape(group)), text.partition(point)[0]):
            text = text.replace(group, "")
        return float(text.replace(point, ".") or "nan")

    def numbers(self, name: str) -> np.ndarray:
        column = self.columns[name]
        if not self._comma_is_decimal:
            try:
                return column.to_numpy().astype(float)
            except ValueError:
                pass
        read = {}
        for text in column.unique():
            try:
                read[text] = self.number(text)
            except ValueError:
                line = column.index[column == text][0]
                raise ValueError(f"line {line}: {name} is {text!r}, not a number") from None
        return column.map(read).to_numpy(float)


def _header(lines: list[str], required: list[str]) -> tuple[int, str, list[str]]:
    fewest = required
    for index, line in enumerate(lines[:20]):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            header = [name.strip() for name in cells]
            lacking = [name for name in required if name.lower() not in map(str.lower, header)]
            if not lacking:
                return index, delimiter, header
            fewest = min(fewest, lacking, key=len)
    raise ValueError(f"it has no column {fewest[0]}")
