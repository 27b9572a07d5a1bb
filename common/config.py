"""What makes a frozen dataclass an algorithm's `Config`: a pytree, tuned defaults, checks."""

import dataclasses
import functools
import math
import operator
import typing
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import jax

_BOUNDS = {
    "at_least": operator.ge,
    "above": operator.gt,
    "at_most": operator.le,
    "below": operator.lt,
}
MAX_STEPS = 2 * 10**9  # step counters are int32


class SettingError(ValueError):
    """A setting that cannot run. `field` names it."""

    def __init__(self, field: str, cause: str) -> None:
        super().__init__(f"{field}: {cause}")
        self.field, self.cause = field, cause


def setting(default: Any, help: str, **bounds: float) -> Any:
    """A field of a `Config`. The bounds are `at_least`, `above`, `at_most` and `below`."""
    if unknown := bounds.keys() - _BOUNDS.keys():
        raise TypeError(f"unknown bound {unknown.pop()!r}; use one of {', '.join(_BOUNDS)}")
    return dataclasses.field(default=default, metadata={"help": help, **bounds})


def check_bounds(name: str, value: Any, metadata: Mapping[str, Any]) -> None:
    if isinstance(value, float) and not math.isfinite(value):
        raise SettingError(name, f"must be finite, not {value}")
    for bound, holds in _BOUNDS.items():
        if bound in metadata and not holds(value, metadata[bound]):
            limit = f"{bound.replace('_', ' ')} {metadata[bound]}"
            raise SettingError(name, f"must be {limit}, not {value}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class BaseConfig:
    """Each subclass is a pytree whose floats are leaves and whose other fields are static.

    So one compilation serves every value of a float, in `env_params` too, and `vmap` sweeps it.
    """

    env: str
    total_steps: int
    env_params: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    # Settings by environment. An inner table under "field=value" applies when that holds.
    tuned: ClassVar[Mapping[str, Mapping[str, Any]]] = {}

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_node(cls, cls._flatten, cls._unflatten)

    @classmethod
    def for_env(cls, name: str, /, **overrides: Any) -> Self:
        """The defaults tuned for an environment, with `overrides` on top."""
        table = cls.tuned.get(name, {})
        tuned = {field: value for field, value in table.items() if "=" not in field}
        config = cls(env=name, **(tuned | overrides))
        for condition, values in table.items():
            field, _, wanted = condition.partition("=")
            if wanted and str(getattr(config, field)) == wanted:
                tuned |= values
        return cls(env=name, **(tuned | overrides))

    @classmethod
    @functools.cache
    def field_types(cls) -> dict[str, Any]:
        hints = typing.get_type_hints(cls)
        return {f.name: hints[f.name] for f in dataclasses.fields(cls) if f.name != "env_params"}

    @property
    def steps_per_update(self) -> int:
        return 1

    @property
    def num_updates(self) -> int:
        return self.total_steps // self.steps_per_update

    def check(self) -> None:
        """Raise `SettingError` for a bad value. It needs numbers, so it runs outside `jit`."""
        types = self.field_types()
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            check_bounds(field.name, value, field.metadata)
            if typing.get_origin(types.get(field.name)) is typing.Literal:
                choices = typing.get_args(types[field.name])
                if value not in choices:
                    listed = ", ".join(map(str, choices))
                    raise SettingError(field.name, f"must be one of {listed}, not {value!r}")
        check_bounds("total_steps", self.total_steps, {"at_most": MAX_STEPS})
        if self.num_updates < 1:
            cause = f"{self.total_steps} is too few: one update takes {self.steps_per_update}"
            raise SettingError("total_steps", cause)

    def _flatten(self) -> tuple[tuple[dict, dict], tuple[tuple, tuple]]:
        types = self.field_types()
        floats = {name: getattr(self, name) for name in types if types[name] is float}
        static = tuple((name, getattr(self, name)) for name in types if name not in floats)
        env_floats = {
            name: value
            for name, value in self.env_params.items()
            if not isinstance(value, int | str | tuple)
        }
        env_static = tuple(sorted(p for p in self.env_params.items() if p[0] not in env_floats))
        return (floats, env_floats), (static, env_static)

    @classmethod
    def _unflatten(cls, static: tuple[tuple, tuple], leaves: Any) -> Self:
        floats, env_floats = leaves
        return cls(**dict(static[0]), **floats, env_params=dict(static[1]) | env_floats)
