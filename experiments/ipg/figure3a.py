"""IPG paper, figure 3a: episodes of AdaptChain completed in 25,000 steps, with a sweep of ω.

The figure's seeds pick each method's step size, and the second table scores it on other seeds.
"""

import argparse

from algos import ipg, ipg_omega, reinforce
from experiments import comparing, harness
from sweep.report.stats import mean_interval

METHODS = {
    "IPG": (ipg, {}),
    "REINFORCE": (reinforce, {}),
    **{f"ω={omega}": (ipg_omega, {"omega": omega}) for omega in (0.001, 0.01, 0.1)},
}


def experiment(args: argparse.Namespace) -> None:
    steps, exponents = (500, (-6, -4)) if args.quick else (25_000, range(-10, -1))
    settings = {"env": "AdaptChain", "gamma": 0.9, "total_steps": steps, "seeds": args.seeds}
    grid = comparing.OTHER_SEEDS | {"sweep": {"lr": comparing.powers_of_two(exponents)}}
    swept, best = [], []
    with harness.figure(args, "ipg_figure3a", size=(6.5, 4)) as (axes,):
        for label, (module, own) in list(METHODS.items())[: 2 if args.quick else None]:
            run = harness.train(module, args.out / label / "all", settings, own, grid)
            swept += comparing.sensitivity(axes, run, "episodes", label)
            lr = comparing.best_setting(run, "episodes")["lr"]
            run = harness.train(module, args.out / label / "best", settings, own, lr=lr)
            mean, spread = mean_interval(run.summary["episodes"].to_numpy(float))
            best.append({"method": label, "lr": lr, "episodes": mean, "episodes_ci": spread})
        title = f"AdaptChain, γ=0.9: {args.seeds:,} runs, 95% band"
        axes.set(title=title, ylabel=f"episodes in {steps:,} steps")
        axes.legend()
    harness.save_table(args, "ipg_figure3a_step_sizes", swept, show=False)
    harness.save_table(args, "ipg_figure3a", best)


if __name__ == "__main__":
    harness.main(experiment, seeds=500)
