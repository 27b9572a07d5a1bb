"""Training a run folder's blocks, wave by wave, until each has its results."""

import collections
import contextlib
import dataclasses
import errno
import functools
import shlex
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from common import SO_FAR, BaseConfig, point_ends
from sweep.errors import Stopped, UsageError
from sweep.store import checkpoint, files, results
from sweep.store.checkpoint import Wave
from sweep.store.contract import Algorithm
from sweep.store.log import WINDOWS, Log, finite_mean
from sweep.store.manifest import Block, Manifest, score_name, settings_of
from sweep.text import label, number, say
from sweep.train import devices, loggers
from sweep.train.options import Options
from sweep.train.program import Program, even_wave_size, fit_program
from sweep.train.progress import Progress
from sweep.train.signals import BROKEN_PIPE, Stop
from sweep.train.warm_start import Parent

# Segments end at fixed steps, never by the clock, so a resumed run adds up the same sums.
SEGMENT_STEPS = 2048
SEARCH_PROGRAMS = 16


def make_blocks(
    algorithm: Algorithm, config_of: Callable, manifest: Manifest, runs: Iterable[tuple[int, range]]
) -> list[Block]:
    """Blocks for some seeds of some cells. Their files are named after all that decides them."""
    groups, blocks = collections.defaultdict(list), []
    for cell, seeds in runs:
        groups[jax.tree.structure(config_of(manifest, cell)), seeds].append(cell)
    for (_, seeds), cells in groups.items():
        digest = algorithm.programs(config_of(manifest, cells[0])).digest
        stage = manifest.search and manifest.search.round
        own = [manifest.cells[x] for x in cells], seeds, digest, manifest.init_from, stage
        waves = f"checkpoint/{files.digest(repr(own).encode())}"
        blocks.append(Block(cells, seeds.start, len(seeds), digest, waves))
    return [block for block in blocks if block.runs]


