"""Zipkin's six lost-sales problems: the exact cost of each learned policy, over the optimum's.

Both PPO files have the general defaults and a million steps, and take their most likely order.
The two rules have the best level and cap, by the same exact cost.
"""

import argparse
import itertools
from typing import Any

import jax
import numpy as np

import envs
import sweep
from algos import ppo_gae, ppo_twins
from envs.applied.lost_sales import base_stock
from experiments import comparing, harness

PENALTIES = (4.0, 9.0)
LEARNERS = {"twins": ppo_twins, "GAE": ppo_gae}


def cost(env: Any, params: Any, orders: Any) -> float:
    return -env.score(params, np.eye(params.max_order + 1)[orders])


def best_rule(env: Any, params: Any, caps: Any) -> float:
    """For each cap, the cost falls and then rises with the level."""
    obs, least = env.observations(params), np.inf
    for cap in caps:
        last = np.inf
        for level in itertools.count(int(params.demand * params.lead_time)):
            if (now := cost(env, params, base_stock(obs, level, cap))) > last - 1e-4:
                break
            last = now
        least = min(least, last)
    return least


def learned_costs(module: Any, run: sweep.Run, cell: int, env: Any, params: Any) -> list[float]:
    policies, obs = run.policies(cell), env.observations(params)

    def orders(state: Any) -> jax.Array:
        return module.policy_step(policies.config, state, None, obs)[1].mode()

    return [cost(env, params, own) for own in jax.lax.map(orders, policies.state)]


def problem_rows(args: argparse.Namespace, lead_time: int) -> list[dict[str, Any]]:
    shape = {"lead_time": lead_time} | ({"max_stock": 20} if args.quick else {})
    own = {"env": "LostSales", "env_params": shape, "total_steps": 1_000_000}
    own |= {"sweep": {"penalty": PENALTIES}} | harness.fresh_seeds(args) | harness.small_ppo(args)
    runs = {
        name: harness.train(module, args.out / f"{name}-{lead_time}", own, wave_size=8)
        for name, module in LEARNERS.items()
    }
    rows = []
    for cell, penalty in enumerate(PENALTIES):
        env, params = envs.make("LostSales", penalty=penalty, **shape)
        costs = {n: learned_costs(LEARNERS[n], run, cell, env, params) for n, run in runs.items()}
        costs["base stock"] = [best_rule(env, params, [params.max_order])]
        costs["capped base stock"] = [best_rule(env, params, [5] if args.quick else [4, 5, 6, 7])]
        optimum = -env.best_score(params)
        for method, found in costs.items():
            excess = np.percentile(100 * (np.array(found) / optimum - 1), [25, 50, 75, 100])
            row = {"lead_time": lead_time, "penalty": penalty, "optimum": optimum, "method": method}
            row |= dict(zip(("low", "median", "high", "worst"), excess, strict=True))
            noise = comparing.gradient_noise(runs[method], cell) if method in runs else 0
            rows.append(row | {"gradient_noise": noise})
    return rows


def draw(axes: Any, rows: list[dict[str, Any]]) -> None:
    """The plain base stock is left out, since it is far off the scale."""
    for index, method in enumerate(("twins", "GAE", "capped base stock")):
        own = [row for row in rows if row["method"] == method]
        low, median, high = np.array([[r["low"], r["median"], r["high"]] for r in own]).T
        places, bars = np.arange(len(own)) + (index - 1) / 4, [median - low, high - median]
        axes.bar(places, median, 0.25, yerr=bars if method in LEARNERS else None, label=method)
    names = [f"lead time {row['lead_time']}\npenalty {row['penalty']:g}" for row in own]
    axes.set_xticks(range(len(own)), names)
    axes.set(ylabel="cost over the optimum, %", title="LostSales: median seed, with quartiles")
    axes.grid(False, axis="x")
    axes.legend(ncols=3)


def experiment(args: argparse.Namespace) -> None:
    rows = [row for lead in ((2,) if args.quick else (2, 3, 4)) for row in problem_rows(args, lead)]
    with harness.figure(args, "lost_sales", size=(8, 3.2)) as (axes,):
        draw(axes, rows)
    harness.save_table(args, "lost_sales", rows)


if __name__ == "__main__":
    harness.main(experiment, seeds=8)
