"""An environment's parameters, as they are set, drawn, swept and tested."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import partial_eval

import envs
from common import BaseConfig, SettingError, check_bounds
from envs.errors import hint
from envs.reading import fields
from envs.reading.draws import Draw, is_draw
from sweep import values
from sweep.store.contract import Algorithm
from sweep.store.digest import Traced, agree
from sweep.store.manifest import ENV_PREFIX

UNREAD = "the environment never reads it, so every value would give the same result"


def kind(env: str, name: str, *settings: str) -> Any:
    """`settings` are other names that a wrong one may have meant."""
    params = envs.make(env)[1]
    try:
        own = fields.kind(params, name)
    except LookupError:
        nearest = hint(name, [*fields.names(params), *settings])
        raise ValueError(f"no such setting, nor a parameter of {env}; {nearest}") from None
    if inner := fields.names(fields.value(params, name)):
        raise ValueError(f"it has fields of its own; name one, such as {name}.{inner[0]}")
    if not (isinstance(own, fields.Vector) or issubclass(own, int | float | str | tuple)):
        raise ValueError("only numbers, arrays, text and tuples can be set here; write a subclass")
    return own


def default(env: str, name: str) -> Any:
    """With tuples for arrays, as a value that is given has."""
    return fields.plain(fields.value(envs.make(env)[1], name))


def read_draw(given: Any, kind: Any) -> Draw:
    """From what `--randomise` takes, or from a list. A value that is repeated is the likelier."""
    if (kind := fields.element(kind)) not in (int, float, bool):
        raise ValueError("only a number can be drawn")
    if isinstance(given, tuple) and len(given) == 2:
        low, high = given
        raise ValueError(f'{given} is ambiguous; write "{low}:{high}", or [{low}, {high}]')
    listed, has_period, period = given.partition("@") if isinstance(given, str) else (given, "", "")
    every = values.read(period, int) if has_period else None
    if every is not None:
        check_bounds("", every, {"at_least": 1, "below": 2**31})
    found = values.read_list(listed, kind)
    if isinstance(found, values.Range):
        return Draw((found.low, found.high), True, found.is_log, every)
    if len(found) < 2:
        raise ValueError("needs LOW:HIGH or several values; --env-params fixes one")
    if not (isinstance(listed, str) and ":" in listed):
        found = [values.read(item, kind) for item in values.items(listed)]
    return Draw(tuple(map(float, found)), False, every=every)


def check(config: BaseConfig) -> None:
    config.check()
    params = envs.make(config.env)[1]
    for name, value in config.env_params.items():
        bounds = getattr(fields.declaration(params, name), "metadata", {})
        limits = {"at_least": 1, "below": 2**31} if name == fields.LIMIT else bounds
        own_kind, usual = fields.kind(params, name), fields.value(params, name)
        each = Draw.parse(value).values if is_draw(value, own_kind) else jax.tree.leaves(value)
        for own in each:
            check_bounds(ENV_PREFIX + name, own, limits)
        if isinstance(value, tuple) and hasattr(usual, "shape") and np.shape(value) != usual.shape:
            cause = f"needs one number, or an array of shape {usual.shape}, not {np.shape(value)}"
            raise SettingError(ENV_PREFIX + name, cause)


def is_read(algorithm: Algorithm, config: BaseConfig, name: str, tried: Sequence[Any]) -> bool:
    """Whether a reset or a step, under the algorithm's wrappers, depends on a parameter."""

    def first_step(value: Any, key: jax.Array) -> Any:
        own = dataclasses.replace(config, env_params={**config.env_params, name: value})
        task = algorithm.task(own)
        episode = task.reset(key)
        outcome = task.step(key, episode, task.any_action)
        return outcome, task.features(episode.obs), jax.numpy.zeros(task.action_size)

    key = jax.random.key(0)
    if isinstance(tried[0], float):
        return _pruned(Traced(first_step, tried[0], key))[0]
    digests: list[str] = []
    for value in dict.fromkeys(tried):
        _pruned(traced := Traced(lambda key, value=value: first_step(value, key), key))
        digests.append(str(traced.digest()))
        if not agree(digests[0], digests[-1]):
            return True
    return len(digests) == 1


def _pruned(traced: Traced) -> list[bool]:
    """Drop all that its results do not depend on, and say which arguments they do."""
    program = traced.program.jaxpr
    kept, is_used = partial_eval.dce_jaxpr(program, [True] * len(program.outvars))
    traced.program = core.ClosedJaxpr(kept, traced.program.consts)
    return is_used
