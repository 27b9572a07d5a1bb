"""A cell's final policies on other parameters of their environment, kept for reports."""

import collections
import copy
import dataclasses
import json
from typing import Any

import jax
import numpy as np

import envs
from common import jit, select
from sweep.store import files
from sweep.store.digest import named_leaves
from sweep.store.manifest import Block
from sweep.store.policy import Policy
from sweep.store.run import Run
from sweep.text import label
from sweep.train import cells, grid


def configs(policy: Policy, given: dict[str, str]) -> list[Any]:
    """Its config with each combination of the values."""
    reader, axes, config = grid.Reader({}), {}, policy.config
    for name, text in given.items():
        with grid.blaming(f"--env-params {name}"):
            axes[name] = reader.read_list(name, text, config.env)
            for value in axes[name]:
                grid.check(dataclasses.replace(config, env_params={name: value}))
    tests = [config.env_params | own for own in cells.combinations(axes)]
    return [dataclasses.replace(config, env_params=params) for params in tests]


def play(policies: Policy, tests: list[Any], keys: jax.Array, *how: Any) -> list[tuple]:
    """`Policy.play` for each config, as [seeds, episodes]. Each seed has one of the `keys`."""

    def one(config: Any, state: Any, key: jax.Array) -> tuple:
        task = policies.algorithm.task(config)
        return Policy(config, state, policies.algorithm, task).play(key, *how)

    def each(count: int, configs: Any, states: Any) -> tuple:
        together = jax.vmap(one, (0, None, None), axis_size=count)
        return jax.lax.map(lambda own: together(configs, *own), (states, keys))

    groups, outcomes = collections.defaultdict(list), {}
    for index, config in enumerate(tests):
        groups[jax.tree.structure(config)].append(index)
    for own in groups.values():
        stacked = jax.tree.map(lambda *floats: np.array(floats), *(tests[i] for i in own))
        found = jax.device_get(jit(each, static_argnums=0)(len(own), stacked, policies.state))
        for place, index in enumerate(own):
            outcomes[index] = select(found, (slice(None), place))
    return [outcomes[index] for index in range(len(tests))]


def keep(run: Run, cell: int, tested: dict[str, Any], scores: np.ndarray, how: dict) -> None:
    """As a run folder of its own under `tests/`, in place of any earlier test of those values."""
    old, test = run.cells[cell], copy.copy(run.manifest)
    params = envs.make(run.source.config(cell).env)[1]
    tested, usual = json.loads(json.dumps([tested, {x: getattr(params, x) for x in tested}]))
    own = {"env_params": old["env_params"] | tested, "trained_with": label(old["env_params"])}
    # Its digest names the block that it tests, so that it is dropped if that is replaced.
    block = Block([0], test.first_seed, test.seeds, test.block_of(cell).waves, "checkpoint/test")
    test.cells, test.blocks = [old | own | {"env_scores": [], "test": how}], [block]
    test.env_defaults = {old["env"]: test.env_defaults[old["env"]] | usual}
    test.swept, test.search, test.has_source = [x for x in test.swept if x in old], None, False
    means, ones = scores.mean(1, keepdims=True), np.ones((test.seeds, 1), int)
    columns = {"auc": means, "final_return": means, "diverged": ~np.isfinite(means)}
    columns |= {"episodes": ones * scores.shape[1], "progress": ones}
    curves = {"steps": ones * old["steps_run"], "return": means, "mean_reward": means}
    name = repr((block.digest, old, sorted(tested.items()), how["greedy"]))
    folder = run.path / "tests" / files.digest(name.encode())
    arrays = {"scores": select(columns, (slice(None), 0)), "curves": curves}
    files.write_arrays(folder / block.results, named_leaves(arrays))
    test.write(folder)
