"""IAE and GAE as they ship, and after the same search of 32 trials, on the paper's grid.

Both search the step size, the discount and the pull toward uniform play. The fourth range is each
one's own reach: λ for GAE, and the first --keep-near for IAE. The large grid takes a quarter of
--seeds.
"""

import argparse
from typing import Any

from algos import ppo_gae, ppo_iae
from experiments import comparing, harness

RANGES = {"lr": "log:1e-3:1e-2", "gamma": "0.7:1", "ent_coef": "log:0.003:0.3"}
METHODS = {"IAE": (ppo_iae, "first_keep_near"), "GAE": (ppo_gae, "gae_lambda")}
TASKS: dict[str, dict[str, Any]] = {
    "PixelGrid-mini": {"total_steps": 50_000},
    "PixelGrid-lowres": {"total_steps": 200_000, "network": "mlp"},
}


def lines(args: argparse.Namespace, env: str) -> comparing.Lines:
    settings = {"env": env} | TASKS[env] | harness.fresh_seeds(args) | harness.small_ppo(args)
    if env == "PixelGrid-lowres":
        settings["seeds"] = max(args.seeds // 4, 2)
    found = {}
    for name, (module, reach) in METHODS.items():
        out, ranges = args.out / env / name, RANGES | {reach: "0.3:1"}
        found[name] = harness.train(module, out / "defaults", settings), 0
        best = harness.search(args, module, out / "search", settings, ranges, 32)
        found[f"{name}, searched"] = best, 0
    return found


def experiment(args: argparse.Namespace) -> None:
    rows = []
    with harness.figure(args, "iae_searched", panels=len(args.only), size=(4.6, 3.2)) as panels:
        for axes, env in zip(panels, args.only, strict=True):
            own = lines(args, env)
            for row, (run, _) in zip(comparing.compare(axes, own), own.values(), strict=True):
                rows.append({"task": env} | row | {name: run.cells[0][name] for name in RANGES})
            axes.set_title(f"{env}: {row['seeds']} seeds, 95% band")
    harness.save_table(args, "iae_searched", rows)


if __name__ == "__main__":
    harness.main(experiment, seeds=32, parts=TASKS)
