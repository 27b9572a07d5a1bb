"""An environment's observations as a network's inputs."""

import copy
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from envs.errors import SettingError

MASK = "action_mask"
PRIVILEGED = "privileged_state"
BOARD, PICTURE = "board", "picture"
NATURE_SIDE = 36  # the smallest image that the Nature CNN takes
UNBOUNDED = 1e9  # people write a large number where they mean no bound


def whole_numbers(space: Any) -> tuple[np.ndarray, np.ndarray] | None:
    """Of a Discrete, MultiDiscrete or MultiBinary: each number's count of values, and its first."""
    if hasattr(space, "nvec"):
        counts = np.asarray(space.nvec)
    elif hasattr(space, "n"):  # a MultiBinary's is its shape
        counts = np.full(space.shape, 2) if _is_multi_binary(space) else np.asarray(space.n)
    else:
        return None
    return counts, np.broadcast_to(getattr(space, "start", 0), counts.shape).astype(np.int32)


def centre_and_radius(box: Any, shape: tuple[int, ...]) -> tuple[Any, Any]:
    """With one bound, a radius of 1 beside it, or about zero if that is well inside."""
    xp: Any = jnp if isinstance(box.low, jax.Array) or isinstance(box.high, jax.Array) else np
    low, high = (xp.broadcast_to(xp.asarray(x, float), shape) for x in (box.low, box.high))
    low, high = xp.maximum(low, -UNBOUNDED), xp.minimum(high, UNBOUNDED)
    bounded = (low > -UNBOUNDED) & (high < UNBOUNDED)
    centre = xp.where(bounded, (low + high) / 2, xp.minimum(xp.maximum(low + 1, 0), high - 1))
    return centre, xp.where(bounded & (high > low), (high - low) / 2, 1)


def observation_space(env: Any, params: Any) -> Any:
    """With bounds that are numbers inside a trace too, so that it reads the same in and out."""
    if _is_traced(space := env.observation_space(params)):
        with jax.ensure_compile_time_eval():  # not always, since it would run any reset in there
            return env.observation_space(params)
    return space


def _is_traced(space: Any) -> bool:
    bounds = getattr(space, "low", 0), getattr(space, "high", 0)
    inner = map(_is_traced, parts_of(space).values())
    return any(isinstance(x, jax.core.Tracer) for x in bounds) or any(inner)


def parts_of(space: Any) -> dict:
    parts = getattr(space, "spaces", {})
    return dict(parts) if isinstance(parts, dict) else dict(enumerate(parts))


def hull(spaces: list) -> Any:
    """The least space that holds all of these, which differ only in their bounds."""
    first = spaces[0]
    if len(spaces) == 1 or first is None:
        return first
    if whole_numbers(first):
        return max(spaces, key=lambda space: np.max(whole_numbers(space)[0]))  # type: ignore[index]
    wide = copy.copy(first)
    if names := parts_of(first):
        parts = {name: hull([parts_of(space)[name] for space in spaces]) for name in names}
        wide.spaces = parts if isinstance(first.spaces, dict) else tuple(parts.values())
    elif hasattr(first, "low"):
        lows, highs = [space.low for space in spaces], [space.high for space in spaces]
        xp: Any = jnp if any(isinstance(x, jax.Array) for x in lows + highs) else np
        wide.low = functools.reduce(xp.minimum, lows)
        wide.high = functools.reduce(xp.maximum, highs)
    return wide


def is_mask(path: tuple) -> bool:
    return any(key_name(key) == MASK for key in path)


def is_privileged(path: tuple) -> bool:
    return any(key_name(key) == PRIVILEGED for key in path)


def _is_input(path: tuple) -> bool:
    return not (is_mask(path) or is_privileged(path))


def _is_multi_binary(space: Any) -> bool:
    return any(kind.__name__ == "MultiBinary" for kind in type(space).__mro__)


