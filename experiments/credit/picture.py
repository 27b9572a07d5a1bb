"""What hindsight found in a run of ppo_iae.py: its gates at the end, and its three logs.

This runs the folder's code, so draw only folders that you trust.

    python -m experiments.credit.picture runs/iae --out hindsight.png
"""

import sys
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import sweep
from experiments import comparing
from sweep.arguments import Parser, argument
from sweep.errors import one_line_errors
from sweep.report import plots

LOGS = ("actions_that_matter", "credit_reach", "advantage_shift")
MOST_SEEDS = 16


def late_logs(run: sweep.Run, cell: int) -> dict[str, float]:
    """Each log's mean after the first fifth of training, in which the model is still learning.

    All are 0 for a file with no hindsight.
    """
    if LOGS[0] not in run.curves:
        return dict.fromkeys(LOGS, 0.0)
    curves = {name: run.score_curves(cell, name)[1] for name in LOGS}
    return {name: np.nan_to_num(x[:, x.shape[1] // 5 :]).mean() for name, x in curves.items()}


def mean_gates(run: sweep.Run, cell: int) -> np.ndarray:
    """[the action's step in its episode, k] on fresh episodes; NaN where there was no such pair."""
    first = run.manifest.first_seed
    policies = run.policies(cell, list(range(first, first + min(run.manifest.seeds, MOST_SEEDS))))
    file, config = sys.modules[type(policies.config).__module__], policies.config

    def one_seed(state: Any) -> tuple[jax.Array, ...]:
        reset_key, key = jax.random.split(jax.random.key(0))
        episodes = jax.vmap(policies.task.reset)(jax.random.split(reset_key, config.num_envs))
        state, steps = file.rollout(config, state._replace(episodes=episodes), key)
        policy = file.actor_critic(config, state, steps.obs)[0]
        slices = file.make_slices(config, state, steps, policy)[1]
        own, later = jax.vmap(lambda data: file.gates(config, state.model, data))(slices)
        same_step = jnp.eye(config.num_steps, dtype=bool)
        is_pair = jax.vmap(file.later_steps)(steps.done) | same_step
        return later + own[..., None] * same_step, is_pair, steps.age

    gates, is_pair, age = map(np.asarray, jax.lax.map(one_seed, policies.state))
    *slices, t, u = np.nonzero(is_pair)
    place = age[*slices, t], u - t
    totals, counts = np.zeros((2, place[0].max() + 1, place[1].max() + 1))
    np.add.at(totals, place, gates[is_pair])
    np.add.at(counts, place, 1)
    return totals / np.where(counts, counts, np.nan)


def draw_gates(axes: Any, run: sweep.Run, cell: int) -> None:
    drawn = axes.imshow(mean_gates(run, cell), vmin=0, vmax=1, cmap="viridis", aspect="auto")
    axes.figure.colorbar(drawn, ax=axes, label="mean gate")
    axes.set(xlabel="steps after the action", ylabel="step of the action")
    axes.set_title(f"What hindsight found on {run.cells[cell]['env'].rpartition(':')[2]}")
    axes.grid(False)


def main() -> None:
    with one_line_errors():
        parser = Parser(prog="python -m experiments.credit.picture", description=__doc__)
        parser.add_argument("run", metavar="RUN", help="a finished run folder")
        parser.add_argument("--cell", type=argument(int, 0), default=0, help="(default: 0)")
        parser.add_argument("--out", type=Path, help="(default: RUN/hindsight.png)")
        args = parser.parse(None)
        run = sweep.load(args.run)
        if not run.curves.keys() >= set(LOGS):
            raise sweep.UsageError(f"{run.path} is no run of ppo_iae.py: it has no {LOGS[0]}")
        out = args.out or run.path / "hindsight.png"
        with plots.figure(out, panels=4, size=(4.4, 3.1)) as (first, *others):
            draw_gates(first, run, args.cell)
            for axes, name in zip(others, LOGS, strict=True):
                comparing.draw_mean(axes, *run.score_curves(args.cell, name), "")
                axes.set(title=name, ylim=(0, None))
                plots.steps_axis(axes)
        print(f"the picture is in {out}")


if __name__ == "__main__":
    main()
