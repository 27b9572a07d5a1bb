"""ppo_gae.py's general defaults beside the winner of a search, on each half of the bed.

`share` is the defaults' gain over random play, as a share of the winner's, by the median final
return of fresh seeds. `worst_share` is that of the defaults' worst seed. The search has 32 trials.
 The exam needs the extras pgx, jumanji and brax.
"""

import argparse
from typing import Any

import numpy as np

import sweep
from algos import ppo_gae
from experiments import bed, comparing, harness

HALVES = {"exam": bed.steps(bed.EXAM), "design": bed.steps(bed.DESIGN)}
RANGES = {
    "lr": "log:3e-4:1e-2",
    "gamma": "0.9:1",
    "gae_lambda": "0.6:1",
    "ent_coef": "log:0.003:0.3",
    "clip_coef": "0.1:0.3",
}


def untuned(args: argparse.Namespace, env: str, steps: int) -> dict[str, Any]:
    """The general defaults, even where the task has a row."""
    general = {name: getattr(ppo_gae.Config, name) for name in ppo_gae.Config.row_for({"env": env})}
    own = general | {"env": env, "total_steps": steps, "log_points": 10}
    return own | harness.fresh_seeds(args) | harness.small_ppo(args)


def both(args: argparse.Namespace, env: str, steps: int) -> tuple[sweep.Run, sweep.Run]:
    """The run of the defaults, and that of the search's winner."""
    own, out = untuned(args, env, steps), args.out / env.replace("/", "-").rpartition(":")[2]
    defaults = harness.train(ppo_gae, out / "defaults", own)
    own["search_metric"] = "final_return"
    return defaults, harness.search(args, ppo_gae, out / "search", own, RANGES, 32)


def examine(args: argparse.Namespace, env: str, steps: int) -> dict[str, Any]:
    defaults, winner = both(args, env, steps)
    ours, best = (comparing.values(run, "final_return")[0] for run in (defaults, winner))
    metric = "mean_reward" if defaults.cells[0]["continuing"] else "return"
    chance = comparing.random_return(env, {}, 1000 if args.quick else 10_000, metric)
    gain = np.median(best) - chance
    row = {"task": env, "steps": steps, "random": chance, "search": np.median(best)}
    row |= {"defaults": np.median(ours), "worst_seed": ours.min()}
    row |= {"share": (np.median(ours) - chance) / gain, "worst_share": (ours.min() - chance) / gain}
    return row | {name: winner.cells[0][name] for name in RANGES}


def experiment(args: argparse.Namespace) -> None:
    for half in args.only:
        tasks = list(HALVES[half].items())[: 1 if args.quick else None]
        rows = [examine(args, *task) for task in tasks]
        harness.save_table(args, f"unseen_{half}", rows)
        shares = np.minimum([row["share"] for row in rows], 1)
        print(f"{half}: mean share {shares.mean():.3f} with none over 1, least {shares.min():.3f}")


if __name__ == "__main__":
    harness.main(experiment, seeds=16, parts=HALVES)
