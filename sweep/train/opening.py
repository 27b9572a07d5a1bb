"""Opening a run folder for a grid: a new run, the same one again, or one that has grown."""

import collections
import dataclasses
import importlib.metadata
import json
import os
import platform
import shlex
from pathlib import Path
from typing import Any

import jax

import envs
from sweep.errors import UsageError, flag
from sweep.store import code, files
from sweep.store.checkpoint import Wave
from sweep.store.contract import Algorithm
from sweep.store.manifest import Block, Cell, Manifest, canonical_env, settings_of
from sweep.store.trials import ROUNDS, Search
from sweep.text import say
from sweep.train import devices, growth, warm_start
from sweep.train.grid import Grid
from sweep.train.options import Options

LIBRARIES = ("purepg", "jax", "jaxlib", "optax", "distrax", "gymnax", "numpy")


def earlier_run(path: Path) -> Manifest | None:
    """The run in a folder, unless it trained nothing: then there is nothing to keep."""
    if not (path / "config.json").exists():
        return None
    saved = Manifest.read(path)
    has_trained = Wave.saved_in(saved.waves_in(path)) or (saved.search and saved.search.round)
    return saved if has_trained or saved.finished else None


def open_run(path: Path, algorithm: Algorithm, grid: Grid, options: Options) -> int:
    """Write the manifest and the copies of the code, or refuse and change nothing.

    Returns the number of the run's `growth.folder`.
    """
    saved, number = earlier_run(path), 0
    if saved and not options.resume:
        raise UsageError(f"--out: {path} already holds a run; add --resume, or pick another")
    manifest, sources = _describe(algorithm, grid, options, saved)
    for file in code.edited_since_import(sources):
        raise UsageError(f"{file} was edited after it was imported; reload it, or restart Python")
    if saved:
        manifest, grows = _continued(path, saved, manifest, sources)
        sources = {name: sources[name] for name in manifest.code.keys() - saved.code.keys()}
        if grows:
            request = repr((manifest.cells, manifest.first_seed, manifest.seeds, saved.blocks))
            number = int(files.digest(request.encode()), 16) % 10**9 + 1
            if (growth.folder(path, number) / "config.json").exists():
                return number
            growth.begin(path, saved, manifest, path := growth.folder(path, number))
    texts = {name: file.read_bytes() for name, file in sources.items()}
    unused = Manifest.read(path).code if (path / "config.json").exists() and not saved else {}
    # config.json comes first: without it, other files would make the folder look foreign.
    manifest.write(path)
    with files.writing(path):
        for copy in [*path.rglob("*.py")] if unused else ():
            if files.is_ours(copy, unused.get(copy.relative_to(path).as_posix())):
                copy.unlink()
        for name, text in texts.items():
            files.make_room(path / name, files.digest(text))
            files.write_bytes(path / name, text)
    return number


def _describe(
    algorithm: Algorithm, grid: Grid, options: Options, saved: Manifest | None
) -> tuple[Manifest, code.Sources]:
    spelling = {canonical_env(env): env for env in (saved.env_defaults if saved else ())}
    configs = [grid.cells[group.cells[0]].config for group in grid.groups]
    names = {config.env: spelling.get(canonical_env(config.env), config.env) for config in configs}
    cells: list[Cell] = [dataclasses.asdict(cell.config) for cell in grid.cells]
    for group, config in zip(grid.groups, configs, strict=True):
        derived = {"env": names[config.env], "updates": config.num_updates}
        derived |= {"steps_run": config.num_updates * config.steps_per_update}
        derived |= {"continuing": group.continuing, "env_scores": group.env_scores}
        derived |= {"geometric_means": group.geometric_means} if group.geometric_means else {}
        for cell in group.cells:
            cells[cell] |= derived

    sources = code.of_algorithm(algorithm.path)
    algorithm_code, env_code, rules = list(sources), {}, {}
    numbered = list(dict.fromkeys([*spelling.values(), *names.values()]))
    for env, name in names.items():
        own = code.of_environment(env, f"environments/{numbered.index(name)}")
        sources, env_code[name], rules[name] = sources | own, list(own), _rules(env)
    libraries = [*LIBRARIES, *filter(None, map(envs.registry.suite_of, names))]
    set_params: dict[str, dict] = {name: {} for name in names.values()}
    for config in configs:
        defaults = envs.make(config.env)[1]
        set_params[names[config.env]] |= {
            name: getattr(defaults, name) for name in config.env_params
        }
    manifest = Manifest(
        algorithm=algorithm.path.stem,
        names=[part.__name__ for part in algorithm[:4] if part],
        seeds=len(grid.seeds),
        first_seed=grid.seeds.start,
        log_points=options.log_points,
        swept=list(dict.fromkeys(name for cell in grid.cells for name in cell.swept)),
        init_from=warm_start.parent_of(options.init_from, options.init_cell)
        if options.init_from
        else None,
        eval_episodes=options.eval_episodes,
        versions={n: _version(n) for n in libraries} | {"python": platform.python_version()},
        devices=devices.describe(),
        x64=jax.config.values["jax_enable_x64"],
        env_defaults=_plain(set_params),
        env_rules=_plain(rules),
        env_copies={env: own[0] for env, own in env_code.items() if own and ":" in env},
        env_code=env_code,
        algorithm_code=algorithm_code,
        code={name: files.digest(file.read_bytes()) for name, file in sources.items()},
        blocks=[Block(group.cells, grid.seeds.start, len(grid.seeds)) for group in grid.groups],
        cells=_plain(cells),
    )
    if options.search:
        manifest.search = Search(
            metric=options.search_metric,
            each_env=options.search_each_env,
            seeds=options.search_seeds,
            final_seeds=[options.first_seed, options.seeds],
            settings=[manifest.swept_values(cell) for cell in range(len(cells))],
            envs=list(names.values()),
            digest=files.digest(json.dumps(manifest.cells).encode()),
            rounds=list(ROUNDS[-1:] if options.search_in_full else ROUNDS),
        )
    return manifest, sources


