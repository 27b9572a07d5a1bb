"""shac.py beside Brax's APG, which follows the same gradient but has no critic and no check.

    python benchmarks/brax_apg.py [TASK ...]

APG gets the best of three step sizes on seed 0, and shac.py its defaults. Both then train on four
fresh seeds, and their sampled policies play the same episodes. This needs the `brax` extra.
"""

import sys
import tempfile
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from brax.envs import State, Wrapper
from brax.training.agents.apg.train import train as train_apg

import common
import sweep
from algos import shac

TASKS, STEPS = ("Pendulum-v1", "Hedging", "Bidding"), 100_000
STEP_SIZES = (1e-3, 3e-3, 1e-2)
SEEDS = range(100, 104)
NUM_ENVS, HORIZON, EPISODES = 8, 32, 64


def replicated(tree: Any, devices: list) -> Any:
    return jax.tree.map(lambda x: jnp.stack([x] * len(devices)), tree)


vars(jax)["device_put_replicated"] = replicated  # APG calls it, and jax 0.10 has removed it


class AsBrax(Wrapper):
    """One of our tasks, which resets itself, with actions from −1 to 1."""

    def __init__(self, task: common.Task) -> None:
        self.task = task

    @property
    def observation_size(self) -> int:
        return self.task.feature_shape[0]

    @property
    def action_size(self) -> int:
        return self.task.action_size

    def scaled(self, action: jax.Array) -> jax.Array:
        centre, radius = self.task.actions.range
        return centre + radius * action

    def reset(self, rng: jax.Array) -> State:
        reset_key, key = jax.random.split(rng)
        episode = self.task.reset(reset_key)
        features, zero = self.task.features(episode.obs), jnp.zeros(())
        return State(None, features, zero, zero, info={"own": (episode, key)})

    def step(self, state: State, action: jax.Array) -> State:
        episode, key = state.info["own"]
        step_key, key = jax.random.split(key)
        episode, step = self.task.step(step_key, episode, self.scaled(action))
        info = state.info | {"own": (episode, key)}
        return state.replace(obs=self.task.features(episode.obs), reward=step.reward, info=info)


def score(task: common.Task, act: Any) -> float:
    """The mean return of first episodes, or −∞ after a NaN."""

    def step(episode: common.Episode, key: jax.Array) -> tuple:
        action_key, step_key = jax.random.split(key)
        episode, outcome = task.step(step_key, episode, act(episode.obs, action_key))
        return episode, (outcome.score, outcome.done)

    def play(key: jax.Array) -> jax.Array:
        reset_key, key = jax.random.split(key)
        keys = jax.random.split(key, task.time_limit)
        _, (scores, ends) = common.scan(step, task.reset(reset_key), keys)
        return scores[ends.argmax()]

    returns = jax.jit(jax.vmap(play))(jax.random.split(jax.random.key(2**31 - 1), EPISODES))
    return float(jnp.nan_to_num(returns.mean(), nan=-jnp.inf))


def apg(task: common.Task, steps: int, step_size: float, seed: int) -> float:
    env = AsBrax(task)
    make_policy, params, _ = train_apg(
        env,
        episode_length=task.time_limit,
        policy_updates=steps // (NUM_ENVS * HORIZON),
        horizon_length=HORIZON,
        num_envs=NUM_ENVS,
        num_eval_envs=1,
        max_devices_per_host=1,
        learning_rate=step_size,
        normalize_observations=True,
        seed=seed,
    )
    policy = make_policy(params)
    return score(task, lambda obs, key: env.scaled(policy(task.features(obs), key)[0]))


def show(name: str, method: str, scores: list[float]) -> None:
    print(f"{name}, {method}: median {np.median(scores):.4g}, worst {min(scores):.4g}", flush=True)


def main() -> None:
    for name in sys.argv[1:] or TASKS:
        task, steps = shac.make_task(shac.Config(env=name)), STEPS
        best = max(STEP_SIZES, key=lambda size: apg(task, steps, size, 0))  # noqa: B023
        show(name, f"APG at {best}", [apg(task, steps, best, seed) for seed in SEEDS])
        with tempfile.TemporaryDirectory() as folder:
            size = {"total_steps": steps, "first_seed": SEEDS[0], "seeds": len(SEEDS)}
            run = sweep.run(shac, env=name, out=f"{folder}/run", **size)
            show(name, "shac.py", [score(task, run.policy(seed=seed)) for seed in SEEDS])


if __name__ == "__main__":
    main()
