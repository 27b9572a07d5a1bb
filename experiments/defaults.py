"""PPO's general defaults, with no tuned row.

search    the search over a basket of tasks that chose them
basket    those tasks on fresh seeds, beside CleanRL's defaults
outside   the same on tasks that the search never saw, with half the seeds
ablation  one change at a time, with half the seeds
drift     tasks whose features drift, with and without what `common.FeatureScale` does for them
"""

import argparse
import dataclasses
import types
from typing import Any

import numpy as np

import common
import sweep
from algos import ppo_gae
from experiments import comparing, harness

BASKET = {
    "CartPole-v1": 100_000,
    "Acrobot-v1": 100_000,
    "Pendulum-v1": 200_000,
    "PixelGrid-mini": 50_000,
    "LunarLander": 1_000_000,
}
SEARCHED = BASKET | {"CartPole-v1": 30_000, "LunarLander": 500_000}  # short, to reward speed
OUTSIDE = dict.fromkeys(
    ("Catch-bsuite", "FourRooms-misc", "PointRobot-misc", "Reacher-misc", "Swimmer-misc"), 100_000
) | {"MountainCarContinuous-v0": 100_000, "Breakout-MinAtar": 200_000}
DRIFT = dict.fromkeys(
    (f"experiments.drifting:{name}" for name in ("PointMass", "SparsePointMass", "Stock", "Drone")),
    300_000,
) | {"Swimmer-misc": 100_000}
RANGES = {
    "lr": "log:1e-3:4e-3",
    "gamma": "0.992:0.998",
    "gae_lambda": "0.86:0.95",
    "ent_coef": "log:0.002:0.02",
    "clip_coef": "0.12:0.25",
    "update_epochs": [4, 8],
}
CLEANRL = {
    "lr": 2.5e-4, "gamma": 0.99, "gae_lambda": 0.95, "num_envs": 4, "num_steps": 128,
    "clip_coef": 0.2, "clip_vloss": True, "ent_coef": 0.01, "norm_obs": False,
    "norm_reward": False,
}  # fmt: skip
ABLATED = ("lr", "gamma", "clip_vloss", "norm_obs", "norm_reward")


def init_with_plain_moments(config: ppo_gae.Config, key: Any) -> ppo_gae.State:
    moments: Any = common.Moments.start(ppo_gae.make_task(config).feature_shape)
    return ppo_gae.init(config, key)._replace(obs_scale=moments)


def untuned(steps: dict[str, int], init: Any = ppo_gae.init) -> Any:
    """ppo_gae.py, with rows that hold nothing but each task's steps."""

    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Config(ppo_gae.Config):
        tuned = {env: {"total_steps": count} for env, count in steps.items()}

    return types.SimpleNamespace(**vars(ppo_gae) | {"Config": Config, "init": init})


def finals(run: sweep.Run, **labels: Any) -> list[dict[str, Any]]:
    return [
        {"task": cell["env"], "steps": cell["total_steps"], **labels, "seeds": len(own)}
        | dict(zip(("low", "median", "high"), np.percentile(own, [25, 50, 75]), strict=True))
        for cell, own in zip(run.cells, comparing.values(run, "final_return"), strict=True)
    ]


def on(
    args: argparse.Namespace, steps: dict, name: str, init: Any = ppo_gae.init, **settings: Any
) -> sweep.Run:
    own = {"sweep": {"env": list(steps)[: 1 if args.quick else None]}, "log_points": 10}
    own |= harness.fresh_seeds(args) | settings | (harness.small_ppo(args) if args.quick else {})
    return harness.train(untuned(steps, init), args.out / name, own)


def experiment(args: argparse.Namespace) -> None:
    half = max(args.seeds // 2, 2)
    if "search" in args.only:
        ranges = RANGES | {"env": list(SEARCHED)[: 1 if args.quick else None]}
        own = {"search_metric": "final_return", "first_seed": 1000, "seeds": 2, "log_points": 10}
        own |= harness.small_ppo(args) if args.quick else {}
        own["search_in_full"] = False
        run = harness.search(args, untuned(SEARCHED), args.out / "search", own, ranges, 32)
        harness.save_table(args, "defaults_search", run.search)
    for part, steps, seeds in (("basket", BASKET, args.seeds), ("outside", OUTSIDE, half)):
        if part in args.only:
            ours = on(args, steps, part, seeds=seeds)
            theirs = on(args, steps, f"{part}-cleanrl", seeds=half, **CLEANRL)
            rows = finals(ours, defaults="ours") + finals(theirs, defaults="CleanRL's")
            harness.save_table(args, f"defaults_{part}", rows)
    if "ablation" in args.only:
        steps, rows = {env: SEARCHED[env] for env in ("CartPole-v1", "Pendulum-v1")}, []
        for name in ("nothing", *ABLATED):
            change = {name: CLEANRL[name]} if name in CLEANRL else {}
            rows += finals(on(args, steps, f"cleanrl-{name}", seeds=half, **change), reverted=name)
        harness.save_table(args, "defaults_ablation", rows)
    if "drift" in args.only:
        rows = finals(on(args, DRIFT, "drift"), defaults="ours")
        rows += finals(on(args, DRIFT, "drift-plain", init_with_plain_moments), defaults="plain")
        rows += finals(on(args, DRIFT, "drift-raw", norm_obs=False), defaults="raw")
        rows += finals(on(args, DRIFT, "drift-cleanrl", **CLEANRL), defaults="CleanRL's")
        harness.save_table(args, "defaults_drift", rows)


if __name__ == "__main__":
    harness.main(experiment, seeds=16, parts=("search", "basket", "outside", "ablation", "drift"))
