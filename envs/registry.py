"""Names to environments. gymnax is imported late because importing it starts JAX's backend."""

import dataclasses
import functools
import importlib
import importlib.util
import os
import runpy
import sys
import types
from pathlib import Path
from typing import Any

import jax

from envs.errors import UnknownEnvironment, hint, located

_OURS: dict[str, tuple[str, dict[str, Any]]] = {
    "PixelGrid": ("envs.pixel_grid:PixelGrid", {}),
    "PixelGrid-lowres": ("envs.pixel_grid:PixelGrid", {"cell_pixels": 1}),
    "PixelGrid-mini": (
        "envs.pixel_grid:PixelGrid",
        {"cell_pixels": 1, "size": 5, "round_steps": 12, "max_steps_in_episode": 60},
    ),
    "AdaptChain": ("envs.adapt_chain:AdaptChain", {}),
    "SwitchStay": ("envs.switch_stay:SwitchStay", {}),
    "AccessControl": ("envs.access_control:AccessControl", {}),
    "RiverSwim": ("envs.river_swim:RiverSwim", {}),
    "Pendulum-continuing": ("envs.endless_pendulum:EndlessPendulum", {}),
    "CartPole-v0": ("envs.cart_pole:CartPole", {"max_steps_in_episode": 200}),
    "CartPole-v1": ("envs.cart_pole:CartPole", {}),
    "DelayedEffect": ("envs.delayed_effect:DelayedEffect", {}),
    "SeenNoise": ("envs.seen_noise:SeenNoise", {}),
    "Aim": ("envs.seen_noise:Aim", {}),
    "KeyToDoor": ("envs.key_to_door:KeyToDoor", {}),
    "LostSales": ("envs.applied.lost_sales:LostSales", {}),
    "Perishable": ("envs.applied.perishable:Perishable", {}),
    "Storage": ("envs.applied.storage:Storage", {}),
    "Pricing": ("envs.applied.pricing:Pricing", {}),
    "Dispatch": ("envs.applied.dispatch:Dispatch", {}),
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
# What `pip install` needs for each.
SUITES = {suite: suite for suite in ("craftax", "pgx", "navix", "jumanji")}
SUITES["brax"] = "brax 'mujoco==3.17.*' 'mujoco-mjx==3.17.*'"


def make(name: str, /, **overrides: Any) -> tuple[Any, Any]:
    """Return `(env, params)`, with `overrides` applied to the parameters.

    `name` is one of `NAMES`, a gymnax id, `suite/id`, `module:Name` or `path.py:Name`. `Name` is
    a class, or a function that returns an environment or `(env, params)`.
    """
    source = source_of(name)
    is_file = source.endswith(".py") and os.path.isfile(source)
    version = (os.path.abspath(source), os.stat(source).st_mtime_ns) if is_file else None
    env, params = _construct(name, version)
    fields = (
        [f.name for f in dataclasses.fields(params)] if dataclasses.is_dataclass(params) else []
    )
    for field in overrides:
        if field not in fields:
            raise UnknownEnvironment(f"{name} has no parameter {field!r}; {hint(field, fields)}")
        if type(overrides[field]) is int and type(getattr(params, field)) is float:
            overrides[field] = float(overrides[field])  # or `lax.select` would refuse it
    return env, dataclasses.replace(params, **overrides) if overrides else params


def source_of(name: str) -> str:
    """The module or the file that defines an environment; empty for one of gymnax's."""
    if suite := suite_of(name):
        return f"envs.suites.{suite}"
    return _OURS.get(name, (name,))[0].rpartition(":")[0]


def suite_of(name: str) -> str | None:
    suite = name.partition("/")[0].lower()
    return suite if suite in SUITES and ":" not in name else None


def _import_gymnax() -> Any:
    """Without what it only draws with, which takes a second to import and so waits until used."""
    late = {
        name: types.ModuleType(name) for name in {"seaborn", "matplotlib.pyplot"} - {*sys.modules}
    }
    sys.modules.update(late)
    try:
        return importlib.import_module("gymnax")
    finally:
        for name, module in late.items():
            del sys.modules[name]
            vars(module)["__getattr__"] = lambda x, of=name: getattr(importlib.import_module(of), x)


@functools.cache
def _construct(name: str, file_version: Any) -> tuple[Any, Any]:
    # The first call may come inside a trace, and a cached tracer would outlive it.
    with jax.ensure_compile_time_eval():
        gymnax = _import_gymnax()
        path, defaults = _OURS.get(name, (name, {}))
        if ":" in path:
            env, params = _load(*path.rsplit(":", 1))
            return env, dataclasses.replace(params, **defaults) if defaults else params
        if suite := suite_of(name):
            if not getattr(importlib.util.find_spec(suite), "origin", None):
                raise UnknownEnvironment(f"{name} needs a package: pip install {SUITES[suite]}")
            env = importlib.import_module(source_of(name)).make(name.partition("/")[2])
            return env, env.default_params
        if name in gymnax.registered_envs:
            return gymnax.make(name)
    known = dict.fromkeys([*NAMES, *gymnax.registered_envs])
    raise UnknownEnvironment(f"unknown environment {name!r}; {hint(name, known)}")


def _load(source: str, name: str) -> tuple[Any, Any]:
    try:
        is_file = source.endswith(".py")
        names = _run_file(Path(source)) if is_file else vars(importlib.import_module(source))
        made = names[name]() if callable(names.get(name)) else None
    except Exception as error:
        raise UnknownEnvironment(f"cannot load {source!r}: {located(error)}") from error
    env, *params = made if isinstance(made, tuple) else (made,)
    if any(kind.__module__ == "gymnasium.core" for kind in type(env).__mro__):
        raise UnknownEnvironment(f"{name} is a Gymnasium environment; purepg needs one in JAX")
    if not hasattr(env, "step"):
        candidates = [key for key, value in names.items() if hasattr(value, "step")]
        raise UnknownEnvironment(
            f"{source} has no gymnax environment {name!r}; {hint(name, candidates)}"
        )
    return env, params[0] if params else getattr(env, "default_params", None)


def _run_file(file: Path) -> dict[str, Any]:
    """Run a file with its folder on the path, so that it finds the helpers beside it."""
    folder, loaded = file.resolve().parent, set(sys.modules)
    sys.path.insert(0, str(folder))
    try:
        return runpy.run_path(str(file))
    finally:
        sys.path.remove(str(folder))
        sys.path.append(str(folder))  # for an import inside a function
        # Another environment may have helpers of the same names.
        for name in sys.modules.keys() - loaded:
            top = folder / name.partition(".")[0]
            origin = Path(getattr(sys.modules[name], "__file__", None) or "")
            if origin == top.with_suffix(".py") or top in origin.parents and top.name != "envs":
                del sys.modules[name]
