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

import envs
from common import MAX_STEPS, Task, jit, select
from sweep import values
from sweep.arguments import Parser, argument
from sweep.messages import UsageError, blaming, label, number, one_line_errors, say
from sweep.report import stats
from sweep.store import files
from sweep.store.manifest import Manifest, as_stored
from sweep.store.policy import ENDLESS_STEPS, Policy
from sweep.store.run import Run, load
from sweep.train import cells, devices, grid

MOST_FRAMES = 1000
SHAPE_ERRORS = (TypeError, ValueError, KeyError)  # of weights that do not fit an observation
KEY = np.uint32(2**31)  # every policy meets the same episodes, from a key that no seed has


@one_line_errors()
def main(argv: Sequence[str] | None = None) -> None:
    args = _arguments(argv)
    devices.start()
    run, is_test = load(args.run), bool(args.env_params)
    seeds = run.manifest.all_seeds if args.seed is None else [args.seed]
    seeds = seeds if args.all_seeds or is_test else seeds[:1]
    policies = run.policies(args.cell, seeds)
    config, cap = policies.config, args.max_steps or policies.step_cap
    env, can_draw = run.cells[args.cell]["env"], hasattr(policies.task.env, "draw")
    no_picture = f"{env} has no draw(state, params) method, so there is no GIF"
    if args.gif and not can_draw:
        raise UsageError(f"--gif: {no_picture}")
    if lost := run.summary[run.rows(args.cell)].set_index("seed")["diverged"][seeds].sum():
        say(f"note: {lost} of {len(seeds)} run(s) diverged, so the actions may mean nothing")
    for name, text in args.env_params.items():
        with blaming(f"--env-params {name}"):
            args.env_params[name] = values.read_list(text, grid.parameter_type(config.env, name))
            for value in args.env_params[name]:
                grid.check(dataclasses.replace(config, env_params={name: value}))

    @jit
    def play(config: Any, states: Any) -> tuple:
        def one(state: Any, seed: jax.Array) -> tuple:
            # In a test each seed has its own episodes, so that an interval counts their luck.
            key = jax.random.fold_in(jax.random.key(KEY), seed) if is_test else jax.random.key(KEY)
            policy = Policy(config, state, run.algorithm, run.algorithm.task(config))
            return policy.play(key, args.episodes, args.max_steps, args.greedy)

        return jax.lax.map(lambda own: one(*own), (states, np.array(seeds)))

    whose = f"seeds {seeds[0]} to {seeds[-1]}" if len(seeds) > 1 else f"seed {seeds[0]}"
    print(f"{run.manifest.algorithm} on {env}, {whose}", label(run.swept(args.cell)))
    for tested in cells.combinations(args.env_params):
        changed = dataclasses.replace(config, env_params=config.env_params | tested)
        if tested:
            with blaming(f"--env-params: this policy cannot read {label(tested)}", SHAPE_ERRORS):
                play.trace(changed, policies.state)
        outcome = jax.device_get(play(changed, policies.state))
        _show(policies.task, cap, seeds, label(tested), outcome)
        if is_test and args.seed is None:
            how = {"greedy": args.greedy, "cap": cap, "cut": float(outcome[2].mean())}
            _keep(run, args.cell, tested, outcome[0], how)
    if args.gif or not (args.no_gif or args.all_seeds or is_test):
        gif = args.gif or run.path / "play" / f"cell{args.cell}-seed{seeds[0]}.gif"
        if can_draw:
            first = dataclasses.replace(policies, state=select(policies.state, 0))
            _write_gif(gif, first, cap, args.greedy)
        print(f"the first episode is in {gif}" if can_draw else no_picture)


def _show(task: Task, cap: int, seeds: Sequence[int], test: str, outcome: tuple) -> None:
    """A line for each seed, and one for all. A test of several seeds has only the last."""

    def cut(is_cut: np.ndarray) -> str:
        note = f"; {is_cut.sum():,} were cut at --max-steps {cap:,} and count as they stood"
        return note if is_cut.any() else ""

    for seed, scores, steps, is_cut in zip(seeds, *outcome, strict=True):
        mean = f"{stats.shown(scores)}{' (95% interval)' * (len(scores) > 1)} over {len(scores):,}"
        line = f"return {mean} episode(s) of mean length {number(steps.mean())}{cut(is_cut)}"
        line = f"mean reward {mean} stretch(es) of {cap:,} steps" if task.continuing else line
        if len(seeds) == 1 or not test:
            print(f"{test} {line}".strip() if len(seeds) == 1 else f"seed {seed}: {line}")
    if len(seeds) > 1:
        notes = f"; {stats.TOO_FEW}" * (len(seeds) < stats.ENOUGH_SEEDS) + cut(outcome[2])
        mean = stats.shown(outcome[0].mean(1))
        print(f"{test} over {len(seeds):,} seeds: {mean} (95% interval){notes}".strip())


