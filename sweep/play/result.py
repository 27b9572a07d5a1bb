"""What some policies scored in one world: as a table, and as a test that their folder keeps."""

from __future__ import annotations

import dataclasses
import shutil
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from sweep.play.worlds import World
from sweep.store import files
from sweep.store.digest import environment_digest
from sweep.store.log import geometric_mean, score_columns
from sweep.store.manifest import ENV_PREFIX, Manifest, as_stored
from sweep.store.policy import Outcomes, Policy
from sweep.store.run import TESTED, Run, trained_with
from sweep.train import parameters

if TYPE_CHECKING:
    import pandas as pd


@dataclasses.dataclass
class Result:
    run: Run
    cell: int
    seeds: Sequence[int]
    world: World
    policy: Policy  # as it acts there
    greedy: bool
    cap: int
    instances: int  # of the data set that it played in turn, or 0
    outcomes: Outcomes  # each array is [seeds, episodes]

    def failures(self, kind: str) -> np.ndarray:
        """Whether each seed `diverged`, or was `stuck`, in training."""
        own = self.run.summary[self.run.rows(self.cell)].set_index("seed")
        return own[kind][self.seeds].to_numpy() > 0

    def without_diverged(self) -> Result:
        """A policy that holds a NaN still acts, but what it scores is no method's."""
        lost, outcomes = self.failures("diverged")[:, None], self.outcomes
        scores = {name: np.where(lost, np.nan, x) for name, x in outcomes.scores.items()}
        outcomes = outcomes._replace(score=np.where(lost, np.nan, outcomes.score), scores=scores)
        return dataclasses.replace(self, outcomes=outcomes)

    def mean(self, each: np.ndarray, rows: int = 1) -> np.ndarray:
        """So many means for each seed: of all its episodes, or of each instance's."""
        mean = each.reshape(len(each), -1, rows).mean(1, dtype=float)
        return mean.astype(np.result_type(each, np.float32)).ravel().astype(float)

    def means(self, rows: int = 1) -> dict[str, np.ndarray]:
        """Of the environment's own scores."""
        means = {name: self.mean(each, rows) for name, each in self.outcomes.scores.items()}
        for name, prefix in getattr(self.policy.task.env, "geometric_means", {}).items():
            means[name] = geometric_mean([x for k, x in means.items() if k.startswith(prefix)])
        return means

    def table(self) -> pd.DataFrame:
        """A tested parameter keeps its name, unless that is one of the columns that name a row."""
        import pandas as pd

        rows = self.instances or 1
        columns: dict[str, Any] = {"folder": str(self.run.path), "cell": self.cell}
        columns |= {"env": str(self.world.played.env), "seed": np.repeat(self.seeds, rows)}
        if self.instances:
            columns["instance"] = np.tile(np.arange(rows), len(self.seeds))
        for name, value in self.world.tested.items():
            columns[ENV_PREFIX * (name in columns) + name] = [value] * len(columns["seed"])
        score, length, is_cut, _ = self.outcomes
        for name, each in {"return": score, "length": length, "cut": is_cut}.items():
            columns["episode_" * (name in columns) + name] = self.mean(each, rows)
        columns["diverged"] = np.repeat(self.failures("diverged"), rows).astype(int)
        for name, mean in self.means(rows).items():
            columns["env_" * (name in columns) + name] = mean
        return pd.DataFrame(columns)

    def keep(self) -> None:
        """As a run folder of exports under `tests/`. It replaces only the very same test."""
        test, outcomes = self._manifest(), self.outcomes
        returns, own = self.mean(outcomes.score), self.means()
        scores = [x for mean in (returns, *own.values()) for x in (mean, mean)]  # auc, and final
        columns = dict(zip(score_columns(list(own)), scores, strict=True))
        columns |= {"diverged": ~np.isfinite(returns), "stuck": self.failures("stuck")}
        columns["episodes"] = np.full(test.seeds, outcomes.score.shape[1])
        steps = np.full(test.seeds, self.run.cells[self.cell]["steps_run"])
        curves = {"steps": steps, "return": returns, "mean_reward": returns, **own}
        each = {"return": outcomes.score, "length": outcomes.length, "cut": outcomes.is_cut}
        each |= {f"scores/{name}": x for name, x in outcomes.scores.items()}
        files.write_arrays(test.path / "scores.npz", columns)
        files.write_arrays(test.path / "curves.npz", {k: x[:, None] for k, x in curves.items()})
        files.write_arrays(test.path / "episodes.npz", each)
        test.write()
        same = test.path.parent.glob(test.path.name.partition("-")[0] + "-*")
        for of_fewer_seeds in {*same} - {test.path}:
            with files.writing(of_fewer_seeds):
                (of_fewer_seeds / "config.json").unlink(missing_ok=True)  # it is then no test
                shutil.rmtree(of_fewer_seeds)

    def _manifest(self) -> Manifest:
        run, played = self.run, self.world.played
        trained = run.cells[self.cell]
        is_home = played.env == run.algorithm.config(trained).env
        env = trained["env"] if is_home else str(played.env)
        defaults = as_stored({x: parameters.default(played.env, x) for x in played.env_params})
        # It names the waves, so that the test is dropped if those are replaced.
        how = {"greedy": self.greedy, "cap": self.cap, "of": run.manifest.block_of(self.cell).waves}
        how |= {"instances": self.instances} if self.instances else {}
        cell: dict[str, Any] = trained | {
            "env": env,
            "env_params": as_stored(played.env_params),
            "trained_with": trained_with(trained, is_home),
            "continuing": self.policy.task.continuing,
            "env_scores": list(self.means()),
            "test": how | {"cut": float(self.outcomes.is_cut.mean())},
        }
        # Of the environment as it comes, whatever an algorithm has wrapped it in.
        world = environment_digest(*run.algorithm.envs.make(played.env, **played.env_params))
        where = env, sorted(cell["env_params"].items()), str(world)
        name = files.digest((trained, where, how, self.outcomes.score.shape[1]))
        return dataclasses.replace(
            run.manifest,
            path=run.path / "tests" / f"{name}-{len(self.seeds)}",
            cells=[cell],
            swept=[field for field in run.manifest.swept if field in trained],
            env_defaults={env: run.manifest.env_defaults.get(env, {}) | defaults},
            env_digests=run.manifest.env_digests | {TESTED: world},
            began_at=time.time(),
            finished=True,
            search=None,
            blocks=[],
            has_source=False,
        )
