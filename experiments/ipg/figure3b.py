"""IPG paper, figures 3b to 3d, 5 and 6: IPG, REINFORCE and AC(1) on CartPole-v0, with SGD.

The top row is the AUC against the step size for each width. The bottom row runs each method's best
setting again on other seeds. AC(1) takes the time limit as terminal, as the other two must.
"""

import argparse
from typing import Any

from algos import ac_lambda, ipg, reinforce
from experiments import comparing, harness

CRITIC_EXPONENTS = (-20, -16, -12, -8)


def experiment(args: argparse.Namespace) -> None:
    steps, widths = (500, (4,)) if args.quick else (100_000, (8, 32, 64))
    sizes = {"lr": comparing.powers_of_two((-15, -13) if args.quick else range(-17, -9))}
    critics = {"critic_lr": comparing.powers_of_two(CRITIC_EXPONENTS)}
    methods: dict[str, tuple[Any, dict, dict]] = {
        "IPG": (ipg, {}, sizes),
        "REINFORCE": (reinforce, {}, sizes),
        "AC(1)": (ac_lambda, {"lam": 1, "bootstrap_time_limit": False}, sizes | critics),
    }
    swept_rows, best_rows = [], []
    layout = {"panels": 2 * len(widths), "columns": len(widths), "size": (4.4, 3.4)}
    with harness.figure(args, "ipg_figure3b", **layout) as panels:
        for top, bottom, width in zip(panels, panels[len(widths) :], widths, strict=False):
            rows, lines = [], {}
            for label, (module, own, grid) in methods.items():
                out = args.out / f"{module.__name__}-{width}"
                own = own | {"hidden_size": width, "total_steps": steps, "seeds": args.seeds}
                run = harness.train(module, out / "all", own, comparing.OTHER_SEEDS, sweep=grid)
                if module is ac_lambda:
                    for power in CRITIC_EXPONENTS:
                        name = f"AC(1), critic {comparing.as_power(2.0**power)}"
                        rows += comparing.sensitivity(top, run, "auc", name, critic_lr=2.0**power)
                else:
                    rows += comparing.sensitivity(top, run, "auc", label)
                best = comparing.best_setting(run)
                lines[label] = (harness.train(module, out / "best", own, best), 0)
            swept_rows += [{"width": width} | row for row in rows]
            for row, (run, _) in zip(comparing.compare(bottom, lines), lines.values(), strict=True):
                chosen = {name: run.cells[0].get(name) for name in ("lr", "critic_lr")}
                best_rows.append({"width": width} | row | chosen)
            top.set(
                title=f"Width {width}: {args.seeds} runs, 95% band", ylabel="AUC", ylim=(0, 220)
            )
            bottom.set(title=f"Width {width}: best settings, other seeds", ylim=(0, 205))
        panels[0].legend(ncols=2, loc="upper left")
    harness.save_table(args, "ipg_figure3b_step_sizes", swept_rows, show=False)
    harness.save_table(args, "ipg_figure3b", best_rows)


if __name__ == "__main__":
    harness.main(experiment, seeds=16)
