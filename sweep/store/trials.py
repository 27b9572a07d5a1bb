"""What a search has found, as `config.json` keeps it and as `search.csv` shows it."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import pandas as pd

ROUNDS = (1, 3, 5, 10)  # the tenths of its steps that a trial has run when each round ends
COLUMNS = "trial score steps failed rematch winner task method metric seeds budget best"


@dataclasses.dataclass
class Search:
    """From `settings` on, a list has an entry for each trial on each environment, in that order."""

    metric: str
    each_env: bool
    seeds: int  # of a trial
    final_seeds: list[int]  # the winner's first, and their number
    envs: list[str]
    digest: str  # of all its cells
    rounds: list[int]  # ROUNDS, or only the last of them
    settings: list[dict[str, Any]]
    sign: int = 1  # −1 if lower is better
    round: int = 0
    winners: list[int] = dataclasses.field(default_factory=list)
    rematch_seeds: int = 0  # on which the best meet trial 0, which has the defaults, again
    scores: Any = ()
    steps: Any = ()
    failed: Any = ()
    rematch: Any = ()
    rematch_steps: Any = ()

    def __post_init__(self) -> None:
        for name in ("scores", "steps", "failed", "rematch", "rematch_steps"):
            blank = [None if name in ("scores", "rematch") else 0] * len(self.settings)
            setattr(self, name, getattr(self, name) or blank)

    @property
    def is_shared(self) -> bool:
        """Whether several environments pick one setting."""
        return len(self.envs) > 1 and not self.each_env

    @property
    def tenths(self) -> int:
        """Of its steps, what a run is to have by the end of this round."""
        return [*self.rounds, 10, 10][self.round]

    def by_trial(self, values: Any) -> np.ndarray:
        return np.array(values, float).reshape(-1, len(self.envs))

    def trials(self) -> pd.DataFrame:
        """A row for each trial on each environment."""
        import pandas as pd

        taken = {name: f"config.{name}" for name in COLUMNS.split()}
        rows = pd.DataFrame(self.settings).rename(columns=taken)
        rows.insert(0, "trial", rows.index // len(self.envs))
        rows = rows.assign(score=np.array(self.scores, float), steps=self.steps, failed=self.failed)
        rows = rows.assign(rematch=np.array(self.rematch, float)) if self.rematch_seeds else rows
        return rows.assign(winner=rows.index.isin(self.winners).astype(int))

    def table(self) -> pd.DataFrame:
        """`trials`, with one row for all the environments if they pick one setting."""
        rows = self.trials()
        if not self.is_shared:
            return rows
        own = dict(rows.groupby("trial")[["steps", "failed"]].sum())
        own |= {f"score_{x}": self.by_trial(self.scores)[:, i] for i, x in enumerate(self.envs)}
        for name in {"score", "rematch"} & {*rows}:
            own[name] = across_envs(self.sign * self.by_trial(rows[name]))
        return rows[:: len(self.envs)].drop(columns="env").reset_index(drop=True).assign(**own)


def across_envs(scores: np.ndarray) -> np.ndarray:
    """Of scores [trials, envs], each trial's mean, from 0 at an env's worst tenth to 1 at its best.

    The worst of all would let one disastrous trial flatten the differences among the rest.
    """
    import pandas as pd

    frame = pd.DataFrame(scores).dropna(axis=1, how="all")  # where no episode has ended yet
    low = frame.quantile(0.1)
    scaled = (frame - low) / (frame.max() - low).replace(0, 1)
    return scaled.clip(lower=0).mean(axis=1, skipna=False).to_numpy()
