"""Successive halving: train every trial a little, keep the better half, and go on.

The best then meet the defaults again on new seeds, so that no trial wins by luck alone.
"""

import numpy as np

from sweep.messages import UsageError, label, say
from sweep.report import overview, stats
from sweep.store import checkpoint, files
from sweep.store.manifest import Manifest
from sweep.store.run import Run
from sweep.store.trials import Search, across_envs
from sweep.train import devices
from sweep.train.runner import Job, make_blocks

FINALISTS = 2
MATERIAL = 0.05  # of the gap from the median trial to the best


def halve(job: Job) -> None:
    """Run the rounds that remain. The job is then that of the winners, on their own seeds."""
    while (search := job.manifest.search) and not search.winners:
        trials = sum(len(block.cells) for block in job.manifest.blocks) // len(search.envs)
        share = f"{trials:,} trial(s), to {search.tenths}0% of their steps"
        rounds = len(search.rounds) + bool(search.rematch_seeds)
        say(f"search round {search.round + 1} of {rounds}: {share}")
        job.train()
        devices.on_first_process(lambda: _close_round(job, search))
        job.manifest = Manifest.read(job.manifest.path)


def _close_round(job: Job, search: Search) -> None:
    """Writing the manifest is the one step that counts, so a kill before it repeats the rest."""
    manifest, left = job.manifest, len(search.rounds) - 1 - search.round
    worth, old = _record(manifest, search), checkpoint.saved(manifest)
    search.round += 1
    if left > 0:
        kept = _best(search, worth, None)
    elif left == 0 and search.rematch_seeds:
        worth[: len(search.envs)] = np.nan  # the defaults take no finalist's place
        kept = sorted({*_best(search, worth, FINALISTS), *range(len(search.envs))})
        manifest.first_seed, manifest.seeds = manifest.all_seeds.stop, search.rematch_seeds
    else:
        search.winners = _best(search, worth, 1)
        manifest.keep_winners(search)
        kept = list(range(len(search.winners)))
        for cell in search.winners:
            say(f"trial {cell // len(search.envs)} wins: {label(search.settings[cell])}")
    sizes = {block.digest: block.wave_size for block in manifest.blocks if devices.on_cpu()}
    manifest.blocks = make_blocks(job.algorithm, manifest, ((x, manifest.all_seeds) for x in kept))
    for block in manifest.blocks:
        # On a CPU the search's program serves again, unless its waves would be many.
        size = sizes.get(block.digest) or 0
        block.wave_size = size if size and (not search.winners or block.runs <= 4 * size) else None
        for wave in checkpoint.planned(manifest, block) if left > 0 else ():
            files.write_arrays(wave.path, checkpoint.take(old, *wave.runs))
    manifest.write()
    for wave in old:
        wave.path.unlink()


def _record(manifest: Manifest, search: Search) -> np.ndarray:
    """Note the round's scores. Return each cell's worth for picking, or NaN if it has stopped."""
    run, every = Run(manifest), range(len(manifest.cells))
    own, stand_in = run.summary[search.metric], run.scores["earned"]
    if search.metric not in ("auc", "final_return") and np.isfinite(own).any():
        stand_in = search.sign * np.nanmax(search.sign * own)  # nothing speaks against it yet
    # A run whose first episode goes on has not failed.
    is_going = own.isna() & (run.summary["diverged"] == 0) & (run.summary["progress"] < 1)
    run.summary[search.metric] = np.where(is_going, stand_in, own)
    rows = overview.rows(run, search.metric, search.sign).assign(progress=run.summary["progress"])
    cells = (rows := rows[rows["progress"] > 0]).groupby("cell")

    is_rematch = search.round == len(search.rounds)
    scores = search.rematch if is_rematch else search.scores
    steps = search.rematch_steps if is_rematch else search.steps
    means = cells.agg({"value": "mean", "progress": "mean", "failed": "sum"})
    for cell, score, progress, failed in means.itertuples():
        scores[cell] = score if np.isfinite(score) else None
        steps[cell] = round(manifest.cells[cell]["steps_run"] * progress)
        search.failed[cell] = int(failed) + search.failed[cell] * is_rematch

    is_last = search.round >= len(search.rounds) - (not search.rematch_seeds)
    failing = cells["failed" if is_last else "diverged"].all()
    lost = search.by_trial(failing.reindex(every, fill_value=True))
    if (lost.any(1, keepdims=True) if search.is_shared else lost).all(0).any():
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
    is_running, kept = ~np.isnan(values), []
    if search.is_shared:  # the stopped trials keep their place in each environment's scale
        known = np.where(is_running, values, search.sign * search.by_trial(search.scores))
        values = across_envs(np.where(np.isfinite(known), known, np.nan))[:, None] + 0 * cells
    for own, running, column in zip(values.T, is_running.T, cells.T, strict=True):
        order = np.argsort(-own[running], kind="stable")
        kept += column[running][order[: count or -(-len(order) // 2)]].tolist()
    return sorted(kept)
