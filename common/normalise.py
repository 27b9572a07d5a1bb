"""Running normalisation of observations and rewards, with the constants of OpenAI Baselines."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from common.task import Step

CLIP = 10.0
EPSILON = 1e-8


class Moments(NamedTuple):
    """The mean and variance of everything seen so far."""

    mean: jax.Array
    variance: jax.Array
    seen: jax.Array

    @classmethod
    def start(cls, shape: tuple[int, ...]) -> Self:
        return cls(jnp.zeros(shape), jnp.ones(shape), jnp.full((), 1e-4, float))

    def including(self, samples: jax.Array) -> "Moments":
        samples = samples.reshape(-1, *self.mean.shape)
        seen = self.seen + len(samples)
        weight = len(samples) / seen
        shift = samples.mean(0) - self.mean
        variance = (1 - weight) * (self.variance + weight * shift**2) + weight * samples.var(0)
        return Moments(self.mean + weight * shift, variance, seen)

    def standardise(self, x: jax.Array) -> jax.Array:
        return jnp.clip((x - self.mean) * jax.lax.rsqrt(self.variance + EPSILON), -CLIP, CLIP)


class ReturnScale(NamedTuple):
    """Divides rewards by the standard deviation of their running discounted sum."""

    moments: Moments
    running_sum: jax.Array  # [envs]

    @classmethod
    def start(cls, num_envs: int) -> Self:
        return cls(Moments.start(()), jnp.zeros(num_envs))

    def including(self, steps: Step, gamma: float) -> "ReturnScale":
        """`steps` is [envs, time]."""

        def accumulate(total: jax.Array, step: tuple) -> tuple[jax.Array, jax.Array]:
            reward, done = step
            total = gamma * total + reward
            return jnp.where(done, 0, total), total

        running_sum, sums = jax.lax.scan(
            accumulate, self.running_sum, (steps.reward.T, steps.done.T)
        )
        return ReturnScale(self.moments.including(sums), running_sum)

    def scale(self, reward: jax.Array) -> jax.Array:
        return jnp.clip(reward * jax.lax.rsqrt(self.moments.variance + EPSILON), -CLIP, CLIP)
