"""Scoring the final policies of the cells that a report would pick, on whole episodes."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

import envs
from common import MAX_STEPS, check_bounds, jit
from envs import instances
from sweep import values
from sweep.messages import UsageError, blaming, flag, say
from sweep.play.result import Result
from sweep.play.worlds import World, worlds
from sweep.report import request
from sweep.report.selection import Selection
from sweep.store.policy import Outcomes, Policy, whole_passes
from sweep.store.run import Run
from sweep.train import devices
from sweep.train.evaluation import EPISODES

if TYPE_CHECKING:
    import pandas as pd

KEY = np.uint32(2**31)  # every policy meets the same episodes, from a key that no seed has
MOST_EPISODES = 10**7
BYTES_AN_EPISODE = 64  # of its scores, as they are gathered, summed up and written


@dataclasses.dataclass
class Playing:
    """Where and how to play. Each field is a flag, and a keyword of `play`."""

    env_params: Mapping[str, Any]
    env: Any
    episodes: int | None
    max_steps: int | None
    greedy: bool
    test: bool

    def __post_init__(self) -> None:
        self.episodes = _count("episodes", self.episodes, MOST_EPISODES)
        self.max_steps = _count("max_steps", self.max_steps, MAX_STEPS)
        self.test = self.test or bool(self.env_params) or self.env is not None


def play(
    run: Any,
    env_params: Mapping[str, Any] | None = None,
    env: Any = None,
    cell: int | None = None,
    seed: int | None = None,
    episodes: int | None = None,
    max_steps: int | None = None,
    greedy: bool = False,
    test: bool = False,
    **picking: Any,
) -> pd.DataFrame:
    """Score every seed, or one `seed`, of a folder or a list of them. This runs their code.

    With no `cell` it takes those that a report would pick, and `picking` is that report's `metric`
    and its options that pick cells. With `env_params`, another `env` or `test`, it is a test,
    which the folder keeps for reports.

    The table has a row for each seed and each combination of `env_params`, and in a test of a data
    set for each instance. It has the mean `return` and `length`, the share of episodes that were
    `cut`, and the environment's own scores.
    """
    import pandas as pd

    devices.start()
    # Or a second test in one process would meet the data that the first one read.
    envs.registry.forget()
    jax.clear_caches()
    playing = Playing(env_params or {}, env, episodes, max_steps, greedy, test)
    tables = []
    for own, number in cells_to_play(run, cell, playing, **picking):
        seeds = own.manifest.all_seeds if seed is None else [seed]
        tables += [result.table() for result in results(own, number, seeds, playing)]
    return pd.concat(tables, ignore_index=True)


def cells_to_play(
    runs: Any,
    cell: int | None,
    playing: Playing,
    metric: Any = "auc",
    lower_is_better: bool = False,
    **flags: Any,
) -> list[tuple[Run, int]]:
    """A test takes the pick of each method on each task, and mere play each folder's first."""
    given, selection = request.folders(runs), Selection(**flags)
    is_plain = selection == Selection() and all(len(run.cells) == 1 for _, run in given)
    if cell is not None or is_plain:
        return [(run, cell or 0) for _, run in given]
    from sweep.report import choices, methods  # late: they load pandas

    sign = -1 if lower_is_better else 1
    picked = choices.picked(methods.Pool(given, request.listed(metric)[0], sign, selection))
    first = dict(reversed(picked))
    return [(run, number) for run, number in picked if playing.test or number == first[run]]


def results(run: Run, cell: int, seeds: Sequence[int], playing: Playing) -> Iterator[Result]:
    policies, algorithm = run.policies(cell, seeds), run.algorithm
    greedy = playing.greedy and not algorithm.rule  # a rule has one way of acting
    if lost := run.summary[run.rows(cell)].set_index("seed")["diverged"][seeds].sum():
        fate = "they count as failed" if playing.test else "the actions may mean nothing"
        say(f"note: {lost} of {len(seeds)} run(s) diverged, so {fate}")

    @jit
    def outcomes(played: Any, trained: Any, states: Any) -> Outcomes:
        def one(state: Any, seed: jax.Array) -> Outcomes:
            policy = Policy(trained, state, algorithm, algorithm.task(trained))
            if not playing.test:
                return policy.play(jax.random.key(KEY), episodes(policy), cap, greedy)
            policy = policy.moved(played)
            return policy.play(jax.random.key(KEY), episodes(policy), cap, greedy, True, seed)

        return jax.lax.map(lambda own: one(*own), (states, np.array(seeds)))

    def data_set(policy: Policy) -> int:
        return instances.count(policy.task) if playing.test else 0

    def episodes(policy: Policy) -> int:
        size = data_set(policy)
        return whole_passes(playing.episodes or size or EPISODES, size)

    cap = playing.max_steps
    home = [World({}, policies.config)]
    for world in worlds(policies, playing.env, playing.env_params) if playing.test else home:
        policy = policies.moved(world.played) if playing.test else policies
        _require_room(len(seeds), episodes(policy))
        if playing.episodes not in (None, episodes(policy)):
            say(f"note: a data set is played whole, so there are {episodes(policy):,} episodes")
        found = jax.device_get(outcomes(world.played, policies.config, policies.state))
        how = greedy, cap or policy.step_cap, data_set(policy)
        result = Result(run, cell, seeds, world, policy, *how, found)
        if playing.test:
            result = result.without_diverged()
            if [*seeds] == [*run.manifest.all_seeds]:
                result.keep()
        yield result


def _require_room(seeds: int, episodes: int) -> None:
    if (need := seeds * episodes * BYTES_AN_EPISODE) > devices.host_memory():
        size = f"{episodes:,} for each of {seeds:,} seeds need {need / 1e9:,.0f} GB"
        raise UsageError(f"--episodes: {size}, more than this machine has")


def _count(name: str, given: Any, most: int) -> int | None:
    if given is None:
        return None
    with blaming(flag(name)):
        check_bounds(name, count := values.read(given, int), {"at_least": 1, "at_most": most})
    return count
