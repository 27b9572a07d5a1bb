"""Evaluate a saved policy on whole episodes, and write a GIF of the first.

This runs the folder's code, so play only folders that you trust.

    python -m sweep.play runs/lander --seed 3
"""

import argparse
import dataclasses
import functools
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from PIL import Image

from common import MAX_STEPS, Task, select
from sweep.arguments import Parser, argument
from sweep.errors import UsageError, one_line_errors
from sweep.report import stats
from sweep.report.stats import mean_interval
from sweep.store import evaluation, files
from sweep.store.policy import Policy
from sweep.store.results import load
from sweep.text import label, number, plus_minus, say
from sweep.train import devices

MOST_FRAMES = 1000
MAX_EPISODES = 10_000_000
KEY = np.uint32(2**31)  # every policy meets the same episodes, from a key that no seed has


def evaluate(policies: Policy, episodes: int, cap: int, greedy: bool) -> tuple[np.ndarray, ...]:
    """`evaluation.play` for each seed, as [seeds, episodes]."""

    def one_seed(state: Any) -> tuple:
        policy = dataclasses.replace(policies, state=state)
        return evaluation.play(policy, jax.random.key(KEY), episodes, cap, greedy)

    return jax.device_get(jax.lax.map(one_seed, policies.state))


def draw(env: Any, state: Any, params: Any) -> np.ndarray:
    """A gymnax wrapper passes `draw` on to its environment, but not that environment's state."""
    if hasattr(type(env), "draw") or not hasattr(env, "_env"):
        return env.draw(state, params)
    return draw(env._env, getattr(state, "env_state", state), params)


def write_gif(path: Path, policy: Policy, max_steps: int, greedy: bool) -> None:
    task, frames = policy.task, list[Image.Image]()
    step = jax.jit(functools.partial(evaluation.advance, policy, greedy))
    rollout = jax.jit(
        lambda: evaluation.start(policy, jax.random.fold_in(jax.random.key(KEY), 0))
    )()
    while not rollout.ended and len(frames) < min(max_steps, MOST_FRAMES):
        frames.append(Image.fromarray(draw(task.env, rollout.episode.env_state, task.params)))
        rollout = step(rollout)
    milliseconds = int(np.clip(6000 / len(frames), 20, 200))  # a short episode plays slowly
    options, file = {"append_images": frames[1:], "duration": milliseconds, "loop": 0}, io.BytesIO()
    frames[0].save(file, "GIF", save_all=True, **options)
    files.export(path.parent, {path.name: file.getvalue()})


def main(argv: Sequence[str] | None = None) -> None:
    with one_line_errors():
        args = _arguments(argv)
        devices.cache_compilations()
        run = load(args.run)
        first = run.manifest.first_seed
        seeds = [first if args.seed is None else args.seed]
        seeds = list(range(first, first + run.manifest.seeds)) if args.all_seeds else seeds
        policies = run.policies(args.cell, seeds)
        task, env = policies.task, run.cells[args.cell]["env"]
        can_draw = hasattr(task.env, "draw")
        no_picture = f"{env} has no draw(state, params) method, so there is no GIF"
        if args.gif and not can_draw:
            raise UsageError(f"--gif: {no_picture}")
        diverged = run.summary[run.rows(args.cell)].set_index("seed")["diverged"][seeds].sum()
        if diverged:
            which = f"{diverged} of these runs" if len(seeds) > 1 else "this run"
            say(f"note: {which} diverged, so the actions may mean nothing")

        cap = args.max_steps or evaluation.step_cap(task)
        outcomes = evaluate(policies, args.episodes, cap, args.greedy)
        whose = f"seeds {first} to {seeds[-1]}" if len(seeds) > 1 else f"seed {seeds[0]}"
        print(f"{run.manifest.algorithm} on {env}, {whose}", label(run.swept(args.cell)))
        for index, seed in enumerate(seeds):
            prefix = f"seed {seed}: " if len(seeds) > 1 else ""
            print(prefix + _outcome(task, cap, *select(outcomes, index)), flush=True)
        if len(seeds) > 1:
            scores = outcomes[0] / outcomes[1] if task.continuing else outcomes[0]
            mean = plus_minus(*mean_interval(mean_interval(scores.T)[0]))
            too_few = f"; {stats.TOO_FEW}" if len(seeds) < stats.ENOUGH_SEEDS else ""
            print(f"over {len(seeds):,} seeds: {mean} (95% interval){too_few}")
        if args.no_gif or (args.all_seeds and not args.gif):
            return
        if can_draw:
            gif = args.gif or run.path / "play" / f"cell{args.cell}-seed{seeds[0]}.gif"
            policy = dataclasses.replace(policies, state=select(policies.state, 0))
            write_gif(gif.expanduser(), policy, cap, args.greedy)
            print(f"the first episode is in {gif}")
        else:
            print(no_picture)


def _outcome(task: Task, cap: int, scores: np.ndarray, steps: np.ndarray, ended: np.ndarray) -> str:
    interval = " (95% interval)" if len(scores) > 1 else ""
    if task.continuing:
        mean = plus_minus(*mean_interval(scores / steps))
        return f"mean reward {mean}{interval} over {len(scores):,} stretch(es) of {cap:,} steps"
    mean, length = plus_minus(*mean_interval(scores)), number(steps.mean())
    lines = [f"return {mean}{interval} over {len(scores):,} episode(s) of mean length {length}"]
    if cut := (~ended).sum():
        lines.append(f"{cut:,} were cut at --max-steps {cap:,}, and count with their return so far")
    if broken := (~np.isfinite(scores)).sum():
        lines.append(f"{broken:,} had no finite return, and are left out of the mean")
    return "\n".join(lines)


def _arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = Parser(prog="python -m sweep.play", description=__doc__)
    parser.add_argument("run", metavar="RUN", help="a finished run folder")
    whose = parser.add_mutually_exclusive_group()
    whose.add_argument("--seed", type=argument(int, 0), help="which run (default: the first)")
    whose.add_argument("--all-seeds", action="store_true", help="every run of the cell")
    parser.add_argument("--greedy", action="store_true", help="take the likeliest action")
    parser.add_argument("--cell", type=argument(int, 0), default=0, help="of a sweep (default: 0)")
    episodes = argument(int, 1, MAX_EPISODES)
    parser.add_argument("--episodes", type=episodes, default=100, help="(default: 100)")
    cap = (
        f"cut an episode here (default: its time limit, or with none {evaluation.ENDLESS_STEPS:,})"
    )
    parser.add_argument("--max-steps", type=argument(int, 1, MAX_STEPS), help=cap)
    gif = parser.add_mutually_exclusive_group()
    gif.add_argument("--gif", type=Path, metavar="FILE", help="(default: under RUN/play)")
    gif.add_argument("--no-gif", action="store_true", help="only evaluate")
    return parser.parse(argv)


if __name__ == "__main__":
    main()
