"""A critic that sees what is hidden from the actor, beside the same run with --no-privileged."""

import argparse
from typing import Any

import jax.numpy as jnp
from gymnax.environments import spaces

from algos import ppo_gae, ppo_gru, shac
from envs.diagnostic.memory import BlindCartPole
from experiments import comparing, harness


class TellingCartPole(BlindCartPole):
    """The velocities that `CartPole-blind` hides are its `privileged_state`."""

    def get_obs(self, state: Any, params: Any = None, key: Any = None) -> Any:
        velocities = jnp.array([state.x_dot, state.theta_dot])
        return {"state": super().get_obs(state), "privileged_state": velocities}

    def observation_space(self, params: Any) -> Any:
        pair = super().observation_space(params)
        return spaces.Dict({"state": pair, "privileged_state": pair})


TELLING = "experiments.worlds.critic:TellingCartPole"
ABLATED = {"privileged": [True, False]}
HIDDEN_MASS = {"env": "Pendulum-v1", "randomise": {"m": "0.5:2"}, "total_steps": 200_000}
TASKS: dict[str, tuple[Any, dict[str, Any]]] = {
    "mass": (ppo_gae, HIDDEN_MASS),
    "mass-shac": (shac, HIDDEN_MASS),
    "velocities": (ppo_gru, {"env": TELLING, "total_steps": 100_000}),
}


def experiment(args: argparse.Namespace) -> None:
    rows = []
    for name in args.only:
        module, settings = TASKS[name]
        size = harness.fresh_seeds(args) | ({"total_steps": 4096} if args.quick else {})
        both = {"privileged": [True]} if args.quick else ABLATED
        run = harness.train(module, args.out / name, settings, size, sweep=both)
        lines = {f"privileged={x}": (run, cell) for cell, x in enumerate(both["privileged"])}
        rows += [{"task": name} | row for row in comparing.scores(lines)]
    harness.save_table(args, "privileged", rows)


if __name__ == "__main__":
    harness.main(experiment, seeds=16, parts=TASKS)
