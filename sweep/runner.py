"""Training a grid wave by wave and segment by segment, with checkpoints between segments."""

import argparse
import contextlib
import dataclasses
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from common.loop import point_ends

from sweep import checkpoint, devices, folder, manifest, summary
from sweep.algorithm import Algorithm
from sweep.checkpoint import Log, Wave
from sweep.errors import UsageError
from sweep.grid import Cell, Grid
from sweep.program import Program, even_wave_size, fit_program
from sweep.progress import Board, Progress
from sweep.stats import finite_mean
from sweep.text import label, number, say

# Segments end at fixed steps, never by the clock, so a resumed run adds up the same sums.
SEGMENT_STEPS = 2048


def run(algorithm: Algorithm, grid: Grid, args: argparse.Namespace) -> None:
    path = args.out.expanduser() if args.out else folder.new_folder(algorithm.path.stem)
    leads = jax.process_index() == 0
    with contextlib.ExitStack() as held:
        opened = 0
        try:
            if leads:
                held.enter_context(folder.claim(path, args.resume))
                record = manifest.open_run(path, algorithm, grid, args.log_points)
                opened = 1
        finally:
            (opened,) = devices.from_first_process([opened])
        if not opened:
            raise UsageError(f"--out: process 0 could not open {path}; its log says why")
        if not leads:
            record = folder.read_manifest(path)

        job = Job(algorithm, grid, args, path, record)
        job.train()
        if leads:
            job.save_record()
            finished = summary.write(path, record)
            print(f"{summary.table(finished)}\nresults in {path}")


