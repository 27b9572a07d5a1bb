"""IAE as printed beside ours, and each of our two changes alone, with the step penalty.

The last two lines ask whether tuning GAE does as well. It gets a critic of its own, and the
discount, λ, step size and entropy bonus with the best AUC on other seeds. IAE then takes those too.
"""

import argparse

import comparing
import grid_shared as shared
import harness

from algos import ppo_gae, ppo_iae

SEARCH = ("gamma=0.8,0.9,0.999", "gae_lambda=0.5,0.9", "lr=3e-4,1e-3", "ent_coef=0.01,0.04")


def experiment(args: argparse.Namespace) -> None:
    size = shared.size_flags(args)
    flags = [*size, "--seeds", args.seeds]
    near = ["--sweep", f"keep_near={ppo_iae.Config.for_env(args.env).keep_near},0"]
    centred = harness.train(ppo_iae, args.out / "centred", *flags, *near)
    uncentred = harness.train(ppo_iae, args.out / "uncentred", *flags, *near, "--no-centre")

    search = [*size, *shared.TUNING_SEEDS, "--no-shared-torso", "--sweep", *SEARCH]
    best = comparing.best_setting(harness.train(ppo_gae, args.out / "gae-tuning", *search))
    setting = [*flags, "--no-shared-torso", *comparing.as_flags(best)]
    described = "γ={gamma:g} λ={gae_lambda:g} α={lr:g} entropy={ent_coef:g}".format(**best)

    lines = {
        "IAE, ours": (centred, 0),
        "centred only": (centred, 1),
        "near rewards kept only": (uncentred, 0),
        "IAE as printed": (uncentred, 1),
        f"GAE, tuned: {described}": (harness.train(ppo_gae, args.out / "gae-tuned", *setting), 0),
        "IAE, with those settings": (harness.train(ppo_iae, args.out / "iae-tuned", *setting), 0),
    }
    with harness.figure(args, f"iae_ablation_{args.env}", size=(10, 4.2)) as (axes,):
        rows = comparing.compare(axes, lines)
        axes.set_title(f"{args.env}, step penalty 0.03: {args.seeds} seeds, 95% band")
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    harness.save_table(args, f"iae_ablation_{args.env}", rows)


if __name__ == "__main__":
    harness.main(experiment, seeds=10, env="PixelGrid")
