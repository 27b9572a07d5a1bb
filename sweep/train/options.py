"""What a sweep takes beside an algorithm's own settings. Each field is a flag and a keyword."""

import dataclasses
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from common import POINTS, SettingError, check_bounds
from sweep import values
from sweep.errors import UsageError, flag

WHAT, SEARCH, FOLDER, HARDWARE = "what to run", "searching", "the run folder", "hardware"


def _option(default: Any, group: str, metavar: str, help: str, **bounds: float) -> Any:
    metadata = {"group": group, "metavar": metavar, "help": help, **bounds}
    return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass(frozen=True)
class Options:
    seeds: int = _option(1, WHAT, "N", "seeds for each cell", at_least=1)
    first_seed: int = _option(0, WHAT, "K", "the first of them", at_least=0)
    init_from: Path | None = _option(None, WHAT, "RUN", "start from that run's policies")
    init_cell: int = _option(0, WHAT, "N", "of which of its cells", at_least=0)
    eval_episodes: int = _option(
        0, WHAT, "N", "play the greedy policy at each point of the curve", at_least=0, at_most=10**6
    )
    search: int | None = _option(None, SEARCH, "N", "trials to draw from --sweep", at_least=1)
    search_seeds: int = _option(2, SEARCH, "N", "seeds for each trial", at_least=1)
    search_metric: str = _option("auc", SEARCH, "NAME", "the column of summary.csv to go by")
    lower_is_better: bool = _option(False, SEARCH, "", "lower --search-metric, as for a cost")
    search_each_env: bool = _option(False, SEARCH, "", "a winner for each env, not one for all")
    search_in_full: bool = _option(False, SEARCH, "", "stop no trial early, for slow starters")
    out: Path | None = _option(None, FOLDER, "DIR", "(default: a new one under runs/)")
    resume: bool = _option(False, FOLDER, "", "carry on in --out, or start there")
    checkpoint_seconds: float = _option(300, FOLDER, "S", "time between checkpoints", at_least=0)
    policies_only: bool = _option(False, FOLDER, "", "of finished waves, keep what acting needs")
    log_points: int = _option(POINTS, FOLDER, "N", "points in a curve", at_least=1, at_most=10**6)
    tensorboard: bool = _option(False, FOLDER, "", "log live to DIR/tensorboard")
    wandb: bool = _option(False, FOLDER, "", "log live to Weights & Biases")
    wave_size: int | None = _option(
        None, HARDWARE, "N", "most runs in memory at once (default: what fits)", at_least=1
    )
    distributed: bool = _option(False, HARDWARE, "", "share the runs among machines")
    coordinator: str | None = _option(None, HARDWARE, "HOST:PORT", "process 0; Slurm needs none")
    num_processes: int | None = _option(None, HARDWARE, "N", "with --coordinator", at_least=1)
    process_id: int | None = _option(None, HARDWARE, "I", "with --coordinator", at_least=0)
    gpu: int | None = _option(None, HARDWARE, "I", "with --distributed: this one alone", at_least=0)

    @classmethod
    def kinds(cls) -> dict[str, Any]:
        hints = typing.get_type_hints(cls)
        return {name: (*typing.get_args(hint), hint)[0] for name, hint in hints.items()}

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> Self:
        """From values or their text. None leaves a default alone."""
        kinds, read = cls.kinds(), {}
        for name, value in given.items():
            if value is None:
                continue
            try:
                read[name] = values.read(value, kinds[name])
                if read[name] != float("inf"):
                    bounds = cls.__dataclass_fields__[name].metadata
                    check_bounds(name, read[name], bounds)
            except ValueError as error:
                cause = error.cause if isinstance(error, SettingError) else error
                raise UsageError(f"{flag(name)}: {cause}") from error
        options = cls(**read)
        if options.out is None and (options.resume or options.distributed):
            raise UsageError(
                f"{flag('resume' if options.resume else 'distributed')}: needs --out DIR"
            )
        spare = [name for name in read if name.startswith(("search_", "lower_"))]
        if spare and not options.search:
            raise UsageError(f"{flag(spare[0])}: needs --search N")
        by_hand = [options.coordinator, options.num_processes, options.process_id]
        if by_hand != [None] * 3 and (None in by_hand or not options.distributed):
            together = "--distributed, --coordinator, --num-processes and --process-id"
            raise UsageError(f"{together} go together")
        if options.gpu is not None and not options.distributed:
            raise UsageError("--gpu: needs --distributed; alone, set CUDA_VISIBLE_DEVICES")
        return options
