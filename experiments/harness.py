"""What every experiment shares: its flags, training through `sweep`, and writing results."""

import argparse
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import jax
import numpy as np
import pandas as pd

import common
import envs
import sweep
from sweep.arguments import Parser, argument
from sweep.messages import UsageError, blaming, one_line_errors
from sweep.report import plots
from sweep.store import files, tables
from sweep.store.digest import joined
from sweep.store.snapshot import Snapshot
from sweep.train import devices
from sweep.train.program import Lanes

FOLDER = Path(__file__).resolve().parent

devices.start()  # before an experiment imports an environment, which starts JAX


def main(
    experiment: Callable[[argparse.Namespace], None],
    seeds: int,
    env: str = "",
    parts: Collection[str] = (),
    flags: Mapping[str, dict[str, Any]] = {},
) -> None:
    """Run `experiment` with the flags. --quick uses 2 seeds, and the smallest of the grids."""
    with one_line_errors():
        parser = Parser(description=experiment.__globals__["__doc__"])
        out = "results" / Path(sys.argv[0]).resolve().relative_to(FOLDER).with_suffix("")
        parser.add_argument("--out", type=Path, default=out, help=f"(default: {out})")
        parser.add_argument("--quick", action="store_true", help="a tiny size, to see that it runs")
        parser.add_argument(
            "--seeds", type=argument(int, at_least=2, at_most=1000), help=f"(default: {seeds})"
        )
        if env:
            parser.add_argument("--env", help=f"(default: {env})")
        if parts:
            parser.add_argument("--only", nargs="+", choices=parts, help="(default: all)")
        for flag, options in flags.items():
            parser.add_argument(flag, **options)
        args = parser.parse(None)
        args.seeds = args.seeds or (2 if args.quick else seeds)
        if parts and not args.only:
            args.only = list(parts)[: 1 if args.quick else None]
        if env and not args.env:
            args.env = "PixelGrid-mini" if args.quick and env.startswith("PixelGrid") else env
        elif env and args.env != env:
            with blaming("--env", envs.UnknownEnvironment):
                envs.make(args.env)
        experiment(args)


def train(algorithm: Any, out: Path, *settings: dict[str, Any], **more: Any) -> sweep.Run:
    """`sweep.run` into `out`; later settings win. Only what today's code would repeat is reused."""
    merged = {name: value for part in (*settings, more) for name, value in part.items()}
    try:
        run = sweep.run(algorithm, **merged, out=out, resume=True)
        if Snapshot.read(run.manifest).has_installed_library():
            return run
    except UsageError as error:
        if not str(error).startswith("--resume"):
            raise
    kept = out.rename(files.unused(out.with_name(f"{out.name}-older")))
    print(f"{out} was from other code, and is kept as {kept}")
    return sweep.run(algorithm, **merged, out=out)


def small_ppo(args: argparse.Namespace) -> dict[str, Any]:
    """With --quick, a PPO that only shows that the script runs."""
    small = {"total_steps": 1024, "num_steps": 32, "hidden_size": 4, "hidden_layers": 1}
    return small | {"wave_size": 2} if args.quick else {"wave_size": 8}  # so one compilation


def fresh_seeds(args: argparse.Namespace) -> dict[str, Any]:
    """Seeds on which neither a setting nor a method's design was chosen."""
    return {"first_seed": 100, "seeds": args.seeds}


def search(
    args: argparse.Namespace,
    algorithm: ModuleType,
    out: Path,
    settings: dict[str, Any],
    ranges: Mapping[str, Any],
    trials: int = 24,
    **more: Any,
) -> sweep.Run:
    """The winner of `--search`, on the seeds of `settings`."""
    size = {"search": 2, "search_seeds": 1} if args.quick else {"search": trials}
    return train(algorithm, out, settings, more, size, sweep=ranges)


def figure(args: argparse.Namespace, name: str, **layout: Any) -> Any:
    """`plots.figure`, saved as `name`.png."""
    return plots.figure(args.out / f"{name}.png", **layout)


def save_table(args: argparse.Namespace, name: str, rows: Any, show: bool = True) -> None:
    table = pd.DataFrame(rows)
    files.export(args.out, {f"{name}.csv": tables.as_csv(table, float_format="%.5g")})
    if show:
        print(table.to_string(index=False, float_format=lambda x: f"{x:.4g}"), flush=True)


def over_seeds(function: Callable[..., Any], seeds: Sequence[int], *shared: Any) -> Any:
    """`function(*shared, key)` for each seed, over all devices, stacked into numpy arrays."""
    lanes = Lanes(len(seeds), lambda _: 1)
    spread = common.jit(lanes.spread(lambda shared, seed: function(*shared, jax.random.key(seed))))
    results = joined([spread(shared, turn) for turn in lanes.split(np.array(seeds, np.int32))])
    return common.select(results, slice(len(seeds)))
