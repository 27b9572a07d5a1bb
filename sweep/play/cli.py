"""Evaluate a saved policy on whole episodes and write a GIF of the first, or test every seed.

Of a sweep it takes the cell that a report with the same flags would pick. This runs the folder's
code, so play only folders that you trust.

    python -m sweep.play runs/lander --seed 3
    python -m sweep.play runs/ppo runs/rule --env-params split=test --greedy
"""

import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

import envs
from common import select
from sweep.arguments import Parser, argument
from sweep.messages import UsageError, blaming, label, number, one_line_errors
from sweep.play import gif
from sweep.play.result import Result
from sweep.play.scoring import KEY, Playing, cells_to_play, results
from sweep.report import request, stats
from sweep.store.policy import ENDLESS_STEPS
from sweep.train import devices
from sweep.train.evaluation import EPISODES

MOST_SCORES = 4  # of the environment's own, on a line


@one_line_errors()
def main(argv: Sequence[str] | None = None) -> None:
    options = _arguments(argv)
    playing = Playing(**{x.name: options.pop(x.name) for x in dataclasses.fields(Playing)})
    seed, all_seeds = options.pop("seed"), options.pop("all_seeds") or playing.test
    picture, wants_picture = options.pop("gif"), not (options.pop("no_gif") or all_seeds)
    devices.start()
    sys.path.append(str(Path.cwd()))  # so that --env module:Class finds a module here
    cells = cells_to_play(**options, playing=playing)
    if picture and len(cells) > 1:
        raise UsageError(f"--gif: {len(cells):,} cells would be played; name one with --cell")
    for run, cell in cells:
        seeds = run.manifest.all_seeds if seed is None else [seed]
        seeds = seeds if all_seeds else seeds[:1]
        if picture:
            with blaming("--env"):
                env = envs.make(playing.env)[0] if playing.env else run.policy(seed, cell).task.env
            if not hasattr(env, "draw"):  # before the episodes are played
                raise UsageError(f"--gif: {playing.env or run.cells[cell]['env']} {gif.NO_DRAW}")
        for place, result in enumerate(results(run, cell, seeds, playing)):
            if place == 0:
                first = result
                print(_heading(result, playing.env, names_folder=len(options["runs"]) > 1))
            _show(result, playing.test)
        if picture or wants_picture:
            _draw(first, playing.env, picture)


def _heading(result: Result, env: str | None, names_folder: bool) -> str:
    run, seeds = result.run, result.seeds
    whose = f"seeds {seeds[0]} to {seeds[-1]}" if len(seeds) > 1 else f"seed {seeds[0]}"
    heading = f"{run.manifest.algorithm} on {env or run.cells[result.cell]['env']}, {whose}"
    words = [f"{run.path}:" * names_folder, heading, label(run.swept(result.cell))]
    return " ".join(filter(None, [*words, f"(cell {result.cell})" * (len(run.cells) > 1)]))


def _draw(result: Result, env: str | None, asked: Path | None) -> None:
    run, cell = result.run, result.cell
    path = asked or run.path / "play" / f"cell{cell}-seed{result.seeds[0]}.gif"
    policy = dataclasses.replace(result.policy, state=select(result.policy.state, 0))
    key = jax.random.fold_in(jax.random.key(KEY), 0)
    try:
        gif.write(path, policy, key, result.cap, result.greedy)
        print(f"the first episode is in {path}")
    except gif.NoPicture as error:
        line = f"{env or run.cells[cell]['env']} {error}"
        if asked:
            raise UsageError(f"--gif: {line}") from None
        print(line)


def _show(result: Result, is_test: bool) -> None:
    """A line for each seed, and one for all. A test of several seeds has only the last."""
    seeds, cap, outcomes = result.seeds, result.cap, result.outcomes
    test, own = label(result.world.tested), list(result.means().items())[:MOST_SCORES]

    def cut(is_cut: np.ndarray) -> str:
        note = f"; {is_cut.sum():,} were cut at --max-steps {cap:,} and count as they stood"
        return note if is_cut.any() else ""

    def over_seeds(means: np.ndarray, each: np.ndarray | None) -> str:
        """As in a report, the luck of a test's episodes counts, unless they are a data set."""
        if each is None or result.instances or not is_test:
            return stats.shown(means)
        return stats.shown(means, stats.crossed_half_width(each[np.isfinite(means)]))

    for row, seed in enumerate(seeds if len(seeds) == 1 or not is_test else ()):
        scores, steps, is_cut, _ = select(outcomes, row)
        mean = f"{stats.shown(scores)}{' (95% interval)' * (len(scores) > 1)} over {len(scores):,}"
        line = f"return {mean} episode(s) of mean length {number(steps.mean())}{cut(is_cut)}"
        if result.policy.task.continuing:
            line = f"mean reward {mean} stretch(es) of {cap:,} steps"
        line += "".join(f"; {name} {number(means[row])}" for name, means in own)
        print(f"{test} {line}".strip() if len(seeds) == 1 else f"seed {seed}: {line}")
    if len(seeds) > 1:
        notes = "".join(f"; {k} {over_seeds(x, outcomes.scores.get(k))}" for k, x in own)
        notes += f"; {result.instances:,} instances" * bool(result.instances)
        notes += f"; {stats.TOO_FEW}" * (len(seeds) < stats.ENOUGH_SEEDS) + cut(outcomes.is_cut)
        mean = over_seeds(result.mean(outcomes.score), outcomes.score)
        print(f"{test} over {len(seeds):,} seeds: {mean} (95% interval){notes}".strip())


def _arguments(argv: Sequence[str] | None) -> dict[str, Any]:
    parser = Parser(prog="python -m sweep.play", description=__doc__)
    request.add_arguments(parser)
    add = parser.add_argument
    whose, picture = parser.add_mutually_exclusive_group(), parser.add_mutually_exclusive_group()
    whose.add_argument("--seed", type=argument(int), help="which run (default: the first)")
    whose.add_argument("--all-seeds", action="store_true", help="every run of the cell")
    parser.add_assignments("--env-params", "test every seed on each; reports show the results")
    add("--env", help="test every seed on another environment that it can read")
    add("--test", action="store_true", help="test every seed, even where nothing is changed")
    add("--greedy", action="store_true", help="take the likeliest action")
    add("--cell", type=argument(int), help="of a sweep (default: what a report would pick)")
    add("--episodes", help=f"(default: {EPISODES}, or in a test each instance of a data set)")
    add("--max-steps", help=f"cut an episode here (default: its time limit, or {ENDLESS_STEPS:,})")
    where = "(default: under RUN/play)"
    picture.add_argument("--gif", type=argument(Path), metavar="FILE", help=where)
    picture.add_argument("--no-gif", action="store_true", help="only evaluate")
    return request.parse(parser, argv)