class Levels(NamedTuple):
    """The whole numbers that an entry can hold. It shows them multiplied by `unit`."""

    first: int
    count: int  # type: ignore[assignment]
    unit: float = 1

    def of(self, x: jax.Array) -> jax.Array:
        return x.astype(float) if self.unit == 1 else jnp.round(x / self.unit)


class Entry(NamedTuple):
    """One array of an observation."""

    name: str
    shape: tuple[int, ...]
    categories: int | None  # the most values of a whole number, which is one-hot
    scale: Any
    first: Any = None  # each whole number's least value, or what is taken from a real one
    counts: Any = None
    levels: Any = None  # `Levels`, if it holds whole numbers within known bounds
    is_fraction: bool = False  # its space runs from 0 to 1
    kind: str | None = None  # as the environment states it
    channels_first: bool | None = None  # of its last three axes; None until that is decided

    @property
    def size(self) -> int:
        return math.prod(self.shape) * (self.categories or 1)

    @property
    def named_shape(self) -> tuple[int, ...]:
        return (*self.shape, self.categories) if self.categories else self.shape or (1,)

    @property
    def sides(self) -> tuple[int, ...]:
        """Rows and columns, if it can be read as a board."""
        if len(self.shape) not in (2, 3, 4):
            return ()
        ends_in_channels = len(self.shape) > 2 and not self.channels_first
        sides = self.shape[-3:-1] if ends_in_channels else self.shape[-2:]
        return sides if min(sides) >= 3 else ()

    @property
    def image_shape(self) -> tuple[int, ...] | None:
        """Rows, columns and channels, if it can be read as an image. Frames become channels."""
        if self.categories or not self.sides:
            return None
        return *self.sides, math.prod(self.shape) // math.prod(self.sides)

    @property
    def described_sides(self) -> str:
        sides = "×".join(map(str, self.sides))
        if len(self.shape) == 2:
            return sides
        return f"{sides}, channels {'first' if self.channels_first else 'last'}"

    def read(self, x: jax.Array, as_image: bool) -> jax.Array:
        batch = x.shape[: x.ndim - len(self.shape)]
        if self.categories:
            x = jax.nn.one_hot(x - self.first, self.categories)
        elif self.scale is not None:
            x = (x if self.first is None else x - self.first) * self.scale
        if as_image and self.channels_first and len(self.shape) > 2:
            x = jnp.moveaxis(x, -3, -1)
        if as_image and len(self.shape) == 4:
            x = jnp.moveaxis(x, -4, -2)
        shape: Any = self.image_shape if as_image else (self.size,)
        return x.astype(jnp.result_type(float)).reshape(batch + shape)


