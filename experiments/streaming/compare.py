"""The two streaming files, each with its one setting, beside the paper's actor-critic.

tasks     the five tasks that the setting was chosen on, at 300,000 steps, on other seeds
ablation  stream_ac.py on two of them, with one part taken away at a time
wall      how many of its seeds end against a wall, with and without --stuck-gap
unseen    stream_ac.py on gymnax's other small tasks at 100,000 steps, beside random play

`tasks` has --seeds, `wall` four times as many, and the others half as many.
"""

import argparse
from typing import Any

import numpy as np

import sweep
from algos import ac_lambda, stream_ac, stream_ipg
from experiments import comparing, harness
from sweep.store.manifest import settings_of

FILES = {"stream_ac": stream_ac, "stream_ipg": stream_ipg}
# A seed fails if its final return is below this, which is well above a random policy's.
TASKS = {
    "CartPole-v1": 250,
    "Acrobot-v1": -200,
    "Pendulum-v1": -1000,
    "LunarLander": -100,
    "PixelGrid-mini": 2.5,
}
ABLATED_ON = ("Acrobot-v1", "Pendulum-v1")
WITHOUT: dict[str, dict[str, Any]] = {
    "nothing": {"lr": stream_ac.Config.lr},
    "the bound": {"kappa": 0, "critic_kappa": 0, "lr": 2**-11},
    "sparse weights": {"sparsity": 0},
    "the entropy bonus": {"ent_coef": 0},
    "centring": {"centring": 0},
    "LayerNorm": {"layer_norm": False},
    "scaled observations": {"norm_obs": False},
    "scaled rewards": {"norm_reward": False},
}
STEP_SIZES = {"lr": comparing.powers_of_two(range(-21, -5, 3))}
UNSEEN = (
    *("MountainCar-v0", "MountainCarContinuous-v0", "FourRooms-misc", "MetaMaze-misc"),
    *("PointRobot-misc", "Reacher-misc", "Swimmer-misc", "Pong-misc"),
    *("BernoulliBandit-misc", "GaussianBandit-misc", "Catch-bsuite", "DeepSea-bsuite"),
    *("UmbrellaChain-bsuite", "DiscountingChain-bsuite", "MemoryChain-bsuite"),
)


def train(args: argparse.Namespace, module: Any, name: str, **settings: Any) -> sweep.Run:
    usual = {"seeds": max(args.seeds // 2, 2), "total_steps": 300_000}
    quick = {"total_steps": 1024, "hidden_size": 4, "hidden_layers": 1} if args.quick else {}
    return harness.train(module, args.out / name, usual, settings, quick)


def finals(run: sweep.Run, cell: int = 0, passes: float | None = None) -> dict[str, Any]:
    """The quartiles of the final return. A seed with no score is the lowest."""
    values = comparing.values(run, "final_return")[cell]
    row = dict(
        zip(
            ("low", "median", "high"),
            np.percentile(values.clip(min=-1e30), [25, 50, 75]),
            strict=True,
        )
    )
    row |= {"seeds": len(values), **comparing.failures(run, cell)}
    if passes is not None:
        row["failed_share"] = (~(run.summary["final_return"][run.rows(cell)] >= passes)).mean()
    return row


def tasks(args: argparse.Namespace) -> None:
    rows = []
    for env in list(TASKS)[: 1 if args.quick else None]:
        runs = {
            name: train(args, module, f"{env}/{name}", env=env, seeds=args.seeds)
            for name, module in (FILES | {"ac_lambda": ac_lambda}).items()
        }
        settings = settings_of(runs["ac_lambda"].cells[0]) | {"seeds": args.seeds}
        out = args.out / env / "searched"
        runs["ac_lambda, searched"] = harness.search(args, ac_lambda, out, settings, STEP_SIZES)
        for name, run in runs.items():
            row = {"task": env, "method": name, "lr": run.cells[0]["lr"]}
            rows.append(row | finals(run, passes=TASKS[env]))
    harness.save_table(args, "streaming", rows)


def ablation(args: argparse.Namespace) -> None:
    rows = []
    for env in ABLATED_ON[: 1 if args.quick else None]:
        run = train(args, stream_ac, f"{env}/ablation", env=env, cells=[*WITHOUT.values()])
        for cell, part in enumerate(WITHOUT):
            rows.append({"task": env, "without": part} | finals(run, cell, TASKS[env]))
    harness.save_table(args, "streaming_ablation", rows)


def wall(args: argparse.Namespace) -> None:
    """A good policy loses under 0.27 a step, and one against a wall far more."""
    settings: dict[str, Any] = {"env": "tests.disguises:SpareMotor", "total_steps": 400_000}
    settings["env_params"] = {"max_steps_in_episode": 10**9}
    settings["sweep"] = {"stuck_gap": [stream_ac.Config.stuck_gap, 0]}
    run = train(args, stream_ac, "wall", **settings, seeds=4 * args.seeds)
    rows = [run.swept(cell) | finals(run, cell, passes=-0.27) for cell in (0, 1)]
    harness.save_table(args, "streaming_wall", rows)


def unseen(args: argparse.Namespace) -> None:
    rows = []
    for env in UNSEEN[: 1 if args.quick else None]:
        run = train(args, stream_ac, f"{env}/stream_ac", env=env, total_steps=100_000)
        rows.append({"task": env, "random": comparing.random_return(env, {})} | finals(run))
    harness.save_table(args, "streaming_unseen", rows)


PARTS = {part.__name__: part for part in (tasks, ablation, wall, unseen)}


def experiment(args: argparse.Namespace) -> None:
    for name in args.only:
        PARTS[name](args)


if __name__ == "__main__":
    harness.main(experiment, seeds=8, parts=PARTS)
