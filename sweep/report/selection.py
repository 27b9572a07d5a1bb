"""Which cells of a sweep are a report's methods, and which compete as settings of one method."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from envs.errors import hint
from sweep import values
from sweep.messages import UsageError, blaming, flag, label
from sweep.store.manifest import ENV_PREFIX
from sweep.store.run import Run


class Cell(NamedTuple):
    """Settings of a method on a task, where they were first met."""

    method: str
    task: dict[str, Any]
    settings: dict[str, Any]
    run: Run
    number: int

    def value(self, field: str) -> Any:
        if field == "cell" and field not in self.settings:
            return self.number
        return self.settings.get(field, self.task.get(field.removeprefix(ENV_PREFIX)))

    def label(self, fields: Iterable[str]) -> str:
        return label({field: self.value(field) for field in fields})

    def sets_task(self, field: str) -> bool:
        is_setting = field in self.settings and field != "total_steps"
        return not is_setting and field.removeprefix(ENV_PREFIX) in self.task


@dataclasses.dataclass
class Selection:
    """Each field is a flag of a report. A test has those that pick, so that both pick alike."""

    split_by: Sequence[str] = ()
    tune_over: Sequence[str] = ()
    where: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    one_setting: bool = False
    method_names: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        self.split_by, self.tune_over = _names(self.split_by), _names(self.tune_over)
        if "env" in self.split_by:
            raise UsageError("--split-by: each env is a task, and cannot be a method")
        if both := {*self.split_by} & {*self.tune_over}:
            raise UsageError(f"--tune-over: {both.pop()} is in --split-by too")

    def methods(self, groups: Sequence[list[Cell]]) -> dict[str, list[Cell]]:
        """From the cells of each label. A boolean or a name is an ablation, unless it is tuned."""
        self._require_known(groups)
        methods: dict[str, list[Cell]] = {}
        for cells in filter(None, self._kept(groups)):
            fields = [x for x in varied(cells) if x in self.split_by]
            if not any(cell.run.manifest.search for cell in cells):  # a search has tuned them
                fields += [x for x in kinds(cells) if x not in (*fields, *self.tune_over)]
            for cell in cells:
                name = f"{cell.method} {cell.label(fields)}" if fields else cell.method
                methods.setdefault(name, []).append(cell)
        return self._renamed(methods)

    def _renamed(self, methods: dict[str, list[Cell]]) -> dict[str, list[Cell]]:
        for name in self.method_names.keys() - methods.keys():
            raise UsageError(f"--method-names: no method {name}; {hint(name, methods)}")
        renamed = {self.method_names.get(name, name): cells for name, cells in methods.items()}
        if len(renamed) < len(methods):
            raise UsageError("--method-names: two methods would have one name")
        return {name: [x._replace(method=name) for x in cells] for name, cells in renamed.items()}

    def _require_known(self, groups: Sequence[list[Cell]]) -> None:
        swept = [name for cells in groups for name in varied(cells)]
        for option in ("split_by", "tune_over"):
            for name in (x for x in getattr(self, option) if x not in swept):
                cause = f"no method has several values of {name} on one task"
                raise UsageError(f"{flag(option)}: {cause}; {hint(name, swept)}")

    def _kept(self, groups: Sequence[list[Cell]]) -> Sequence[list[Cell]]:
        """A setting selects only where it varies, so that a baseline with another value stays."""
        every = [cell for cells in groups for cell in cells]
        for name, wanted in self.where.items():
            found = {repr(x): x for cell in every if (x := cell.value(name)) is not None}
            with blaming(f"--where {name}"):
                if not found:
                    known = {field for cell in every for field in (*cell.settings, *cell.task)}
                    raise ValueError(f"no folder has such a setting; {hint(name, sorted(known))}")
                allowed = _matching(name, wanted, found.values())
            kept = []
            for cells in groups:
                own = {repr(cell.value(name)) for cell in cells}
                applies = len(own) > 1 or any(cell.sets_task(name) for cell in cells)
                kept.append([x for x in cells if not applies or x.value(name) in allowed])
            groups = kept
        if not any(groups):
            raise UsageError("--where: no cell has all of those values")
        return groups


def swept(cells: Sequence[Cell]) -> list[str]:
    """What their folders swept, and the settings that differ between those on one task."""
    runs = dict.fromkeys(cell.run for cell in cells)
    names = [name for run in runs for name in run.manifest.swept]
    return list(dict.fromkeys(names + _differing(cells) if len(runs) > 1 else names))


def varied(cells: Sequence[Cell]) -> list[str]:
    """Those of `swept` that have several values on one task."""
    differing = _differing(cells)
    return [name for name in swept(cells) if name in differing]


def tuned(cells: Sequence[Cell]) -> list[str]:
    """Those of `swept` that tell a method's cells apart, on any task, or that it searched."""
    own = (x for x in swept(cells) if not any(cell.sets_task(x) for cell in cells))
    names = [name for name in own if len({repr(cell.value(name)) for cell in cells}) > 1]
    return list(dict.fromkeys(names + _searched(cells)))


def kinds(cells: Sequence[Cell]) -> list[str]:
    """The booleans and names that compete on one task, or that were searched."""
    names = dict.fromkeys(varied(cells) + _searched(cells))
    return [x for x in names if any(type(cell.value(x)) in (bool, str) for cell in cells)]


def _searched(cells: Sequence[Cell]) -> list[str]:
    names = []
    runs = dict.fromkeys(cell.run for cell in cells)
    for search in filter(None, (run.manifest.search for run in runs)):
        first, *others = search.settings
        names += [x for x in first if x != "env" and any(own[x] != first[x] for own in others)]
    return names


def _differing(cells: Sequence[Cell]) -> list[str]:
    first: dict[str, dict] = {}
    names: dict[str, None] = {}
    for cell in cells:
        other = first.setdefault(repr(sorted(cell.task.items())), cell.settings)
        names |= {name: None for name, x in cell.settings.items() if other.get(name) != x}
    return list(names)


def _matching(name: str, wanted: Any, found: Iterable[Any]) -> list[Any]:
    """The values that were asked for. A real number may be typed as tables round it."""
    found, allowed = list(found), []
    for item in values.items(wanted):
        item = str(item).strip().rpartition(":")[2] if name == "env" else item
        if not (same := [value for value in found if _is_typed_as(value, item)]):
            known = ", ".join(label({"": value})[1:] for value in found[:20])
            raise ValueError(f"no cell has {item}; they have {known}")
        allowed += same
    return allowed


def _is_typed_as(value: Any, item: Any) -> bool:
    try:
        read = values.read(item, type(value))
    except ValueError:
        return False
    if type(value) is float:
        return math.isclose(value, read, rel_tol=1e-9) or f"{value:.6g}" == f"{read:.12g}"
    return read == (tuple(value) if isinstance(value, list) else value)


def _names(given: Any) -> list[str]:
    """One name or several, as they are typed."""
    words = [given] if isinstance(given, str) else given
    names = (name.strip("- ").replace("-", "_") for word in words for name in word.split(","))
    return [*filter(None, names)]
