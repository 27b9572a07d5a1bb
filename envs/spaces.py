"""An environment's observations as a network's inputs, and a policy's actions as its own."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from envs.errors import SettingError

MASK = "action_mask"
NATURE_SIDE = 36  # the smallest image that the Nature CNN takes
MOST_JOINT_ACTIONS = 4096


class Entry(NamedTuple):
    """One array of an observation."""

    name: str
    shape: tuple[int, ...]
    categories: int | None  # of a Discrete space
    scale: Any

    @property
    def size(self) -> int:
        return math.prod(self.shape) * (self.categories or 1)

    @property
    def channels_first(self) -> bool:
        return len(self.shape) == 3 and self.shape[0] < self.shape[1] == self.shape[2]

    @property
    def image_shape(self) -> tuple[int, ...] | None:
        """Rows, columns and channels, if it can be read as an image."""
        if self.categories or len(self.shape) not in (2, 3):
            return None
        shape = (*self.shape[1:], self.shape[0]) if self.channels_first else (*self.shape, 1)[:3]
        return shape if min(shape[:2]) >= 3 else None

    def read(self, x: jax.Array, as_image: bool) -> jax.Array:
        batch = x.shape[: x.ndim - len(self.shape)]
        if self.categories:
            x = jax.nn.one_hot(x, self.categories)
        elif self.scale is not None:
            x = x * self.scale
        if as_image and self.channels_first:
            x = jnp.moveaxis(x, -3, -1)
        shape: Any = self.image_shape if as_image else (self.size,)
        return x.astype(jnp.result_type(float)).reshape(batch + shape)


class Observations:
    """Reads one array, or a dict or named tuple of them, for an MLP or a CNN."""

    def __init__(self, example: Any, space: Any, network: str) -> None:
        self.entries = [
            self._entry(path, leaf, space)
            for path, leaf in jax.tree.leaves_with_path(example)
            if _name(path) != MASK
        ]
        if not self.entries:
            raise SettingError("env", "its observation holds nothing to learn from")
        images = [entry for entry in self.entries if entry.image_shape]
        largest = max(images, key=lambda entry: entry.size, default=None)
        shape = largest and largest.image_shape
        is_large = bool(shape and min(shape[:2]) >= NATURE_SIDE)
        self.network = network if network != "auto" else "nature" if is_large else "mlp"
        self.image = None if self.network == "mlp" else largest
        others = sum(entry.size for entry in self.entries if entry is not self.image)
        self.shape: tuple[int, ...] = (others,)
        if self.network != "mlp":
            if not shape or (self.network == "nature" and not is_large):
                side = NATURE_SIDE if self.network == "nature" else 3
                found = ", ".join(str(entry.shape) for entry in self.entries)
                cause = f"{network} needs an image of {side}×{side} or more, not {found}"
                raise SettingError("network", cause)
            self.shape = (*shape[:2], shape[2] + others)

    def _entry(self, path: tuple, leaf: Any, space: Any) -> Entry:
        for key in path:
            parts = getattr(space, "spaces", {})
            named = parts if isinstance(parts, dict) else dict(enumerate(parts))
            space = named.get(getattr(key, "idx", _name((key,))))
        categories = int(space.n) if hasattr(space, "n") else None
        scale = None
        if leaf.dtype == jnp.uint8:  # to [0, 1], by the space's own bound
            scale = 1 / jnp.clip(jnp.max(jnp.asarray(getattr(space, "high", 255), float)), 1, 255)
        return Entry(_name(path) or "observation", leaf.shape, categories, scale)

    def _arrays(self, obs: Any) -> list[tuple[Entry, jax.Array]]:
        leaves = [x for path, x in jax.tree.leaves_with_path(obs) if _name(path) != MASK]
        return list(zip(self.entries, map(jnp.asarray, leaves), strict=True))

    def features(self, obs: Any) -> jax.Array:
        """Floats [..., *shape]. Beside an image, each other number is a channel of its own."""
        parts = []
        for entry, x in self._arrays(obs):
            x = entry.read(x, entry is self.image)
            if self.image and entry is not self.image:
                planes = (*x.shape[:-1], *self.shape[:2], entry.size)
                x = jnp.broadcast_to(x[..., None, None, :], planes)
            parts.append(x)
        return jnp.concatenate(parts, axis=-1)

    def strays(self, obs: Any) -> dict[str, jax.Array]:
        """For each Discrete entry, whether it lies outside its space."""
        return {
            f"{entry.name} leaves Discrete({n}), which runs from 0 to {n - 1}": (
                (x < 0) | (x >= n)
            ).any()
            for entry, x in self._arrays(obs)
            if (n := entry.categories)
        }


class Actions:
    """Discrete, Box, or a Tuple of Discrete, whose combinations make one discrete choice."""

    def __init__(self, space: Any) -> None:
        self.space = space
        parts = getattr(space, "spaces", None)
        self.choices: tuple[int, ...] = ()
        if hasattr(space, "n"):
            self.choices = (int(space.n),)
        elif isinstance(parts, tuple | list) and all(hasattr(part, "n") for part in parts):
            self.choices = tuple(int(part.n) for part in parts)
        elif not hasattr(space, "low"):
            allowed = "Discrete, Box or a Tuple of Discrete"
            raise SettingError("env", f"its actions are a {type(space).__name__}, not {allowed}")
        self.is_tuple = parts is not None
        # The number of logits, or of a Gaussian's means.
        self.size = math.prod(self.choices or space.shape)
        if self.is_tuple and self.size > MOST_JOINT_ACTIONS:
            cause = f"its actions have {self.size:,} combinations, past {MOST_JOINT_ACTIONS:,}"
            raise SettingError("env", cause)

    def applied(self, action: jax.Array) -> Any:
        """A policy's action as the environment takes it: shaped, clipped and of its type."""
        if self.choices:
            return tuple(jnp.unravel_index(action, self.choices)) if self.is_tuple else action
        space = self.space
        action = jnp.clip(action.reshape(space.shape), space.low, space.high)
        is_whole = jnp.issubdtype(space.dtype, jnp.integer)
        return jnp.round(action).astype(space.dtype) if is_whole else action

    def mask(self, obs: Any, batch: tuple[int, ...]) -> jax.Array | None:
        """Which actions are legal, [*batch, size], if the observation says."""
        found = [x for path, x in jax.tree.leaves_with_path(obs) if _name(path) == MASK]
        if not found:
            return None
        mask = jnp.asarray(found[0], bool)
        shape, count = mask.shape[len(batch) :], len(self.choices)
        if count > 1 and shape != self.choices and shape == (count, max(self.choices)):
            indices = jnp.unravel_index(jnp.arange(self.size), self.choices)
            rows = [mask[..., part, index] for part, index in enumerate(indices)]
            return functools.reduce(jnp.logical_and, rows)
        if not self.choices or math.prod(shape) != self.size:
            actions = self.choices or "that are continuous"
            raise SettingError("env", f"its {MASK} of shape {shape} does not fit actions {actions}")
        return mask.reshape(*batch, self.size)


def _name(path: tuple) -> str:
    return jax.tree_util.keystr(path[-1:], simple=True)
