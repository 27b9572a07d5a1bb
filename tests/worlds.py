"""Environments with parameters to draw, hidden state, and actions of two kinds."""

import jax
import jax.numpy as jnp
from flax import struct
from gymnax.environments import environment, spaces

from envs.reading.task import NO_TIME_LIMIT
from tests.probes import Holding


@struct.dataclass
class Params(environment.EnvParams):
    pay: float = 1.0
    coins: int = 1
    reach: float = 1.0
    idle: float = 0.0  # never read, as the next is not
    spare: int = 0
    width: int = struct.field(pytree_node=False, default=1)
    max_steps_in_episode: int = 3


class Wage(environment.Environment):
    """Each step pays `pay` times `coins`, which the observation does not show."""

    summed_scores = ("effort",)
    averaged_scores = ("pay",)
    default_params = Params()

    def seen(self, state, params):
        return jnp.full(params.width, state.x)

    def reset_env(self, key, params):
        state = Holding(time=0, x=jax.random.uniform(key))
        return self.seen(state, params), state

    def step_env(self, key, state, action, params):
        state = state.replace(time=state.time + 1)
        info = {"effort": 1.0 * state.time, "pay": params.pay, "push": jnp.sum(action)}
        return self.seen(state, params), state, params.pay * params.coins, False, info

    def action_space(self, params):
        return spaces.Discrete(2)

    def observation_space(self, params):
        return spaces.Box(0, 1, (params.width,))


class EndlessWage(Wage):
    continuing = True
    default_params = Params(max_steps_in_episode=NO_TIME_LIMIT)


class OlderWage(Wage):
    """It has a `step` of its own, with five values."""

    def step(self, key, state, action, params):
        obs, state, reward, terminated, truncated, info = super().step(key, state, action, params)
        return obs, state, reward, terminated | truncated, {x: info[x] for x in ("effort", "pay")}


class DoubleWage(Wage):
    def step_env(self, key, state, action, params):
        return super().step_env(key, state, action, params.replace(pay=2 * params.pay))


class FixedWage(Wage):
    """A wrapper's mistake: it overwrites the parameter."""

    def step_env(self, key, state, action, params):
        return super().step_env(key, state, action, params.replace(pay=state.x))


class Reach(Wage):
    def action_space(self, params):
        return spaces.Box(-params.reach, params.reach, (1,))


class Secret(Wage):
    """Pays a number that only the critic is told."""

    summed_scores = averaged_scores = ()
    default_params = Params(max_steps_in_episode=1)

    def seen(self, state, params):
        return {"state": jnp.ones(1) * state.time, "privileged_state": state.x[None]}

    def step_env(self, key, state, action, params):
        return self.seen(state, params), state.replace(time=state.time + 1), state.x, False, {}

    def observation_space(self, params):
        return None


class SteeredSecret(Secret):
    def action_space(self, params):
        return spaces.Box(-1, 1, (1,))


class Order(Wage):
    """Pays 1 for the gear that the observation names, less the squared miss of an amount.

    Gear 0 is never legal. The best return is 3.
    """

    summed_scores = averaged_scores = ()

    def seen(self, state, params):
        return {"x": state.x[None], "action_mask": jnp.array([False, True, True])}

    def parts(self, action):
        return action["gear"], action["amount"]

    def step_env(self, key, state, action, params):
        gear, amount = self.parts(action)
        reward = (gear == 1 + (state.x > 0.5)) - ((amount / 10 - state.x) ** 2).sum()
        state = Holding(time=state.time + 1, x=jax.random.uniform(key))
        return self.seen(state, params), state, jnp.where(gear == 0, jnp.nan, reward), False, {}

    def action_space(self, params):
        return spaces.Dict({"gear": spaces.Discrete(3), "amount": spaces.Box(0, 10, (2,))})

    def observation_space(self, params):
        return None


class TupleOrder(Order):
    def parts(self, action):
        return action[1], jnp.append(action[0], action[2])

    def action_space(self, params):
        return spaces.Tuple([spaces.Box(0, 10, ()), spaces.Discrete(3), spaces.Box(0, 10, (1,))])
