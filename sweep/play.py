"""Evaluate a saved policy on whole episodes, and write a GIF of the first.

This runs the folder's code, so play only folders that you trust.

    python -m sweep.play runs/lander --seed 3
"""

import argparse
import dataclasses
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from PIL import Image

from common import MAX_STEPS, Task, select
from sweep import held_out
from sweep.arguments import Parser, argument
from sweep.cli import assignments
from sweep.errors import UsageError, one_line_errors
from sweep.report import stats
from sweep.store import files
from sweep.store.policy import ENDLESS_STEPS, Policy
from sweep.store.run import load
from sweep.text import label, number, say
from sweep.train import devices

MOST_FRAMES = 1000
MAX_EPISODES = 10_000_000
KEY = np.uint32(2**31)  # every policy meets the same episodes, from a key that no seed has


def draw(env: Any, state: Any, params: Any) -> np.ndarray:
    """A gymnax wrapper passes `draw` on to its environment, but not that environment's state."""
    if hasattr(type(env), "draw") or not hasattr(env, "_env"):
        return env.draw(state, params)
    return draw(env._env, getattr(state, "env_state", state), params)


def write_gif(path: Path, policy: Policy, max_steps: int, greedy: bool) -> None:
    task, frames, step = policy.task, list[Image.Image](), jax.jit(policy.advance, static_argnums=1)
    rollout = jax.jit(policy.start)(jax.random.fold_in(jax.random.key(KEY), 0))
    while not rollout.ended and len(frames) < min(max_steps, MOST_FRAMES):
        frames.append(Image.fromarray(draw(task.env, rollout.episode.env_state, task.params)))
        rollout = step(rollout, greedy)
    milliseconds = int(np.clip(6000 / len(frames), 20, 200))  # a short episode plays slowly
    options, file = {"append_images": frames[1:], "duration": milliseconds, "loop": 0}, io.BytesIO()
    frames[0].save(file, "GIF", save_all=True, **options)
    files.export(path.parent, {path.name: file.getvalue()})


def main(argv: Sequence[str] | None = None) -> None:
    with one_line_errors():
        args = _arguments(argv)
        devices.cache_compilations()
        run, given = load(args.run), assignments("env_params", args.env_params)
        seeds = run.manifest.all_seeds if args.seed is None else [args.seed]
        seeds = seeds if args.all_seeds or given else seeds[:1]
        policies = run.policies(args.cell, seeds)
        env, cap = run.cells[args.cell]["env"], args.max_steps or policies.step_cap
        can_draw = hasattr(policies.task.env, "draw")
        no_picture = f"{env} has no draw(state, params) method, so there is no GIF"
        if args.gif and not can_draw:
            raise UsageError(f"--gif: {no_picture}")
        if lost := run.summary[run.rows(args.cell)].set_index("seed")["diverged"][seeds].sum():
            say(f"note: {lost} of {len(seeds)} run(s) diverged, so the actions may mean nothing")

        tests = held_out.configs(policies, given) if given else [policies.config]
        keys = jax.numpy.full(len(seeds), jax.random.key(KEY))
        if given:  # each seed has its own episodes, so that a report's interval counts their luck
            keys = jax.vmap(jax.random.fold_in)(keys, np.array(seeds))
        how = keys, args.episodes, args.max_steps, args.greedy
        whose = f"seeds {seeds[0]} to {seeds[-1]}" if len(seeds) > 1 else f"seed {seeds[0]}"
        print(f"{run.manifest.algorithm} on {env}, {whose}", label(run.swept(args.cell)))
        for config, outcome in zip(tests, held_out.play(policies, tests, *how), strict=True):
            tested = {name: config.env_params[name] for name in given}
            _show(policies.task, cap, seeds, label(tested), outcome)
            if given and args.seed is None:
                record = {"greedy": args.greedy, "cap": cap, "cut": float(outcome[2].mean())}
                held_out.keep(run, args.cell, tested, outcome[0], record)
        if args.gif or not (args.no_gif or args.all_seeds or given):
            gif = args.gif or run.path / "play" / f"cell{args.cell}-seed{seeds[0]}.gif"
            if can_draw:
                first = dataclasses.replace(policies, state=select(policies.state, 0))
                write_gif(gif.expanduser(), first, cap, args.greedy)
            print(f"the first episode is in {gif}" if can_draw else no_picture)


def _show(task: Task, cap: int, seeds: Sequence[int], test: str, outcome: tuple) -> None:
    """A line for each seed, and one for all. A test of several seeds has only the last."""
    for seed, scores, steps, is_cut in zip(seeds, *outcome, strict=True):
        mean = f"{stats.shown(scores)}{' (95% interval)' * (len(scores) > 1)} over {len(scores):,}"
        line = f"return {mean} episode(s) of mean length {number(steps.mean())}{_cut(cap, is_cut)}"
        line = f"mean reward {mean} stretch(es) of {cap:,} steps" if task.continuing else line
        if len(seeds) == 1 or not test:
            print(f"{test} {line}".strip() if len(seeds) == 1 else f"seed {seed}: {line}")
    if len(seeds) > 1:
        notes = f"; {stats.TOO_FEW}" * (len(seeds) < stats.ENOUGH_SEEDS) + _cut(cap, outcome[2])
        mean = stats.shown(outcome[0].mean(1))
        print(f"{test} over {len(seeds):,} seeds: {mean} (95% interval){notes}".strip())


def _cut(cap: int, is_cut: np.ndarray) -> str:
    note = f"; {is_cut.sum():,} were cut at --max-steps {cap:,}, and count with their return so far"
    return note if is_cut.any() else ""


def _arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = Parser(prog="python -m sweep.play", description=__doc__)
    parser.add_argument("run", metavar="RUN", help="a finished run folder")
    whose = parser.add_mutually_exclusive_group()
    whose.add_argument("--seed", type=argument(int, 0), help="which run (default: the first)")
    whose.add_argument("--all-seeds", action="store_true", help="every run of the cell")
    other = "test every seed on each of these values; reports then show the results"
    parser.add_argument("--env-params", nargs="+", default=[], metavar="NAME=VALUES", help=other)
    parser.add_argument("--greedy", action="store_true", help="take the likeliest action")
    parser.add_argument("--cell", type=argument(int, 0), default=0, help="of a sweep (default: 0)")
    episodes = argument(int, 1, MAX_EPISODES)
    parser.add_argument("--episodes", type=episodes, default=100, help="(default: 100)")
    cap = f"cut an episode here (default: its time limit, or with none {ENDLESS_STEPS:,})"
    parser.add_argument("--max-steps", type=argument(int, 1, MAX_STEPS), help=cap)
    gif = parser.add_mutually_exclusive_group()
    gif.add_argument("--gif", type=Path, metavar="FILE", help="(default: under RUN/play)")
    gif.add_argument("--no-gif", action="store_true", help="only evaluate")
    return parser.parse(argv)


if __name__ == "__main__":
    main()
