"""Action distributions: softmax for discrete actions, a diagonal Gaussian for continuous ones."""

import distrax
import jax
import jax.numpy as jnp

from common.networks import Params
from common.task import Task


def init_spread(task: Task) -> Params:
    """A Gaussian's log standard deviation, the same in every state. Empty if discrete."""
    return {} if task.discrete else {"log_std": jnp.zeros(task.action_size)}


def action_distribution(outputs: jax.Array, params: Params) -> distrax.Distribution:
    """`outputs` are logits, or means if `params` holds the entry of `init_spread`."""
    if "log_std" not in params:
        return distrax.Categorical(logits=outputs)
    return distrax.Independent(distrax.Normal(outputs, jnp.exp(params["log_std"])), 1)


def action_noise(key: jax.Array, task: Task, batch: tuple[int, ...] = ()) -> jax.Array:
    """All the randomness of `sample`, so that a whole rollout's can be drawn in one call."""
    draw = jax.random.gumbel if task.discrete else jax.random.normal
    return draw(key, (*batch, task.action_size))


def sample(policy: distrax.Distribution, noise: jax.Array) -> jax.Array:
    """An action of `policy`, by the Gumbel-max trick or by scaling a standard normal."""
    if isinstance(policy, distrax.Categorical):
        return jnp.argmax(policy.logits + noise, axis=-1).astype(jnp.int32)
    return policy.mean() + policy.distribution.scale * noise


def fixed_explorer(task: Task) -> distrax.Distribution:
    """The uniform policy, or for continuous actions a Gaussian as wide as their range.

    A uniform density on the range would miss a Gaussian's tails, and bias importance sampling.
    """
    if task.discrete:
        return distrax.Categorical(logits=jnp.zeros(task.action_size))
    space = task.action_space
    low, high = (jnp.broadcast_to(x, space.shape).ravel() for x in (space.low, space.high))
    bounded = jnp.isfinite(high - low)
    centre, radius = (
        jnp.where(bounded, (low + high) / 2, 0),
        jnp.where(bounded, (high - low) / 2, 1),
    )
    return distrax.Independent(distrax.Normal(centre, radius), 1)
