"""Finish an unfinished run with its folder's copies of the code, whatever has changed since.

This runs that code, so finish only folders that you trust.

    python -m sweep.finish runs/lander
"""

import contextlib
import os
from collections.abc import Sequence
from typing import Any

import jax

from common import BaseConfig
from sweep import launch
from sweep.arguments import Parser
from sweep.messages import UsageError, blaming, one_line_errors, say
from sweep.report import overview
from sweep.store import changes, files, snapshot
from sweep.store.manifest import Manifest
from sweep.store.run import Run
from sweep.train import devices, opening
from sweep.train.options import Running
from sweep.train.runner import Job


def finish(path: Any, options: Running) -> Run:
    """Finish a run, or its latest growth."""
    devices.start()
    devices.join(options)
    Manifest.read(path)  # before claiming could make a folder
    with contextlib.ExitStack() as held:
        devices.on_first_process(lambda: held.enter_context(files.claim(path)))
        manifest = run = Manifest.read(path)
        for file in sorted(path.glob(f"{opening.GROWTH}*/config.json"), key=os.path.getmtime):
            with contextlib.suppress(ValueError):  # the run may have grown past it since
                opening.places(run, growth := Manifest.read(path, file.parent.name))
                manifest = growth
        if manifest.within:
            say(f"finishing the growth in {path / manifest.within}; delete that to give it up")
        if manifest.x64 != jax.config.values["jax_enable_x64"]:
            raise UsageError(f"{path} ran with JAX_ENABLE_X64={int(manifest.x64)}; set that again")
        with blaming(f"cannot finish {path}"):
            changes.require_same_files(manifest, {})
            changes.require_comparable(manifest, manifest.uncompared)
        return launch.train(Job(snapshot.stored_algorithm(manifest), manifest, options))


@one_line_errors()
def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(prog="python -m sweep.finish", description=__doc__)
    parser.add_argument("out", metavar="RUN", help="a run folder")
    kinds = {name: kind for name, kind in Running.kinds().items() if name != "out"}
    parser.add_fields("the run", Running(), kinds)
    options = Running.read(vars(parser.parse(argv)))
    run = finish(options.out, options)
    if jax.process_index() == 0:
        print(overview.table(run, BaseConfig))


if __name__ == "__main__":
    main()
