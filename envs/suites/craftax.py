"""Craftax. Its achievements become the environment's own scores."""

from typing import Any

import jax
from craftax.craftax_env import make_craftax_env_from_name
from gymnax.environments import spaces

from envs.errors import require_known
from envs.reading.task import NO_TIME_LIMIT
from envs.suites.adapter import Adapter, Outcome

TASKS = [f"Craftax-{game}{view}-v1" for game in ("", "Classic-") for view in ("Symbolic", "Pixels")]


class Craftax(Adapter):
    # Crafter's score is the geometric mean of the success rates, each taken over many episodes.
    geometric_means = {"score": "Achievements/"}

    def __init__(self, env: Any) -> None:
        super().__init__(env, spaces.Discrete(env.num_actions), env.default_params.max_timesteps)
        self.rules = env.default_params.replace(max_timesteps=NO_TIME_LIMIT)
        if "Pixels" in type(env).__name__:
            self.observation_kinds = "picture"

    def begin(self, key: jax.Array, params: Any) -> tuple[Any, Any]:
        return self.env.reset(key, self.rules)

    def advance(self, key: jax.Array, state: Any, action: Any, params: Any) -> Outcome:
        # Craftax reports achievements only when it sees the end itself.
        limited = self.rules.replace(max_timesteps=params.max_steps_in_episode)
        obs, state, reward, _, info = self.env.step(key, state, action, limited)
        info = {name: x for name, x in info.items() if name != "score"}  # that of one episode
        return Outcome(obs, state, reward, self.env.is_terminal(state, self.rules), info)


def make(task: str) -> Craftax:
    require_known(task, TASKS, "craftax")
    return Craftax(make_craftax_env_from_name(task, auto_reset=False))
