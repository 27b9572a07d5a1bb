"""Trying draws out, so that a parameter that cannot vary inside one program is refused by name."""

import itertools
from typing import Any

import jax
import numpy as np

from envs.errors import SettingError, located
from envs.reading import fields
from envs.reading.actions import leaves_of
from envs.reading.draws import Draw, Randomised
from envs.reading.spaces import observation_space, parts_of, whole_numbers
from envs.reading.task import Task


def randomised(env: Any, params: Any, texts: dict[str, str]) -> Randomised:
    """`texts` has each drawn parameter's `Draw`."""
    continuing = Task(env, params, "mlp", heads=True).continuing
    draws: dict[str, Draw] = {}
    ends: dict[str, list] = {}
    for name, text in texts.items():
        try:
            draws[name] = Draw.parse(text)
            ends[name] = _ends_that_matter(env, params, name, draws[name])
            corners = [dict(zip(ends, x, strict=True)) for x in itertools.product(*ends.values())]
            own = Randomised(env, dict(draws), params, corners, continuing)
            _try_a_step(own, params, name)
        except (TypeError, ValueError, IndexError) as error:
            cause = str(error) if type(error) is ValueError else located(error)
            cause = getattr(error, "cause", cause)
            field = f"env_params.{name}"
            raise SettingError(field, f"cannot be drawn from {text}: {cause}") from error
    return own


def _ends_that_matter(env: Any, params: Any, name: str, draw: Draw) -> list:
    """Both of a draw's ends if they give different spaces, or else one."""
    if name == fields.LIMIT:
        raise ValueError("the time limit is the same for all episodes")
    kind = fields.element(fields.kind(params, name))
    ends = [kind(max(draw.values)), kind(min(draw.values))]
    high, low = (fields.replaced(params, {name: x}) for x in ends)
    with jax.core.eval_context():  # it may be asked inside a trace
        if _choices(env, high) != _choices(env, low):
            raise ValueError("it changes the number of actions")
        if _shapes(env, high) != _shapes(env, low):
            raise ValueError("it sets the shape of an array, which all episodes must share")
        spaces = [[env.action_space(x), observation_space(env, x)] for x in (high, low)]
        return ends[:1] if _bounds(spaces[0]) == _bounds(spaces[1]) else ends


def _choices(env: Any, params: Any) -> list:
    parts = leaves_of(env.action_space(params)).values()
    return [fields.plain(whole_numbers(part) or part.shape) for part in parts]


def _shapes(env: Any, params: Any) -> list:
    first = jax.eval_shape(lambda: env.reset(jax.random.key(0), params))
    return [x.shape for x in jax.tree.leaves(first)]


def _bounds(spaces: Any) -> list:
    found = []
    for space in spaces:
        own = whole_numbers(space) or [getattr(space, end, 0) for end in ("low", "high")]
        found += [*(np.asarray(x).tolist() for x in own), *_bounds(parts_of(space).values())]
    return found


def _try_a_step(env: Randomised, params: Any, name: str) -> None:
    try:
        task = Task(env, params, "mlp", heads=True)
        jax.eval_shape(lambda: _first_step(task, jax.random.key(0)))
    except (TypeError, ValueError) as error:
        if not getattr(fields.declaration(params, name), "metadata", {}).get("pytree_node", True):
            cause = "it is declared with pytree_node=False, as one that sets a shape is"
            raise ValueError(cause) from error
        raise


def _first_step(task: Task, key: jax.Array) -> Any:
    return task.step(key, task.reset(key), task.any_action)
