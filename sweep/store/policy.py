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
    scores: dict[str, jax.Array]  # the environment's own, as they stand


class Outcomes(NamedTuple):
    """Of some episodes. On a continuing task, the score is the reward a step."""

    score: Any
    length: Any
    is_cut: Any
    scores: dict[str, Any]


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

    def public(self, obs: Any) -> Any:
        """Without what only a critic may see. A run folder's older `Task` hid nothing."""
        return self.task.public(obs) if hasattr(self.task, "public") else obs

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
        episode = self.task.reset(reset_key)
        step = jax.eval_shape(self.task.step, key, episode, self.task.any_action)[1]
        scores = dict.fromkeys([*_own(step, "scores"), *_own(step, "rates")], jnp.zeros(()))
        blank = jnp.int32(0), jnp.zeros(()), jnp.bool(False)
        return Rollout(episode, self.first_carry(), *blank, key, scores)

    def advance(self, rollout: Rollout, greedy: bool) -> Rollout:
        key, action_key, env_key = jax.random.split(rollout.key, 3)
        seen = rollout.carry, self.public(rollout.episode.obs)
        carry, action = self._choose(self.state, *seen, action_key, greedy=greedy)
        episode, step = self.task.step(env_key, rollout.episode, action)
        steps, scores = rollout.steps + 1, _own(step, "scores")
        for name, rate in _own(step, "rates").items():
            scores[name] = rollout.scores[name] + (rate - rollout.scores[name]) / steps
        return Rollout(episode, carry, steps, step.score, step.done, key, scores)

    def play(self, key: jax.Array, episodes: int, cap: int | None, greedy: bool) -> Outcomes:
        """So many episodes, each of which is cut short at `cap` steps."""
        cap = cap or self.step_cap

        def is_running(rollout: Rollout) -> jax.Array:
            return ~rollout.ended & (rollout.steps < cap)

        @jax.vmap
        def step(rollout: Rollout) -> Rollout:
            return where(is_running(rollout), self.advance(rollout, greedy), rollout)

        def one_batch(indices: jax.Array) -> Outcomes:
            first = jax.vmap(lambda index: self.start(jax.random.fold_in(key, index)))(indices)
            last = jax.lax.while_loop(lambda rollouts: is_running(rollouts).any(), step, first)
            score = last.score / last.steps if self.task.continuing else last.score
            is_cut = ~last.ended & (not self.task.continuing)
            return Outcomes(score, last.steps, is_cut, last.scores)

        # Whole batches, since a remainder would be compiled a second time.
        batch = min(episodes, EPISODES_AT_ONCE)
        indices = jnp.arange(episodes + -episodes % batch).reshape(-1, batch)
        outcomes = jax.lax.map(one_batch, indices)
        return jax.tree.map(lambda x: x.ravel()[:episodes], outcomes)


def _own(step: Any, field: str) -> dict[str, Any]:
    """A run folder's older `Step` may lack the field."""
    return dict(getattr(step, field, None) or {})
