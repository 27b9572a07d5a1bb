"""Opening a run folder for a grid: a new run, the same one again, or one that grows."""

import collections
import contextlib
import dataclasses
import json
import os
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import psutil

import envs
from common import BaseConfig
from envs.registry import suite_of
from sweep.errors import UsageError, flag
from sweep.store import files
from sweep.store.checkpoint import Wave
from sweep.store.contract import Algorithm
from sweep.store.digest import Traced
from sweep.store.manifest import Block, Cell, Manifest, canonical_env, settings_of, tracer, versions
from sweep.store.run import Source
from sweep.store.snapshot import Snapshot
from sweep.store.trials import ROUNDS, Search
from sweep.text import say
from sweep.train import devices
from sweep.train.grid import Grid
from sweep.train.options import Options
from sweep.train.runner import make_blocks


@dataclasses.dataclass
class Opening:
    path: Path
    algorithm: Algorithm
    home: Mapping[str, Any]  # the namespace that handed the algorithm over
    grid: Grid
    options: Options
    parent: dict[str, Any] | None

    def config(self, manifest: Manifest, cell: int) -> BaseConfig:
        """A cell keeps the form that it began in, whichever defaults a later command spells out."""
        winners = manifest.search and manifest.search.winners
        asked = self.grid.configs[winners[cell] if winners else cell]
        params = manifest.cells[cell]["env_params"]
        if params.keys() == asked.env_params.keys():
            return asked
        defaults = vars(envs.make(asked.env)[1]) | dict(asked.env_params)
        return dataclasses.replace(asked, env_params={name: defaults[name] for name in params})

    def open(self) -> int:
        """Write the manifest and the snapshot, or refuse. Returns the number of a growth, or 0."""
        before = Manifest.read(self.path) if (self.path / "config.json").exists() else None
        saved = (
            before
            if before
            and (
                before.finished
                or (before.search and before.search.round)
                or Wave.saved(self.path, *before.blocks)
            )
            else None
        )
        if saved and not self.options.resume:
            raise UsageError(
                f"--out: {self.path} already holds a run; add --resume, or pick another"
            )
        asked, named = self._describe(saved)
        snapshot = Snapshot.take(self.algorithm, self.home, named)
        kept = self._kept_blocks(saved, asked, snapshot) if saved else []
        has, seeds, old = (
            {cell for x in kept for cell in x.cells},
            asked.all_seeds,
            (saved or asked).all_seeds,
        )
        more = range(seeds.start, old.start), range(old.stop, seeds.stop)
        runs = (
            (cell, own)
            for cell in range(len(asked.cells))
            for own in (more if cell in has else [seeds])
        )
        asked.blocks = kept + make_blocks(self.algorithm, self.config, asked, runs)
        if saved and (saved.is_searching or (asked.cells, asked.runs) == (saved.cells, saved.runs)):
            if saved.search and asked.search and saved.is_searching:
                saved.search.final_seeds = asked.search.final_seeds
                saved.write(self.path)
            return 0
        number = (
            int(files.digest(repr((asked.cells, [x.waves for x in asked.blocks])).encode()), 16)
            % 10**9
            + 1
        )
        folder = self.path / f"growing-{number}" if saved else self.path
        asked.names, asked.env_copies = snapshot.names, snapshot.env_copies
        asked.code = {name: files.digest(text) for name, text in snapshot.texts.items()}
        asked.origins = {
            name: os.path.relpath(x, self.path) for name, x in snapshot.origins.items()
        }
        asked.has_source = self._is_what_runs(snapshot, asked)
        asked.write(folder)  # first, since other files would make the folder look foreign
        snapshot.write(folder, before.code if before and not saved else {})
        return number if saved else 0

    def _describe(self, saved: Manifest | None) -> tuple[Manifest, list[str]]:
        """With no blocks or code yet. Also its environments, under their names there."""
        options, spelling = (
            self.options,
            {canonical_env(x): x for x in (saved.env_defaults if saved else ())},
        )
        names = {x.env: spelling.get(canonical_env(x.env), str(x.env)) for x in self.grid.configs}
        cells = [cell | {"env": names[cell["env"]]} for cell in self.grid.cells]
        defaults = {
            name: dict(saved.env_defaults.get(name, {}) if saved else {}) for name in names.values()
        }
        for config in self.grid.configs:
            defaults[names[config.env]] |= {
                x: getattr(envs.make(config.env)[1], x) for x in config.env_params
            }
        manifest = Manifest(
            algorithm=name_of(self.home),
            seeds=len(self.grid.seeds),
            first_seed=self.grid.seeds.start,
            log_points=options.log_points,
            swept=self.grid.swept,
            init_from=self.parent,
            eval_episodes=options.eval_episodes,
            versions=versions(names),
            devices=devices.describe(),
            x64=jax.config.values["jax_enable_x64"],
            traced_on=tracer(names),
            env_defaults=json.loads(json.dumps(defaults)),
            env_digests={
                name: _env_digest(env) for env, name in names.items() if not suite_of(env)
            },
            blocks=[],
            cells=cells,
        )
        if options.search:
            manifest.search = Search(
                metric=options.search_metric,
                each_env=options.search_each_env,
                seeds=options.search_seeds,
                final_seeds=[options.first_seed, options.seeds],
                settings=[manifest.swept_values(cell) for cell in range(len(cells))],
                envs=list(names.values()),
                digest=files.digest(json.dumps(cells).encode()),
                rounds=list(ROUNDS[-1:] if options.search_in_full else ROUNDS),
                sign=-1 if options.lower_is_better else 1,
                rematch_seeds=max(
                    options.search_seeds, options.search * options.search_seeds // 16
                ),
            )
        return manifest, [
            envs.registry.Pinned(name, getattr(env, "maker", None)) for env, name in names.items()
        ]

    def _kept_blocks(self, saved: Manifest, asked: Manifest, snapshot: Snapshot) -> list[Block]:
        """The saved blocks that `asked` can use. It must lose nothing, and compute as they did."""
        old, new = (
            x and (x.digest, x.metric, x.each_env, x.seeds, x.rounds, x.sign)
            for x in (saved.search, asked.search)
        )
        if old != new:
            was = (
                f"a search of {saved.search.trials} trials, with other settings or ranges"
                if saved.search
                else "no search"
            )
            raise self._refusal(saved, f"{self.path} holds {was}")
        if saved.search and asked.search and saved.is_searching:
            asked.first_seed, asked.seeds = saved.first_seed, saved.seeds
        elif saved.search and asked.search:
            asked.search = dataclasses.replace(saved.search, final_seeds=asked.search.final_seeds)
            asked.keep_winners()
        try:
            places = places_among(saved, asked)
        except ValueError as error:
            raise self._refusal(saved, f"{self.path} has other settings: {error}") from None
        for cell, place in zip(saved.cells, places, strict=True):
            asked.cells[place]["env_params"] = cell["env_params"]

        kept, stored = [], Source(self.path, saved)
        for block in saved.blocks:
            first, steps = block.cells[0], saved.cells[block.cells[0]]["total_steps"]
            now = self.algorithm.programs(
                dataclasses.replace(self.config(asked, places[first]), total_steps=steps)
            ).digest
            # Other versions of the libraries trace otherwise, so there the stored code says.
            if now != block.digest and (
                saved.traced_on == asked.traced_on
                or now != stored.algorithm.programs(stored.config(first)).digest
            ):
                changed = [
                    x
                    for x, text in snapshot.texts.items()
                    if saved.code.get(x) != files.digest(text)
                ]
                cause = (
                    ", ".join(changed[:4]).replace("code/", "")
                    or "data, a package or a value in memory"
                )
                raise self._refusal(saved, f"{self.path} was another experiment: {cause} changed")
            kept.append(
                dataclasses.replace(block, cells=[places[x] for x in block.cells], digest=now)
            )
        if any(
            asked.cells[x]["updates"] > cell["updates"]
            for cell, x in zip(saved.cells, places, strict=True)
        ):
            say("a longer run is trained from its first step, so that it equals one made at once;")
            say(
                f"to go on from these policies instead, give a new --out and --init-from {shlex.quote(str(self.path))}"
            )
            return []
        if asked.runs > saved.runs and saved.init_from != asked.init_from:
            raise self._refusal(saved, "the parent of --init-from may have changed since it began")
        asked.began_in_format, asked.compile_seconds = saved.began_in_format, saved.compile_seconds
        return kept

    def _refusal(self, saved: Manifest, cause: str) -> UsageError:
        finish = f", or finish it from its copies with: python -m sweep.finish {shlex.quote(str(self.path))}"
        return UsageError(f"--resume: {cause}; pick another --out{finish * (not saved.finished)}")

    def _is_what_runs(self, snapshot: Snapshot, asked: Manifest) -> bool:
        """Whether the snapshot, run apart from all that is in memory, has the same digests."""
        began = psutil.Process().create_time()
        edited = sorted(
            (x for x in snapshot.origins.values() if x.stat().st_mtime > began),
            key=os.path.getmtime,
        )
        if (
            not edited
            and self.home.get("__name__") == "__main__"
            and snapshot.origins.get("algorithm.py")
            == Path(self.home.get("__file__", "")).absolute()
        ):
            return True  # a command has only just read these very files
        with contextlib.suppress(Exception):
            stored, named = snapshot.run(asked.env_defaults)
            if all(
                stored.programs(asked.config(x.cells[0], stored.Config, named)).digest == x.digest
                for x in asked.blocks
            ):
                return True
        for file in edited[-1:] if snapshot.origins.keys() == snapshot.texts.keys() else ():
            raise UsageError(
                f"{file} may have been edited after it was imported; reload it, or restart Python"
            )
        say(
            "note: the source of what is in memory could not be recovered, so this run will not play"
        )
        return False


