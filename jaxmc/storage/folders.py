"""The right to write a run's folder, and replacing one such that no crash loses both."""

import contextlib
import importlib.util
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxmc.storage.archive import FORMAT, foreign_entries, manifest


def locate(path: Any) -> Path:
    if not all(map(importlib.util.find_spec, ("zarr", "filelock"))):
        raise ImportError(
            'Storing runs needs zarr and filelock: pip install ".[storage]" in jaxmc.'
        )
    return Path(os.fspath(path)).expanduser().resolve()


def _beside(path: Path, purpose: str) -> Path:
    return path.with_name(f".{path.name}.jaxmc-{purpose}")


def current(path: Path) -> Path:
    """Where the run is, even if a crash came between the two renames that replace one."""
    previous = _beside(path, "previous")
    return previous if not path.exists() and previous.exists() else path


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Say what a failure to write means for the run at `path`."""
    try:
        yield
    except OSError as error:
        raise OSError(
            error.errno,
            f"Could not write {path}: {error.strerror or error}. Its last good state is intact. "
            "Free some space or choose another path.",
        ) from error


@contextlib.contextmanager
def claim(path: Path) -> Iterator[None]:
    """Hold the right to write at `path`, which must be free or hold a jaxmc run."""
    import filelock

    # The operating system drops this lock when its process dies, so it is never stale.
    lock = filelock.FileLock(_beside(path, "lock"))
    with writing(path), contextlib.suppress(filelock.Timeout):
        path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    if not lock.is_locked:
        raise RuntimeError(f"Another run is writing {path}. Wait for it, or use another path.")
    try:
        _require_ours(path)
        with writing(path):
            _recover(path)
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


def _recover(path: Path) -> None:
    """Undo whatever a killed writer left half done."""
    if current(path) != path:
        current(path).rename(path)
    _remove_copies(path)
    # Zarr writes each file under such a name, and then renames it.
    for partial in list(path.rglob(f"*.{'[0-9a-f]' * 32}.partial")):
        partial.unlink()


def _remove_copies(path: Path) -> None:
    shutil.rmtree(_beside(path, "new"), ignore_errors=True)
    if path.exists():
        shutil.rmtree(_beside(path, "previous"), ignore_errors=True)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A place to write a whole run, which then takes the place of the claimed `path`."""
    if foreign := foreign_entries(path):
        raise FileExistsError(f"{path} also holds {foreign[0]}, which is not jaxmc's. Move it out.")
    try:
        with writing(path):
            yield _beside(path, "new")
            if path.exists():
                path.rename(_beside(path, "previous"))
            _beside(path, "new").rename(path)
    finally:
        _remove_copies(path)
