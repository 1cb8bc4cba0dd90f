"""Saving, loading and checkpointing, such that a good run on disk is never lost."""

import contextlib
import errno
import importlib.util
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np

from jaxmc.pytrees import PyTree
from jaxmc.run.archive import ENTRIES, FORMAT, Archive, Saved, manifest
from jaxmc.run.buffers import allocate
from jaxmc.run.job import Run, Settings
from jaxmc.run.tally import Layout

__all__ = ["Checkpoint", "Saved", "read", "save"]

# Draws larger than this stay on disk when a run is opened.
_MOST_BYTES_READ = 2**28
_CHUNKS_AT_ONCE = 8
# Commits are spaced so that they take at most about one part in this many of the time.
_COMMIT_SHARE = 20


def _locate(path: Any) -> Path:
    if not all(map(importlib.util.find_spec, ("zarr", "filelock"))):
        raise ImportError(
            'Storing runs needs zarr and filelock: pip install ".[storage]" in jaxmc.'
        )
    return Path(os.fspath(path)).expanduser().resolve()


def _aside(path: Path) -> Path:
    return path.with_name(f".{path.name}.jaxmc-previous")


def _current(path: Path) -> Path:
    """Where the run is, even if a crash came between the two renames that replace one."""
    return _aside(path) if not path.exists() and _aside(path).exists() else path


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = (
            f"Could not write {path}: {error.strerror or error}. Its last good state is intact."
        )
        raise OSError(error.errno, f"{message} Free some space or choose another path.") from error


@contextlib.contextmanager
def _claim(path: Path) -> Iterator[None]:
    """Hold the right to write at `path`, which must be free or hold nothing but a jaxmc run."""
    import filelock

    with _writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    # The operating system drops this lock when its process dies, so it is never stale.
    lock = filelock.FileLock(path.with_name(f".{path.name}.jaxmc-lock"))
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise RuntimeError(
            f"Another run is writing {path}. Wait for it, or use another path."
        ) from None
    try:
        if _current(path) != path:
            _aside(path).rename(path)
        _require_ours(path)
        yield
    finally:
        lock.release()


def _require_ours(path: Path) -> None:
    if not path.exists() or (path.is_dir() and not any(path.iterdir())):
        return
    found = manifest(path)
    if found is None:
        raise FileExistsError(
            f"{path} exists and is not a jaxmc run, or is damaged, so it will not be overwritten. "
            "Choose another path, or remove it yourself."
        )
    if found["format"] > FORMAT:
        raise ValueError(f"{path} is from a newer jaxmc. Upgrade jaxmc, or choose another path.")


def _replace(path: Path, run: Run, settings: Settings, layout: Layout, stored: PyTree) -> None:
    """Write a whole run beside `path`, and only then move it into place."""
    present = path.iterdir() if path.exists() else ()
    if foreign := [e.name for e in present if e.name not in ENTRIES and e.suffix != ".partial"]:
        raise FileExistsError(f"{path} also holds {foreign[0]}, which is not jaxmc's. Move it out.")
    with (
        _writing(path),
        tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as folder,
    ):
        archive = Archive(Path(folder) / "run", settings, layout, 1, "w-")
        step = _CHUNKS_AT_ONCE * archive.draws_per_chunk
        for start in range(0, int(run.tally.count) if stored else 0, step):
            stop = min(start + step, int(run.tally.count))
            archive.write(start, jax.tree.map(lambda x, s=slice(start, stop): _part(x, s), stored))
        archive.commit(run)
        shutil.rmtree(_aside(path), ignore_errors=True)
        if path.exists():
            path.rename(_aside(path))
        archive.path.rename(path)
        shutil.rmtree(_aside(path), ignore_errors=True)


def _part(leaf: Any, draws: slice) -> np.ndarray:
    return (np.asarray(leaf) if isinstance(leaf, jax.Array) else leaf)[:, draws]


def save(path: Any, run: Run, settings: Settings, layout: Layout, stored: PyTree) -> None:
    path = _locate(path)
    with _claim(path):
        _replace(path, run, settings, layout, stored)


def read(path: Any) -> tuple[Saved, PyTree]:
    path = _current(_locate(path))
    if not path.exists():
        raise FileNotFoundError(f"There is no run at {path}.")
    archive, saved = Archive.open(path, "r")
    count = int(saved.run.tally.count)
    return saved, archive.contents(count, _MOST_BYTES_READ) if saved.settings.stores_draws else None


class Checkpoint:
    """A run on disk that grows as it goes. It is a sink for draws, like `MemorySink`."""

    def __init__(self, path: Any) -> None:
        self.path = _locate(path)
        self._claim = _claim(self.path)
        self._archive: Archive | None = None
        self._committed: Run | None = None
        self._next_commit = 0.0

    def __enter__(self) -> Self:
        self._claim.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._claim.__exit__(None, None, None)

    @property
    def archive(self) -> Archive:
        assert self._archive is not None
        return self._archive

    def read(self) -> Saved | None:
        if manifest(self.path) is None:
            return None
        self._archive, saved = Archive.open(self.path, "r+")
        return saved

    def create(self, run: Run, settings: Settings, layout: Layout, stored: PyTree) -> None:
        _replace(self.path, run, settings, layout, stored)
        self.read()

    def adopt(self, run: Run, settings: Settings, layout: Layout, stored: PyTree) -> None:
        """Go on from `run`, writing it here first unless it is what is here already."""
        saved = self.read()
        if saved is None:
            return self.create(run, settings, layout, stored)
        ours, theirs = (
            jax.tree.leaves((x.noise, x.iteration, x.states.position)) for x in (run, saved.run)
        )
        if saved.settings != settings or not all(map(np.array_equal, ours, theirs)):
            raise ValueError(
                f"{self.path} holds another run, or this one at another length. Resume "
                "jaxmc.load of that path, or give a new path."
            )

    @property
    def most_at_once(self) -> int:
        return _CHUNKS_AT_ONCE * self.archive.draws_per_chunk

    def reserve(self, filled: int, wanted: int) -> None:
        needed = (
            self.archive.layout.per_draw.bytes()
            * self.archive.settings.num_chains
            * (wanted - filled)
        )
        if needed > (free := shutil.disk_usage(self.path).free):
            raise OSError(
                errno.ENOSPC,
                f"The draws need {needed / 1e9:,.1f} GB more, but the disk at {self.path} has "
                f"{free / 1e9:,.1f} GB free. Use a larger thin=, keep=, or another checkpoint= path.",
            )

    def window(self, start: int, stop: int) -> PyTree:
        return allocate(
            self.archive.layout.per_draw, self.archive.settings.num_chains, stop - start
        )

    def accept(self, start: int, window: PyTree) -> None:
        with _writing(self.path):
            self.archive.write(start, window)

    def contents(self, count: int) -> PyTree:
        return self.archive.contents(count, _MOST_BYTES_READ)

    def commit(self, run: Run, force: bool) -> None:
        began = time.monotonic()
        if run is self._committed or not (force or began >= self._next_commit):
            return
        with _writing(self.path):
            self.archive.commit(run)
        self._committed, self._next_commit = run, began + _COMMIT_SHARE * (time.monotonic() - began)
