"""IAE paper, figure 4: learning curves of IAE, GAE and Monte Carlo in both reward settings.

All have the paper's PPO settings, scaled down, and the placebo is IAE with no dependency model.

cells   the paper's 8×8 grid, with one pixel a cell, and an MLP
frames  a 5×5 grid on frames of 40×40, and the paper's CNN; it takes half of --seeds
paper   the paper's 128×128 frames and 2 million steps, which need an accelerator
"""

import argparse
from typing import Any

from algos import ppo_gae, ppo_iae
from experiments import comparing, harness
from experiments.iae import shared

PENALTIES = (0.03, 0.0)
FRAMES = shared.MINI | {"env": "PixelGrid-mini", "env_params": {"cell_pixels": 8}}
FRAMES |= {"network": "nature", "total_steps": 30_000, "model_lr": 1e-3}
SIZES: dict[str, dict[str, Any]] = {
    "cells": shared.SCALED | {"env": "PixelGrid-lowres"},
    "frames": FRAMES,
    "paper": ppo_iae.PAPER | {"env": "PixelGrid"},
}


def for_gae(settings: dict[str, Any]) -> dict[str, Any]:
    """Every setting that the two files share, as IAE has it, so that no tuned row parts them."""
    config = ppo_iae.Config(**settings)
    own = ppo_gae.Config.field_types()
    return {name: x for name, x in vars(config).items() if name in own or name == "env_params"}


def draw_size(args: argparse.Namespace, size: str) -> None:
    settings, seeds = SIZES[size] | (shared.QUICK if args.quick else {}), harness.fresh_seeds(args)
    if size == "frames":
        seeds["seeds"] = max(args.seeds // 2, 2)
    ppo_settings = for_gae(settings)
    lam = ppo_settings.pop("gae_lambda")
    grids = {"hindsight": [1] if size == "frames" else [1, 0]}, {"gae_lambda": [lam, 1]}
    both = {"step_penalty": PENALTIES}
    out = args.out / size
    ours = harness.train(ppo_iae, out / "iae", settings, seeds, sweep=both | grids[0])
    theirs = harness.train(ppo_gae, out / "gae", ppo_settings, seeds, sweep=both | grids[1])

    rows = []
    with harness.figure(args, f"iae_figure4_{size}", panels=2) as panels:
        for axes, penalty in zip(panels, PENALTIES, strict=True):
            iae, *placebo = comparing.cells_where(ours, step_penalty=penalty)
            gae, monte_carlo = comparing.cells_where(theirs, step_penalty=penalty)
            lines = {"IAE": (ours, iae), f"GAE, λ={lam}": (theirs, gae)}
            lines |= {"Monte Carlo": (theirs, monte_carlo)}
            if placebo:
                lines["IAE's placebo"] = ours, placebo[0]
            rows += [{"step_penalty": penalty} | row for row in comparing.compare(axes, lines)]
            axes.set_title(f"Step penalty {penalty:g}: {seeds['seeds']} seeds, 95% band")
    harness.save_table(args, f"iae_figure4_{size}", rows)


def experiment(args: argparse.Namespace) -> None:
    for size in args.only:
        draw_size(args, size)


if __name__ == "__main__":
    harness.main(experiment, seeds=8, parts=SIZES)
