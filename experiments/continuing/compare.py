"""Five methods on three tasks that never end, for 300,000 steps.

Each runs as it ships, except that ipg.py, which needs tuning, gets a search of 16 trials. `share`
is the part of the gap from uniform play to the optimum that a run's last tenth closes. The
pendulum's optimum is taken as 0.
"""

import argparse
from typing import Any

import jax.numpy as jnp
import numpy as np

import envs
import sweep
from algos import ipg, ipg_average, ppo_gae, stream_ac, stream_ipg
from envs import tabular
from experiments import comparing, harness
from sweep.report import plots, stats

TASKS = ("AccessControl", "RiverSwim", "Pendulum-continuing")
SHIPPED = {
    "ipg_average": ipg_average,
    "stream_ac": stream_ac,
    "stream_ipg": stream_ipg,
    "ppo_gae": ppo_gae,
}
SEARCHED = "ipg --baseline"


def ends(env: str, steps: int) -> tuple[float, float]:
    """The reward a step of uniform play, and the most that is possible."""
    made, params = envs.make(env)
    if not hasattr(made, "tables"):
        return comparing.random_return(env, {}, steps, "mean_reward"), 0.0
    tables = made.tables(params)
    uniform = tabular.average_reward(tables, jnp.full(tables.reward.shape, 0.5))
    return float(uniform), float(tabular.best_average_reward(tables))


def train(args: argparse.Namespace, env: str, method: str, steps: int) -> sweep.Run:
    own = {"env": env, "total_steps": steps, "wave_size": 16} | harness.fresh_seeds(args)
    if method in SHIPPED:
        return harness.train(SHIPPED[method], args.out / env / method, own)
    own |= {"baseline": True, "search_metric": "final_return"}
    ranges = {"lr": "log:1e-6:1", "gamma": "0.5:0.99"}
    return harness.search(args, ipg, args.out / env / "ipg", own, ranges, 16)


def draw_task(args: argparse.Namespace, axes: Any, env: str) -> list[dict[str, Any]]:
    rows, steps = [], 1024 if args.quick else 300_000
    low, high = ends(env, steps)
    for method in [*SHIPPED, SEARCHED][: 1 if args.quick else None]:
        run = train(args, env, method, steps)
        comparing.draw_mean(axes, *run.score_curves(0), method)
        shares = (comparing.values(run, "final_return")[0] - low) / (high - low)
        mean, spread = stats.mean_interval(shares)
        row = {"task": env, "method": method, "uniform": low, "best": high}
        row |= {"share": mean, "share_ci": spread, "median": np.median(shares)}
        rows.append(row | {"worst": shares.min()} | comparing.failures(run, 0))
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
    harness.main(experiment, seeds=16, parts=TASKS)
