"""What a search has found, as `config.json` keeps it and as `search.csv` shows it."""

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import pandas as pd

ROUNDS = (1, 3, 5, 10)  # the tenths of its steps that a trial has run when each round ends
_COLUMNS = "trial score steps failed rematch winner task method metric seeds budget best".split()  # noqa: SIM905


@dataclasses.dataclass
class Search:
    metric: str
    each_env: bool
    seeds: int  # of a trial
    final_seeds: list[int]  # the winner's first, and their number
    # A trial on an environment, by trial and then by environment.
    settings: list[dict[str, Any]]
    envs: list[str]
    digest: str  # of all their cells
    rounds: list[int]  # ROUNDS, or only the last of them
    sign: int = 1  # −1 if lower is better
    round: int = 0
    scores: list[float | None] = dataclasses.field(default_factory=list)
    steps: list[int] = dataclasses.field(default_factory=list)
    failed: list[int] = dataclasses.field(default_factory=list)
    winners: list[int] = dataclasses.field(default_factory=list)
    # Trial 0 has the defaults. The best of the others meet it again, on so many new seeds.
    rematch_seeds: int = 0
    rematch_steps: list[int] = dataclasses.field(default_factory=list)
    rematch: list[float | None] = dataclasses.field(default_factory=list)

    @property
    def identity(self) -> tuple:
        return self.digest, self.metric, self.each_env, self.seeds, self.rounds, self.sign

    @property
    def is_shared(self) -> bool:
        """Whether several environments pick one setting."""
        return len(self.envs) > 1 and not self.each_env

    @property
    def tenths(self) -> int:
        """Of its steps, what a run is to have by the end of this round."""
        return [*self.rounds, 10, 10][self.round]

    @property
    def trials(self) -> int:
        return len(self.settings) // len(self.envs)

    def by_trial(self, values: Any) -> np.ndarray:
        return np.array(values, float).reshape(-1, len(self.envs))

    def settings_table(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(self.settings).rename(columns={x: f"config.{x}" for x in _COLUMNS})

    def table(self) -> "pd.DataFrame":
        rows = self.settings_table()
        rows.insert(0, "trial", rows.index // len(self.envs))
        if not self.steps:
            return rows
        rows = rows.assign(score=np.array(self.scores, float), steps=self.steps, failed=self.failed)
        rows = rows.assign(rematch=np.array(self.rematch, float)) if self.rematch else rows
        rows["winner"] = rows.index.isin(self.winners).astype(int)
        if not self.is_shared:
            return rows
        scores, sums = self.by_trial(self.scores), rows.groupby("trial")[["steps", "failed"]].sum()
        rows = rows[:: len(self.envs)].drop(columns="env").reset_index(drop=True)
        own = {f"score_{env}": column for env, column in zip(self.envs, scores.T, strict=True)}
        if self.rematch:
            own["rematch"] = across_envs(self.sign * self.by_trial(self.rematch))
        return rows.assign(score=across_envs(self.sign * scores), **sums, **own)


def across_envs(scores: np.ndarray) -> np.ndarray:
    """Of scores [trials, envs], each trial's mean, from 0 at an env's worst tenth to 1 at its best.

    The worst of all would let one disastrous trial flatten the differences among the rest.
    """
    import pandas as pd

    frame = pd.DataFrame(scores).dropna(axis=1, how="all")  # where no episode has ended yet
    low = frame.quantile(0.1)
    scaled = (frame - low) / (frame.max() - low).replace(0, 1)
    return scaled.clip(lower=0).mean(axis=1, skipna=False).to_numpy()
