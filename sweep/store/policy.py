"""A trained policy, and the one rule that scores it on whole episodes."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from common import Episode, Task, where
from envs.task import NO_TIME_LIMIT
from sweep.messages import UsageError
from sweep.store.contract import Algorithm

ENDLESS_STEPS = 10_000  # the cap on an episode that has no time limit
EPISODES_AT_ONCE = 128


class Rollout(NamedTuple):
    episode: Episode
    carry: Any
    steps: jax.Array
    score: jax.Array
    ended: jax.Array
    key: jax.Array


@dataclasses.dataclass(frozen=True, eq=False)
class Policy:
    """One trained run. Call it as `policy(obs, key)`; it composes with `jit` and `vmap`.

    Its actions are as training applied them: shaped, and clipped to their space.
    """

    config: Any
    state: Any
    algorithm: Algorithm
    task: Task

    def __call__(self, obs: Any, key: jax.Array) -> Any:
        if self._carry_shapes is not None:
            raise UsageError("this policy has memory: call policy.step(carry, obs, key) instead")
        return self.step(None, obs, key)[1]

    def step(self, carry: Any, obs: Any, key: jax.Array, greedy: bool = False) -> tuple[Any, Any]:
        """The next carry and an action. An episode's first carry is `first_carry()`."""
        carry, action = self._choose(self.state, carry, obs, key, greedy=greedy)
        return carry, self.task.actions.applied(action)

    def first_carry(self) -> Any:
        return jax.tree.map(jnp.zeros_like, self._carry_shapes)

    @functools.cached_property
    def _choose(self) -> Any:
        choose = functools.partial(self.algorithm.choose, self.config)
        return jax.jit(choose, static_argnames="greedy")

    @functools.cached_property
    def _carry_shapes(self) -> Any:
        def carry(key: jax.Array) -> Any:
            return self._choose(self.state, None, self.task.reset(key).obs, key)[0]

        return jax.eval_shape(carry, jax.random.key(0))

    @property
    def step_cap(self) -> int:
        """Where an episode is cut, unless its user says otherwise."""
        is_endless = self.task.continuing or self.task.time_limit >= NO_TIME_LIMIT
        return ENDLESS_STEPS if is_endless else self.task.time_limit

    def start(self, key: jax.Array) -> Rollout:
        reset_key, key = jax.random.split(key)
        blank = jnp.int32(0), jnp.zeros(()), jnp.bool(False)
        return Rollout(self.task.reset(reset_key), self.first_carry(), *blank, key)

    def advance(self, rollout: Rollout, greedy: bool) -> Rollout:
        key, action_key, env_key = jax.random.split(rollout.key, 3)
        seen = rollout.carry, rollout.episode.obs
        carry, action = self._choose(self.state, *seen, action_key, greedy=greedy)
        episode, step = self.task.step(env_key, rollout.episode, action)
        return Rollout(episode, carry, rollout.steps + 1, step.score, step.done, key)

    def play(self, key: jax.Array, episodes: int, cap: int | None, greedy: bool) -> tuple:
        """Each episode's score, its length, and whether `cap` cut it short.

        The score is the return, or on a continuing task the reward a step.
        """
        cap = cap or self.step_cap

        def is_running(rollout: Rollout) -> jax.Array:
            return ~rollout.ended & (rollout.steps < cap)

        @jax.vmap
        def step(rollout: Rollout) -> Rollout:
            return where(is_running(rollout), self.advance(rollout, greedy), rollout)

        def one_batch(indices: jax.Array) -> tuple:
            first = jax.vmap(lambda index: self.start(jax.random.fold_in(key, index)))(indices)
            last = jax.lax.while_loop(lambda rollouts: is_running(rollouts).any(), step, first)
            score = last.score / last.steps if self.task.continuing else last.score
            return score, last.steps, ~last.ended & (not self.task.continuing)

        # Whole batches, since a remainder would be compiled a second time.
        batch = min(episodes, EPISODES_AT_ONCE)
        indices = jnp.arange(episodes + -episodes % batch).reshape(-1, batch)
        outcomes = jax.lax.map(one_batch, indices)
        return tuple(x.ravel()[:episodes] for x in outcomes)