def _plain(value: Any) -> Any:
    """As it would read back from JSON."""
    return json.loads(json.dumps(value, default=repr))


def _rules(env: str) -> dict[str, Any]:
    params = envs.make(env)[1]
    values = {name: getattr(params, name) for name in getattr(params, "__dataclass_fields__", ())}
    return {name: x for name, x in values.items() if isinstance(x, int | float | str) and x == x}


def _version(name: str) -> str:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _continued(
    path: Path, saved: Manifest, asked: Manifest, sources: code.Sources
) -> tuple[Manifest, bool]:
    """The saved run, with blocks for whatever `asked` adds to it, and whether that is anything."""
    changes = _changed_code(path, saved, asked, sources)
    # A finished run's results stand whatever became of the library, so long as it gains none.
    is_harmless = saved.finished and all(name.startswith(code.LIBRARY) for name in changes)
    if changes and not is_harmless:
        raise _code_changed(path, saved, changes)
    _follow_search(path, saved, asked)
    places = _places(path, saved, asked)
    if saved.search and saved.is_searching and asked.search:
        saved.search.final_seeds = asked.search.final_seeds
        return saved, False
    blocks = [dataclasses.replace(b, cells=[places[c] for c in b.cells]) for b in saved.blocks]
    blocks += _new_blocks(saved, asked, set(places))
    is_longer = any(
        asked.cells[new]["steps_run"] > old["steps_run"]
        for old, new in zip(saved.cells, places, strict=True)
    )
    grows = is_longer or len(blocks) > len(saved.blocks) or places != sorted(places)
    if changes:
        if grows or not Wave.saved_in(path):
            raise _code_changed(path, saved, changes)
        say(f"note: the results in {path} are from older code ({_listed(changes)} changed since);")
        say("      for new ones, delete the folder or pick another --out")
    if is_longer:
        say("a longer run is trained from its first step, so that it equals one made at once;")
        say(f"to go on from these policies instead, give a new --out and --init-from {path}")
    elif grows and saved.init_from:
        then, now = (manifest.init_from or {} for manifest in (saved, asked))
        if then.get("digest") != now["digest"]:
            cause = f"cell {now['cell']} of {now['run']} may have changed since {path} began"
            raise UsageError(f"--init-from: {cause}; put the new runs in a new --out")

    known = {name for names in (saved.algorithm_code, *saved.env_code.values()) for name in names}
    added = {n for env in asked.env_code.keys() - saved.env_defaults for n in asked.env_code[env]}
    merged = {
        name: getattr(asked, name) | getattr(saved, name)
        for name in ("env_rules", "env_copies", "env_code")
    }
    return dataclasses.replace(
        saved,
        finished=saved.finished and not grows,
        **{name: getattr(asked, name) for name in ("seeds", "first_seed", "swept", "cells")},
        **merged,
        env_defaults=asked.env_defaults,
        code=saved.code | {name: asked.code[name] for name in added - known},
        blocks=blocks,
        init_from=asked.init_from if is_longer else saved.init_from,
        programs={} if is_longer else saved.programs,
    ), grows


