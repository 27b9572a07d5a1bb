"""Successive halving: train every trial a little, keep the better half, and go on."""

import dataclasses
import shutil

import numpy as np

from sweep.errors import UsageError
from sweep.report import overview, stats
from sweep.store import checkpoint, summary
from sweep.store.manifest import Manifest
from sweep.store.trials import Search, across_envs
from sweep.text import label, say
from sweep.train import devices
from sweep.train.runner import Job


def halve(job: Job) -> None:
    """Run the rounds that remain. The job is then that of the winners, on their own seeds."""
    while job.manifest.is_searching:
        search = job.manifest.search
        assert search
        trials = sum(len(block.cells) for block in job.manifest.blocks) // len(search.envs)
        share = f"{trials:,} trial(s), to {search.rounds[search.round]}0% of their steps"
        say(f"search round {search.round + 1} of {len(search.rounds)}: {share}")
        job.train()
        devices.on_first_process(lambda: _close_round(job), job.path)
        job.manifest = Manifest.read(job.path)
    if job.manifest.search and len(job.configs) > len(job.manifest.cells):
        job.configs = [job.configs[cell] for cell in job.manifest.search.winners]


def _close_round(job: Job) -> int:
    """Writing the manifest is the one step that counts, so a kill before it repeats the rest."""
    old, search = job.manifest, job.manifest.search
    assert search
    folder, is_last = old.waves_in(job.path), search.in_last_round
    kept = _best(search, _record(job, search), is_last)
    blocks = [dataclasses.replace(b, cells=[c for c in b.cells if c in kept]) for b in old.blocks]
    search.round += 1
    new = dataclasses.replace(old, blocks=[block for block in blocks if block.cells])
    if is_last:
        search.winners = sorted(kept)
        new.keep_winners()
        for cell in search.winners:
            say(f"trial {cell // len(search.envs)} wins: {label(search.settings[cell])}")
    else:
        checkpoint.regroup(folder, old.blocks, new.waves_in(job.path), new.blocks)
    new.write(job.path)
    shutil.rmtree(folder)
    return 0


def _record(job: Job, search: Search) -> np.ndarray:
    """Note the round's scores. Return each cell's worth for picking, or NaN if it has stopped."""
    manifest, size = job.manifest, len(job.manifest.cells)
    columns = summary.gather(job.path, manifest)[0]
    rows = overview.rows(manifest, columns, search.metric)
    cells = rows.groupby("cell")
    scores, failed = cells["value"].mean(), cells["failed"].sum()
    if not search.steps:
        search.scores, search.steps, search.failed = [None] * size, [0] * size, [0] * size
    running = [cell for block in manifest.blocks for cell in block.cells]
    for cell in running:
        config = job.configs[cell]
        search.steps[cell] = manifest.updates_due(config.num_updates) * config.steps_per_update
        search.scores[cell] = scores[cell] if np.isfinite(scores[cell]) else None
        search.failed[cell] = int(failed[cell])

    lost = (cells["failed"] if search.in_last_round else cells["diverged"]).all()
    hopeless = search.by_trial([lost[cell] or cell not in running for cell in range(size)])
    if (hopeless.any(1, keepdims=True) if search.is_shared else hopeless).all(0).any():
        which = "every trial that went on" if search.round else "every trial"
        raise UsageError(
            f"--search: {which} diverged or got stuck; try other ranges, in a new --out"
        )
    worth = stats.rank_cells(rows[rows["cell"].isin(running)], ["task"]).set_index("cell")["worth"]
    return worth.reindex(range(size)).to_numpy()


def _best(search: Search, worth: np.ndarray, is_last: bool) -> set[int]:
    """The cells of the better half of the trials, or of the best, on each environment or on all."""
    values, cells = search.by_trial(worth), np.arange(len(worth)).reshape(-1, len(search.envs))
    is_running = ~np.isnan(values)
    if search.is_shared:  # the stopped trials keep their place in each environment's scale
        known = np.where(is_running, values, search.by_trial(search.scores))
        values = across_envs(np.where(np.isfinite(known), known, np.nan))[:, None] + 0 * cells
    kept = set()
    for own, running, column in zip(values.T, is_running.T, cells.T, strict=True):
        order = np.argsort(-own[running], kind="stable")
        kept |= set(column[running][order[: 1 if is_last else -(-len(order) // 2)]].tolist())
    return kept
