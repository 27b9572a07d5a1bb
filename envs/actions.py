"""A policy's actions as an environment's own, and which of them an observation allows."""

import functools
import math
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from envs.errors import SettingError
from envs.spaces import MASK, centre_and_radius, is_mask, parts_of, whole_numbers

MOST_JOINT_ACTIONS = 4096


class Heads(NamedTuple):
    """Parts of an action that are chosen apart. Their logits are padded to [parts, most]."""

    allowed: np.ndarray


class MixedSpan(NamedTuple):
    """A policy's outputs are so many logits, and then a Gaussian's means."""

    logits: int
    heads: Heads | None
    box: Any


def actions_of(space: Any, heads: bool, obs: Any) -> Any:
    """`Actions`, or `MixedActions` if some parts are whole numbers and some are real."""
    if len({hasattr(part, "low") for part in jax.tree.leaves(as_tree(space))}) == 1:
        return Actions(space, heads, obs)
    if not heads:
        cause = "its actions are partly discrete and partly continuous"
        raise SettingError("env", f"{cause}; use ppo.py, ppo_gae.py, ppo_twins.py or ppo_gru.py")
    return MixedActions(space, obs)


def as_tree(space: Any) -> Any:
    """A Dict as a dict of its parts, and a Tuple as a tuple."""
    if not (parts := parts_of(space)):
        if not (hasattr(space, "low") or whole_numbers(space)):
            allowed = "Box, Discrete, MultiDiscrete, MultiBinary, or a Dict or Tuple of those"
            raise SettingError("env", f"its actions are a {type(space).__name__}, not {allowed}")
        return space
    trees = {name: as_tree(part) for name, part in parts.items()}
    return trees if isinstance(space.spaces, dict) else tuple(trees.values())


class Actions:
    """Boxes, or whole numbers: with `heads` a choice for each, or else one of their combinations.

    A mask over the combinations, in the example `obs`, needs the one choice.
    """

    def __init__(self, space: Any, heads: bool = False, obs: Any = None) -> None:
        self.space = space
        leaves = jax.tree.leaves(tree := as_tree(space))
        self._layout: Any = jax.tree.structure(tree)
        self._boxes = [leaf for leaf in leaves if hasattr(leaf, "low")]
        self._parts: list = [] if self._boxes else list(map(whole_numbers, leaves))
        self.choices = tuple(int(n) for counts, _ in self._parts for n in counts.ravel())
        shapes = [x.shape for at, x in jax.tree.leaves_with_path(obs) if is_mask(at)]
        can_split = not shapes or self._marks_parts(shapes)
        self.has_heads = heads and len(self.choices) > 1 and can_split
        self.means = sum(math.prod(box.shape) for box in self._boxes)  # of a Gaussian
        self.size = self.means or math.prod(self.choices)  # of a policy's outputs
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
        each = [centre_and_radius(box, box.shape) for box in self._boxes]
        return _end_to_end([x for x, _ in each]), _end_to_end([x for _, x in each])

    def span(self, half_ranges: bool) -> Any:
        """`range`. Without `half_ranges`, a Gaussian is in the action's own units."""
        return self.range if self.choices or half_ranges else None

    @property
    def first(self) -> jax.Array:
        """An action of the right shape and type."""
        if self.has_heads:
            return jnp.zeros(len(self.choices), jnp.int32)
        return jnp.int32(0) if self.choices else jnp.zeros(self.size)

    def uniform(self, draws: jax.Array, mask: jax.Array | None) -> jax.Array:
        """A legal action, from `draws` [size] that are uniform on [−1, 1]."""
        if self.choices:
            return self.best(draws, mask)
        centre, radius = self.range
        return centre + radius * draws

    def clipped(self, action: jax.Array) -> jax.Array:
        """Continuous actions [..., size], within their bounds."""
        low = _end_to_end([jnp.broadcast_to(box.low, box.shape) for box in self._boxes])
        high = _end_to_end([jnp.broadcast_to(box.high, box.shape) for box in self._boxes])
        return jnp.clip(action, low, high)

    def applied(self, action: jax.Array) -> Any:
        """A policy's action as the environment takes it: shaped, clipped and of its type."""
        if not self.choices:
            ends = np.cumsum([math.prod(box.shape) for box in self._boxes])
            pieces = jnp.split(action, ends[:-1]) if len(ends) > 1 else [action]
            return self._layout.unflatten(map(_in_box, self._boxes, pieces))
        action, parts = jnp.asarray(action), []
        each = (action[..., place] for place in range(len(self.choices)))
        numbers = each if self.has_heads else self._digits(action)
        for counts, starts in self._parts:
            own = jnp.stack([next(numbers) for _ in range(counts.size)], axis=-1)
            parts.append(own.reshape(own.shape[:-1] + counts.shape) + starts)
        return self._layout.unflatten(parts)

    def chosen(self, applied: Any) -> jax.Array:
        """The inverse of `applied`, for one action."""
        given = _parts_given(self._layout, applied)
        if not self.choices:
            return _end_to_end([jnp.asarray(x, float) for x in given]).reshape(self.size)
        pairs = zip(given, self._parts, strict=True)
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


