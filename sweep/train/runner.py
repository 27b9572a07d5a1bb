"""Training a run folder's blocks wave by wave and segment by segment, with checkpoints."""

import collections
import contextlib
import dataclasses
import errno
import shlex
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from common import BaseConfig, point_ends
from sweep.errors import Stopped, UsageError
from sweep.store import checkpoint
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


@dataclasses.dataclass
class Job:
    algorithm: Algorithm
    configs: list[BaseConfig]  # of each cell
    manifest: Manifest
    path: Path
    options: Options
    stop: Stop = dataclasses.field(default_factory=Stop)
    # Only the latest is kept: a program holds a thousand memory maps, and a process has 65,530.
    _latest: tuple[int, Program] | None = None

    def train(self) -> None:
        """Train whatever is unfinished. Raises `Stopped` once a signal's checkpoint is saved."""
        kinds, blocks = loggers.chosen(self.options), range(len(self.manifest.blocks))
        done = {w: checkpoint.updates_done(w.path(self.path)) for w in Wave.saved_in(self.path)}
        announce(self.algorithm, self.configs, self.manifest, self.path)
        if done and not self.manifest.finished:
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
            goal = self._config(block).num_updates
            planned = checkpoint.plan(self.manifest.blocks[block], block, done)
            waves = [wave for wave in planned if done.get(wave, 0) < goal]
            count = jax.process_count()
            return waves[(jax.process_index() - block) % count :: count]

        waves = [(wave, self._config(block)) for block in blocks for wave in mine(block)]
        progress = Progress(
            sum(len(wave) * c.num_updates * c.steps_per_update for wave, c in waves),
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
            resume = f"--out {shlex.quote(str(self.path))} --resume"
            raise Stopped(self.stop.code, f"saved; to carry on, repeat the command with {resume}")
        if self.options.policies_only and jax.process_index() == 0:
            for wave in Wave.saved_in(self.path):
                if not checkpoint.has_policies_only(file := wave.path(self.path)):
                    checkpoint.keep_only(file, self._policy_leaves(wave.block))

    def _save_manifest(self) -> None:
        if jax.process_index() == 0:
            self.manifest.write(self.path)

    def _config(self, block: int) -> BaseConfig:
        return self.configs[self.manifest.blocks[block].cells[0]]

    def _policy_leaves(self, block: int) -> set[str]:
        return self.algorithm.policy_leaves(self._config(block))

    def _size(self, block: int) -> int:
        own = self.manifest.blocks[block]
        if self.options.wave_size:
            return even_wave_size(own.runs, self.options.wave_size)
        return own.wave_size or self._compile(block, fit_program, own.runs).size

    def _program(self, wave: Wave) -> Program:
        size = max(len(wave), self.manifest.blocks[wave.block].wave_size or 0)
        if self._latest and (self._latest[0], self._latest[1].size) == (wave.block, size):
            return self._latest[1]
        return self._compile(wave.block, Program, size)

    def _compile(self, block: int, build: Callable[..., Program], runs: int) -> Program:
        say(f"compiling {block + 1} of {len(self.manifest.blocks)}")
        self._latest, start = None, time.monotonic()
        devices.forget_programs()
        self._latest = block, build(self.algorithm, self._config(block), runs)
        self.manifest.compile_seconds += time.monotonic() - start
        return self._latest[1]

    def _train_waves(self, waves: list[Wave], progress: Progress, kinds: list[Callable]) -> None:
        self._save_manifest()
        queue = collections.deque(waves)
        while queue and not self.stop.code:
            wave = queue.popleft()
            try:
                self._train_wave(wave, self._program(wave), progress, kinds)
            except Exception as error:
                if not devices.is_out_of_memory(error):
                    raise
                if len(wave) == 1:
                    raise UsageError("one run does not fit in the device's memory") from error
                size = self.manifest.blocks[wave.block].wave_size = -(-len(wave) // 2)
                say(f"note: {len(wave):,} runs ran out of memory; going on in waves of {size:,}")
                parts = [checkpoint.split(self.path, each, size) for each in (wave, *queue)]
                queue = collections.deque(part for own in parts for part in own)
                self._save_manifest()

    def _begin(self, wave: Wave, program: Program, configs: Any, seeds: Any) -> tuple[Log, Any]:
        file, config = wave.path(self.path), self._config(wave.block)
        if file.exists():
            log = checkpoint.load_log(file)
            log.stretch(config.num_updates, self.manifest.log_points)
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
        config, cell, file = (
            self.configs[cells[0]],
            self.manifest.cells[cells[0]],
            wave.path(self.path),
        )
        configs = program.stack([self.configs[index] for index in cells])
        log, states = self._begin(wave, program, configs, seeds)

        progress.start()
        batch, score = config.steps_per_update, score_name(cell)
        scored = [score, *cell["env_scores"]] if self.manifest.scoring == "windows" else []
        points = point_ends(log.goal, self.manifest.log_points)
        stops = np.union1d(points, point_ends(log.goal, WINDOWS)) if scored else points
        labels = [label(self.manifest.swept_values(index)) for index in cells] if kinds else []
        live = loggers.Loggers(
            kinds, labels, self.path, file.stem, log.updates * batch, settings_of(cell)
        )
        with contextlib.closing(live):
            while True:
                index = int(np.searchsorted(points, log.updates, side="right"))
                stop = int(stops[np.searchsorted(stops, log.updates, side="right")])
                updates = min(stop - log.updates, max(SEGMENT_STEPS // batch, 1))
                states, sums, diverged = program.advance(configs, states, updates)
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
                is_over = log.updates == log.goal
                if is_over or self.stop.code or now - last_save >= self.options.checkpoint_seconds:
                    slim = is_over and self.options.policies_only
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
            finished |= set(filter(self._is_finished, set(Wave.saved_in(self.path)) - finished))
            if sum(map(len, finished)) >= self.manifest.runs:
                return True
            if self.stop.code:
                return False
            time.sleep(1)

    def _is_finished(self, wave: Wave) -> bool:
        try:
            updates = checkpoint.updates_done(wave.path(self.path))
        except UsageError as error:
            # On NFS, a file that a peer is replacing is stale or gone for a moment.
            if getattr(error.__cause__, "errno", None) in (errno.ESTALE, errno.ENOENT):
                return False
            raise
        return updates == self._config(wave.block).num_updates