@dataclasses.dataclass
class Job:
    algorithm: Algorithm
    config_of: Callable[[Manifest, int], BaseConfig]  # of a cell
    manifest: Manifest
    path: Path
    within: str  # the folder of a growth, which has the manifest until it is finished
    options: Options
    stop: Stop = dataclasses.field(default_factory=Stop)
    # Few are kept: a program holds a thousand memory maps, and a process has 65,530.
    _programs: dict[Any, Program] = dataclasses.field(default_factory=dict)

    def train(self) -> None:
        """Train whatever is unfinished. Raises `Stopped` once a signal's checkpoint is saved."""
        manifest, count = self.manifest, jax.process_count()
        if count > 1:  # they must agree on every wave before any is saved
            sizes = [self._size(x) if jax.process_index() == 0 else 0 for x in manifest.blocks]
            for block, size in zip(manifest.blocks, devices.from_first_process(sizes), strict=True):
                block.wave_size = size

        def mine(index: int) -> list[Wave]:
            block, first = manifest.blocks[index], (jax.process_index() - index) % count
            waves = Wave.planned(self.path, block)[first::count]
            return [wave for wave in waves if wave.updates < manifest.updates_due(block)]

        total = done = furthest = 0
        for wave in (wave for index in range(len(manifest.blocks)) for wave in mine(index)):
            batch = self.config(wave.block).steps_per_update
            total += len(wave) * manifest.updates_due(wave.block) * batch
            done += len(wave) * (step := wave.updates * batch)
            furthest = max(furthest, step)
        if furthest and not self._programs:
            manifest.resumed_from_step = furthest
            say(f"resuming from step {furthest:,}")
        progress = Progress(total, done)
        kinds = [] if manifest.is_searching else loggers.chosen(self.options)
        with self.stop.catching(), contextlib.closing(progress):
            for index, block in enumerate(manifest.blocks):
                if mine(index) and not self.stop.code:
                    block.wave_size = self._size(block) if count == 1 else block.wave_size
                    self._train_waves(mine(index), progress, kinds)
            for block in manifest.blocks:
                self._close(block)

    def save_manifest(self) -> None:
        if jax.process_index() == 0:
            self.manifest.write(self.path / self.within)

    def config(self, block: Block) -> BaseConfig:
        return self.config_of(self.manifest, block.cells[0])

    def _size(self, block: Block) -> int:
        if self.options.wave_size:
            return even_wave_size(block.runs, self.options.wave_size)
        runs = block.runs
        if self.manifest.is_searching and devices.on_cpu():
            # One program serves every round, and on a CPU its spare lanes would take time.
            runs = min(runs, max(runs // 8, 2 * jax.local_device_count()))
        return block.wave_size or self._compile(block, fit_program, runs).size

    def _compile(self, block: Block, build: Callable[..., Program], runs: int) -> Program:
        config, start, manifest = self.config(block), time.monotonic(), self.manifest
        if known := self._programs.get((jax.tree.structure(config), runs)):
            return known
        if manifest.is_comparable and self.algorithm.programs(config).digest != block.digest:
            raise UsageError(f"{self.path} was another experiment: its code or data has changed")
        say(f"compiling {manifest.blocks.index(block) + 1} of {len(manifest.blocks)}")
        if len(self._programs) >= (SEARCH_PROGRAMS if manifest.search else 1):
            self._programs.popitem()
        program = build(self.algorithm, config, runs, manifest.eval_episodes)
        self._programs[jax.tree.structure(config), program.size] = program
        manifest.compile_seconds += time.monotonic() - start
        return program

    def _train_waves(self, waves: list[Wave], progress: Progress, kinds: list[Callable]) -> None:
        queue, block = collections.deque(waves), waves[0].block
        self.save_manifest()
        while queue and not self.stop.code:
            wave = queue.popleft()
            try:
                program = self._compile(block, Program, max(len(wave), block.wave_size or 0))
                self._train_wave(wave, program, progress, kinds)
                del program  # before the next is compiled
            except Exception as error:
                devices.require_smaller_may_fit(error, len(wave))
                size = block.wave_size = -(-len(wave) // 2)
                say(f"note: {len(wave):,} runs ran out of memory; going on in waves of {size:,}")
                queue = collections.deque(part for x in (wave, *queue) for part in x.split(size))
                self.save_manifest()

    def _begin(self, wave: Wave, program: Program, inputs: list) -> tuple[Log, list]:
        if wave.path.exists():
            saved, lanes = (files.read_arrays(wave.path), program.state_shapes), program.lanes
            states = [checkpoint.restore(*saved, x, lanes.place) for x in lanes.turns(len(wave))]
            return results.load_log(wave, self.manifest), states
        config = self.config(wave.block)
        log = Log.start(len(wave), config.num_updates)
        if self.manifest.init_from:
            return log, self._parent.bequeath(self.algorithm, config, program, inputs, wave.runs[1])
        return log, program.init(inputs)

    @functools.cached_property
    def _parent(self) -> Parent:
        record = self.manifest.init_from or {}
        if not record.items() <= (parent := Parent(record["run"], record["cell"])).record.items():
            raise UsageError(f"--init-from: {record['run']} has changed since this run began")
        return parent

    def _train_wave(
        self, wave: Wave, program: Program, progress: Progress, kinds: list[Callable]
    ) -> None:
        last_save = clock = time.monotonic()
        manifest, (cells, seeds) = self.manifest, wave.runs
        cell, goal = manifest.cells[cells[0]], manifest.updates_due(wave.block)
        inputs = program.inputs([self.config_of(manifest, index) for index in cells], seeds)
        log, states = self._begin(wave, program, inputs)
        batch, score = cell["steps_run"] // cell["updates"], score_name(cell)
        scored = {score, "mean_reward", SO_FAR, *cell["env_scores"]}
        search = manifest.search if manifest.is_searching else None
        is_watched = manifest.eval_episodes and (not search or search.metric.startswith("eval_"))
        points, windows = (point_ends(log.goal, count) for count in (manifest.log_points, WINDOWS))
        stops, shown = np.union1d(points, windows), cells[: len(cells) if kinds else 0]
        runs = [(label(manifest.swept_values(i)), settings_of(manifest.cells[i])) for i in shown]
        live = loggers.Loggers(kinds, runs, self.path, wave.path.stem, log.updates * batch)
        progress.start()
        with contextlib.closing(live):
            while True:
                index = int(np.searchsorted(points, log.updates, "right"))
                stop = stops[np.searchsorted(stops, log.updates, "right")]
                updates = int(min(stop - log.updates, max(SEGMENT_STEPS // batch, 1)))
                states, sums, diverged = program.advance(inputs, states, updates)
                if is_watched and log.updates + updates == stop:
                    sums |= program.evaluate(inputs, states, stop)
                # Evaluation is scored where a window ends, so that --log-points does not matter.
                own = scored if stop in windows else scored - {"eval_return"}
                log.add(updates, sums, diverged, own)
                if log.updates == points[index]:
                    live.add(log.updates * batch, point := log.close_point(index, len(points)))
                    mean = finite_mean(point[score])
                    progress.score = f"{score} {number(mean)}" if np.isfinite(mean) else ""
                if not progress.add(updates * batch * len(wave)):
                    self.stop.code = self.stop.code or BROKEN_PIPE
                now = time.monotonic()
                log.seconds, clock = log.seconds + now - clock, now
                is_over = log.updates == goal or self.stop.code
                if is_over or now - last_save >= self.options.checkpoint_seconds:
                    checkpoint.save(wave.path, log.as_arrays(), states)
                    last_save = time.monotonic()
                if is_over:
                    return self._slim(wave)

    def _slim(self, wave: Wave) -> None:
        is_asked = self.options.policies_only and not self.manifest.is_searching
        if is_asked and self._is_finished(wave):
            programs = self.algorithm.programs(self.config(wave.block))
            checkpoint.keep_only(wave.path, programs.policy_leaves)

    def _close(self, block: Block) -> None:
        """Wait for any other process to finish its waves of a block, and write the results."""
        while not all(map(self._is_finished, waves := Wave.planned(self.path, block))):
            if self.stop.code:
                self.save_manifest()
                flags = f"--out {shlex.quote(str(self.path))} --resume"
                raise Stopped(
                    self.stop.code, f"saved; to carry on, repeat the command with {flags}"
                )
            time.sleep(1)
        if jax.process_index() == 0 and not self.manifest.is_searching:
            for wave in waves:
                self._slim(wave)
            if not (file := self.path / block.results).exists():
                files.write_arrays(file, results.of_block(self.path, self.manifest, block))

    def _is_finished(self, wave: Wave) -> bool:
        try:
            return wave.updates == self.manifest.updates_due(wave.block)
        except UsageError as error:
            # On NFS, a file that a peer is replacing is stale or gone for a moment.
            if getattr(error.__cause__, "errno", None) in (errno.ESTALE, errno.ENOENT):
                return False
            raise
