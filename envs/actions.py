"""A policy's actions as an environment's own, and which of them an observation allows."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from envs.errors import SettingError
from envs.spaces import MASK, centre_and_radius, is_mask, whole_numbers

MOST_JOINT_ACTIONS = 4096


class Actions:
    """A Box, or whole numbers, whose combinations make one discrete choice."""

    def __init__(self, space: Any) -> None:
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
        # The number of logits, or of a Gaussian's means.
        self.size = math.prod(self.choices or space.shape)
        if len(self.choices) > 1 and self.size > MOST_JOINT_ACTIONS:
            cause = f"its actions have {self.size:,} combinations, past {MOST_JOINT_ACTIONS:,}"
            raise SettingError("env", cause)

    @property
    def range(self) -> tuple[Any, Any] | None:
        """A Box's centre and radius, each [size]."""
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
        numbers, parts = self._digits(jnp.asarray(action)), []
        for counts, starts in self._parts:
            own = jnp.stack([next(numbers) for _ in range(counts.size)], axis=-1)
            parts.append(own.reshape(jnp.shape(action) + counts.shape) + starts)
        return tuple(parts) if self._is_tuple else parts[0]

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
        is_joint = bool(choices) and shapes in ([choices], [(self.size,)])
        parts = None
        if len(choices) > 1:
            if shapes == [(n,) for n in choices]:
                parts = found
            elif shapes == [(sum(choices),)]:
                parts = jnp.split(mask, np.cumsum(choices)[:-1], axis=-1)
            elif shapes == [(len(choices), max(choices))]:
                parts = list(jnp.moveaxis(mask, -2, 0))
        described = f"its {MASK} of shape {' and '.join(map(str, shapes))}"
        if parts and is_joint:
            cause = "may mark the action's parts or their combinations; make it a tuple of masks"
            raise SettingError("env", f"{described} {cause}, or the actions one Discrete")
        if parts:
            indices = np.unravel_index(np.arange(self.size), choices)
            rows = (part[..., index] for part, index in zip(parts, indices, strict=True))
            return functools.reduce(jnp.logical_and, rows)
        if not choices or len(found) > 1 or math.prod(shapes[0]) != self.size:
            actions = choices or "that are continuous"
            raise SettingError("env", f"{described} does not fit actions {actions}")
        return mask.reshape(*batch, self.size)
