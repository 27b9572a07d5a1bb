"""Evaluate a saved policy on whole episodes, and write a GIF of the first.

This runs the folder's code, so play only folders that you trust.

    python -m sweep.play runs/lander --seed 3
"""

import argparse
import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np

import envs
from common import select
from sweep.arguments import Parser, argument
from sweep.messages import UsageError, blaming, label, number, one_line_errors
from sweep.play import gif
from sweep.play.scoring import KEY, Result, results
from sweep.report import stats
from sweep.store.policy import ENDLESS_STEPS
from sweep.store.run import load
from sweep.train import devices

MOST_SCORES = 4  # of the environment's own, on a line


@one_line_errors()
def main(argv: Sequence[str] | None = None) -> None:
    args = _arguments(argv)
    devices.start()
    sys.path.append(str(Path.cwd()))  # so that --env module:Class finds a module here
    run, is_test = load(args.run), bool(args.env_params or args.env)
    seeds = run.manifest.all_seeds if args.seed is None else [args.seed]
    seeds = seeds if args.all_seeds or is_test else seeds[:1]
    policy = run.policy(seeds[0], args.cell)
    env = args.env or run.cells[args.cell]["env"]
    with blaming("--env"):
        can_draw = hasattr(envs.make(args.env)[0] if args.env else policy.task.env, "draw")
    no_picture = f"{env} has no draw(state, params) method, so there is no GIF"
    if args.gif and not can_draw:
        raise UsageError(f"--gif: {no_picture}")

    how = args.episodes, args.max_steps, args.greedy
    first = None
    for result in results(run, args.cell, seeds, args.env, args.env_params, *how):
        if first is None:
            first = result
            whose = f"seeds {seeds[0]} to {seeds[-1]}" if len(seeds) > 1 else f"seed {seeds[0]}"
            print(f"{run.manifest.algorithm} on {env}, {whose}", label(run.swept(args.cell)))
        _show(result, is_test)
    if first and (args.gif or not (args.no_gif or args.all_seeds or is_test)):
        path = args.gif or run.path / "play" / f"cell{args.cell}-seed{seeds[0]}.gif"
        if can_draw:
            policy = dataclasses.replace(first.policy, state=select(first.policy.state, 0))
            key = jax.random.fold_in(jax.random.key(KEY), 0)
            gif.write(path, policy, key, first.cap, args.greedy)
        print(f"the first episode is in {path}" if can_draw else no_picture)


def _show(result: Result, is_test: bool) -> None:
    """A line for each seed, and one for all. A test of several seeds has only the last."""
    seeds, cap, outcomes, test = (
        result.seeds,
        result.cap,
        result.outcomes,
        label(result.world.tested),
    )
    own = list(result.means().items())[:MOST_SCORES]

    def cut(is_cut: np.ndarray) -> str:
        note = f"; {is_cut.sum():,} were cut at --max-steps {cap:,} and count as they stood"
        return note if is_cut.any() else ""

    for row, seed in enumerate(seeds if len(seeds) == 1 or not is_test else ()):
        scores, steps, is_cut, _ = select(outcomes, row)
        mean = f"{stats.shown(scores)}{' (95% interval)' * (len(scores) > 1)} over {len(scores):,}"
        line = f"return {mean} episode(s) of mean length {number(steps.mean())}{cut(is_cut)}"
        if result.policy.task.continuing:
            line = f"mean reward {mean} stretch(es) of {cap:,} steps"
        line += "".join(f"; {name} {number(means[row])}" for name, means in own)
        print(f"{test} {line}".strip() if len(seeds) == 1 else f"seed {seed}: {line}")
    if len(seeds) > 1:
        notes = "".join(f"; {name} {stats.shown(means)}" for name, means in own)
        notes += f"; {stats.TOO_FEW}" * (len(seeds) < stats.ENOUGH_SEEDS) + cut(outcomes.is_cut)
        mean = stats.shown(outcomes.score.mean(1))
        print(f"{test} over {len(seeds):,} seeds: {mean} (95% interval){notes}".strip())


def _arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = Parser(prog="python -m sweep.play", description=__doc__)
    parser.add_argument("run", metavar="RUN", help="a finished run folder")
    whose, picture = parser.add_mutually_exclusive_group(), parser.add_mutually_exclusive_group()
    whose.add_argument("--seed", type=argument(int), help="which run (default: the first)")
    whose.add_argument("--all-seeds", action="store_true", help="every run of the cell")
    parser.add_assignments("--env-params", "test every seed on each; reports show the results")
    parser.add_argument("--env", help="test every seed on another environment that it can read")
    parser.add_argument("--greedy", action="store_true", help="take the likeliest action")
    parser.add_argument("--cell", type=argument(int), default=0, help="of a sweep (default: 0)")
    parser.add_argument("--episodes", default=100, help="(default: 100)")
    cap = f"cut an episode here (default: its time limit, or with none {ENDLESS_STEPS:,})"
    parser.add_argument("--max-steps", help=cap)
    where = "(default: under RUN/play)"
    picture.add_argument("--gif", type=argument(Path), metavar="FILE", help=where)
    picture.add_argument("--no-gif", action="store_true", help="only evaluate")
    return parser.parse(argv)