class Observations:
    """Reads one array, or a dict or named tuple of them, for an MLP or a CNN.

    `settle` adds to the entries what is stated or guessed of them.
    """

    def __init__(
        self,
        example: Any,
        space: Any,
        network: str,
        reads: Callable = _is_input,
        settle: Callable[[list[Entry]], list[Entry]] = list,
    ) -> None:
        self._reads = reads
        leaves = [(path, leaf) for path, leaf in jax.tree.leaves_with_path(example) if reads(path)]
        if not leaves:
            raise SettingError("env", "its observation holds nothing to learn from")
        self.entries = settle([self._entry(path, leaf, space) for path, leaf in leaves])
        images = [x for x in self.entries if x.image_shape and x.kind in (None, BOARD, PICTURE)]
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
            space = parts_of(space).get(getattr(key, "idx", key_name(key)))
        name = jax.tree_util.keystr(path, simple=True, separator=".") or "observation"
        entry = Entry(name, leaf.shape, None, None, levels=_levels(space, leaf.dtype))
        if (whole := whole_numbers(space)) and not _is_multi_binary(space):
            counts, first = whole
            return entry._replace(categories=int(counts.max()), first=first, counts=counts)
        if leaf.dtype == jnp.uint8:  # to [0, 1], by the space's own bound
            xp: Any = jnp if _is_traced(space) else np
            high = xp.max(xp.asarray(getattr(space, "high", 255), float))
            return entry._replace(scale=1 / xp.clip(high, 1, 255))
        if _may_leave_out_zero(space, leaf.shape):  # such a feature goes to [−1, 1]
            centre, radius = centre_and_radius(space, leaf.shape)
            is_far = (space.low > 0) | (space.high < 0)
            return entry._replace(scale=radius ** (-1.0 * is_far), first=centre * is_far)
        return entry._replace(is_fraction=_bounds(space) == (0, 1))

    def arrays(self, obs: Any) -> list[tuple[Entry, jax.Array]]:
        leaves = [x for path, x in jax.tree.leaves_with_path(obs) if self._reads(path)]
        return list(zip(self.entries, map(jnp.asarray, leaves), strict=True))

    def batch_shape(self, obs: Any) -> tuple[int, ...]:
        entry, x = self.arrays(obs)[0]
        return x.shape[: x.ndim - len(entry.shape)]

    def features(self, obs: Any) -> jax.Array:
        """Floats [..., *shape]. Beside an image, each other number is a channel of its own."""
        parts = []
        for entry, x in self.arrays(obs):
            x = entry.read(x, entry is self.image)
            if self.image and entry is not self.image:
                planes = (*x.shape[:-1], *self.shape[:2], entry.size)
                x = jnp.broadcast_to(x[..., None, None, :], planes)
            parts.append(x)
        return jnp.concatenate(parts, axis=-1)

    def named(self, obs: Any) -> dict[str, jax.Array]:
        """Each entry as floats of its own shape. A one-hot has one more axis, as has a scalar."""
        features = {}
        for entry, x in self.arrays(obs):
            flat = entry.read(x, as_image=False)
            features[entry.name] = flat.reshape(*flat.shape[:-1], *entry.named_shape)
        return features

    def strays(self, obs: Any) -> dict[str, jax.Array]:
        """For each Discrete entry, whether it lies outside its space."""
        found = {}
        for entry, x in self.arrays(obs):
            if entry.categories:
                first, last = entry.first, entry.first + entry.counts - 1
                cause = f"leaves Discrete({entry.counts}), which runs from {first} to {last}"
                found[f"{entry.name} {cause}"] = ((x < first) | (x > last)).any()
        return found


def _bounds(space: Any) -> tuple[float, float] | None:
    """A Box's least and greatest values, if they are known before a run."""
    if _is_traced(space):
        return None
    low, high = getattr(space, "low", -np.inf), getattr(space, "high", np.inf)
    least, greatest = np.min(np.asarray(low, float)), np.max(np.asarray(high, float))
    return (least, greatest) if least > -UNBOUNDED and greatest < UNBOUNDED else None


def _levels(space: Any, dtype: Any) -> Levels | None:
    if isinstance(getattr(space, "levels", None), Levels):  # an adapter says so
        return space.levels
    if whole := whole_numbers(space):
        counts, first = whole
        return Levels(int(first.min()), int((first + counts).max() - first.min()))
    if dtype == jnp.bool:
        return Levels(0, 2)
    if jnp.issubdtype(dtype, jnp.integer) and (bounds := _bounds(space)):
        return Levels(int(bounds[0]), int(bounds[1] - bounds[0]) + 1)
    return None


def _may_leave_out_zero(space: Any, shape: tuple[int, ...]) -> bool:
    low, high = getattr(space, "low", 0), getattr(space, "high", 0)
    if not {jnp.shape(low), jnp.shape(high)} <= {(), shape}:
        return False
    return _is_traced(space) or bool(np.max(np.asarray(low)) > 0 or np.min(np.asarray(high)) < 0)


def key_name(key: Any) -> str:
    return jax.tree_util.keystr((key,), simple=True)
