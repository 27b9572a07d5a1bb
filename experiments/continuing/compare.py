"""Five methods on three tasks that never end, for 300,000 steps.

Each runs as it ships. The paper's IPG has no default for such tasks, so it also gets a search of 16
trials. `share` is the part of the gap from uniform play to the optimum that a run's last tenth
closes. The pendulum's optimum is taken as 0.
"""

import argparse
from types import ModuleType
from typing import Any

import jax.numpy as jnp
import numpy as np

import envs
from algos import ipg, ipg_average, ppo_gae, stream_ac, stream_ipg
from envs import tabular
from experiments import comparing, harness
from sweep.report import plots, stats

TASKS = ("AccessControl", "RiverSwim", "Pendulum-continuing")
METHODS: dict[str, tuple[ModuleType, dict[str, Any]]] = {
    "ipg_average": (ipg_average, {}),
    "stream_ac": (stream_ac, {}),
    "stream_ipg": (stream_ipg, {}),
    "ipg --baseline": (ipg, {"baseline": True}),
    "ppo_gae": (ppo_gae, {}),
}
IPG_RANGES = {"lr": "log:1e-6:1", "gamma": "0.5:0.99"}


def ends(env: str, steps: int) -> tuple[float, float]:
    """The reward a step of uniform play, and the most that is possible."""
    made, params = envs.make(env)
    if not hasattr(made, "tables"):
        return comparing.random_return(env, {}, steps, "mean_reward"), 0.0
    tables = made.tables(params)
    uniform = tabular.average_reward(tables, jnp.full(tables.reward.shape, 0.5))
    return float(uniform), float(tabular.best_average_reward(tables))


def lines(args: argparse.Namespace, env: str, steps: int) -> comparing.Lines:
    found = {}
    for method, (module, own) in list(METHODS.items())[: 1 if args.quick else None]:
        settings = own | {"env": env, "total_steps": steps} | harness.fresh_seeds(args)
        out = args.out / env / module.__name__
        found[method] = harness.train(module, out / "shipped", settings), 0
        if module is ipg:
            settings["search_metric"] = "final_return"
            best = harness.search(args, ipg, out / "search", settings, IPG_RANGES, 16)
            found[f"{method}, searched"] = best, 0
    return found


def draw_task(args: argparse.Namespace, axes: Any, env: str) -> list[dict[str, Any]]:
    steps = 1024 if args.quick else 300_000
    low, high = ends(env, steps)
    rows = []
    for method, (run, cell) in lines(args, env, steps).items():
        comparing.draw_mean(axes, *run.score_curves(cell), method)
        shares = (comparing.values(run, "final_return")[cell] - low) / (high - low)
        mean, spread = stats.mean_interval(shares)
        row = {"task": env, "method": method, "uniform": low, "best": high}
        row |= {"share": mean, "share_ci": spread}
        row |= {"median": np.median(shares), "worst": shares.min()}
        rows.append(row | comparing.failures(run, cell))
    axes.axhline(high, color="grey", linestyle=":")
    axes.set(title=f"{env}: 95% band", ylabel="reward a step")
    plots.steps_axis(axes)
    return rows


def experiment(args: argparse.Namespace) -> None:
    with harness.figure(args, "continuing", panels=len(args.only), size=(4.4, 3.2)) as panels:
        pairs = zip(panels, args.only, strict=True)
        rows = [row for axes, env in pairs for row in draw_task(args, axes, env)]
        panels[0].legend()
    harness.save_table(args, "continuing", rows)


if __name__ == "__main__":
    harness.main(experiment, seeds=8, parts=TASKS)