def places_among(saved: Manifest, asked: Manifest) -> list[int]:
    """Where each saved cell is among the asked ones. A run may grow, but never lose or alter."""

    def shared(own: Manifest) -> dict[str, Any]:
        parent = (
            own.init_from
            and f"{os.path.abspath(own.init_from['run'])}, cell {own.init_from['cell']}"
        )
        end = min(own.first_seed + own.seeds, saved.first_seed + saved.seeds)
        seeds = {
            "first_seed": (first := max(own.first_seed, saved.first_seed)),
            "seeds": end - first,
        }
        return (
            seeds
            | {"init_from": parent}
            | {x: getattr(own, x) for x in ("log_points", "eval_episodes", "x64")}
        )

    def settings(cell: Cell) -> dict[str, Any]:
        """With the environment's defaults spelled out, so that naming one changes nothing."""
        return settings_of(cell) | {
            "env_params": asked.env_defaults.get(cell["env"], {}) | cell["env_params"]
        }

    def key(cell: Cell) -> str:
        return json.dumps(
            settings(cell) | ({} if "total_steps" in asked.swept else {"total_steps": 0}),
            sort_keys=True,
        )

    by_key, places, old, new = collections.defaultdict(list), [], shared(saved), shared(asked)
    for index, cell in enumerate(asked.cells):  # a list of cells may repeat one
        by_key[key(cell)].append(index)
    for index, cell in enumerate(saved.cells):
        found = by_key[key(cell)]
        if not found or asked.cells[found[0]]["total_steps"] < cell["total_steps"]:
            old, new = (
                old | settings(cell),
                new | settings(asked.cells[[*found, min(index, len(asked.cells) - 1)][0]]),
            )
            break
        places.append(found.pop(0))
    if len(places) < len(saved.cells) or old != new:
        names = [name for name in old | new if old.get(name) != new.get(name)]
        raise ValueError(
            "; ".join(f"{flag(x)} was {old.get(x)}, now {new.get(x)}" for x in names)
            or "fewer cells"
        )
    return places


def name_of(home: Mapping[str, Any]) -> str:
    return Path(home.get("__file__") or "notebook").stem


def _env_digest(env: str) -> str:
    """Of the environment as it comes, so that a report can tell whether two methods met one task."""
    made = envs.make(env)

    def one_step(key: jax.Array, action: jax.Array) -> Any:
        return task.step(key, task.reset(key), action)

    with contextlib.suppress(
        ValueError
    ):  # an algorithm's own wrapper may be what makes it readable
        task = envs.Task(*made, "mlp")
        return Traced(one_step, jax.random.key(0), task.any_action).digest()
    return ""
