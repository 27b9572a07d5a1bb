"""Training a run folder's blocks wave by wave and segment by segment, with checkpoints."""

import collections
import contextlib
import dataclasses
import errno
import importlib.metadata
import shlex
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from common import SO_FAR, BaseConfig, point_ends
from sweep.errors import Stopped, UsageError
from sweep.store import checkpoint, files, migration
from sweep.store.checkpoint import Wave
from sweep.store.contract import Algorithm
from sweep.store.log import WINDOWS, Log, finite_mean
from sweep.store.manifest import Manifest, score_name, settings_of
from sweep.text import label, number, say
from sweep.train import devices, loggers, warm_start
from sweep.train.options import Options
from sweep.train.program import Program, even_wave_size, fit_program
from sweep.train.progress import Progress, announce
from sweep.train.signals import BROKEN_PIPE, Stop

# Segments end at fixed steps, never by the clock, so a resumed run adds up the same sums.
SEGMENT_STEPS = 2048
SEARCH_PROGRAMS = 16
TRACED_LIBRARIES = ("jax", "optax", "distrax", "flax")  # a new version may trace the same otherwise


@dataclasses.dataclass
class Job:
    algorithm: Algorithm
    configs: list[BaseConfig]  # of each cell
    manifest: Manifest
    path: Path
    options: Options
    stop: Stop = dataclasses.field(default_factory=Stop)
    # Few are kept: a program holds a thousand memory maps, and a process has 65,530.
    _programs: dict[Any, Program] = dataclasses.field(default_factory=dict)

    @property
    def _waves_in(self) -> Path:
        return self.manifest.waves_in(self.path)

    @property
    def _out(self) -> Path:
        """The folder that the user named, which is not `path` while a run grows."""
        return self.options.out or self.path

    def train(self) -> None:
        """Train whatever is unfinished. Raises `Stopped` once a signal's checkpoint is saved."""
        kinds = [] if self.manifest.is_searching else loggers.chosen(self.options)
        folder, blocks = self._waves_in, range(len(self.manifest.blocks))
        done = {wave: checkpoint.updates_done(wave.path(folder)) for wave in Wave.saved_in(folder)}
        if not self._programs:
            announce(self.algorithm, self.configs, self.manifest, self.path)
        if done and not (self.manifest.finished or self._programs):
            step = max(n * self._config(wave.block).steps_per_update for wave, n in done.items())
            self.manifest.resumed_from_step = step
            say(f"resuming from step {step:,}")
        if jax.process_count() > 1:  # they must agree on every wave before any is saved
            sizes = [self._size(block) if jax.process_index() == 0 else 0 for block in blocks]
            for own, size in zip(
                self.manifest.blocks, devices.from_first_process(sizes), strict=True
            ):
                own.wave_size = size

        def mine(block: int) -> list[Wave]:
            goal = self._goal(block)
            planned = checkpoint.plan(self.manifest.blocks[block], block, done)
            waves = [wave for wave in planned if done.get(wave, 0) < goal]
            count = jax.process_count()
            return waves[(jax.process_index() - block) % count :: count]

        waves = [(wave, self._config(block)) for block in blocks for wave in mine(block)]
        progress = Progress(
            sum(len(wave) * self._goal(wave.block) * c.steps_per_update for wave, c in waves),
            sum(len(wave) * done.get(wave, 0) * c.steps_per_update for wave, c in waves),
        )
        with self.stop.catching(), contextlib.closing(progress):
            for block in blocks:
                if mine(block) and not self.stop.code:
                    if jax.process_count() == 1:
                        self.manifest.blocks[block].wave_size = self._size(block)
                    self._train_waves(mine(block), progress, kinds)
            is_finished = self._wait()
        if not is_finished:
            self._save_manifest()
            resume = f"--out {shlex.quote(str(self._out))} --resume"
            raise Stopped(self.stop.code, f"saved; to carry on, repeat the command with {resume}")
        if self._is_slim and jax.process_index() == 0:
            for wave in Wave.saved_in(self.path):
                if not checkpoint.has_policies_only(file := wave.path(self.path)):
                    checkpoint.keep_only(file, self._policy_leaves(wave.block))

    def _save_manifest(self) -> None:
        if jax.process_index() == 0:
            self.manifest.write(self.path)

    def _config(self, block: int) -> BaseConfig:
        return self.configs[self.manifest.blocks[block].cells[0]]

    def _goal(self, block: int) -> int:
        return self.manifest.updates_due(self._config(block).num_updates)

    @property
    def _is_slim(self) -> bool:
        return self.options.policies_only and not self.manifest.is_searching

    def _policy_leaves(self, block: int) -> set[str]:
        return self.algorithm.policy_leaves(self._config(block))

    def _size(self, block: int) -> int:
        own = self.manifest.blocks[block]
        if self.options.wave_size:
            return even_wave_size(own.runs, self.options.wave_size)
        runs = own.runs
        if self.manifest.is_searching and devices.on_cpu():
            # One program serves every round, and on a CPU its spare lanes would take time.
            runs = min(runs, max(runs // 8, 2 * jax.local_device_count()))
        return own.wave_size or self._compile(block, fit_program, runs).size

    def _program(self, wave: Wave) -> Program:
        size = max(len(wave), self.manifest.blocks[wave.block].wave_size or 0)
        known = self._programs.get((jax.tree.structure(self._config(wave.block)), size))
        return known or self._compile(wave.block, Program, size)

    def _compile(self, block: int, build: Callable[..., Program], runs: int) -> Program:
        say(f"compiling {block + 1} of {len(self.manifest.blocks)}")
        config, start = self._config(block), time.monotonic()
        if len(self._programs) >= (SEARCH_PROGRAMS if self.manifest.search else 1):
            self._programs.popitem()
        devices.forget_programs()
        program = build(self.algorithm, config, runs)
        self._programs[jax.tree.structure(config), program.size] = program
        self.manifest.compile_seconds += time.monotonic() - start
        self._check_experiment(block, program)
        self._save_manifest()
        return program

    def _check_experiment(self, block: int, program: Program) -> None:
        """Runs that share all but their floats must share their program, under one library."""
        cell = settings_of(self.manifest.cells[self.manifest.blocks[block].cells[0]])
        named = [*cell.items(), *cell["env_params"].items()]
        fixed = [(name, None if isinstance(x, float | dict) else x) for name, x in named]
        versions = [importlib.metadata.version(name) for name in TRACED_LIBRARIES]
        key = files.digest(repr((sorted(fixed, key=repr), versions)).encode())
        if self.manifest.programs.setdefault(key, program.fingerprint) != program.fingerprint:
            cause = "data, a package or a value in memory that it uses has changed"
            raise UsageError(
                f"--resume: {self._out} was another experiment: {cause}; use a new --out"
            )

    def _train_waves(self, waves: list[Wave], progress: Progress, kinds: list[Callable]) -> None:
        self._save_manifest()
        queue = collections.deque(waves)
        while queue and not self.stop.code:
            wave = queue.popleft()
            try:
                self._train_wave(wave, self._program(wave), progress, kinds)
            except Exception as error:
                devices.require_smaller_may_fit(error, len(wave))
                size = self.manifest.blocks[wave.block].wave_size = -(-len(wave) // 2)
                say(f"note: {len(wave):,} runs ran out of memory; going on in waves of {size:,}")
                parts = [checkpoint.split(self._waves_in, each, size) for each in (wave, *queue)]
                queue = collections.deque(part for own in parts for part in own)
                self._save_manifest()

    def _begin(self, wave: Wave, program: Program, configs: Any, seeds: Any) -> tuple[Log, Any]:
        file, config = wave.path(self._waves_in), self._config(wave.block)
        if file.exists():
            log = checkpoint.load_log(file)
            migration.lay_out(log, config.num_updates, self.manifest.log_points)
            return log, checkpoint.load_states(file, program.state_shapes, program.place)
        states = program.init(configs, seeds)
        if parent := self.manifest.init_from:
            arrays = warm_start.inherited(parent, self.algorithm, config, seeds)
            states = checkpoint.restore(arrays, states, program.place)
        return Log.start(len(wave), config.num_updates), states

    def _train_wave(
        self, wave: Wave, program: Program, progress: Progress, kinds: list[Callable]
    ) -> None:
        last_save = clock = time.monotonic()
        cells, seeds = self.manifest.blocks[wave.block].locate(wave.start, wave.stop)
        config, cell = self.configs[cells[0]], self.manifest.cells[cells[0]]
        file, goal = wave.path(self._waves_in), self._goal(wave.block)
        configs = program.stack([self.configs[index] for index in cells])
        log, states = self._begin(wave, program, configs, seeds)

        progress.start()
        batch, score = config.steps_per_update, score_name(cell)
        scored = [score, "mean_reward", SO_FAR, *cell["env_scores"]]
        scored *= self.manifest.scoring == "windows"
        search, episodes = self.manifest.search, self.manifest.eval_episodes
        if search and self.manifest.is_searching and not search.metric.startswith("eval_"):
            episodes = 0
        points = point_ends(log.goal, self.manifest.log_points)
        stops = np.union1d(points, point_ends(log.goal, WINDOWS)) if scored else points
        labels = [label(self.manifest.swept_values(index)) for index in cells] if kinds else []
        settings = {
            name: settings_of(self.manifest.cells[i])
            for name, i in zip(labels, cells, strict=False)
        }
        live = loggers.Loggers(kinds, labels, self._out, file.stem, log.updates * batch, settings)
        with contextlib.closing(live):
            while True:
                index = int(np.searchsorted(points, log.updates, side="right"))
                stop = int(stops[np.searchsorted(stops, log.updates, side="right")])
                updates = min(stop - log.updates, max(SEGMENT_STEPS // batch, 1))
                states, sums, diverged = program.advance(configs, states, updates)
                if episodes and log.updates + updates == stop:
                    sums["eval_return"] = program.evaluate(configs, states, seeds, stop, episodes)
                log.add(updates, sums, diverged, scored)
                if log.updates == points[index]:
                    point = log.close_point(index, len(points))
                    mean = finite_mean(point[score])
                    progress.score = f"{score} {number(mean)}" if np.isfinite(mean) else ""
                    live.add(log.updates * batch, point)
                if not progress.add(updates * batch * len(wave)):
                    self.stop.code = self.stop.code or BROKEN_PIPE

                now = time.monotonic()
                log.seconds, clock = log.seconds + now - clock, now
                is_over = log.updates == goal
                if is_over or self.stop.code or now - last_save >= self.options.checkpoint_seconds:
                    slim = is_over and self._is_slim
                    checkpoint.save(
                        file, log, states, self._policy_leaves(wave.block) if slim else None
                    )
                    last_save = time.monotonic()
                    if is_over or self.stop.code:
                        return

    def _wait(self) -> bool:
        """Wait for other processes to finish their waves. False if a signal came first."""
        finished: set[Wave] = set()
        while True:
            finished |= set(
                filter(self._is_finished, set(Wave.saved_in(self._waves_in)) - finished)
            )
            if sum(map(len, finished)) >= sum(block.runs for block in self.manifest.blocks):
                return True
            if self.stop.code:
                return False
            time.sleep(1)

    def _is_finished(self, wave: Wave) -> bool:
        try:
            updates = checkpoint.updates_done(wave.path(self._waves_in))
        except UsageError as error:
            # On NFS, a file that a peer is replacing is stale or gone for a moment.
            if getattr(error.__cause__, "errno", None) in (errno.ESTALE, errno.ENOENT):
                return False
            raise
        return updates == self._goal(wave.block)
