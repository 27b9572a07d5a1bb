"""A cell's final policies on other parameters of their environment, kept for reports."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

import envs
from common import jit
from sweep.store import files
from sweep.store.manifest import ENV_PREFIX, Block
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
    return [
        dataclasses.replace(config, env_params=config.env_params | x)
        for x in cells.combinations(axes)
    ]


def play(policies: Policy, tests: list[Any], *how: Any) -> list[tuple]:
    """`Policy.play` with each config, as [seeds, episodes]. Those that differ in floats are vmapped."""

    def one(config: Any, state: Any) -> tuple:
        return Policy(config, state, policies.algorithm, policies.algorithm.task(config)).play(*how)

    outcomes = {}
    for structure in dict.fromkeys(map(jax.tree.structure, tests)):
        own = [i for i, x in enumerate(tests) if jax.tree.structure(x) == structure]
        stacked = jax.tree.map(lambda *floats: np.array(floats), *(tests[i] for i in own))
        each = jax.vmap(one, (0, None), axis_size=len(own))
        found = jit(lambda x, states, each=each: jax.lax.map(lambda state: each(x, state), states))(
            stacked, policies.state
        )
        outcomes |= {
            i: tuple(np.asarray(x[:, place]) for x in found) for place, i in enumerate(own)
        }
    return [outcomes[i] for i in range(len(tests))]


def keep(
    run: Run, cell: int, seeds: Sequence[int], tested: dict[str, Any], outcome: tuple, how: dict
) -> None:
    """As a run folder of its own under `tests/`, in place of any earlier test of those values."""
    old, (scores, _, is_cut) = run.cells[cell], outcome
    source = [x.waves for x in run.manifest.blocks if cell in x.cells][0]
    own = old | {"env_params": old["env_params"] | json.loads(json.dumps(tested)), "env_scores": []}
    own |= {"trained_with": label(old["env_params"]), "test": how | {"cut": float(is_cut.mean())}}
    usual = {name: getattr(envs.make(run.source.config(cell).env)[1], name) for name in tested}
    defaults = {old["env"]: run.manifest.env_defaults[old["env"]] | json.loads(json.dumps(usual))}
    block = Block([0], seeds[0], len(seeds), source, "checkpoint/test")
    swept = [x for x in run.manifest.swept if x in old and not x.startswith(ENV_PREFIX)]
    manifest = dataclasses.replace(
        run.manifest,
        cells=[own],
        blocks=[block],
        seeds=len(seeds),
        first_seed=seeds[0],
        swept=swept,
        search=None,
        has_source=False,
        env_defaults=defaults,
        code={},
        scoring="windows",
    )
    means, ones = scores.mean(1), np.ones(len(seeds))
    columns = {
        "auc": means,
        "final_return": means,
        "episodes": ones * scores.shape[1],
        "diverged": ~np.isfinite(means),
        "progress": ones,
    }
    curves = {"steps": ones.astype(int) * old["steps_run"], "return": means, "mean_reward": means}
    folder = (
        run.path
        / "tests"
        / files.digest(repr((source, old, sorted(own["env_params"].items()))).encode())
    )
    files.write_arrays(
        folder / block.results,
        {f"scores/{k}": x for k, x in columns.items()}
        | {f"curves/{k}": x[:, None] for k, x in curves.items()},
    )
    manifest.write(folder)
