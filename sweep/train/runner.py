"""Training a run folder's blocks, wave by wave."""

import collections
import contextlib
import dataclasses
import errno
import functools
import math
import re
import shlex
import signal
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from common import SO_FAR, point_ends
from envs.reading.task import ENDLESS
from sweep.messages import UsageError, say
from sweep.store import changes, checkpoint, files
from sweep.store.checkpoint import Wave
from sweep.store.contract import Algorithm
from sweep.store.digest import agree
from sweep.store.log import WINDOWS, Log, score_name
from sweep.store.manifest import Block, Manifest
from sweep.train import devices, evaluation
from sweep.train.options import Running
from sweep.train.program import Program, evenly, first_wave_size
from sweep.train.progress import Progress
from sweep.train.warm_start import Parent

# Segments end at fixed steps, never by the clock, so a resumed run adds up the same sums.
SEGMENT_STEPS = 2048
SEARCH_PROGRAMS = 16
STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU")
BROKEN_PIPE = 13


def make_blocks(
    algorithm: Algorithm, manifest: Manifest, runs: Iterable[tuple], before: Iterable[Block] = ()
) -> list[Block]:
    """For pairs of a cell and a range of seeds. Files are named after all that decides them.

    A block `before` lends its digest to one that differs by rounding, which so finds its files.
    """
    known = dict.fromkeys(block.digest for block in before)
    data = sorted((manifest.data or {}).values())
    groups, blocks = collections.defaultdict(list), []
    for cell, seeds in runs:
        groups[jax.tree.structure(algorithm.config(manifest.cells[cell])), seeds].append(cell)
    for (_, seeds), numbers in groups.items():
        cells = [manifest.cells[number] for number in numbers]
        digest = algorithm.programs(algorithm.config(cells[0])).digest
        if not digest.uncompared:
            digest = next((x for x in known if agree(x, digest)), digest)
        own = cells, seeds, digest, manifest.init_from, manifest.search and manifest.search.round
        waves = f"checkpoint/{files.digest((own, data))}"
        blocks.append(Block(numbers, seeds.start, len(seeds), digest, waves))
    return [block for block in blocks if block.runs]


