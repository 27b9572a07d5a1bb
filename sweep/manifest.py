"""`config.json` and the copies of the source: what a run is, and whether a resume is the same."""

import dataclasses
import hashlib
import importlib.metadata
import importlib.util
import json
import platform
from pathlib import Path
from typing import Any

import jax

import common
import envs
from sweep import devices, folder
from sweep.algorithm import Algorithm
from sweep.errors import UsageError, flag
from sweep.grid import Grid

LIBRARIES = ("purepg", "jax", "jaxlib", "optax", "distrax", "gymnax", "numpy")


def open_run(path: Path, algorithm: Algorithm, grid: Grid, log_points: int) -> dict[str, Any]:
    """The manifest of a new run, or of the run already in `path` if it is this one."""
    sources = {"algorithm.py": algorithm.path.read_bytes()}
    user_files = _user_env_files(grid)
    copies = {
        env: f"environments/{i}_{file.name}" for i, (env, file) in enumerate(user_files.items())
    }
    sources |= {copies[env]: file.read_bytes() for env, file in user_files.items()}
    manifest = _describe(algorithm, grid, log_points) | {"env_copies": copies}
    manifest["code"] = {name: _digest(text) for name, text in (sources | _library_code()).items()}

    if (path / "config.json").exists():
        saved = folder.read_manifest(path)
        with folder.reading(path / "config.json"):
            _refuse_other_settings(saved, manifest, path)
            _refuse_other_code(saved, manifest, path)
        manifest = saved
    # config.json comes first: without it, other files would make the folder look foreign.
    folder.write_manifest(path, manifest)
    for name, text in sources.items():
        folder.write_bytes(path / name, text)
    return manifest


def _describe(algorithm: Algorithm, grid: Grid, log_points: int) -> dict[str, Any]:
    cells: list[dict[str, Any]] = [
        {**dataclasses.asdict(cell.config), "steps_run": cell.steps_run} for cell in grid.cells
    ]
    for index, group in enumerate(grid.groups):
        for cell in group.cells:
            cells[cell] |= {"group": index, "continuing": group.continuing}
    manifest = {
        "format_version": folder.FORMAT_VERSION,
        "algorithm": algorithm.path.stem,
        "names": [part.__name__ for part in algorithm],
        "finished": False,
        "seeds": len(grid.seeds),
        "first_seed": grid.seeds.start,
        "log_points": log_points,
        "swept": list(grid.cells[0].swept),
        "versions": {name: _version(name) for name in LIBRARIES}
        | {"python": platform.python_version()},
        "devices": devices.describe(),
        "x64": jax.config.values["jax_enable_x64"],
        "wave_sizes": None,
        "compile_seconds": 0.0,
        "run_seconds": 0.0,
        "resumed_from_step": 0,
        "env_defaults": _env_defaults(grid),
        "cells": cells,
    }
    return json.loads(json.dumps(manifest, default=repr))  # as it would read back


def _env_defaults(grid: Grid) -> dict[str, dict[str, Any]]:
    """Of the parameters that were set, so that a report can match runs that left them alone."""
    configs = [grid.cells[group.cells[0]].config for group in grid.groups]
    return {
        config.env: {name: getattr(envs.make(config.env)[1], name) for name in config.env_params}
        for config in configs
    }


def _version(name: str) -> str:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _user_env_files(grid: Grid) -> dict[str, Path]:
    files = {}
    for group in grid.groups:
        env = grid.cells[group.cells[0]].config.env
        source = env.rpartition(":")[0]
        if source:
            spec = None if source.endswith(".py") else importlib.util.find_spec(source)
            files[env] = Path(spec.origin if spec and spec.origin else source)
    return files


def _library_code() -> dict[str, bytes]:
    files = sorted(Path(envs.__path__[0]).glob("*.py"))
    ours = {f"envs/{file.name}": file.read_bytes() for file in files}
    return ours | {"common/common.py": Path(common.__file__).read_bytes()}


def _digest(text: bytes) -> str:
    return hashlib.sha256(text.replace(b"\r\n", b"\n")).hexdigest()[:16]


def _refuse_other_settings(saved: dict, asked: dict, path: Path) -> None:
    def changes(old: dict, new: dict, names: Any) -> list[str]:
        return [
            f"{flag(name)} was {old.get(name)}, now {new.get(name)}"
            for name in names
            if old.get(name) != new.get(name)
        ]

    found = changes(saved, asked, ("seeds", "first_seed", "log_points"))
    if saved["x64"] != asked["x64"]:
        found.append(f"JAX_ENABLE_X64 was {saved['x64']}")
    grids = [f"{len(m['cells'])} cell(s) over {m['swept']}" for m in (saved, asked)]
    if grids[0] != grids[1]:
        found.append(f"--sweep was {grids[0]}, now {grids[1]}")
    else:
        for old, new in zip(saved["cells"], asked["cells"], strict=True):
            settings = [name for name in new if name not in ("steps_run", "group", "continuing")]
            if differences := changes(old, new, settings):
                found += differences
                break
    if found:
        raise UsageError(f"--resume: {path} has other settings: {'; '.join(found)}")


def _refuse_other_code(saved: dict, asked: dict, path: Path) -> None:
    upgraded = saved["versions"]["purepg"] != asked["versions"]["purepg"]
    for name, digest in saved["code"].items():
        if asked["code"].get(name) == digest:
            continue
        if not name.startswith(("common/", "envs/")):
            raise UsageError(f"--resume: the code was edited; this run used {path / name}")
        if not upgraded and not saved["finished"]:
            raise UsageError(f"--resume: purepg's {name} was edited since {path} began")