class MixedActions:
    """A policy's action is one vector of floats: its choices, and then its real numbers."""

    choices: tuple[int, ...] = ()  # so that no set's items are picked
    has_heads = False

    def __init__(self, space: Any, obs: Any) -> None:
        self.space = space
        leaves = jax.tree.leaves(tree := as_tree(space))
        self._layout: Any = jax.tree.structure(tree)
        self._is_box = [hasattr(leaf, "low") for leaf in leaves]
        whole, real = self._by_kind(leaves)
        self._whole = Actions(SimpleNamespace(spaces=whole), heads=True, obs=obs)
        self._real = Actions(SimpleNamespace(spaces=real))
        self.means = self._real.means
        self.size = self._whole.size + self.means

    @property
    def range(self) -> MixedSpan:
        return self.span(half_ranges=True)

    def span(self, half_ranges: bool) -> MixedSpan:
        return MixedSpan(self._whole.size, self._whole.range, self._real.span(half_ranges))

    @property
    def first(self) -> jax.Array:
        return jnp.append(self._whole.first, self._real.first)

    def uniform(self, draws: jax.Array, mask: jax.Array | None) -> jax.Array:
        whole, real = jnp.split(draws, [self._whole.size])
        return jnp.append(self._whole.uniform(whole, mask), self._real.uniform(real, None))

    def applied(self, action: jax.Array) -> Any:
        choice = action[: -self.means].astype(jnp.int32).reshape(self._whole.first.shape)
        whole = iter(self._whole.applied(choice))
        real = iter(self._real.applied(action[-self.means :]))
        return self._layout.unflatten(next(real if is_box else whole) for is_box in self._is_box)

    def chosen(self, applied: Any) -> jax.Array:
        whole, real = self._by_kind(_parts_given(self._layout, applied))
        return jnp.append(self._whole.chosen(whole), self._real.chosen(real))

    def mask(self, obs: Any, batch: tuple[int, ...]) -> jax.Array | None:
        """Of the choices alone."""
        return self._whole.mask(obs, batch)

    def _by_kind(self, parts: list) -> tuple[tuple, tuple]:
        pairs = list(zip(parts, self._is_box, strict=True))
        whole = tuple(part for part, is_box in pairs if not is_box)
        return whole, tuple(part for part, is_box in pairs if is_box)


def _in_box(box: Any, action: jax.Array) -> jax.Array:
    action = jnp.clip(action.reshape(box.shape), box.low, box.high)
    is_whole = jnp.issubdtype(box.dtype, jnp.integer)
    return jnp.round(action).astype(box.dtype) if is_whole else action


def _end_to_end(arrays: list) -> Any:
    return arrays[0].ravel() if len(arrays) == 1 else jnp.concatenate([x.ravel() for x in arrays])


def _parts_given(layout: Any, applied: Any) -> list:
    """A rule may give a list for a Tuple, and a space's own sample is an ordered dict."""
    if layout.num_nodes > 1:
        applied = dict(applied) if isinstance(applied, dict) else tuple(applied)
    return layout.flatten_up_to(applied)
