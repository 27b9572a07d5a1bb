"""What only a critic may see: a `privileged_state`, any drawn parameters, and the clock."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from envs.reading.draws import drawn_values
from envs.reading.spaces import PRIVILEGED, Observations, is_privileged


class Seen(NamedTuple):
    """An observation for a file whose critic sees more."""

    public: Any
    privileged_state: jax.Array  # floats [size]


def public(obs: Any) -> Any:
    """What a policy may read."""
    if isinstance(obs, Seen):
        return obs.public
    return jax.tree.map_with_path(lambda path, x: None if is_privileged(path) else x, obs)


def has_privileged(obs: Any) -> bool:
    return any(is_privileged(path) for path, _ in jax.tree.leaves_with_path(obs))


class Privileged:
    """It adds `size` features to the last axis of a task's, or of their entry `group`.

    The clock has a hand for each of `periods`: the share of it that has passed.
    """

    def __init__(self, obs: Any, space: Any, env_state: Any, periods: list[int]) -> None:
        has_entry = has_privileged(obs)
        self._entry = Observations(obs, space, "mlp", is_privileged) if has_entry else None
        self.size = self._entry.shape[0] if self._entry else 0
        self.size += sum(x.size for x in drawn_values(env_state)) + len(periods)
        self._periods = periods
        self.group = PRIVILEGED

    def seen(self, obs: Any, env_state: Any, age: jax.Array) -> Seen:
        own = [self._entry.features(obs)] if self._entry else []
        drawn = [x.ravel() if x.ndim else x for x in drawn_values(env_state)]
        hands = [age % period / period for period in self._periods]
        return Seen(public(obs), jnp.hstack([*own, *drawn, *hands]).astype(float))

    def widened(self, shape: Any) -> Any:
        if isinstance(shape, dict):
            return shape | {self.group: self.widened(shape.get(self.group, (0,)))}
        return (*shape[:-1], shape[-1] + self.size)

    def beside(self, features: Any, obs: Any, batch: tuple[int, ...]) -> Any:
        """An observation that lacks them, as when a policy is played, has zeros."""
        if isinstance(features, dict):
            others = features.get(self.group, jnp.zeros((*batch, 0)))
            return features | {self.group: self.beside(others, obs, batch)}
        own = obs.privileged_state if isinstance(obs, Seen) else jnp.zeros((*batch, self.size))
        own = jnp.expand_dims(own, range(len(batch), features.ndim - 1))  # an image's planes
        own = jnp.broadcast_to(own, (*features.shape[:-1], self.size))
        return jnp.concatenate([features, own], -1)

    def hidden(self, features: Any) -> Any:
        if isinstance(features, dict):
            return features | {self.group: self.hidden(features[self.group])}
        kept = features[..., : -self.size]
        return jnp.concatenate([kept, jnp.zeros_like(features[..., -self.size :])], -1)
