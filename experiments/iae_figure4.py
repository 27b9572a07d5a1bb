"""IAE paper, figure 4: learning curves of IAE, GAE and Monte Carlo in both reward settings.

A fourth line is GAE at the λ with the best AUC on other seeds. All use the same PPO settings.
"""

import argparse

import comparing
import grid_shared as shared
import harness

from algos import ppo_gae, ppo_iae

PENALTIES = (0.03, 0.0)
LAMBDAS = "0,0.5,0.8,0.9,0.95"


def experiment(args: argparse.Namespace) -> None:
    size, both = shared.size_flags(args), "step_penalty=" + ",".join(map(str, PENALTIES))
    flags = [*size, "--seeds", args.seeds]
    ours = harness.train(ppo_iae, args.out / "iae", *flags, "--sweep", both)
    search = [*size, *shared.TUNING_SEEDS, "--sweep", both, f"gae_lambda={LAMBDAS}"]
    tuning = harness.train(ppo_gae, args.out / "gae-tuning", *search)

    rows = []
    with harness.figure(args, f"iae_figure4_{args.env}", columns=2) as panels:
        for axes, penalty in zip(panels, PENALTIES, strict=True):
            best = comparing.best_setting(tuning, step_penalty=penalty)["gae_lambda"]
            lines = {"IAE": (ours, comparing.cells_where(ours, step_penalty=penalty)[0])}
            baselines = {"GAE, λ=0.95": 0.95, "Monte Carlo": 1.0, f"GAE, best λ={best:g}": best}
            for label, lam in baselines.items():
                setting = ["--gae-lambda", lam, "--env-params", f"step_penalty={penalty}"]
                out = args.out / f"gae-{lam:g}-penalty-{penalty:g}"
                lines[label] = (harness.train(ppo_gae, out, *flags, *setting), 0)
            rows += [{"step_penalty": penalty} | row for row in comparing.compare(axes, lines)]
            axes.set_title(f"{args.env}, step penalty {penalty:g}: {args.seeds} seeds, 95% band")
    harness.save_table(args, f"iae_figure4_{args.env}", rows)


if __name__ == "__main__":
    harness.main(experiment, seeds=10, env="PixelGrid")