def _follow_search(path: Path, saved: Manifest, asked: Manifest) -> None:
    """A search never changes. Once it is over, what is asked for is its winners."""
    searches = (saved.search, asked.search)
    old, new = (s and (s.digest, s.metric, s.each_env, s.seeds, s.rounds) for s in searches)
    if old != new:
        was = f"{saved.search.trials} trials" if saved.search else ""
        cause = f"a search of {was}, with other settings or ranges" if was else "no search"
        raise UsageError(f"--resume: {path} holds {cause}; pick another --out")
    if saved.search and asked.search and not saved.is_searching:
        asked.search.winners = saved.search.winners
        asked.keep_winners()


def _changed_code(path: Path, saved: Manifest, asked: Manifest, now: code.Sources) -> list[str]:
    shared = [env for env in saved.env_code if env in asked.env_code]
    names = [*saved.algorithm_code, *(name for env in shared for name in saved.env_code[env])]
    changes = code.changed(path, dict.fromkeys(names), now)
    return changes + [
        f"code/envs/{env}'s default {name}"
        for env in shared
        for name, value in saved.env_rules[env].items()
        if asked.env_rules[env].get(name) != value
    ]


def _listed(changes: list[str]) -> str:
    names = [c.removeprefix("code/envs/" if "'s default" in c else "code/") for c in changes]
    return ", ".join(names)


def _code_changed(path: Path, saved: Manifest, changes: list[str]) -> UsageError:
    cause = f"{_listed(changes)} changed since {path} began, in more than comments"
    remedy = f"finish it from its copies with: python -m sweep.finish {shlex.quote(str(path))}"
    return UsageError(f"--resume: {cause}; {'pick another --out' if saved.finished else remedy}")


def _places(path: Path, saved: Manifest, asked: Manifest) -> list[int]:
    """Where each saved cell is among the asked ones. A run may grow, but never lose or alter."""
    found = []
    for name in ("log_points", "eval_episodes"):
        if getattr(saved, name) != getattr(asked, name):
            found.append(f"{flag(name)} was {getattr(saved, name)}, now {getattr(asked, name)}")
    if saved.x64 != asked.x64:
        found.append(f"JAX_ENABLE_X64 was {saved.x64}")
    parents = [
        m.init_from and (os.path.abspath(m.init_from["run"]), m.init_from["cell"])
        for m in (saved, asked)
    ]
    if parents[0] != parents[1]:
        was = saved.init_from and "{run}, cell {cell}".format(**saved.init_from)
        found.append(f"--init-from was {was}")
    if asked.first_seed > saved.first_seed:
        found.append(f"--first-seed was {saved.first_seed}, now {asked.first_seed}")
    elif asked.first_seed + asked.seeds < saved.first_seed + saved.seeds:
        found.append(f"--seeds was {saved.seeds}, now {asked.seeds}")

    def settings(cell: Cell) -> dict[str, Any]:
        """With the environment's defaults spelled out, so that naming one changes nothing."""
        defaults = asked.env_defaults.get(cell["env"], {}) | saved.env_defaults.get(cell["env"], {})
        return settings_of(cell) | {"env_params": defaults | cell["env_params"]}

    def key(own: dict[str, Any]) -> str:
        steps = own["total_steps"] if "total_steps" in asked.swept else None
        return json.dumps(own | {"total_steps": steps}, sort_keys=True)

    new = [settings(cell) for cell in asked.cells]
    by_key, places = collections.defaultdict(list), []
    for index, own in reversed(list(enumerate(new))):  # a list of cells may repeat one
        by_key[key(own)].append(index)
    for index, cell in enumerate(saved.cells):
        old = settings(cell)
        place = (by_key[key(old)] or [None]).pop()
        if place is not None and new[place]["total_steps"] >= old["total_steps"]:
            places.append(place)
            continue
        other = new[min(index, len(new) - 1) if place is None else place]
        names = [name for name in old | other if old.get(name) != other.get(name)]
        found += [f"{flag(name)} was {old.get(name)}, now {other.get(name)}" for name in names]
        break
    if found:
        raise UsageError(f"--resume: {path} has other settings: {'; '.join(found)}")
    return places


def _new_blocks(saved: Manifest, asked: Manifest, old_cells: set[int]) -> list[Block]:
    old_end, end = saved.first_seed + saved.seeds, asked.first_seed + asked.seeds
    blocks = []
    for group in asked.blocks:
        old = [cell for cell in group.cells if cell in old_cells]
        new = [cell for cell in group.cells if cell not in old_cells]
        blocks.append(Block(old, asked.first_seed, saved.first_seed - asked.first_seed))
        blocks += [Block(old, old_end, end - old_end), Block(new, asked.first_seed, asked.seeds)]
    return [block for block in blocks if block.runs]
