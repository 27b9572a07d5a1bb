"""CSV files, which may pass through a spreadsheet."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd

_FORMULA = r"[=+\-@\t\r]"


def as_csv(frame: "pd.DataFrame", **options: Any) -> bytes:
    """A spreadsheet would run a name such as `=x` as a formula; a leading quote keeps it text."""
    quoted = frame.replace(re.compile(f"^({_FORMULA})"), r"'\1", regex=True)
    return quoted.to_csv(index=False, **options).encode()


def read(
    path: Path, texts: Sequence[str], numbers: Sequence[str], dtype: Any = None
) -> "pd.DataFrame":
    """A file with those columns, or else a `ValueError` that names what is wrong with it."""
    import pandas as pd

    layout: Any = {"engine": "python", "skipinitialspace": True, "dtype": dtype}
    # pandas would split a file of one column at some letter of its name.
    layout["sep"] = None if re.search(b"[,;\t]", path.read_bytes()) else ","
    table = pd.read_csv(path, encoding="utf-8-sig", **layout)
    if not isinstance(table.index, pd.RangeIndex):  # pandas shifts them under the wrong names
        raise ValueError("its rows have more values than its first line has names")
    table = table.dropna(how="all").replace(f"^'(?={_FORMULA})", "", regex=True)
    spellings = {name.lower(): name for name in (*texts, *numbers)}
    table = table.rename(columns=lambda name: spellings.get(name.strip().lower(), name))
    if lacking := [name for name in (*texts, *numbers) if name not in table]:
        raise ValueError(f"its first line names no column {lacking[0]}")
    for name in numbers:
        values = pd.to_numeric(table[name], errors="coerce")
        for row, text in table[name][values.isna() & table[name].notna()].items():
            raise ValueError(f"line {row + 2}: {name} is {text!r}; write a number as 1234.5")
        table[name] = values
    return table
