"""Trying an environment out, so that a mistake in it is named before anything trains."""

from typing import Any

import jax

from envs.errors import SettingError, located
from envs.reading.task import Task

TRIAL_STEPS = 256


def own_scores(task: Task) -> list[str]:
    """The names of its own scores, from a trace of one step."""

    def one_step() -> Any:
        key = jax.random.key(0)
        episode = task.reset(key)
        task.mask(episode.obs)
        step = task.step(key, episode, task.any_action)[1]
        return (step.scores or {}) | (step.rates or {})

    try:
        return list(jax.eval_shape(one_step))
    except SettingError:
        raise
    except Exception as error:
        raise SettingError("env", f"it cannot step: {located(error)}") from error


def _heads(task: Task) -> int:
    return task.any_action.size - task.actions.means


def try_out(task: Task) -> None:
    """Act at random, to see that its observations can be acted on."""
    obs = jax.eval_shape(lambda: task.reset(jax.random.key(0))).obs
    if jax.eval_shape(task.mask, obs) is None and not jax.eval_shape(task.strays, obs):
        return

    def step(episode: Any, key: jax.Array) -> tuple[Any, Any]:
        faults = task.strays(episode.obs)
        if (mask := task.mask(episode.obs)) is not None:
            parts = mask.reshape(_heads(task), -1)
            faults["action_mask allows no action in some state; allow one there"] = ~parts.any(-1)
        return task.step(key, episode, task.random_action(key, episode.obs))[0], faults

    @jax.jit
    def trial(key: jax.Array) -> dict[str, jax.Array]:
        return jax.lax.scan(step, task.reset(key), jax.random.split(key, TRIAL_STEPS))[1]

    for cause, strayed in jax.device_get(trial(jax.random.key(0))).items():
        if strayed.any():
            raise SettingError("env", f"its {cause}")
