"""Five methods on three tasks that never end, for 300,000 steps.

Each runs as it ships, and as the winner of a search of 16 trials. `share` is the
part of the gap from uniform play to the optimum that a run's last tenth closes. The pendulum's
optimum is taken as 0.
"""

import argparse
from types import ModuleType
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
STREAMING = {"kappa": "log:0.5:30", "lam": "0.5:1", "ent_coef": "log:1e-3:0.3"}
METHODS: dict[str, tuple[ModuleType, dict[str, Any], dict[str, str]]] = {
    "ipg_average": (ipg_average, {}, {"kappa": "log:1:50", "beta": "0.9:0.995"}),
    "stream_ac": (stream_ac, {}, STREAMING),
    "stream_ipg": (stream_ipg, {}, STREAMING),
    "ipg --baseline": (ipg, {"baseline": True}, {"lr": "log:1e-6:1", "gamma": "0.5:0.99"}),
    "ppo_gae": (ppo_gae, {}, {"lr": "log:1e-4:1e-2", "gamma": "0.8:0.99", "gae_lambda": "0:1"}),
}


def ends(env: str, steps: int) -> tuple[float, float]:
    """The reward a step of uniform play, and the most that is possible."""
    made, params = envs.make(env)
    if not hasattr(made, "tables"):
        return comparing.random_return(env, {}, steps, "mean_reward"), 0.0
    tables = made.tables(params)
    uniform = tabular.average_reward(tables, jnp.full(tables.reward.shape, 0.5))
    return float(uniform), float(tabular.best_average_reward(tables))


def lines(args: argparse.Namespace, env: str, method: str, steps: int) -> comparing.Lines:
    module, settings, ranges = METHODS[method]
    own = settings | {"env": env, "total_steps": steps, "wave_size": 16} | harness.fresh_seeds(args)
    out = args.out / env / module.__name__
    shipped = harness.train(module, out / "shipped", own)
    own["search_metric"] = "final_return"
    best = harness.search(args, module, out / "search", own, ranges, 16)
    return {"shipped": (shipped, 0), "searched": (best, 0)}


def share_of_steps(run: sweep.Run) -> float:
    """What a search spent, of the steps that running every trial in full would take."""
    if not (search := run.manifest.search):
        return 0.0
    spent = sum(search.steps) * search.seeds + sum(search.rematch_steps) * search.rematch_seeds
    return spent / (len(search.settings) * search.seeds * run.cells[0]["steps_run"])


def draw_task(args: argparse.Namespace, axes: Any, env: str) -> list[dict[str, Any]]:
    rows, steps = [], 1024 if args.quick else 300_000
    low, high = ends(env, steps)
    for method in list(METHODS)[: 1 if args.quick else None]:
        own = lines(args, env, method, steps)
        comparing.draw_mean(axes, *own["searched"][0].score_curves(0), method)
        for setting, (run, cell) in own.items():
            rewards = comparing.values(run, "final_return")[cell]
            shares = (rewards - low) / (high - low)
            mean, spread = stats.mean_interval(shares)
            row = {"task": env, "method": method, "setting": setting, "uniform": low, "best": high}
            row |= {"share": mean, "share_ci": spread, "median": np.median(shares)}
            row["steps_spent"] = share_of_steps(run)
            rows.append(row | comparing.failures(run, cell))
    axes.axhline(high, color="grey", linestyle=":")
    axes.set(title=f"{env}: searched, 95% band", ylabel="reward a step")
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
