"""IAE as printed beside ours, and each of our two changes alone, with the step penalty.

The last line asks whether a short horizon alone does as well: it is GAE at the discount and λ
with the best AUC on other seeds.
"""

import argparse

import comparing
import grid_shared as shared
import harness

from algos import ppo_gae, ppo_iae


def experiment(args: argparse.Namespace) -> None:
    size = shared.size_flags(args)
    flags = [*size, "--seeds", args.seeds]
    near = ["--sweep", f"keep_near={ppo_iae.Config.for_env(args.env).keep_near},0"]
    centred = harness.train(ppo_iae, args.out / "centred", *flags, *near)
    uncentred = harness.train(ppo_iae, args.out / "uncentred", *flags, *near, "--no-centre")

    search = [*size, *shared.TUNING_SEEDS, "--sweep", "gamma=0.6,0.8,0.9", "gae_lambda=0.5,0.95"]
    best = comparing.best_setting(harness.train(ppo_gae, args.out / "gae-tuning", *search))
    setting = ["--gamma", best["gamma"], "--gae-lambda", best["gae_lambda"]]
    short = harness.train(ppo_gae, args.out / "gae-short", *flags, *setting)

    lines = {
        "IAE, ours": (centred, 0),
        "centred only": (centred, 1),
        "near rewards kept only": (uncentred, 0),
        "IAE as printed": (uncentred, 1),
        f"GAE, best γ={best['gamma']:g} and λ={best['gae_lambda']:g}": (short, 0),
    }
    with harness.figure(args, f"iae_ablation_{args.env}", size=(7, 4.2)) as (axes,):
        rows = comparing.compare(axes, lines)
        axes.set_title(f"{args.env}, step penalty 0.03: {args.seeds} seeds, 95% band")
    harness.save_table(args, f"iae_ablation_{args.env}", rows)


if __name__ == "__main__":
    harness.main(experiment, seeds=10, env="PixelGrid")
