"""Saving, loading and checkpointing, such that a good run on disk is never lost."""

import contextlib
import errno
import math
import shutil
import signal
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np

from jaxmc.core.pytrees import PyTree
from jaxmc.state.layout import Layout
from jaxmc.state.run import Run, Settings
from jaxmc.storage import files, folders, lineage
from jaxmc.storage.archive import CHUNKS_AT_ONCE, Archive, manifest, windows
from jaxmc.storage.buffers import allocate
from jaxmc.storage.schema import Saved

__all__ = ["Checkpoint", "Saved", "read", "save"]

# Draws larger than this stay on disk when a run is opened.
_MOST_BYTES_READ = 2**28
# Commits are spaced so that they take at most about one part in this many of the time.
_COMMIT_SHARE = 50


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Put off Ctrl-C. Zarr would go on writing in its own thread, and race with the last commit."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    received: list[Any] = []
    signal.signal(signal.SIGINT, lambda *details: received.append(details))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    if received:
        handler(*received[0])


def _replace(path: Path, saved: Saved, stored: PyTree) -> None:
    with folders.replacing(path) as folder:
        archive = Archive.create(folder, saved.settings, saved.layout)
        for start, window in windows(stored, saved):
            archive.write(start, window)
        archive.commit(saved.run)


def save(path: folders.Location, saved: Saved, stored: PyTree, overwrite: bool) -> None:
    path = folders.locate(path)
    with folders.claim(path):
        if manifest(path) and not overwrite:
            try:
                found = lineage.objection(*read(path, most_bytes=0), saved, stored)
            except ValueError as error:
                found = f"a run that could not be compared with this one ({error})"
            if found:
                raise FileExistsError(
                    f"{path} holds {found}. Choose another path, or pass overwrite=True."
                )
        _replace(path, saved, stored)


def read(path: folders.Location, most_bytes: int | None = None) -> tuple[Saved, PyTree]:
    path = folders.current(folders.locate(path))
    if not path.exists():
        raise FileNotFoundError(f"There is no run at {path}.")
    most_bytes = _MOST_BYTES_READ if most_bytes is None else most_bytes
    while True:
        before, generation = manifest(path), _generation(path)
        try:
            archive, saved = Archive.open(path)
            stored = archive.contents(int(saved.run.moments.count), most_bytes)
            if _generation(path) == generation:
                return saved, stored
        except ValueError:
            # A run that is still going may have reused the slot that was being read.
            if (manifest(path), _generation(path)) == (before, generation):
                raise


def _generation(path: Path) -> int | None:
    """A number that changes when a run is replaced, which could pair its state with new draws."""
    state = files.find(path, "state")
    return state.stat().st_ino if state.exists() else None


class Checkpoint:
    """A run on disk that grows as it goes. It is a sink for draws, like `MemorySink`.

    One window of draws is written while the next is sampled.
    """

    def __init__(self, path: folders.Location) -> None:
        self.path = folders.locate(path)
        self._claim = folders.claim(self.path)
        self._archive: Archive | None = None
        self._committed: Run | None = None
        self._next_commit = 0.0
        self._writer = ThreadPoolExecutor(1, "jaxmc-write")
        self._last_write: Future[None] | None = None

    def __enter__(self) -> Self:
        self._claim.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        with _uninterrupted():
            self._writer.shutdown()
            self._claim.__exit__(None, None, None)

    @property
    def archive(self) -> Archive:
        assert self._archive is not None
        return self._archive

    def _settle(self) -> None:
        """Wait until the draws accepted so far are on disk, or raise why they are not."""
        if self._last_write:
            with folders.writing(self.path):
                self._last_write.result()

    def read(self) -> Saved | None:
        if manifest(self.path) is None:
            return None
        self._archive, saved = Archive.open(self.path, to_write=True)
        return saved

    def create(self, run: Run, settings: Settings, layout: Layout, stored: PyTree) -> None:
        self._settle()
        _replace(self.path, Saved(run, settings, layout), stored)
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

    def fitting(self, start: int, wanted: int) -> int:
        """A window ends with a chunk if it can, since Zarr reads and rewrites one that is cut."""
        size = self.archive.draws_per_chunk
        begun = start % size
        if begun + wanted < size:
            return wanted
        return min(math.ceil((begun + wanted) / size), CHUNKS_AT_ONCE) * size - begun

    def reserve(self, filled: int, wanted: int) -> None:
        layout, chains = self.archive.layout, self.archive.settings.num_chains
        needed = layout.per_draw.bytes() * chains * (wanted - filled)
        if needed > (free := shutil.disk_usage(self.path).free):
            raise OSError(
                errno.ENOSPC,
                f"The draws need {needed / 1e9:,.1f} GB more, but the disk at {self.path} has "
                f"{free / 1e9:,.1f} GB free. Use a larger thin=, keep=, or another checkpoint=.",
            )

    def window(self, start: int, stop: int) -> PyTree:
        return allocate(
            self.archive.layout.per_draw, self.archive.settings.num_chains, stop - start
        )

    def accept(self, start: int, window: PyTree) -> None:
        with _uninterrupted():
            self._settle()
            self._last_write = self._writer.submit(self.archive.write, start, window)

    def contents(self, count: int) -> PyTree:
        self._settle()
        return self.archive.contents(count, _MOST_BYTES_READ)

    def commit(self, run: Run, force: bool) -> None:
        began = time.monotonic()
        if run is self._committed or not (force or began >= self._next_commit):
            return
        with _uninterrupted():
            self._settle()
            with folders.writing(self.path):
                self.archive.commit(run)
        self._committed = run
        self._next_commit = began + _COMMIT_SHARE * (time.monotonic() - began)
