"""Environments that were written for gymnax before 1.0, made to mean today what they meant then.

That gymnax called `is_terminal`, asked for no `time` in a state, and never cut an episode itself.
"""

import contextlib
import dataclasses
from typing import Any

import jax

from envs.reading.fields import LIMIT, NO_TIME_LIMIT
from envs.reading.task import TRIAL_STEPS, Task


def as_meant(env: Any, params: Any) -> tuple[Any, Any]:
    # An environment that cannot step at all is refused later, with its cause.
    with contextlib.suppress(Exception):
        original, env = env, _with_todays_methods(env, params)
        if has_default_limit(params) and _goes_on(env, params, is_older=env is not original):
            params = dataclasses.replace(params, **{LIMIT: NO_TIME_LIMIT})
    return env, params


def has_default_limit(params: Any) -> bool:
    """Whether it has gymnax's limit of one step, in a field that its own class does not declare."""
    from gymnax.environments.environment import EnvParams  # late: it starts JAX's backend

    field = getattr(params, "__dataclass_fields__", {}).get(LIMIT)
    return field is EnvParams.__dataclass_fields__[LIMIT] and getattr(params, LIMIT) == 1


def _goes_on(env: Any, params: Any, is_older: bool) -> bool:
    """Whether its episodes are meant to outlast gymnax's limit of one step."""
    if getattr(env, "continuing", None):
        return True
    if is_older:  # it never counted on being cut, however late it ends itself
        task, key = Task(env, params, "mlp", heads=True), jax.random.key(0)
        with jax.core.eval_context():
            _, first = jax.jit(lambda: task.step(key, task.reset(key), task.any_action))()
        if not first.terminated:
            return True
    unlimited = dataclasses.replace(params, **{LIMIT: TRIAL_STEPS + 1})
    return bool(Task(env, unlimited, "mlp", heads=True).first_lengths().max() > 1)


def _with_todays_methods(env: Any, params: Any) -> Any:
    """A copy, if it needs any. A gymnax wrapper's are those of the environment inside it."""
    changes: dict[str, Any] = {}
    if inner := vars(env).get("_env"):
        if (current := _with_todays_methods(inner, params)) is not inner:
            changes["_env"] = current
    elif hasattr(env, "reset_env"):
        if _depth(env, "is_terminal") < _depth(env, "is_terminated"):
            changes["is_terminated"] = env.is_terminal
        state = jax.eval_shape(lambda: env.reset_env(jax.random.key(0), params)[1])
        if not hasattr(state, "time") and _cuts_by_time(env):
            changes["is_truncated"] = lambda state, params: False  # `Task` keeps the clock
    if not changes:
        return env
    copy = object.__new__(type(env))
    vars(copy).update(vars(env), **changes)
    return copy


def _cuts_by_time(env: Any) -> bool:
    from gymnax.environments.environment import Environment

    return getattr(type(env), "is_truncated", None) is Environment.is_truncated


def _depth(env: Any, method: str) -> int:
    """How far up its classes a method is defined."""
    classes = type(env).__mro__
    return next((at for at, kind in enumerate(classes) if method in vars(kind)), len(classes))
