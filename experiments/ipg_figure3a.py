"""IPG paper, figure 3a: episodes of AdaptChain completed in 25,000 steps, with a sweep of ω."""

import argparse

import comparing
import harness

from algos import ipg, ipg_omega, reinforce

OMEGAS = (0.001, 0.01, 0.1)


def experiment(args: argparse.Namespace) -> None:
    steps, exponents = (500, (-6, -4)) if args.quick else (25_000, range(-10, -1))
    flags = ["--env", "AdaptChain", "--gamma", 0.9, "--total-steps", steps, "--seeds", args.seeds]
    flags += ["--sweep", comparing.powers_of_two("lr", exponents)]
    plain = {
        "IPG": harness.train(ipg, args.out / "ipg", *flags),
        "REINFORCE": harness.train(reinforce, args.out / "reinforce", *flags),
    }
    omegas = "omega=" + ",".join(map(str, OMEGAS))
    between = harness.train(ipg_omega, args.out / "ipg_omega", *flags, omegas)

    rows = []
    with harness.figure(args, "ipg_figure3a", size=(6.5, 4)) as (axes,):
        for label, run in plain.items():
            rows += comparing.sensitivity(axes, run, "episodes", label)
        for omega in OMEGAS:
            rows += comparing.sensitivity(axes, between, "episodes", f"ω={omega}", omega=omega)
        title = f"AdaptChain, γ=0.9: {args.seeds:,} runs, 95% band"
        axes.set(title=title, ylabel=f"episodes in {steps:,} steps")
        axes.legend()
    harness.save_table(args, "ipg_figure3a", rows)


if __name__ == "__main__":
    harness.main(experiment, seeds=1000)
