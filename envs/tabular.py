"""What the tabular environments share, and exact values and gradients from their tables."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from gymnax.environments import environment, spaces

from envs.reading.task import NO_TIME_LIMIT as NO_TIME_LIMIT


class Tables(NamedTuple):
    transition: jax.Array  # [state, action, next state]; what a row lacks of 1 is termination
    reward: jax.Array  # [state, action]
    start: jax.Array  # [state]


@struct.dataclass
class EnvState(environment.EnvState):
    position: jax.Array


class TabularEnvironment(environment.Environment):
    """Two actions, and an observation that is the state's number."""

    first_state = 0

    def num_states(self, params: Any) -> int:
        raise NotImplementedError

    def tables(self, params: Any) -> Tables:
        raise NotImplementedError

    def start(self, params: Any) -> jax.Array:
        return jax.nn.one_hot(self.first_state, self.num_states(params))

    def reset_env(self, key: jax.Array, params: Any) -> tuple[jax.Array, EnvState]:
        state = EnvState(time=jnp.int32(0), position=jnp.int32(self.first_state))
        return state.position, state

    def moved_to(self, position: jax.Array, state: EnvState) -> tuple[jax.Array, EnvState]:
        state = EnvState(time=state.time + 1, position=position.astype(jnp.int32))
        return state.position, state

    def get_obs(self, state: EnvState, params: Any = None, key: Any = None) -> jax.Array:
        return state.position

    @property
    def num_actions(self) -> int:
        return 2

    def action_space(self, params: Any = None) -> spaces.Discrete:
        return spaces.Discrete(2)

    def observation_space(self, params: Any) -> spaces.Discrete:
        return spaces.Discrete(self.num_states(params))


def exactly(solver: Callable[..., Any]) -> Callable[..., Any]:
    """An accelerator would otherwise round a float32 product's inputs to TF32 or bfloat16."""

    @functools.wraps(solver)
    def solve(*args: Any, **kwargs: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            return solver(*args, **kwargs)

    return solve


@exactly
def values(tables: Tables, policy: jax.Array, gamma: float) -> jax.Array:
    """V[state] of a policy [state, action], with no time limit."""
    reward = (policy * tables.reward).sum(-1)
    return jnp.linalg.solve(_bellman_matrix(tables, policy, gamma), reward)


@exactly
def visitation(tables: Tables, policy: jax.Array, gamma: float) -> jax.Array:
    """d[state] = Σₜ γᵗ Pr(Sₜ = state)."""
    return jnp.linalg.solve(_bellman_matrix(tables, policy, gamma).T, tables.start)


@exactly
def policy_gradient(
    tables: Tables, policy_of: Callable[[Any], jax.Array], params: Any, gamma: float
) -> Any:
    """∇J at `params`, where `policy_of(params)` is a policy [state, action]."""
    return jax.grad(lambda params: tables.start @ values(tables, policy_of(params), gamma))(params)


@exactly
def stationary(tables: Tables, policy: jax.Array) -> jax.Array:
    """The long-run share of each state, under a policy that has one recurrent class."""
    # It solves dᵀ(I − P) = 0 and Σd = 1, and so dᵀ(I − P + 11ᵀ) = 1ᵀ.
    return jnp.linalg.solve(_bellman_matrix(tables, policy, 1).T + 1, jnp.ones(len(policy)))


def average_reward(tables: Tables, policy: jax.Array) -> jax.Array:
    return (stationary(tables, policy)[:, None] * policy * tables.reward).sum()


@exactly
def best_average_reward(tables: Tables, sweeps: int = 5000) -> jax.Array:
    """By relative value iteration, in half steps so that a periodic chain converges too."""

    def improved(values: jax.Array) -> jax.Array:
        return (tables.reward + tables.transition @ values).max(-1)

    def sweep(_: int, values: jax.Array) -> jax.Array:
        values = (values + improved(values)) / 2
        return values - values[0]

    return improved(jax.lax.fori_loop(0, sweeps, sweep, jnp.zeros(len(tables.start))))[0]


def _bellman_matrix(tables: Tables, policy: jax.Array, gamma: float) -> jax.Array:
    return jnp.eye(len(policy)) - gamma * jnp.einsum("sa,san->sn", policy, tables.transition)
