"""Lowered programs, kept by what they were made from.

JAX's own cache knows a compiled program by its lowered text, and rewriting, vectorising and
lowering are a large part of a warm start. This one knows that text by the digest of its trace.
"""

import contextlib
import os
import sys
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax

from sweep.store import files

MOST_BYTES = 2**24  # a larger program is mostly a user's data, which need not be stored again


class Lowering:
    """Of one function of `arguments`, whose results are a tree like `results`.

    `description` is all else that decides it, but for the code and the devices. With none, or with
    JAX's cache off, nothing is kept.
    """

    def __init__(self, description: Any, arguments: tuple, results: Any, donated: tuple = ()):
        self._arguments, self._results, self._donated = arguments, results, donated
        self._exported: Any = None
        self._file: Path | None = None
        settings, device = jax.config.values, jax.local_devices()[0]
        folder = settings["jax_compilation_cache_dir"]
        is_on = folder and settings["jax_enable_compilation_cache"] and os.path.isdir(folder)
        if is_on and description:
            machine = device.device_kind, device.client.platform_version
            name = files.digest((description, machine, sorted(map(str, settings.items()))))
            self._file, self._code = Path(folder, f"purepg-{name}"), _loaded_code().encode()

    def kept(self) -> Any:
        """The lowered program from an earlier start, or None."""
        if not self._file:
            return None
        with contextlib.suppress(OSError):
            heading, _, content = self._file.read_bytes().partition(b"\n")
            if heading == self._heading(content):
                if b"mosaic_gpu" in content:
                    import sweep.card.kernels  # noqa: F401  # which lets XLA call a kernel
                return self._lowered(jax.export.deserialize(bytearray(content)))
        return None

    def of(self, function: Callable) -> Any:
        """The lowered program."""
        leaves, structure = jax.tree.flatten(self._arguments)

        def of_leaves(*leaves: Any) -> list:
            return jax.tree.leaves(function(*jax.tree.unflatten(structure, leaves)))

        of_leaves.__name__ = function.__name__
        if self._file:
            # JAX refuses one that needs this process, as a callback does.
            with contextlib.suppress(ValueError, NotImplementedError), _for_this_version():
                self._exported = jax.export.export(jax.jit(of_leaves))(*leaves)
                return self._lowered(self._exported)
        return jax.jit(function, donate_argnums=self._donated).lower(*self._arguments)

    def keep(self) -> None:
        """Store the last that `of` gave. A full disk costs only the next start."""
        is_small = self._exported and len(self._exported.mlir_module_serialized) < MOST_BYTES
        if self._file and is_small:
            own = self._file.with_suffix(f".{uuid.uuid4().hex}")  # others may share the cache
            with contextlib.suppress(OSError, ImportError):
                content = bytes(self._exported.serialize())
                own.write_bytes(self._heading(content) + b"\n" + content)
                own.replace(self._file)
            own.unlink(missing_ok=True)

    def _heading(self, content: bytes) -> bytes:
        return self._code + files.digest(content).encode()

    def _lowered(self, exported: Any) -> Any:
        def call(*arguments: Any) -> Any:
            leaves = exported.call(*jax.tree.leaves(arguments))
            return jax.tree.unflatten(jax.tree.structure(self._results), leaves)

        call.__name__ = exported.fun_name
        return jax.jit(call, donate_argnums=self._donated).lower(*self._arguments)


@contextlib.contextmanager
def _for_this_version() -> Iterator[None]:
    """Or JAX would lower for its older releases, and not as `jit` does."""
    name = "jax_export_ignore_forward_compatibility"
    before = jax.config.values[name]
    jax.config.update(name, True)
    try:
        yield
    finally:
        jax.config.update(name, before)


def _loaded_code() -> str:
    """A digest cannot see how an operation is vectorised or lowered, so any edit starts afresh."""
    names = {vars(x).get("__file__") for x in [*sys.modules.values()] if hasattr(x, "__dict__")}
    paths = sorted(name for name in names if isinstance(name, str) and os.path.exists(name))
    return files.digest([(path, os.stat(path).st_mtime_ns) for path in paths])
