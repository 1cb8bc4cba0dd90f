"""The right to write a run's folder, and replacing one such that no crash loses both."""

import contextlib
import errno
import hashlib
import importlib.util
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from jaxmc.storage.archive import FORMAT, GROUPS, manifest
from jaxmc.storage.files import METADATA, STAGING, make_folder, sync

Location = str | os.PathLike[str]

# pathlib turns "gs://" into "gs:/", and fsspec chains with "::". One letter is a Windows drive.
_URL = re.compile(r"[a-z][a-z0-9+.-]+:[/:]", re.IGNORECASE)
# What file browsers and file systems leave in a folder.
_LITTER = re.compile(r"\.DS_Store|\._.*|\.directory|\.nfs.*|Thumbs\.db|desktop\.ini|lost\+found")
# File systems allow 255 bytes, of which the names beside a run need 16.
_MOST_NAME_BYTES = 239


def locate(path: Location) -> Path:
    if not all(map(importlib.util.find_spec, ("zarr", "filelock"))):
        raise ImportError(
            'Storing runs needs zarr and filelock: pip install ".[storage]" in jaxmc.'
        )
    if _URL.match(str(path)):
        raise ValueError(
            f"{path} is a URL, but runs are stored in local folders. Use a local path or a mounted "
            "file system, and copy the folder to or from there."
        )
    return Path(path).expanduser().resolve()


def _beside(path: Path, purpose: str) -> Path:
    name = os.fsencode(path.name)
    stem = path.name if len(name) <= _MOST_NAME_BYTES else hashlib.sha256(name).hexdigest()
    return path.with_name(f".{stem}.jaxmc-{purpose}")


def current(path: Path) -> Path:
    """Where the run is, even if jaxmc 0.1.0 was killed between the renames that replaced one."""
    previous = _beside(path, "previous")
    return previous if not path.exists() and previous.exists() else path


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Say what a failure to write means for the run at `path`."""
    try:
        yield
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        where = f" ({error.filename})" if error.filename else ""
        raise OSError(
            error.errno,
            f"Could not write {path}: {error.strerror or error}{where}. Its last good state, if "
            f"any, is intact. {'Free some space' if is_full else 'Mend that'} or use another path.",
        ) from error


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold the right to write at `path`."""
    import filelock

    # The operating system drops this lock when its process dies, so it is never stale.
    lock = filelock.FileLock(_beside(path, "lock"))
    with writing(path), contextlib.suppress(filelock.Timeout):
        make_folder(path.parent)
        lock.acquire(blocking=False)
    if not lock.is_locked:
        raise RuntimeError(f"Another run is writing {path}. Wait for it, or use another path.")
    try:
        yield
    finally:
        lock.release()


def is_taken(path: Path) -> bool:
    with writing(path):
        return path.exists() and (not path.is_dir() or bool(_entries(path)))


@contextlib.contextmanager
def claim(path: Path) -> Iterator[None]:
    """Hold the right to write at `path`, which must be free or hold a jaxmc run."""
    with locked(path):
        if is_taken(path):
            _require_ours(path)
        with writing(path):
            _recover(path)
        yield


def _entries(folder: Path) -> list[Path]:
    return [x for x in folder.glob("*") if x.name != STAGING and not _LITTER.fullmatch(x.name)]


def _require_ours(path: Path) -> None:
    found = manifest(path)
    if found is None:
        raise FileExistsError(
            f"{path} exists and is not a jaxmc run, or is damaged, so it will not be overwritten. "
            "Choose another path, or remove it yourself."
        )
    if found["format"] > FORMAT:
        raise ValueError(f"{path} is from a newer jaxmc. Upgrade jaxmc, or choose another path.")


def _recover(path: Path) -> None:
    """Finish or undo whatever a killed writer left half done."""
    if current(path) != path:
        current(path).rename(path)
    for purpose in ("new", "previous"):
        shutil.rmtree(_beside(path, purpose), ignore_errors=True)
    _move_in(path)
    # Each file is written under such a name, and then renamed.
    for partial in list(path.rglob(f"*.{'[0-9a-f]' * 32}.partial")):
        partial.unlink()


def _move_in(path: Path) -> None:
    """Put the staged run in place if it is whole and the old one has been given up; else drop it.

    Any step may be repeated, and between any two `files.find` sees a whole run.
    """
    staging = path / STAGING
    if not (path / METADATA).exists() and (found := manifest(staging)):
        needed = {"state", *(name.partition("/")[0] for name in found["arrays"])}
        for name in (*GROUPS, "state"):
            if (path / name).exists() and ((staging / name).exists() or name not in needed):
                shutil.rmtree(path / name)
            if (staging / name).exists():
                (staging / name).rename(path / name)
        sync(path)
        (staging / METADATA).rename(path / METADATA)
        sync(path)
    shutil.rmtree(staging, ignore_errors=True)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A place to write a whole run, which then becomes the contents of the claimed `path`.

    The folder itself stays, since it may be a working directory or a mount point.
    """
    ours = {*GROUPS, "state", *(manifest(path) or {}).get("arrays", ())}
    for entry in (x for group in ("", *GROUPS) for x in _entries(path / group)):
        if entry.name != METADATA and (name := entry.relative_to(path).as_posix()) not in ours:
            raise FileExistsError(f"{path} also holds {name}, which is not jaxmc's. Move it out.")
    with writing(path):
        try:
            yield path / STAGING
            (path / METADATA).unlink(missing_ok=True)
            sync(path)
        finally:
            _move_in(path)
