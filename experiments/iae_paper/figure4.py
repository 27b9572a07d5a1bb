"""IAE paper, figure 4: learning curves of IAE, GAE and Monte Carlo in both reward settings.

IAE is the paper's estimator. Beside the paper's three lines are its placebo, and GAE at the λ with
the best AUC on other seeds. All use the same PPO settings.
"""

import argparse

from algos import ppo_gae, ppo_iae_paper
from experiments import comparing, harness
from experiments.iae_paper import shared

PENALTIES = (0.03, 0.0)
LAMBDAS = (0, 0.5, 0.8, 0.9, 0.95)


def experiment(args: argparse.Namespace) -> None:
    size, both = shared.paper_ppo(args), {"step_penalty": PENALTIES}
    settings = size | {"seeds": args.seeds}
    own = shared.paper_models(args) | {"sweep": both | {"hindsight": [1, 0]}}
    ours = harness.train(ppo_iae_paper, args.out / "iae", settings, own)

    rows = []
    with harness.figure(args, f"iae_figure4_{args.env}", panels=2) as panels:
        for axes, penalty in zip(panels, PENALTIES, strict=True):
            cells = comparing.cells_where(ours, step_penalty=penalty)
            lines = {"IAE": (ours, cells[0]), "its placebo": (ours, cells[1])}
            task = settings | {"env_params": {"step_penalty": penalty}}
            out = args.out / f"penalty-{penalty:g}"
            for label, lam in {"GAE, λ=0.95": 0.95, "Monte Carlo": 1.0}.items():
                lines[label] = harness.train(ppo_gae, out / f"gae-{lam}", task, gae_lambda=lam), 0
            best = harness.search(args, ppo_gae, out / "best", task, {"gae_lambda": LAMBDAS})
            lines[f"GAE, best λ={best.cells[0]['gae_lambda']:g}"] = best, 0
            rows += [{"step_penalty": penalty} | row for row in comparing.compare(axes, lines)]
            axes.set_title(f"{args.env}, step penalty {penalty:g}: {args.seeds} seeds, 95% band")
    harness.save_table(args, f"iae_figure4_{args.env}", rows)


if __name__ == "__main__":
    harness.main(experiment, seeds=10, env="PixelGrid")
