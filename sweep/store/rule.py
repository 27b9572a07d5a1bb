"""A rule, which is a policy that does not learn, as the parts of an algorithm."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import jax

import common
import envs
from envs.reading.privileged import public
from envs.reading.spaces import PRIVILEGED
from sweep.messages import UsageError


def as_algorithm(rule: Callable, library: Any = common, registry: Any = envs) -> dict[str, Any]:
    """The parts for `rule(obs, key, ...)`, whose other parameters are settings.

    `library` and `registry` may be a run folder's copies of `common` and `envs`.
    """
    defaults = {x.name: x.default for x in [*inspect.signature(rule).parameters.values()][2:]}
    if lacking := [name for name, x in defaults.items() if x is inspect.Parameter.empty]:
        raise library.SettingError(lacking[0], "a rule's parameter needs a default")
    settings = {"env": "CartPole-v1", "total_steps": 100_000} | defaults
    fields = [(name, type(x), library.setting(x, "")) for name, x in settings.items()]

    def make_task(config: Any) -> common.Task:
        return library.Task(*registry.make(config.env, **config.env_params), "mlp", heads=True)

    def act(config: Any, state: Any, obs: Any, key: jax.Array) -> jax.Array:
        task = make_task(config)
        try:
            action = rule(_visible(public(obs)), key, **{x: getattr(config, x) for x in defaults})
        except KeyError as error:
            if error.args != (PRIVILEGED,):
                raise
            raise UsageError(f"the rule reads {PRIVILEGED}, which only a critic may see") from None
        if action is not None:
            return task.actions.chosen(action)
        draws = jax.random.uniform(key, (task.action_size,), minval=-1)
        if hasattr(task.actions, "uniform"):
            return task.actions.uniform(draws, task.mask(obs))
        if task.discrete:  # a run folder's older library
            return task.actions.best(draws, task.mask(obs))
        return task.actions.range[0] + task.actions.range[1] * draws

    def update(config: Any, state: tuple) -> tuple[tuple, common.Metrics]:
        episode, key = state
        key, action_key, env_key = jax.random.split(key, 3)
        action = act(config, state, episode.obs, action_key)
        episode, step = make_task(config).step(env_key, episode, action)
        return (episode, key), library.episode_metrics(step)

    def init(config: Any, key: jax.Array) -> tuple:
        return make_task(config).reset(key), jax.random.fold_in(key, 1)

    kind = dataclasses.make_dataclass(
        "Config", fields, bases=(library.BaseConfig,), frozen=True, kw_only=True
    )
    return {"Config": kind, "init": init, "update": update, "act": act, "make_task": make_task}


def _visible(obs: Any) -> Any:
    """Without the hidden entry's name. Its value is None, and a rule could return that."""
    if not isinstance(obs, dict):
        return obs
    return {name: _visible(part) for name, part in obs.items() if name != PRIVILEGED}
