"""Runs of a million steps and more, with no flag but the length and the back end.

These are final returns of fresh seeds, and `beside` is the best score known to us. A part whose
`off` names a setting has it as a short run does. The robots need the extras brax and playground.
"""

import argparse
from types import ModuleType
from typing import NamedTuple

import numpy as np

from algos import ppo_gae, ppo_gru
from experiments import comparing, harness


class Part(NamedTuple):
    env: str
    steps: int
    beside: float
    source: str
    off: str = "nothing"
    algorithm: ModuleType = ppo_gae


TUNED = "DiscoGen's tuned PPO"
ABLATED = ("clock", "hidden_layers")
REACHER = Part("Reacher-misc", 5_000_000, 71.6, "a rule")
POINT_ROBOT = Part("PointRobot-misc", 5_000_000, 10, "an LSTM, by evolution strategies")
PARTS = {
    "Reacher": REACHER,
    **{f"Reacher-{name}": REACHER._replace(off=name) for name in ABLATED},
    "PointRobot": POINT_ROBOT,
    "PointRobot-gru": POINT_ROBOT._replace(algorithm=ppo_gru),
    "halfcheetah": Part("brax/halfcheetah", 10_000_000, 5049, f"{TUNED} at 50M"),
    "hopper": Part("brax/hopper", 10_000_000, 2504, f"{TUNED} at 50M"),
    "walker2d": Part("brax/walker2d", 10_000_000, 1658, f"{TUNED} at 50M"),
    "CheetahRun": Part("playground/CheetahRun", 10_000_000, 747, "Brax's PPO at 50M or more"),
    "SpaceInvaders": Part("SpaceInvaders-MinAtar", 10_000_000, 181, f"{TUNED} at 10M"),
}


def row(args: argparse.Namespace, name: str) -> dict:
    part = PARTS[name]
    settings: dict = {"env": part.env, "total_steps": part.steps, "log_points": 20}
    if part.env.startswith("brax/"):
        settings["env_params"] = {"backend": "positional"}
    if part.off in ABLATED:
        settings[part.off] = getattr(part.algorithm.Config, part.off)
    size = harness.small_ppo(args) if args.quick else {}
    run = harness.train(part.algorithm, args.out / name, settings, size, harness.fresh_seeds(args))
    finals = comparing.values(run, "final_return")[0]
    scores = {"median": np.median(finals), "worst": finals.min(), "best": finals.max()}
    return part._asdict() | {"algorithm": run.manifest.algorithm, "seeds": len(finals)} | scores


def experiment(args: argparse.Namespace) -> None:
    harness.save_table(args, "long_runs", [row(args, name) for name in args.only])


if __name__ == "__main__":
    harness.main(experiment, seeds=3, parts=PARTS)
