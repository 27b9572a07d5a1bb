"""Evaluate a saved policy on whole episodes, and write a GIF of the first.

This runs the folder's algorithm.py, so play only folders that you trust.

    python -m sweep.play runs/lander --seed 3
"""

import argparse
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from common.config import MAX_STEPS
from PIL import Image

import envs
from common import Episode, Task
from sweep import devices, folder
from sweep.errors import Parser, UsageError, one_line_errors
from sweep.results import Policy, load
from sweep.stats import mean_interval
from sweep.text import label, number, plus_minus, say
from sweep.values import argument

ENDLESS_STEPS = 10_000  # the cap on an episode that has no time limit
MOST_FRAMES = 1000
EPISODES_AT_ONCE = 128
MAX_EPISODES = 10_000_000


class Rollout(NamedTuple):
    episode: Episode
    steps: jax.Array
    score: jax.Array
    ended: jax.Array
    key: jax.Array


def start(task: Task, index: jax.Array | int) -> Rollout:
    """Every policy meets the same episodes, from a key that no training seed has."""
    reset_key, key = jax.random.split(jax.random.fold_in(jax.random.key(np.uint32(2**31)), index))
    return Rollout(task.reset(reset_key), jnp.int32(0), jnp.zeros(()), jnp.bool(False), key)


def advance(task: Task, policy: Policy, rollout: Rollout) -> Rollout:
    key, action_key, env_key = jax.random.split(rollout.key, 3)
    episode, step = task.step(env_key, rollout.episode, policy(rollout.episode.obs, action_key))
    return Rollout(episode, rollout.steps + 1, step.score, step.done, key)


def evaluate(
    task: Task, policy: Policy, episodes: int, max_steps: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each episode's return, its length, and whether it ended within `max_steps`."""

    def one_episode(index: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        last = jax.lax.while_loop(
            lambda rollout: ~rollout.ended & (rollout.steps < max_steps),
            functools.partial(advance, task, policy),
            start(task, index),
        )
        return last.score, last.steps, last.ended

    # Whole batches, since a remainder would be compiled a second time.
    batch = min(episodes, EPISODES_AT_ONCE)
    indices = np.arange(episodes + -episodes % batch).reshape(-1, batch)
    scores, steps, ended = (
        np.ravel(x)[:episodes] for x in jax.lax.map(jax.vmap(one_episode), indices)
    )
    return scores, steps, ended


def write_gif(path: Path, task: Task, policy: Policy, max_steps: int) -> None:
    step = jax.jit(functools.partial(advance, task, policy))
    rollout, frames = jax.jit(functools.partial(start, task))(0), list[Image.Image]()
    while not rollout.ended and len(frames) < min(max_steps, MOST_FRAMES):
        frames.append(Image.fromarray(task.env.draw(rollout.episode.env_state, task.params)))
        rollout = step(rollout)
    milliseconds = int(np.clip(6000 / len(frames), 20, 200))  # a short episode plays slowly
    with folder.atomic(path, "--gif") as file:
        options = {"append_images": frames[1:], "duration": milliseconds, "loop": 0}
        frames[0].save(file, "GIF", save_all=True, **options)


def main(argv: Sequence[str] | None = None) -> None:
    with one_line_errors():
        args = _arguments(argv)
        devices.cache_compilations()
        run = load(args.run)
        seed = run.config["first_seed"] if args.seed is None else args.seed
        policy, env = run.policy(seed, args.cell), run.cells[args.cell]["env"]
        task = Task(*envs.make(policy.config.env, **policy.config.env_params))
        can_draw = hasattr(task.env, "draw")
        no_picture = f"{env} has no draw(state, params) method, so there is no GIF"
        if args.gif and not can_draw:
            raise UsageError(f"--gif: {no_picture}")
        if run.summary[run.rows(args.cell)].set_index("seed")["diverged"][seed]:
            say("note: this run diverged, so its actions may mean nothing")

        cap = args.max_steps or (task.time_limit if task.time_limit <= MAX_STEPS else ENDLESS_STEPS)
        print(f"{run.config['algorithm']} on {env}, seed {seed}", label(run.swept(args.cell)))
        print(_outcome(task, cap, *evaluate(task, policy, args.episodes, cap)), flush=True)
        if args.no_gif:
            return
        if can_draw:
            gif = args.gif or run.path / "play" / f"cell{args.cell}-seed{seed}.gif"
            write_gif(gif.expanduser(), task, policy, cap)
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
    parser.add_argument("--seed", type=argument(int, 0), help="which run (default: the first)")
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
