"""The paper's estimator as printed, each of our two changes to it, and its placebo.

All have the step penalty and the paper's PPO settings. credit/compare.py has the tuned GAE.
"""

import argparse

from algos import ppo_iae_paper
from experiments import comparing, harness
from experiments.iae_paper import shared


def experiment(args: argparse.Namespace) -> None:
    settings = shared.paper_ppo(args) | shared.paper_models(args) | {"seeds": args.seeds}
    near = {"keep_near": [settings.pop("keep_near"), 0]}
    centred = harness.train(
        ppo_iae_paper, args.out / "centred", settings, sweep=near | {"hindsight": [1, 0]}
    )
    uncentred = harness.train(
        ppo_iae_paper, args.out / "uncentred", settings, sweep=near, centre=False
    )
    lines = {
        "both changes": (centred, 0),
        "both changes, placebo": (centred, 1),
        "centred only": (centred, 2),
        "centred only, placebo": (centred, 3),
        "near rewards kept only": (uncentred, 0),
        "as printed": (uncentred, 1),
    }
    with harness.figure(args, f"iae_ablation_{args.env}", size=(8, 4)) as (axes,):
        rows = comparing.compare(axes, lines)
        axes.set_title(f"{args.env}, step penalty 0.03: {args.seeds} seeds, 95% band")
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    harness.save_table(args, f"iae_ablation_{args.env}", rows)


if __name__ == "__main__":
    harness.main(experiment, seeds=10, env="PixelGrid")
