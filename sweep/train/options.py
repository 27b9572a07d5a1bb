"""What a sweep takes beside an algorithm's own settings. Each field is a flag and a keyword."""

import dataclasses
import importlib.util
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from common import POINTS, check_bounds, setting
from sweep import values
from sweep.messages import UsageError, blaming, flag

# Each of these flags is of use only with another.
_NEEDS = dict.fromkeys(["search_seeds", "search_metric", "search_each_env"], "search")
_NEEDS |= {"search_in_full": "search", "lower_is_better": "search", "gpu": "distributed"}
_NEEDS |= {"resume": "out", "distributed": "out"}
_AS_IN = {"search": " N", "out": " DIR", "distributed": "; alone, set CUDA_VISIBLE_DEVICES"}


@dataclasses.dataclass(frozen=True)
class Running:
    """Where and how to train, which does not change what is learned."""

    out: Path | None = setting(None, "the run folder (default: a new one under runs/)")
    checkpoint_seconds: float = setting(300, "time between checkpoints", at_least=0)
    policies_only: bool = setting(False, "of finished waves, keep what acting needs")
    tensorboard: bool = setting(False, "log live to tensorboard/ in the run folder")
    wandb: bool = setting(False, "log live to Weights & Biases")
    wave_size: int | None = setting(None, "most runs at once (default: what fits)", at_least=1)
    distributed: bool = setting(False, "share the runs among machines")
    coordinator: str | None = setting(None, "HOST:PORT of process 0; Slurm needs none")
    num_processes: int | None = setting(None, "with --coordinator", at_least=1)
    process_id: int | None = setting(None, "with --coordinator", at_least=0)
    gpu: int | None = setting(None, "with --distributed: use this one alone", at_least=0)

    @classmethod
    def kinds(cls) -> dict[str, Any]:
        hints = typing.get_type_hints(cls)
        return {name: (*typing.get_args(hint), hint)[0] for name, hint in hints.items()}

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> Self:
        """From values or their text. None leaves a default alone."""
        read: dict[str, Any] = {}
        for name in (name for name in given if given[name] is not None):
            with blaming(flag(name)):
                read[name] = values.read(given[name], cls.kinds()[name])
                if read[name] != float("inf"):
                    check_bounds(name, read[name], cls.__dataclass_fields__[name].metadata)
        for name, other in _NEEDS.items():
            if read.get(name, False) is not False and not read.get(other):
                raise UsageError(f"{flag(name)}: needs {flag(other)}{_AS_IN[other]}")
        options = cls(**read)
        by_hand = [options.coordinator, count := options.num_processes, options.process_id]
        if by_hand != [None] * 3 and (None in by_hand or not options.distributed):
            together = "--distributed, --coordinator, --num-processes and --process-id"
            raise UsageError(f"{together} go together")
        if count and read["process_id"] >= count:
            raise UsageError(f"--process-id: must be below --num-processes, {count}")
        if options.wandb and importlib.util.find_spec("wandb") is None:
            raise UsageError("--wandb: needs a package; install it with: pip install wandb")
        return options


@dataclasses.dataclass(frozen=True)
class Options(Running):
    seeds: int = setting(1, "seeds for each cell", at_least=1)
    first_seed: int = setting(0, "the first of them", at_least=0)
    log_points: int = setting(POINTS, "points in a curve", at_least=1, at_most=10**6)
    eval_episodes: int = setting(0, "to play greedily at each", at_least=0, at_most=10**6)
    eval_params: dict | None = setting(None, "a validation world, whose return picks cells")
    init_from: Path | None = setting(None, "start from that run's policies")
    init_cell: int = setting(0, "of which of its cells", at_least=0)
    search: int | None = setting(None, "trials to draw from --sweep", at_least=1)
    search_seeds: int = setting(2, "seeds for each trial", at_least=1)
    search_metric: str | None = setting(
        None, "a column of summary.csv (default: auc, or validation)"
    )
    lower_is_better: bool = setting(False, "lower --search-metric, as for a cost")
    search_each_env: bool = setting(False, "a winner for each env, not one for all")
    search_in_full: bool = setting(False, "stop no trial early, for slow starters")
    resume: bool = setting(False, "carry on in --out, or start there")
