"""Successive halving: train every trial a little, keep the better half, and go on.

The best then meet the defaults again on new seeds, so that no trial wins by luck alone.
"""

from typing import Any

import numpy as np

from sweep.errors import UsageError
from sweep.report import overview, stats
from sweep.store import checkpoint, files, results
from sweep.store.checkpoint import Wave
from sweep.store.manifest import Manifest
from sweep.store.trials import Search, across_envs
from sweep.text import label, say
from sweep.train import devices
from sweep.train.runner import Job, make_blocks

FINALISTS = 2
MATERIAL = 0.05  # of the gap from the median trial to the best


def halve(job: Job) -> None:
    """Run the rounds that remain. The job is then that of the winners, on their own seeds."""
    while job.manifest.search and job.manifest.is_searching:
        search, cells = job.manifest.search, sum(len(x.cells) for x in job.manifest.blocks)
        share = f"{cells // len(search.envs):,} trial(s), to {search.tenths}0% of their steps"
        rounds = len(search.rounds) + bool(search.rematch_seeds)
        say(f"search round {search.round + 1} of {rounds}: {share}")
        job.train()
        devices.on_first_process(lambda: _close_round(job), job.path)
        job.manifest = Manifest.read(job.path)


def _close_round(job: Job) -> int:
    """Writing the manifest is the one step that counts, so a kill before it repeats the rest."""
    manifest, search = job.manifest, job.manifest.search
    assert search
    worth, left = _record(job, search), len(search.rounds) - 1 - search.round
    old, places = Wave.saved(job.path, *manifest.blocks), None
    search.round += 1
    if left > 0:
        kept = _best(search, worth, None)
    elif left == 0 and search.rematch_seeds:
        worth[: len(search.envs)] = np.nan  # the defaults take no finalist's place
        kept = sorted({*_best(search, worth, FINALISTS), *range(len(search.envs))})
        manifest.first_seed = manifest.first_seed + search.seeds
        manifest.seeds = search.rematch_seeds
    else:
        kept = search.winners = _best(search, worth, 1)
        manifest.keep_winners()
        places = range(len(kept))
        for cell in kept:
            say(f"trial {cell // len(search.envs)} wins: {label(search.settings[cell])}")
    sizes = {x.digest: x.wave_size for x in manifest.blocks if devices.on_cpu()}
    runs = ((cell, manifest.all_seeds) for cell in places or kept)
    manifest.blocks = make_blocks(job.algorithm, job.config_of, manifest, runs)
    for block in manifest.blocks:
        # On a CPU the search's program serves again, unless its waves would be many.
        size = sizes.get(block.digest) or 0
        block.wave_size = size if size and (not places or block.runs <= 4 * size) else None
        for wave in Wave.planned(job.path, block) if left > 0 else ():
            files.write_arrays(wave.path, checkpoint.take(old, *wave.runs))
    manifest.write(job.path)
    for wave in old:
        wave.path.unlink()
    return 0


def _scored_runs(job: Job, search: Search) -> Any:
    """A row for each run of this round. One whose first episode goes on has not failed."""
    columns = results.gather(job.path, job.manifest)[0]
    scores, stand_in = columns[search.metric], columns["earned"]
    if search.metric not in ("auc", "final_return") and np.isfinite(scores).any():
        stand_in = search.sign * np.nanmax(search.sign * scores)  # nothing speaks against it yet
    is_going = np.isnan(scores) & (columns["diverged"] == 0) & (columns["progress"] < 1)
    columns[search.metric] = np.where(is_going, stand_in, scores)
    rows = overview.rows(job.manifest, columns, search.metric, search.sign)
    return rows.assign(progress=columns["progress"]).query("progress > 0")


def _record(job: Job, search: Search) -> np.ndarray:
    """Note the round's scores. Return each cell's worth for picking, or NaN if it has stopped."""
    rows, every = _scored_runs(job, search), range(size := len(job.manifest.cells))
    cells, is_rematch = rows.groupby("cell"), search.round == len(search.rounds)
    if not search.steps:
        search.scores, search.steps, search.failed = [None] * size, [0] * size, [0] * size
    if is_rematch:
        search.rematch, search.rematch_steps = [None] * size, [0] * size
    scores = search.rematch if is_rematch else search.scores
    steps = search.rematch_steps if is_rematch else search.steps
    means = cells.agg({"value": "mean", "progress": "mean", "failed": "sum"})
    for cell, score, progress, failed in means.itertuples():
        scores[cell] = score if np.isfinite(score) else None
        steps[cell] = round(job.manifest.cells[cell]["steps_run"] * progress)
        search.failed[cell] = int(failed) + search.failed[cell] * is_rematch

    is_last = search.round >= len(search.rounds) - (not search.rematch_seeds)
    lost = cells["failed" if is_last else "diverged"].all().reindex(every, fill_value=True)
    hopeless = search.by_trial(lost)
    if (hopeless.any(1, keepdims=True) if search.is_shared else hopeless).all(0).any():
        raise UsageError("--search: every trial diverged or got stuck; try others, in a new --out")
    worth = stats.rank_cells(rows, ["task"], search.sign).set_index("cell")["worth"].reindex(every)
    if is_rematch:
        worth -= _handicap(search, search.by_trial(cells["score"].sem().reindex(every).fillna(0)))
    return worth.to_numpy(copy=True)


def _handicap(search: Search, errors: np.ndarray) -> np.ndarray:
    """What a trial must beat the defaults by: a standard error, and enough to matter."""
    scores = np.ma.masked_invalid(search.sign * search.by_trial(search.scores))
    gap = np.ma.filled(scores.max(0) - np.ma.median(scores, 0), 0)
    margin = np.hypot(errors, errors[0]) + MATERIAL * gap
    margin[0] = 0
    return margin.ravel()


def _best(search: Search, worth: np.ndarray, count: int | None) -> list[int]:
    """The cells of so many trials, or of the better half: on each environment, or on all."""
    values, cells = search.by_trial(worth), np.arange(len(worth)).reshape(-1, len(search.envs))
    is_running = ~np.isnan(values)
    if search.is_shared:  # the stopped trials keep their place in each environment's scale
        known = np.where(is_running, values, search.sign * search.by_trial(search.scores))
        values = across_envs(np.where(np.isfinite(known), known, np.nan))[:, None] + 0 * cells
    kept = []
    for own, running, column in zip(values.T, is_running.T, cells.T, strict=True):
        order = np.argsort(-own[running], kind="stable")
        kept += column[running][order[: count or -(-len(order) // 2)]].tolist()
    return sorted(kept)
