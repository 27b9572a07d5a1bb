"""Opening a run folder for a grid: a new run, the same one again, or one that grows."""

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
from envs.registry import Pinned, suite_of
from sweep.errors import UsageError
from sweep.store import files
from sweep.store.checkpoint import Wave
from sweep.store.contract import Algorithm
from sweep.store.digest import Traced
from sweep.store.manifest import Block, Manifest, canonical_env, tracer, versions
from sweep.store.run import Source
from sweep.store.snapshot import LIBRARY, Snapshot
from sweep.store.trials import ROUNDS, Search
from sweep.text import say
from sweep.train import devices, matching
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
        if (names := manifest.cells[cell]["env_params"].keys()) == asked.env_params.keys():
            return asked
        params = envs.make(asked.env, **asked.env_params)[1]
        return dataclasses.replace(asked, env_params={x: getattr(params, x) for x in names})

    def open(self) -> int:
        """Write the manifest and the snapshot, or refuse. Returns the number of a growth, or 0."""
        before = Manifest.read(self.path) if (self.path / "config.json").exists() else None
        saved = before if before and self._has_trained(before) else None
        if saved and not self.options.resume:
            raise UsageError(
                f"--out: {self.path} already holds a run; add --resume, or pick another"
            )
        asked, named = self._describe(saved)
        snapshot = Snapshot.take(self.algorithm, self.home, named)
        asked.code = {name: files.digest(text) for name, text in snapshot.texts.items()}
        kept = self._kept_blocks(saved, asked) if saved else []
        if saved and saved.is_searching:
            dataclasses.replace(saved, search=asked.search).write(self.path)
        if saved and (asked.cells, asked.runs) == (saved.cells, saved.runs):
            return 0

        has = {cell for block in kept for cell in block.cells}
        seeds, old = asked.all_seeds, (saved or asked).all_seeds
        more = [range(seeds.start, old.start), range(old.stop, seeds.stop)]
        runs = ((i, x) for i in range(len(asked.cells)) for x in (more if i in has else [seeds]))
        asked.blocks = kept + make_blocks(self.algorithm, self.config, asked, runs)
        asked.names, asked.env_copies = snapshot.names, snapshot.env_copies
        asked.origins = {k: os.path.relpath(x, self.path) for k, x in snapshot.origins.items()}
        asked.has_source = self._is_what_runs(snapshot, asked)
        request = files.digest(repr((asked.cells, [x.waves for x in asked.blocks])).encode())
        number = int(request, 16) % 10**9 + 1 if saved else 0
        folder = self.path / f"growing-{number}" if saved else self.path
        asked.write(folder)  # first, since other files would make the folder look foreign
        snapshot.write(folder, before.code if before and not saved else {})
        return number

    def _has_trained(self, run: Manifest) -> bool:
        return bool(
            run.finished or run.search and run.search.round or Wave.saved(self.path, *run.blocks)
        )

    def _describe(self, saved: Manifest | None) -> tuple[Manifest, list[str]]:
        """With no blocks or code yet. Also its environments, under their names there."""
        options, known = self.options, saved.env_defaults if saved else {}
        spelling = {canonical_env(env): env for env in known}
        pinned = dict.fromkeys(config.env for config in self.grid.configs)
        names = {env: spelling.get(canonical_env(env), str(env)) for env in pinned}
        defaults = {name: dict(known.get(name, {})) for name in names.values()}
        for env, name in {(x.env, name): None for x in self.grid.configs for name in x.env_params}:
            defaults[names[env]][name] = getattr(envs.make(env)[1], name)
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
            env_digests={names[env]: _env_digest(env) for env in names if not suite_of(env)},
            blocks=[],
            cells=[cell | {"env": names[cell["env"]]} for cell in self.grid.cells],
        )
        if options.search:
            manifest.search = Search(
                metric=options.search_metric,
                each_env=options.search_each_env,
                seeds=options.search_seeds,
                final_seeds=[options.first_seed, options.seeds],
                settings=[*map(manifest.swept_values, range(len(manifest.cells)))],
                envs=list(names.values()),
                digest=files.digest(json.dumps(manifest.cells).encode()),
                rounds=list(ROUNDS[-1:] if options.search_in_full else ROUNDS),
                sign=-1 if options.lower_is_better else 1,
                # As many as keep a search within half the steps of running every trial in full.
                rematch_seeds=options.search_seeds * max(options.search, 16) // 16,
            )
        return manifest, [Pinned(names[env], getattr(env, "maker", None)) for env in names]

    def _kept_blocks(self, saved: Manifest, asked: Manifest) -> list[Block]:
        """The saved blocks that `asked` can use. It must lose nothing, and compute as they did."""
        path = shlex.quote(str(self.path))
        try:
            matching.follow_search(saved, asked)
            places = matching.places(saved, asked)
            for cell, place in zip(saved.cells, places, strict=True):
                asked.cells[place]["env_params"] = cell["env_params"]
            if self._may_stand(saved, asked):
                return saved.blocks
            kept = [self._same_block(saved, asked, block, places) for block in saved.blocks]
            pairs = zip(saved.cells, places, strict=True)
            is_longer = any(asked.cells[x]["updates"] > cell["updates"] for cell, x in pairs)
            if asked.runs > saved.runs and saved.init_from != asked.init_from and not is_longer:
                raise ValueError("began from a parent that may have changed since")
        except ValueError as error:
            finish = f", or finish it from its copies with: python -m sweep.finish {path}"
            remedy = f"pick another --out{'' if saved.finished else finish}"
            raise UsageError(f"--resume: {self.path} {error}; {remedy}") from None
        if is_longer:
            say("a longer run is trained from its first step, so that it equals one made at once;")
            say(f"to go on from these policies instead, give a new --out and --init-from {path}")
            return []
        asked.began_in_format, asked.compile_seconds = saved.began_in_format, saved.compile_seconds
        return kept

    def _may_stand(self, saved: Manifest, asked: Manifest) -> bool:
        """A finished run that gains nothing stands, whatever has become of purepg's library."""
        changed = _changed(saved, asked)
        is_whole = (
            saved.finished and sum(map(len, Wave.saved(self.path, *saved.blocks))) == saved.runs
        )
        is_same = (asked.cells, asked.runs) == (saved.cells, saved.runs)
        if (
            stands := is_whole
            and is_same
            and changed
            and all(x.startswith(LIBRARY) for x in changed)
        ):
            say(f"note: the results in {self.path} are from older code of purepg's;")
            say("      for new ones, delete the folder or pick another --out")
        return bool(stands)

    def _same_block(self, saved: Manifest, asked: Manifest, block: Block, places: list) -> Block:
        first, stored = block.cells[0], Source(self.path, saved)
        steps = saved.cells[first]["total_steps"]
        config = dataclasses.replace(self.config(asked, places[first]), total_steps=steps)
        now, then = self.algorithm.programs(config).digest, block.digest
        if now != then and saved.traced_on != asked.traced_on:  # then only its code can say
            then = stored.algorithm.programs(stored.config(first)).digest
        if now != then:
            cause = ", ".join(_changed(saved, asked)[:4]).replace("code/", "")
            cause = cause or "data, a package or a value in memory"
            raise ValueError(f"was another experiment: {cause} changed")
        return dataclasses.replace(block, cells=[places[x] for x in block.cells], digest=now)

    def _is_what_runs(self, snapshot: Snapshot, asked: Manifest) -> bool:
        """Whether the snapshot, run apart from all that is in memory, has the same digests."""
        began = psutil.Process().create_time()
        edited = [file for file in snapshot.origins.values() if file.stat().st_mtime > began]
        is_command = self.home.get("__name__") == "__main__" and "algorithm.py" in snapshot.origins
        if (
            is_command
            and snapshot.origins["algorithm.py"].samefile(self.home["__file__"])
            and not edited
        ):
            return True  # it has only just read these very files
        same = None
        with contextlib.suppress(Exception):
            stored, named = snapshot.run(asked.env_defaults)
            configs = (asked.config(x.cells[0], stored.Config, named) for x in asked.blocks)
            same = [stored.programs(x).digest for x in configs] == [x.digest for x in asked.blocks]
        if edited and (same is False or not same and len(snapshot.origins) == len(snapshot.texts)):
            cause = (
                f"{max(edited, key=os.path.getmtime)} may have been edited after it was imported"
            )
            raise UsageError(f"{cause}; reload it, or restart Python")
        if not same:
            say("note: this run will not play: the source of what it trains could not be recovered")
        return bool(same)


def _changed(saved: Manifest, asked: Manifest) -> list[str]:
    return [name for name, digest in asked.code.items() if saved.code.get(name) != digest]


def name_of(home: Mapping[str, Any]) -> str:
    return Path(home.get("__file__") or "notebook").stem


def _env_digest(env: str) -> str:
    """Of the environment as it comes, so that a report can tell if two methods met one task."""
    with contextlib.suppress(ValueError):  # an algorithm's wrapper may be what makes it readable
        task, key = envs.Task(*envs.make(env), "mlp", heads=True), jax.random.key(0)
        return Traced(
            lambda *x: task.step(x[0], task.reset(x[0]), x[1]), key, task.any_action
        ).digest()
    return ""
