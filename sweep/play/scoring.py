"""Scoring a run's final policies on whole episodes, and keeping a test in its folder."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

import envs
from common import MAX_STEPS, check_bounds, jit
from sweep import values
from sweep.messages import blaming, flag, label, say
from sweep.play.worlds import World, worlds
from sweep.store import files
from sweep.store.log import geometric_mean, score_columns
from sweep.store.manifest import Manifest, as_stored
from sweep.store.policy import Outcomes, Policy
from sweep.store.run import Run, load
from sweep.train import devices

if TYPE_CHECKING:
    import pandas as pd

KEY = np.uint32(2**31)  # every policy meets the same episodes, from a key that no seed has
MOST_EPISODES = 10**7


class Result(NamedTuple):
    """Of one world. Each array of `outcomes` is [seeds, episodes]."""

    world: World
    policy: Policy  # as it acts there
    seeds: Sequence[int]
    cap: int
    outcomes: Outcomes

    def means(self) -> dict[str, np.ndarray]:
        """Each seed's mean of the environment's own scores."""
        means = {name: x.mean(1) for name, x in self.outcomes.scores.items()}
        for name, prefix in getattr(self.policy.task.env, "geometric_means", {}).items():
            means[name] = geometric_mean([x for k, x in means.items() if k.startswith(prefix)])
        return means

    def table(self) -> pd.DataFrame:
        import pandas as pd

        score, length, is_cut, _ = self.outcomes
        where = {"env": str(self.world.played.env), **self.world.tested}
        columns: dict[str, Any] = {name: [x] * len(self.seeds) for name, x in where.items()}
        columns |= {"seed": self.seeds, "return": score.mean(1)}
        columns |= {"length": length.mean(1), "cut": is_cut.mean(1)}
        own = {f"env_{k}" if k in columns else k: x for k, x in self.means().items()}
        return pd.DataFrame(columns | own)


def play(
    run: Run | str | Path,
    env_params: Mapping[str, Any] | None = None,
    env: Any = None,
    cell: int = 0,
    seed: int | None = None,
    episodes: int = 100,
    max_steps: int | None = None,
    greedy: bool = False,
) -> pd.DataFrame:
    """Score every seed of a cell, or one `seed`. This runs the folder's code.

    The table has a row for each seed and each combination of `env_params`, with the mean `return`
    and `length`, the share of episodes that were `cut`, and the environment's own scores. With
    `env_params` or another `env` it is a test, which the folder keeps for reports.
    """
    import pandas as pd

    devices.start()
    run = run if isinstance(run, Run) else load(run)
    seeds = run.manifest.all_seeds if seed is None else [seed]
    found = results(run, cell, seeds, env, env_params or {}, episodes, max_steps, greedy)
    return pd.concat([result.table() for result in found], ignore_index=True)


def results(
    run: Run,
    cell: int,
    seeds: Sequence[int],
    env: Any,
    env_params: Mapping[str, Any],
    episodes: int,
    max_steps: int | None,
    greedy: bool,
) -> Iterator[Result]:
    episodes = _count("episodes", episodes, MOST_EPISODES)
    max_steps = None if max_steps is None else _count("max_steps", max_steps, MAX_STEPS)
    policies, is_test = run.policies(cell, seeds), bool(env_params or env)
    if lost := run.summary[run.rows(cell)].set_index("seed")["diverged"][seeds].sum():
        say(f"note: {lost} of {len(seeds)} run(s) diverged, so the actions may mean nothing")

    def policy_in(played: Any, acting: Any, state: Any) -> Policy:
        return Policy(acting, state, run.algorithm, run.algorithm.task(played))

    @jit
    def outcomes(played: Any, acting: Any, states: Any) -> Outcomes:
        def one(state: Any, seed: jax.Array) -> Outcomes:
            # In a test each seed has its own episodes, so that an interval counts their luck.
            key = jax.random.fold_in(jax.random.key(KEY), seed) if is_test else jax.random.key(KEY)
            return policy_in(played, acting, state).play(key, episodes, max_steps, greedy)

        return jax.lax.map(lambda own: one(*own), (states, np.array(seeds)))

    for world in worlds(policies, env, env_params):
        policy = policy_in(world.played, world.acting, policies.state)
        found = jax.device_get(outcomes(world.played, world.acting, policies.state))
        result = Result(world, policy, seeds, max_steps or policy.step_cap, found)
        if is_test and seeds == run.manifest.all_seeds:
            _keep(run, cell, result, greedy)
        yield result


def _count(name: str, given: Any, most: int) -> int:
    with blaming(flag(name)):
        check_bounds(name, count := values.read(given, int), {"at_least": 1, "at_most": most})
    return count


def _keep(run: Run, cell: int, result: Result, greedy: bool) -> None:
    """A test, as a run folder of exports under `tests/`, in place of any earlier one like it."""
    test = _test_manifest(run, cell, result, greedy)
    returns, own = result.outcomes.score.mean(1), result.means()
    scores = [x for mean in (returns, *own.values()) for x in (mean, mean)]  # an auc, and a final
    columns = dict(zip(score_columns(list(own)), scores, strict=True))
    columns["diverged"] = ~np.isfinite(returns)
    columns["episodes"] = np.full(test.seeds, result.outcomes.score.shape[1])
    columns["stuck"] = np.zeros(test.seeds, int)
    steps = np.full(test.seeds, run.cells[cell]["steps_run"])
    curves = {"steps": steps, "return": returns, "mean_reward": returns, **own}
    files.write_arrays(test.path / "scores.npz", columns)
    files.write_arrays(test.path / "curves.npz", {name: x[:, None] for name, x in curves.items()})
    test.write()


def _test_manifest(run: Run, cell: int, result: Result, greedy: bool) -> Manifest:
    trained, played = run.cells[cell], result.world.played
    is_home = played.env == result.world.acting.env == run.algorithm.config(trained).env
    env = trained["env"] if is_home else str(played.env)
    params = envs.make(played.env)[1]
    defaults = as_stored({name: getattr(params, name) for name in played.env_params})
    waves = run.manifest.block_of(cell).waves  # so that the test is dropped if those are replaced
    cut = float(result.outcomes.is_cut.mean())
    test_cell: dict[str, Any] = trained | {
        "env": env,
        "env_params": as_stored(played.env_params),
        "trained_with": label(({} if is_home else {"env": trained["env"]}) | trained["env_params"]),
        "continuing": result.policy.task.continuing,
        "env_scores": list(result.means()),
        "test": {"greedy": greedy, "cap": result.cap, "cut": cut, "of": waves},
    }
    tested = sorted(as_stored(result.world.tested).items())
    name = files.digest((waves, trained, tested, greedy, *[env] * (not is_home)))
    return dataclasses.replace(
        run.manifest,
        path=run.path / "tests" / name,
        cells=[test_cell],
        swept=[field for field in run.manifest.swept if field in trained],
        env_defaults={env: run.manifest.env_defaults.get(env, {}) | defaults},
        search=None,
        blocks=[],
        has_source=False,
    )
