"""Names to environments. gymnax is imported late because importing it starts JAX's backend."""

import dataclasses
import difflib
import functools
import importlib
import runpy
from collections.abc import Iterable
from typing import Any

import jax

_OURS: dict[str, tuple[str, dict[str, Any]]] = {
    "PixelGrid": ("envs.pixel_grid:PixelGrid", {}),
    "PixelGrid-lowres": ("envs.pixel_grid:PixelGrid", {"cell_pixels": 1}),
    "PixelGrid-mini": (
        "envs.pixel_grid:PixelGrid",
        {"cell_pixels": 1, "size": 5, "round_steps": 12, "max_steps_in_episode": 60},
    ),
    "AdaptChain": ("envs.adapt_chain:AdaptChain", {}),
    "SwitchStay": ("envs.switch_stay:SwitchStay", {}),
    "CartPole-v0": ("envs.cart_pole:CartPole", {"max_steps_in_episode": 200}),
    "CartPole-v1": ("envs.cart_pole:CartPole", {}),
    "LunarLander": ("envs.lunar_lander:LunarLander", {}),
    **{
        f"ThreeState-{mixing}-{level}": (
            "envs.three_state:ThreeState",
            {"connected": mixing == "connected", "reward_spread": spread},
        )
        for mixing in ("connected", "isolated")
        for level, spread in (("low", 0.1), ("high", 1.0))
    },
}
NAMES = tuple(_OURS)


class UnknownEnvironment(ValueError):
    """The name, or one of the parameters, matches nothing."""


def make(name: str, /, **overrides: Any) -> tuple[Any, Any]:
    """Return `(env, params)`, with `overrides` applied to the parameters.

    `name` is one of `NAMES`, a gymnax id, `module:Class` or `path.py:Class`.
    """
    env, params = _construct(name)
    fields = [field.name for field in dataclasses.fields(params)]
    for field in overrides:
        if field not in fields:
            raise UnknownEnvironment(f"{name} has no parameter {field!r}; {_hint(field, fields)}")
    return env, dataclasses.replace(params, **overrides)


@functools.cache
def _construct(name: str) -> tuple[Any, Any]:
    import gymnax

    # The first call may come inside a trace, and a cached tracer would outlive it.
    with jax.ensure_compile_time_eval():
        path, defaults = _OURS.get(name, (name, {}))
        if ":" in path:
            env = _load_class(path)()
            return env, dataclasses.replace(env.default_params, **defaults)
        if name in gymnax.registered_envs:
            return gymnax.make(name)
    known = dict.fromkeys([*NAMES, *gymnax.registered_envs])
    raise UnknownEnvironment(f"unknown environment {name!r}; {_hint(name, known)}")


def _load_class(path: str) -> Any:
    source, _, class_name = path.rpartition(":")
    try:
        if source.endswith(".py"):
            names = runpy.run_path(source)
        else:
            names = vars(importlib.import_module(source))
    except (OSError, ImportError, ValueError) as error:
        raise UnknownEnvironment(f"cannot load {source!r}: {error}") from error
    candidates = [name for name, value in names.items() if hasattr(value, "default_params")]
    if class_name not in candidates:
        raise UnknownEnvironment(
            f"{source} has no gymnax environment {class_name!r}; {_hint(class_name, candidates)}"
        )
    return names[class_name]


def _hint(wrong: str, options: Iterable[str]) -> str:
    by_lower_case = {option.lower(): option for option in options}
    nearest = difflib.get_close_matches(wrong.lower(), by_lower_case, n=1)
    if nearest:
        return f"did you mean {by_lower_case[nearest[0]]}?"
    return f"it has: {', '.join(by_lower_case.values()) or 'none'}"