def _keep(run: Run, cell: int, tested: dict[str, Any], scores: np.ndarray, how: dict) -> None:
    """A test, as a run folder of exports under `tests/`, in place of any earlier one like it."""
    test = _test_manifest(run, cell, tested, how)
    means = scores.mean(1)
    columns = {
        "auc": means,
        "final_return": means,
        "diverged": ~np.isfinite(means),
        "episodes": np.full(test.seeds, scores.shape[1]),
        "stuck": np.zeros(test.seeds, int),
    }
    steps = np.full(test.seeds, run.cells[cell]["steps_run"])
    curves = {"steps": steps[:, None], "return": means[:, None], "mean_reward": means[:, None]}
    files.write_arrays(test.path / "scores.npz", columns)
    files.write_arrays(test.path / "curves.npz", curves)
    test.write()


def _test_manifest(run: Run, cell: int, tested: dict[str, Any], how: dict) -> Manifest:
    trained = run.cells[cell]
    env = trained["env"]
    params = envs.make(run.algorithm.objects[env])[1]
    defaults = as_stored({name: getattr(params, name) for name in tested})
    tested = as_stored(tested)
    waves = run.manifest.block_of(cell).waves  # so that the test is dropped if those are replaced
    test_cell: dict[str, Any] = trained | {
        "env_params": trained["env_params"] | tested,
        "trained_with": label(trained["env_params"]),
        "env_scores": [],
        "test": how | {"of": waves},
    }
    name = files.digest((waves, trained, sorted(tested.items()), how["greedy"]))
    return dataclasses.replace(
        run.manifest,
        path=run.path / "tests" / name,
        cells=[test_cell],
        swept=[field for field in run.manifest.swept if field in trained],
        env_defaults={env: run.manifest.env_defaults[env] | defaults},
        search=None,
        blocks=[],
        has_source=False,
    )


def _draw(env: Any, state: Any, params: Any) -> np.ndarray:
    """A gymnax wrapper passes `draw` on to its environment, but not that environment's state."""
    if hasattr(type(env), "draw") or not hasattr(env, "_env"):
        return env.draw(state, params)
    return _draw(env._env, getattr(state, "env_state", state), params)


def _write_gif(path: Path, policy: Policy, max_steps: int, greedy: bool) -> None:
    task, frames, step = policy.task, list[Image.Image](), jax.jit(policy.advance, static_argnums=1)
    rollout = jax.jit(policy.start)(jax.random.fold_in(jax.random.key(KEY), 0))
    while not rollout.ended and len(frames) < min(max_steps, MOST_FRAMES):
        frames.append(Image.fromarray(_draw(task.env, rollout.episode.env_state, task.params)))
        rollout = step(rollout, greedy)
    milliseconds = int(np.clip(6000 / len(frames), 20, 200))  # a short episode plays slowly
    options, file = {"append_images": frames[1:], "duration": milliseconds, "loop": 0}, io.BytesIO()
    frames[0].save(file, "GIF", save_all=True, **options)
    files.export(path.parent, {path.name: file.getvalue()})


def _arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = Parser(prog="python -m sweep.play", description=__doc__)
    parser.add_argument("run", metavar="RUN", help="a finished run folder")
    whose, gif = parser.add_mutually_exclusive_group(), parser.add_mutually_exclusive_group()
    whose.add_argument("--seed", type=argument(int), help="which run (default: the first)")
    whose.add_argument("--all-seeds", action="store_true", help="every run of the cell")
    parser.add_assignments("--env-params", "test every seed on each; reports show the results")
    parser.add_argument("--greedy", action="store_true", help="take the likeliest action")
    parser.add_argument("--cell", type=argument(int), default=0, help="of a sweep (default: 0)")
    count = argument(int, at_least=1, at_most=10**7)
    parser.add_argument("--episodes", type=count, default=100, help="(default: 100)")
    cap = f"cut an episode here (default: its time limit, or with none {ENDLESS_STEPS:,})"
    parser.add_argument("--max-steps", type=argument(int, at_least=1, at_most=MAX_STEPS), help=cap)
    gif.add_argument("--gif", type=argument(Path), metavar="FILE", help="(default: under RUN/play)")
    gif.add_argument("--no-gif", action="store_true", help="only evaluate")
    return parser.parse(argv)


if __name__ == "__main__":
    main()
