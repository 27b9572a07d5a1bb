"""Off-policy IPG as the behaviour policy moves from the target (ε = 0) to uniform (ε = 1).

The score is the target policy's own return. Each ε takes its best step size on other seeds. The
chains have a time limit of 100 steps, so that a poor target policy still ends its episodes.
"""

import argparse
from typing import Any

from algos import ipg
from experiments import comparing, harness

EPSILONS = (0.0, 0.03, 0.1, 0.3, 1.0)


def chain(length: int) -> dict[str, Any]:
    limited = {"max_steps_in_episode": 100, "length": length}
    return {"env": "AdaptChain", "total_steps": 25_000, "env_params": limited}


TASKS = {
    "AdaptChain of 5": (chain(5), range(-10, 0, 2)),
    "AdaptChain of 20": (chain(20), range(-10, 0, 2)),
    "CartPole-v0": ({"env": "CartPole-v0"}, range(-18, -11)),
}


def experiment(args: argparse.Namespace) -> None:
    names, epsilons = (list(TASKS)[:1], (0.0, 1.0)) if args.quick else (list(TASKS), EPSILONS)
    rows = []
    with harness.figure(args, "ipg_off_policy", panels=len(names), size=(4.4, 4)) as panels:
        for axes, name in zip(panels, names, strict=True):
            task, exponents = TASKS[name]
            task = task | {"behaviour": "mixture"} | ({"total_steps": 500} if args.quick else {})
            out = args.out / name.replace(" ", "-")
            grid, lines = {"lr": comparing.powers_of_two(exponents)}, {}
            for epsilon in epsilons:
                own = task | {"epsilon": epsilon, "seeds": args.seeds}
                # A step that is too large ruins only a rare run, so the search needs many.
                many = {"search_seeds": 2 * args.seeds}
                run = harness.search(args, ipg, out / f"epsilon-{epsilon:g}", own, grid, **many)
                lines[f"ε={epsilon:g}, α={comparing.as_power(run.cells[0]['lr'])}"] = (run, 0)
            rows += [{"task": name} | row for row in comparing.compare(axes, lines)]
            axes.set(title=f"{name}: {args.seeds} runs, 95% band", ylabel="the target's return")
            comparing.legend_below(axes)
    harness.save_table(args, "ipg_off_policy", rows)


if __name__ == "__main__":
    harness.main(experiment, seeds=16)