@dataclasses.dataclass
class Job:
    algorithm: Algorithm
    manifest: Manifest
    options: Running
    stop: int = 0  # the signal that has asked for one
    # Few are kept: a program holds a thousand memory maps, and a process has 65,530.
    _programs: dict[Any, Program] = dataclasses.field(default_factory=dict)

    def train(self) -> None:
        """Train whatever is unfinished. After a signal, save and raise `KeyboardInterrupt`."""
        manifest, count, queues = self.manifest, jax.process_count(), []
        most = devices.from_first_process(self.options.wave_size or 0)
        for index, block in enumerate(manifest.blocks):
            block.wave_size = evenly(block.share, most) if most else block.wave_size
            first = (jax.process_index() - index) % count
            waves = checkpoint.planned(manifest, block)[first::count]
            queues.append([wave for wave in waves if wave.updates < wave.due])
        begun = {wave.block.waves for wave in checkpoint.saved(manifest)}
        devices.from_first_process(0)  # all must have their shares before any wave is split
        progress = Progress([wave for queue in queues for wave in queue], self.options)
        if progress.furthest and not self._programs:
            manifest.resumed_from_step = progress.furthest
            say(f"resuming from step {progress.furthest:,}")
        with self._catching_signals(), progress:
            for queue in filter(None, queues):
                self._train_block(queue, not (most or queue[0].block.waves in begun), progress)
            for block in manifest.blocks:
                self._wait_for(block)

    def _guess_size(self, wave: Wave) -> int:
        runs = wave.block.share
        if self.manifest.is_searching and devices.on_cpu():
            # One program serves every round, and on a CPU its spare lanes would take time.
            runs = min(runs, max(runs // 8, 2 * jax.local_device_count()))
        return evenly(runs, first_wave_size(self.algorithm, self.algorithm.config(wave.cell)))

    def _compile(self, wave: Wave) -> Program:
        manifest, config, start = self.manifest, self.algorithm.config(wave.cell), time.monotonic()
        size = max(len(wave), wave.block.wave_size or 0)
        if (key := (jax.tree.structure(config), size)) not in self._programs:
            changes.require_same_programs(manifest, self.algorithm, wave.block)
            say(f"compiling {manifest.blocks.index(wave.block) + 1} of {len(manifest.blocks)}")
            if len(self._programs) >= (SEARCH_PROGRAMS if manifest.search else 1):
                self._programs.popitem()
            plan = evaluation.plan(manifest, wave.cell)
            self._programs[key] = Program(self.algorithm, config, size, plan)
            manifest.compile_seconds += time.monotonic() - start
            if jax.process_index() == 0:
                manifest.write()  # with the size of its waves, before any is saved
        return self._programs[key]

    def _train_block(self, waves: list[Wave], is_a_guess: bool, progress: Progress) -> None:
        """A size that is only a guess is first lowered to what the compiler says will fit."""
        block = waves[0].block
        if self.stop:
            return
        block.wave_size = block.wave_size or self._guess_size(waves[0])
        queue = self._fitting(waves) if is_a_guess else _split(waves, block.wave_size)
        while queue and not self.stop:
            try:
                self._train_wave(queue[0], self._compile(queue[0]), progress)
                del queue[0]
            except (RuntimeError, ValueError) as error:  # at a program's first call, and later
                _require_lack_of_memory(error)
                _shrink(queue[0], math.ceil(len(queue[0]) / 2), "ran out of memory")
                queue = _split(queue, block.wave_size)

    def _fitting(self, waves: list[Wave]) -> list[Wave]:
        """Waves that have not begun, in as few parts as fit in memory."""
        block, budget = waves[0].block, devices.memory_budget()
        while True:
            first = _split(waves[:1], block.wave_size)[0]
            try:
                program = self._compile(first)
                most = program.size * budget // program.memory
                del program  # before the next is compiled
            except (RuntimeError, ValueError) as error:
                _require_lack_of_memory(error)
                most = len(first) // 2
            if most >= len(first):
                return _split(waves, block.wave_size)
            _shrink(waves[0], most, "would not fit in memory", tried=len(first))

    def _begin(self, wave: Wave, program: Program, inputs: list) -> tuple[Log, list]:
        if wave.path.exists():
            saved, lanes = (wave.read(), program.state_shapes), program.lanes
            states = [checkpoint.restore(*saved, x, lanes.place) for x in lanes.turns(len(wave))]
            return wave.log(), states
        log = Log.start(len(wave), wave.cell["updates"])
        if self.manifest.init_from:
            return log, self._parent.bequeath(program, inputs, wave.runs[1])
        return log, program.init(inputs)

    @functools.cached_property
    def _parent(self) -> Parent:
        record = self.manifest.init_from or {}
        if not record.items() <= (parent := Parent(record["run"], record["cell"])).record.items():
            raise UsageError(f"--init-from: {record['run']} has changed since this run began")
        return parent

    def _train_wave(self, wave: Wave, program: Program, progress: Progress) -> None:
        last_save = clock = time.monotonic()
        manifest, (cells, seeds), due = self.manifest, wave.runs, wave.due
        configs = {cell: self.algorithm.config(manifest.cells[cell]) for cell in {*cells}}
        inputs = program.inputs([configs[cell] for cell in cells], seeds)
        log, states = self._begin(wave, program, inputs)
        scored = {score_name(wave.cell), "mean_reward", SO_FAR, *wave.cell["env_scores"]}
        search = manifest.search if manifest.is_searching else None
        is_watched = manifest.eval_episodes and (not search or search.metric.startswith("eval_"))
        points, windows = (point_ends(log.goal, count) for count in (manifest.log_points, WINDOWS))
        stops, most = np.union1d(points, windows), max(SEGMENT_STEPS // wave.batch, 1)
        progress.begin(wave, log.updates)
        while True:
            index = int(np.searchsorted(points, log.updates, "right"))
            stop = stops[np.searchsorted(stops, log.updates, "right")]
            updates = int(min(stop - log.updates, most))
            states, sums, diverged = program.advance(inputs, states, updates)
            if is_watched and log.updates + updates == stop:
                sums |= program.evaluate(inputs, states, stop)
            # Evaluation is scored where a window ends, so that --log-points does not matter.
            own = scored if stop in windows else scored - {"eval_return"}
            if wave.cell["continuing"] and sums["return"].events.any():
                self._require_no_episodes(wave, log.updates)
            log.add(updates, sums, diverged, own)
            if log.updates == points[index]:
                progress.log(log.updates * wave.batch, log.close_point(index, len(points)))
            if not progress.add(updates * wave.batch * len(wave)):
                self.stop = self.stop or BROKEN_PIPE
            now, is_over = time.monotonic(), log.updates == due or self.stop
            log.seconds, clock = log.seconds + now - clock, now
            if is_over or now - last_save >= self.options.checkpoint_seconds:
                checkpoint.save(wave.path, log, states)
                last_save = time.monotonic()
            if is_over:
                return self._slim(wave)

    def _require_no_episodes(self, wave: Wave, updates: int) -> None:
        """An episode has ended. Unless a time limit did that, random play was a poor guide."""
        env = self.algorithm.task(self.algorithm.config(wave.cell)).env
        steps = updates * wave.cell.get("num_steps", 1) + SEGMENT_STEPS
        if steps < ENDLESS and getattr(env, "continuing", None) is None:
            cause = f"an episode of {wave.cell['env']} has ended, though none did in random play"
            raise UsageError(f"--env: {cause}; give its class continuing = False, and a new --out")

    def _slim(self, wave: Wave) -> None:
        if self.options.policies_only and not self.manifest.is_searching and _is_finished(wave):
            wave.keep_only(self.algorithm.programs(self.algorithm.config(wave.cell)).policy_leaves)

    def _wait_for(self, block: Block) -> None:
        """Until any other process has finished its waves of it."""
        while not all(map(_is_finished, waves := checkpoint.planned(self.manifest, block))):
            if self.stop:
                flags = f"--out {shlex.quote(str(self.manifest.path))} --resume"
                stopped: Any = KeyboardInterrupt(f"saved; repeat the command with {flags}")
                stopped.signal = self.stop
                raise stopped
            time.sleep(1)
        for wave in waves if jax.process_index() == 0 else ():
            self._slim(wave)

    @contextlib.contextmanager
    def _catching_signals(self) -> Iterator[None]:
        def stop_after_this_segment(code: int, frame: Any) -> None:
            self.stop = code
            signal.signal(signal.SIGINT, signal.default_int_handler)  # a second Ctrl-C leaves now

        is_main = threading.current_thread() is threading.main_thread()
        with contextlib.ExitStack() as restore:
            for code in (x for x in signal.Signals if x.name in STOP_SIGNALS and is_main):
                handler = signal.getsignal(code)
                is_nohup = code.name == "SIGHUP" and handler == signal.SIG_IGN
                if handler is not None and not is_nohup:
                    restore.callback(signal.signal, code, handler)
                    signal.signal(code, stop_after_this_segment)
            yield


def _split(waves: list[Wave], size: Any) -> list[Wave]:
    return [part for wave in waves for part in wave.split(size)]


def _shrink(wave: Wave, most: int, cause: str, tried: int = 0) -> None:
    """Lower its block's wave size, from so many runs that were tried at once, or from its own."""
    block, tried = wave.block, tried or len(wave)
    if tried == 1 == block.wave_size:
        budget = f"{devices.memory_budget() / 1e9:.1f} GB"
        raise UsageError(f"one run does not fit in {budget}; shrink it, or try --wave-size 1")
    block.wave_size = evenly(len(wave), most)
    say(f"note: {tried:,} runs {cause}; going on in waves of {block.wave_size:,}")


def _require_lack_of_memory(error: Exception) -> None:
    """Raise any error that smaller waves would not mend."""
    if "RESOURCE_EXHAUSTED" not in str(error):
        raise error
    if re.search("CUDA graph|command buffer", str(error), re.IGNORECASE):
        # A graph lives in the driver's memory, outside JAX's share, whatever the wave's size.
        remedy = "leave the driver more with XLA_PYTHON_CLIENT_MEM_FRACTION=0.6, and add --resume"
        raise UsageError(f"the card has no room for a CUDA graph; {remedy}. XLA says: {error}")


def _is_finished(wave: Wave) -> bool:
    try:
        return wave.updates == wave.due
    except UsageError as error:
        # On NFS, a file that a peer is replacing is stale or gone for a moment.
        if getattr(error.__cause__, "errno", None) in (errno.ESTALE, errno.ENOENT):
            return False
        raise
