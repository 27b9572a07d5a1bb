"""The two streaming files, each with its one setting, beside the paper's online files and PPO.

tasks     the five tasks that the setting was chosen on, at 300,000 steps, on other seeds
ablation  three of them, with one part taken away at a time
unseen    gymnax's other small tasks at 100,000 steps, beside the untrained policy
breakout  stream_ac.py on Breakout-MinAtar

The two files get --seeds in `tasks`, and every other line gets half as many.
"""

import argparse
from typing import Any

import numpy as np

import sweep
from algos import ac_lambda, ipg, ppo_gae, stream_ac, stream_ipg
from experiments import comparing, harness
from sweep.report import plots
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
ABLATED_ON = ("Acrobot-v1", "Pendulum-v1", "PixelGrid-mini")
WITHOUT: dict[str, dict[str, Any]] = {
    "nothing": {},
    "the bound": {"kappa": 0, "critic_kappa": 0, "lr": 2**-11},
    "sparse weights": {"sparsity": 0},
    "the entropy bonus": {"ent_coef": 0},
    "LayerNorm": {"layer_norm": False},
    "scaled observations": {"norm_obs": False},
    "scaled rewards": {"norm_reward": False},
}
SEARCHED = {
    "ipg": (ipg, {"lr": comparing.powers_of_two(range(-21, -5, 3))}),
    "ac_lambda": (ac_lambda, {"lr": comparing.powers_of_two(range(-21, -5, 3))}),
}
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
    names, rows = list(TASKS)[: 1 if args.quick else None], []
    with harness.figure(args, "streaming", panels=len(names) + 1, size=(4.4, 3.1)) as panels:
        for axes, env in zip(panels, names, strict=False):
            runs = {
                name: train(args, module, f"{env}/{name}", env=env, seeds=args.seeds)
                for name, module in FILES.items()
            }
            for name, (module, grid) in list(SEARCHED.items())[: 1 if args.quick else None]:
                runs[name] = plain = train(args, module, f"{env}/{name}", env=env)
                own = settings_of(plain.cells[0]) | {"seeds": plain.manifest.seeds}
                out = args.out / env / f"{name}-best"
                runs[f"{name}, best step"] = harness.search(args, module, out, own, grid)
            if not args.quick:
                runs["PPO"] = train(args, ppo_gae, f"{env}/ppo", env=env)
            for name, run in runs.items():
                comparing.draw_mean(axes, *run.score_curves(0), name)
                row = {"task": env, "method": name, "lr": run.cells[0]["lr"]}
                rows.append(row | finals(run, passes=TASKS[env]))
            axes.set(title=f"{env}: mean and 95% band", ylabel="return")
            plots.steps_axis(axes)
        panels[-1].legend(*panels[0].get_legend_handles_labels(), loc="center")
        panels[-1].set_axis_off()
    harness.save_table(args, "streaming", rows)


def ablation(args: argparse.Namespace) -> None:
    rows = []
    for env in ABLATED_ON[: 1 if args.quick else None]:
        for part, settings in WITHOUT.items():
            run = train(args, stream_ac, f"{env}/without {part}", env=env, **settings)
            rows.append({"task": env, "without": part} | finals(run, passes=TASKS[env]))
    harness.save_table(args, "streaming_ablation", rows)


def unseen(args: argparse.Namespace) -> None:
    rows = []
    for env in UNSEEN[: 1 if args.quick else None]:
        for name, module in FILES.items():
            own = {"env": env, "total_steps": 100_000, "sweep": {"lr": [module.Config.lr, 0]}}
            run = train(args, module, f"{env}/{name}", **own)
            untrained = comparing.values(run, "auc")[1].mean()
            rows.append({"task": env, "method": name, "untrained": untrained} | finals(run))
    harness.save_table(args, "streaming_unseen", rows)


def breakout(args: argparse.Namespace) -> None:
    run = train(args, stream_ac, "Breakout", env="Breakout-MinAtar", total_steps=1_000_000)
    harness.save_table(args, "streaming_breakout", [finals(run)])


PARTS = {part.__name__: part for part in (tasks, ablation, unseen, breakout)}


def experiment(args: argparse.Namespace) -> None:
    for name in args.only:
        PARTS[name](args)


if __name__ == "__main__":
    harness.main(experiment, seeds=16, parts=PARTS)
