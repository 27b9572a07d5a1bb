"""A policy's actions as an environment's own, and which of them an observation allows."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from envs.errors import SettingError
from envs.spaces import MASK, centre_and_radius, is_mask, whole_numbers

MOST_JOINT_ACTIONS = 4096


class Heads(NamedTuple):
    """Parts of an action that are chosen apart. Their logits are padded to [parts, most]."""

    allowed: np.ndarray


class Actions:
    """A Box, or whole numbers: with `heads` a choice for each, or else one of their combinations.

    A mask over the combinations, in the example `obs`, needs the one choice.
    """

    def __init__(self, space: Any, heads: bool = False, obs: Any = None) -> None:
        self.space, self._is_tuple = space, isinstance(getattr(space, "spaces", None), tuple | list)
        self._parts: list = list(map(whole_numbers, space.spaces if self._is_tuple else [space]))
        if None in self._parts:
            if not hasattr(space, "low"):
                allowed = "Box, Discrete, MultiDiscrete, MultiBinary or a Tuple of the last three"
                raise SettingError(
                    "env", f"its actions are a {type(space).__name__}, not {allowed}"
                )
            self._parts = []
        self.choices = tuple(int(n) for counts, _ in self._parts for n in counts.ravel())
        shapes = [x.shape for at, x in jax.tree.leaves_with_path(obs) if is_mask(at)]
        can_split = not shapes or self._marks_parts(shapes)
        self.has_heads = heads and len(self.choices) > 1 and can_split
        # The number of logits, or of a Gaussian's means.
        self.size = math.prod(self.choices or space.shape)
        if self.has_heads:
            self.size = len(self.choices) * max(self.choices)
        elif len(self.choices) > 1 and self.size > MOST_JOINT_ACTIONS:
            cause = f"its actions have {self.size:,} combinations, past {MOST_JOINT_ACTIONS:,}"
            raise SettingError("env", f"{cause}; ppo_gae.py has a head for each part")

    @property
    def range(self) -> Any:
        """A Box's centre and radius, each [size]. Or else the `Heads`, if there are any."""
        if self.has_heads:
            return Heads(np.arange(max(self.choices)) < np.array(self.choices)[:, None])
        if self.choices:
            return None
        centre, radius = centre_and_radius(self.space, self.space.shape)
        return centre.ravel(), radius.ravel()

    def applied(self, action: jax.Array) -> Any:
        """A policy's action as the environment takes it: shaped, clipped and of its type."""
        if not self.choices:
            space = self.space
            action = jnp.clip(action.reshape(space.shape), space.low, space.high)
            is_whole = jnp.issubdtype(space.dtype, jnp.integer)
            return jnp.round(action).astype(space.dtype) if is_whole else action
        action, parts = jnp.asarray(action), []
        each = (action[..., place] for place in range(len(self.choices)))
        numbers = each if self.has_heads else self._digits(action)
        for counts, starts in self._parts:
            own = jnp.stack([next(numbers) for _ in range(counts.size)], axis=-1)
            parts.append(own.reshape(own.shape[:-1] + counts.shape) + starts)
        return tuple(parts) if self._is_tuple else parts[0]

    def chosen(self, applied: Any) -> jax.Array:
        """The inverse of `applied`, for one action."""
        if not self.choices:
            return jnp.asarray(applied, float).reshape(self.size)
        pairs = zip(applied if self._is_tuple else [applied], self._parts, strict=True)
        parts = [jnp.ravel(jnp.round(jnp.asarray(x, float)) - own[1]) for x, own in pairs]
        digits = jnp.concatenate(parts)
        digits = digits.clip(0, np.array(self.choices) - 1).astype(jnp.int32)
        if self.has_heads:
            return digits
        return jnp.ravel_multi_index(tuple(digits), self.choices, "clip")

    def best(self, scores: jax.Array, mask: jax.Array | None) -> jax.Array:
        """The legal discrete action whose `scores` [size] are highest."""
        scores = scores if mask is None else jnp.where(mask, scores, -jnp.inf)
        if self.has_heads:
            scores = jnp.where(self.range.allowed, scores.reshape(len(self.choices), -1), -jnp.inf)
        return scores.argmax(-1).astype(jnp.int32)

    def _marks_parts(self, shapes: list[tuple]) -> bool:
        choices = self.choices
        layouts = [(n,) for n in choices], [(sum(choices),)], [(len(choices), max(choices or [0]))]
        return len(choices) > 1 and shapes in layouts

    def _digits(self, action: jax.Array) -> Iterator[jax.Array]:
        """`unravel_index` with no remainder, which jax2onnx cannot take of a batch."""
        for place in range(1, len(self.choices)):
            stride = jnp.asarray(math.prod(self.choices[place:]), action.dtype)
            yield (digit := jax.lax.div(action, stride))
            action -= digit * stride
        yield action

    def mask(self, obs: Any, batch: tuple[int, ...]) -> jax.Array | None:
        """Which actions are legal, [*batch, size], if the observation says."""
        found = [jnp.asarray(x, bool) for at, x in jax.tree.leaves_with_path(obs) if is_mask(at)]
        if not found:
            return None
        mask, shapes, choices = found[0], [x.shape[len(batch) :] for x in found], self.choices
        is_joint = bool(choices) and shapes in ([choices], [(math.prod(choices),)])
        parts = None
        if self._marks_parts(shapes):
            if len(shapes[0]) == 2:
                parts = [mask[..., place, :] for place in range(len(choices))]
            else:
                parts = jnp.split(jnp.concatenate(found, -1), np.cumsum(choices)[:-1], axis=-1)
        described = f"its {MASK} of shape {' and '.join(map(str, shapes))}"
        if parts and is_joint:
            cause = "may mark the action's parts or their combinations; make it a tuple of masks"
            raise SettingError("env", f"{described} {cause}, or the actions one Discrete")
        if parts and self.has_heads:
            places = np.arange(max(choices))  # the padding repeats each part's last entry
            pairs = zip(parts, choices, strict=True)
            return jnp.concatenate([x[..., places.clip(max=n - 1)] for x, n in pairs], axis=-1)
        if parts:
            indices = np.unravel_index(np.arange(self.size), choices)
            rows = (part[..., index] for part, index in zip(parts, indices, strict=True))
            return functools.reduce(jnp.logical_and, rows)
        if not choices or len(found) > 1 or math.prod(shapes[0]) != self.size:
            actions = choices or "that are continuous"
            raise SettingError("env", f"{described} does not fit actions {actions}")
        return mask.reshape(*batch, self.size)
