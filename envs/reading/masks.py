"""Which actions an observation allows."""

import functools
import itertools
import math
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from envs.errors import SettingError
from envs.reading.spaces import MASK, is_mask, key_name, parts_of


class Masks(NamedTuple):
    """Reads masks by the names of an action's parts, or else in the order that it declares them."""

    space: Any
    each: list[tuple[tuple, int]]  # for each choice, the path to its part and its count of values

    def can_split(self, obs: Any) -> bool:
        """Whether each choice can be made apart from the others."""
        found = self._by_part(obs)
        shapes = [np.shape(x) for x in found.get((), [])]
        return not shapes or len(found) > 1 or _marks_each(shapes, self._choices(()))

    def read(self, obs: Any, batch: tuple[int, ...], has_heads: bool) -> jax.Array | None:
        """[*batch, outputs]: for each head, padded to the largest, or for each combination."""
        found = {at: [jnp.asarray(x, bool) for x in own] for at, own in self._by_part(obs).items()}
        if not found:
            return None
        choices = self._choices(())
        if [*found] == [()] and _is_joint(_shapes(found[()], batch), choices):
            if _marks_each(shapes := _shapes(found[()], batch), choices):
                cause = "may mark the action's parts or their combinations"
                remedy = "make it a tuple of masks, or the actions one Discrete"
                raise SettingError("env", f"{_described(shapes)} {cause}; {remedy}")
            return found[()][0].reshape(*batch, math.prod(choices))

        legal = [jnp.ones((*batch, n), bool) for n in choices]
        for at, arrays in found.items():
            places = [place for place, (path, _) in enumerate(self.each) if path[: len(at)] == at]
            for place, x in zip(places, self._for_each_choice(at, arrays, batch), strict=True):
                legal[place] = x
        if has_heads:
            padded = np.arange(max(choices))  # the padding repeats each choice's last entry
            return jnp.concatenate([x[..., padded.clip(max=x.shape[-1] - 1)] for x in legal], -1)
        indices = np.unravel_index(np.arange(math.prod(choices)), choices)
        rows = (x[..., index] for x, index in zip(legal, indices, strict=True))
        return functools.reduce(jnp.logical_and, rows)

    def _choices(self, at: tuple) -> tuple[int, ...]:
        return tuple(n for path, n in self.each if path[: len(at)] == at)

    def _for_each_choice(self, at: tuple, arrays: list, batch: tuple[int, ...]) -> list[jax.Array]:
        choices, shapes = self._choices(at), _shapes(arrays, batch)
        if len(choices) == 1 and _is_joint(shapes, choices):
            return [arrays[0].reshape(*batch, *choices)]
        if not _marks_each(shapes, choices):
            part = f" in {'.'.join(map(str, at))}" if at else ""
            actions = f"actions {choices or 'that are continuous'}{part}"
            raise SettingError("env", f"{_described(shapes)} does not fit {actions}")
        if len(shapes[0]) == 2:
            return [arrays[0][..., place, :n] for place, n in enumerate(choices)]
        return jnp.split(jnp.concatenate(arrays, -1), np.cumsum(choices)[:-1], axis=-1)

    def _by_part(self, obs: Any) -> dict[tuple, list]:
        """The masks under each part that their keys name. If none does, all are the whole's."""
        masks = {path: x for path, x in jax.tree.leaves_with_path(obs) if is_mask(path)}
        followed = {path: self._follow(path) for path in masks}
        is_named = any(isinstance(step, str) for at, _ in followed.values() for step in at)
        found: dict[tuple, list] = {}
        strange: dict[tuple, set] = {}
        for path, (at, unknown) in followed.items():
            found.setdefault(at if is_named else (), []).append(masks[path])
            strange.setdefault(at if is_named else (), set()).add(unknown)
        for at, keys in strange.items():
            # JAX sorts a dict, so keys that name no part cannot stand for the parts' order.
            if len(keys) > 1 or (is_named and not at):
                names = ", ".join(sorted({*itertools.chain(*keys)} - {MASK}))
                remedy = "name them as a Dict of actions does, or make it a tuple of masks"
                raise SettingError("env", f"its {MASK}'s keys {names} name no action; {remedy}")
        return found

    def _follow(self, path: tuple) -> tuple[tuple, tuple]:
        """The part of the action that a mask's keys lead to, and the dict keys that name none."""
        space, at, unknown = self.space, [], []
        for key in path:
            step = getattr(key, "idx", getattr(key, "key", key_name(key)))
            if step in (parts := parts_of(space)):
                space = parts[step]
                at.append(step)
            elif isinstance(key, jax.tree_util.DictKey):
                unknown.append(key_name(key))
        return tuple(at), tuple(unknown)


def _shapes(arrays: list, batch: tuple[int, ...]) -> list[tuple]:
    return [x.shape[len(batch) :] for x in arrays]


def _described(shapes: list[tuple]) -> str:
    return f"its {MASK} of shape {' and '.join(map(str, shapes))}"


def _marks_each(shapes: list[tuple], choices: tuple[int, ...]) -> bool:
    """Whether they are a mask for each choice, or those end to end, or those as rows."""
    if len(choices) < 2:
        return False
    return shapes in ([(n,) for n in choices], [(sum(choices),)], [(len(choices), max(choices))])


def _is_joint(shapes: list[tuple], choices: tuple[int, ...]) -> bool:
    """Whether it is one mask of the combinations, whose axes may be merged or split."""
    if not choices or len(shapes) > 1 or math.prod(shapes[0]) != math.prod(choices):
        return False
    ours, theirs = ({1, *itertools.accumulate(x, operator.mul)} for x in (choices, shapes[0]))
    return ours <= theirs or theirs <= ours
