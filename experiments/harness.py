"""What every experiment shares: its flags, training through `sweep`, and writing results."""

import argparse
import contextlib
import io
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import jax
import numpy as np
import pandas as pd

import envs
import sweep
from sweep import devices, folder, plots
from sweep.errors import Parser, UsageError, one_line_errors
from sweep.values import argument

devices.start()  # before an experiment imports an environment, which starts JAX


def main(experiment: Callable[[argparse.Namespace], None], seeds: int, env: str = "") -> None:
    """Run `experiment` with the flags. `seeds` and `env` are the paper's; --quick uses 2 seeds."""
    with one_line_errors():
        parser = Parser(description=experiment.__globals__["__doc__"])
        out = Path("results", Path(sys.argv[0]).stem)
        parser.add_argument("--out", type=Path, default=out, help=f"(default: {out})")
        parser.add_argument("--quick", action="store_true", help="a tiny size, to see that it runs")
        parser.add_argument("--seeds", type=argument(int, 2), help=f"(default: {seeds})")
        if env:
            parser.add_argument("--env", default=env, help=f"(default: {env})")
        args = parser.parse(None)
        args.seeds = args.seeds or (2 if args.quick else seeds)
        if env and args.env != env:
            try:
                envs.make(args.env)
            except envs.UnknownEnvironment as error:
                raise UsageError(f"--env: {error}") from error
        experiment(args)


def train(algorithm: ModuleType, out: Path, *flags: Any) -> sweep.Run:
    """Run an algorithm file's command line into `out`. What is already there is not run again."""
    argv = [*map(str, flags), "--out", str(out), "--resume"]
    with contextlib.redirect_stdout(io.StringIO()):
        sweep.main(algorithm.Config, algorithm.init, algorithm.update, algorithm.act, argv)
    return sweep.load(out)


def over_seeds(function: Callable[..., Any], seeds: Sequence[int], *shared: Any) -> Any:
    """`function(*shared, key)` for each seed, over all devices, stacked into numpy arrays."""
    local = jax.local_devices()[: len(seeds)]
    padded = np.resize(seeds, -(-len(seeds) // len(local)) * len(local))

    def on_one_device(shared: Any, seeds: jax.Array) -> Any:
        return jax.lax.map(lambda seed: function(*shared, jax.random.key(seed)), seeds)

    mesh, whole, split = jax.sharding.Mesh(local, "seeds"), jax.P(), jax.P("seeds")
    spread = jax.shard_map(
        on_one_device, mesh=mesh, in_specs=(whole, split), out_specs=split, check_vma=False
    )
    return jax.tree.map(lambda x: np.asarray(x)[: len(seeds)], jax.jit(spread)(shared, padded))


def figure(args: argparse.Namespace, name: str, **layout: Any) -> Any:
    """`sweep.plots.figure`, saved as `name`.png."""
    return plots.figure(args.out / f"{name}.png", **layout)


def save_table(args: argparse.Namespace, name: str, rows: Any, show: bool = True) -> None:
    table = pd.DataFrame(rows)
    text = table.to_csv(index=False, float_format="%.5g")
    folder.write_bytes(args.out / f"{name}.csv", text.encode())
    if show:
        print(table.to_string(index=False, float_format=lambda x: f"{x:.4g}"))