@dataclasses.dataclass
class Job:
    algorithm: Algorithm
    grid: Grid
    args: argparse.Namespace
    path: Path
    record: dict[str, Any]  # config.json
    programs: dict[tuple[int, int], Program] = dataclasses.field(default_factory=dict)
    stop_signal: int = 0

    def _announce(self) -> None:
        cells, kinds = self.grid.cells, devices.describe()
        size = f"{len(cells):,} cell(s) × {len(self.grid.seeds):,} seed(s)"
        say(f"{self.record['algorithm']}: {size} on {len(kinds)} × {kinds[0]}, in {self.path}")
        for asked, steps in sorted({(cell.config.total_steps, cell.steps_run) for cell in cells}):
            if asked != steps:
                say(f"--total-steps {asked:,} is rounded down to {steps:,}, whole updates")

    def train(self) -> None:
        done = {w: checkpoint.load_log(w.path(self.path)).updates for w in Wave.saved_in(self.path)}
        self._announce()
        if done and not self.record["finished"]:
            step = max(n * self._cell(wave).config.steps_per_update for wave, n in done.items())
            self.record["resumed_from_step"] = step
            say(f"resuming from step {step:,}")
        waves = self._plan(list(done))
        waves = [w for w in waves if done.get(w, 0) < self._cell(w).config.num_updates]
        mine = waves[jax.process_index() :: jax.process_count()]
        programs = [self._program(wave.group, len(wave)) for wave in mine]
        self.save_record()

        steps = [len(wave) * self._cell(wave).config.steps_per_update for wave in mine]
        progress = Progress(
            sum(len(wave) * self._cell(wave).steps_run for wave in mine),
            sum(done.get(wave, 0) * size for wave, size in zip(mine, steps, strict=True)),
        )
        with self._catching_signals(), contextlib.closing(progress):
            for wave, program in zip(mine, programs, strict=True):
                if not self.stop_signal:
                    self._train_wave(wave, program, progress)
            unfinished = self._wait_for(waves)
        if unfinished:
            self.save_record()
            say(f"saved; to carry on, repeat the command with --out {self.path} --resume")
            sys.exit(128 + self.stop_signal)

    def save_record(self) -> None:
        if jax.process_index() == 0:
            folder.write_manifest(self.path, self.record)

    def _cell(self, wave: Wave, run: int = 0) -> Cell:
        cells = self.grid.groups[wave.group].cells
        return self.grid.cells[cells[(wave.start + run) // len(self.grid.seeds)]]

    def _plan(self, saved: list[Wave]) -> list[Wave]:
        """Every wave. Those with a checkpoint keep their runs, and the gaps get new ones."""
        runs = [len(group.cells) * len(self.grid.seeds) for group in self.grid.groups]
        if self.args.wave_size:
            sizes = [even_wave_size(count, self.args.wave_size) for count in runs]
        else:
            sizes = self.record["wave_sizes"] or [self._fit(*pair) for pair in enumerate(runs)]
        self.record["wave_sizes"] = sizes = devices.from_first_process(sizes)

        waves = list(saved)
        for group, (count, size) in enumerate(zip(runs, sizes, strict=True)):
            start = 0
            for taken in [*(w for w in saved if w.group == group), Wave(group, count, count)]:
                starts = range(start, taken.start, size)
                waves += [Wave(group, first, min(first + size, taken.start)) for first in starts]
                start = taken.stop
        return sorted(waves)

    def _fit(self, group: int, runs: int) -> int:
        with self._compiling(group):
            program = fit_program(self.algorithm, self._cell(Wave(group, 0, 1)).config, runs)
        self.programs[group, program.size] = program
        return program.size

    def _program(self, group: int, runs: int) -> Program:
        size = max(runs, self.record["wave_sizes"][group])
        if (group, size) not in self.programs:
            with self._compiling(group):
                config = self._cell(Wave(group, 0, 1)).config
                self.programs[group, size] = Program(self.algorithm, config, size)
        return self.programs[group, size]

    @contextlib.contextmanager
    def _compiling(self, group: int) -> Iterator[None]:
        say(f"compiling {group + 1} of {len(self.grid.groups)}")
        start = time.monotonic()
        yield
        self.record["compile_seconds"] += time.monotonic() - start

    def _train_wave(self, wave: Wave, program: Program, progress: Progress) -> None:
        last_save = clock = time.monotonic()
        cells = [self._cell(wave, run) for run in range(len(wave))]
        config, file, seeds = cells[0].config, wave.path(self.path), self.grid.seeds
        configs = program.stack([cell.config for cell in cells])
        if file.exists():
            log = checkpoint.load_log(file)
            states = checkpoint.load_states(file, program.state_shapes, program.place)
        else:
            log = Log.start(len(wave))
            wave_seeds = [seeds[run % len(seeds)] for run in range(wave.start, wave.stop)]
            states = program.init(configs, wave_seeds)

        ends = point_ends(config.num_updates, self.args.log_points)
        segment = max(SEGMENT_STEPS // config.steps_per_update, 1)
        score = "mean_reward" if self.grid.groups[wave.group].continuing else "return"
        with self._board(file.stem, cells, log.updates * config.steps_per_update) as board:
            while True:
                index = int(np.searchsorted(ends, log.updates, side="right"))
                updates = min(int(ends[index]) - log.updates, segment)
                states, sums, diverged = program.advance(configs, states, updates)
                log.add(updates, sums, diverged)
                if log.updates == ends[index]:
                    point = log.close_point(index, len(ends))
                    mean = finite_mean(point[score])
                    progress.score = f"{score} {number(mean)}" if np.isfinite(mean) else ""
                    if board:
                        board.add(log.updates * config.steps_per_update, point)
                progress.add(updates * config.steps_per_update * len(wave))

                now = time.monotonic()
                log.seconds, clock = log.seconds + now - clock, now
                leaving = log.updates == config.num_updates or self.stop_signal
                if leaving or now - last_save >= self.args.checkpoint_seconds:
                    checkpoint.save(file, log, states)
                    last_save = time.monotonic()
                if leaving:
                    return

    def _board(self, name: str, cells: list[Cell], first_step: int) -> Any:
        if not self.args.tensorboard:
            return contextlib.nullcontext()
        path, labels = self.path / "tensorboard" / name, [label(c.swept) for c in cells]
        with folder.writing(path):
            return contextlib.closing(Board(path, labels, first_step))

    def _wait_for(self, waves: list[Wave]) -> list[Wave]:
        """Wait for other processes to finish their waves. Return those that a signal cut short."""
        while True:
            waves = [wave for wave in waves if not self._is_finished(wave)]
            if not waves or self.stop_signal:
                return waves
            time.sleep(1)

    def _is_finished(self, wave: Wave) -> bool:
        file, goal = wave.path(self.path), self._cell(wave).config.num_updates
        return file.exists() and folder.read_arrays(file, "log/updates")[""] == goal

    @contextlib.contextmanager
    def _catching_signals(self) -> Iterator[None]:
        def stop_after_this_segment(code: int, frame: Any) -> None:
            self.stop_signal = code
            signal.signal(signal.SIGINT, signal.default_int_handler)  # a second Ctrl-C leaves now

        signals = (signal.SIGINT, signal.SIGTERM)
        previous = [signal.signal(code, stop_after_this_segment) for code in signals]
        try:
            yield
        finally:
            for code, handler in zip(signals, previous, strict=True):
                signal.signal(code, handler)
