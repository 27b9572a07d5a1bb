"""Tasks whose rewards and observations are multiplied by two parameters."""

import dataclasses
from typing import Any

import jax
from flax import struct

import envs


class Rescaled:
    def __init__(self, name: str) -> None:
        self.env, params = envs.make(name)
        fields = {"reward_scale": float, "obs_scale": float}
        attributes = {"__annotations__": fields, **dict.fromkeys(fields, 1.0)}
        scaled = struct.dataclass(type("Params", (type(params),), attributes))
        self.default_params = scaled(**dataclasses.asdict(params))
        self.action_space = self.env.action_space
        self.observation_space = self.env.observation_space

    def reset(self, key: jax.Array, params: Any) -> tuple:
        obs, state = self.env.reset(key, params)
        return obs * params.obs_scale, state

    def step(self, key: jax.Array, state: Any, action: Any, params: Any) -> tuple:
        obs, state, reward, *ends, info = self.env.step(key, state, action, params)
        info = info | {"final_observation": info["final_observation"] * params.obs_scale}
        return obs * params.obs_scale, state, reward * params.reward_scale, *ends, info


def cart_pole() -> Rescaled:
    return Rescaled("CartPole-v1")


def pendulum() -> Rescaled:
    return Rescaled("Pendulum-v1")
