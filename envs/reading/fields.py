"""An environment's parameters by name. `motor.power` is a nested one, and `gains.0` an element."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from envs.errors import hint

LIMIT = "max_steps_in_episode"
NO_TIME_LIMIT = 2**31 - 1
_ARRAYS = (jax.Array, np.ndarray, np.generic)


class Vector(NamedTuple):
    """The type of a parameter that holds several numbers. Calling it gives nested tuples."""

    element: type

    def __call__(self, value: Any) -> Any:
        if isinstance(value := plain(value), tuple):
            rows = tuple(map(self.__call__, value))
            if len({np.shape(row) for row in rows}) > 1:
                raise ValueError(f"the rows of {value} differ in length")
            return rows
        if not isinstance(value, int | float):
            raise ValueError(f"{value!r} is not a number")
        return float(value) if self.element is float else value


def plain(value: Any) -> Any:
    """With tuples for arrays and lists, so that it can be hashed and stored."""
    value = value.tolist() if isinstance(value, _ARRAYS) else value
    return tuple(map(plain, value)) if isinstance(value, list | tuple) else value


def defaults_of(env: Any) -> Any:
    """Its `default_params`, which some authors leave as a plain method."""
    params = getattr(env, "default_params", None)
    return params() if inspect.ismethod(params) else params


def names(params: Any) -> list[str]:
    """Nested ones too, but not elements."""
    found = []
    for name, value in _named_parts(params).items():
        found += [name, *(f"{name}.{inner}" for inner in names(value))]
    return found


def value(params: Any, name: str) -> Any:
    """Raises `LookupError`, with a hint, if there is no such parameter."""
    found = params
    for step in name.split("."):
        if step in (parts := _named_parts(found)):
            found = parts[step]
        elif step.isdecimal() and int(step) < _length(found):
            with jax.ensure_compile_time_eval():
                found = found[int(step)]
        else:
            raise LookupError(hint(name, names(params)))
    return found


def declaration(params: Any, name: str) -> dataclasses.Field | None:
    """Its field, if it is one of a dataclass."""
    outer, _, last = name.rpartition(".")
    return getattr(value(params, outer) if outer else params, "__dataclass_fields__", {}).get(last)


def kind(params: Any, name: str) -> Any:
    """A parameter's type. Authors write a float's default as 10, or a limit's as 200.0."""
    if name == LIMIT:
        return int
    if getattr(declaration(params, name), "type", None) in (float, "float"):
        return float if np.ndim(value(params, name)) == 0 else Vector(float)
    default = value(params, name)
    if not isinstance(default, _ARRAYS) and not _is_row_of_numbers(default):
        return type(default)
    dtype = default.dtype if isinstance(default, _ARRAYS) else np.asarray(default).dtype
    for element, family in ((bool, jnp.bool), (int, jnp.integer), (float, jnp.floating)):
        if jnp.issubdtype(dtype, family):
            return Vector(element) if np.ndim(default) else element
    return type(default)


def element(kind: Any) -> Any:
    return kind.element if isinstance(kind, Vector) else kind


def replaced(params: Any, values: Mapping[str, Any]) -> Any:
    """Each value takes the form of the one that it replaces. One number fills a whole vector."""
    for name in sorted(values):  # so a vector comes before its elements
        params = _with(params, name.split("."), _like(values[name], value(params, name)))
    return params


def with_defaults(params: Any, defaults: Any, is_unknown: Callable[[Any], bool]) -> Any:
    """With the default of each parameter that `is_unknown`. A traced one that has none is 1."""
    for name, own in _named_parts(params).items():
        default = _named_parts(defaults).get(name)
        if _named_parts(own):
            default = with_defaults(own, default, is_unknown)
        elif not any(map(is_unknown, jax.tree.leaves(own))):
            continue
        elif default is None:
            default = jax.tree.map(_ones_if_traced, own)
        params = params if default is own else _with(params, [name], default)
    return params


def with_whole_limit(params: Any) -> Any:
    """People write None or infinity for no time limit."""
    limit = _named_parts(params).get(LIMIT, 0)
    if isinstance(limit, jax.core.Tracer) or (limit is not None and plain(limit) <= NO_TIME_LIMIT):
        return params
    return _with(params, [LIMIT], NO_TIME_LIMIT)


def _named_parts(node: Any) -> dict[str, Any]:
    if isinstance(node, Mapping):
        return {name: x for name, x in node.items() if isinstance(name, str)}
    own = getattr(node, "__dataclass_fields__", None) or getattr(node, "_fields", ())
    return {} if isinstance(node, type) else {name: getattr(node, name, None) for name in own}


def _length(node: Any) -> int:
    is_array = isinstance(node, _ARRAYS) and node.ndim > 0
    return len(node) if is_array or isinstance(node, list | tuple) else 0


def _is_row_of_numbers(node: Any) -> bool:
    is_row = type(node) in (list, tuple) and len(node) > 0
    return is_row and all(isinstance(x, int | float) for x in node)


def _with(node: Any, path: list[str], new: Any) -> Any:
    if not path:
        return new
    step, *rest = path
    if step in (parts := _named_parts(node)):
        change = {step: _with(parts[step], rest, new)}
        if isinstance(node, Mapping):
            return type(node)({**node, **change})  # type: ignore[call-arg]
        if isinstance(node, tuple):
            return node._replace(**change)  # type: ignore[attr-defined]
        return dataclasses.replace(node, **change)
    at = int(step)
    if isinstance(node, list | tuple):
        return type(node)([*node[:at], _with(node[at], rest, new), *node[at + 1 :]])
    with jax.ensure_compile_time_eval():
        return jnp.asarray(node).at[at].set(_with(node[at], rest, new))


def _like(new: Any, old: Any) -> Any:
    if type(new) is int and type(old) is float:
        return float(new)  # or `lax.select` would refuse it
    if _is_row_of_numbers(old) and isinstance(new, int | float | jax.Array) and not np.ndim(new):
        return type(old)([new] * len(old))
    if not isinstance(old, _ARRAYS) or not isinstance(new, (int, float, tuple, list, *_ARRAYS)):
        return new
    xp: Any = jnp if isinstance(new, jax.Array) or isinstance(old, jax.Array) else np
    with jax.ensure_compile_time_eval():
        array = xp.asarray(new)
        if jnp.issubdtype(old.dtype, jnp.floating) or not jnp.issubdtype(array.dtype, jnp.floating):
            array = array.astype(old.dtype if xp is np else jnp.result_type(old))
        return array if array.ndim else xp.broadcast_to(array, old.shape)


def _ones_if_traced(x: Any) -> Any:
    return np.ones(x.shape, x.dtype)[()] if isinstance(x, jax.core.Tracer) else x
