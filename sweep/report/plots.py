"""The figures' shared look, for run folders, reports and experiments."""

import contextlib
import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from sweep.store import files

MOST_PANELS = 12
STYLE: Any = {
    "text.parse_math": False,  # labels hold users' folder names, where $ is just a character
    "savefig.dpi": 130,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "axes.titlesize": 10,
    "legend.fontsize": 8,
    "legend.frameon": False,
    "pdf.fonttype": 42,
}
PAPER: Any = STYLE | {
    "font.size": 8,
    "axes.titlesize": 8,
    "legend.fontsize": 7,
    "lines.linewidth": 1.2,
    "lines.markersize": 3,
    "savefig.dpi": 220,
}


@contextlib.contextmanager
def figure(
    path: Path | None = None,
    panels: int = 1,
    columns: int | None = None,
    size: Sequence[float] = (5.6, 3.8),
    style: Any = STYLE,
) -> Iterator[Sequence[Any]]:
    """A flat list of axes, each of `size` inches, saved to `path` on leaving."""
    import matplotlib  # slow to import, and --help should be quick
    from matplotlib.figure import Figure

    columns = columns or (2 if panels == 4 else min(panels, 3))
    rows = -(-panels // columns)
    with matplotlib.rc_context(style):
        canvas = Figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
        yield [canvas.add_subplot(rows, columns, index + 1) for index in range(panels)]
    if path:
        files.export(path.parent, {path.name: rendered(canvas, path.suffix[1:], style)})


def rendered(canvas: Any, kind: str, style: Any) -> bytes:
    import matplotlib

    with matplotlib.rc_context(style), io.BytesIO() as file:
        canvas.savefig(file, format=kind)
        return file.getvalue()


def named(name: str, rows: Any) -> str:
    """With the failures that its rows count. A legend skips what starts with an underscore."""
    counts = {kind: rows[kind].sum() for kind in ("diverged", "stuck") if kind in rows}
    failed = ", ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)
    return " " * name.startswith("_") + (f"{name} ({failed})" if failed else name)


def band(axes: Any, x: Any, mean: Any, low: Any, high: Any, label: str, **style: Any) -> None:
    (line,) = axes.plot(x, mean, label=label, **style)
    axes.fill_between(x, low, high, color=line.get_color(), alpha=0.18, linewidth=0)


def plain_ticks(axis: Any, label: Any = "{x:.3g}") -> None:
    """For a log axis, whose own labels are mathtext, which these figures turn off."""
    axis.set_major_formatter(label)
    axis.set_minor_formatter("")


def steps_axis(axes: Any) -> None:
    from matplotlib.ticker import EngFormatter

    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.set_xlabel("environment steps")
