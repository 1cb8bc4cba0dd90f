"""A run's files, each written so that a power cut leaves its old contents or its new ones."""

import errno
import os
import uuid
from collections.abc import Iterator, MutableMapping
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from zarr.core.buffer import Buffer

METADATA = "zarr.json"
#: Where, inside its folder, a run is written before it takes the place of what is there.
STAGING = ".jaxmc-new"
# How Windows and some network file systems say that a folder cannot be synced.
_CANNOT_SYNC = (errno.EACCES, errno.EBADF, errno.EINVAL, errno.ENOTSUP)


def find(folder: Path, key: str) -> Path:
    """Where a file is. While a folder has no manifest, its run is moving in from staging."""
    staged = folder / STAGING / key
    return staged if not (folder / METADATA).exists() and staged.exists() else folder / key


def sync(folder: Path) -> None:
    """Make the names in a folder last."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in _CANNOT_SYNC:
            raise


def make_folder(folder: Path) -> None:
    if not folder.exists():
        make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync(folder.parent)


def write(file: Path, content: bytes) -> None:
    """Replace a file in one step, and return once that is on the disk."""
    make_folder(file.parent)
    partial = file.with_suffix(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as stream:
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)
    sync(file.parent)


def as_buffer(content: bytes) -> "Buffer":
    from zarr.buffer import default_buffer_prototype

    return default_buffer_prototype().buffer.from_bytes(content)


class Files(MutableMapping[str, "Buffer"]):
    """A folder as a mapping for Zarr, whose own store needs hard links and never syncs."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def __getitem__(self, key: str) -> "Buffer":
        if not (file := find(self.folder, key)).exists():
            raise KeyError(key)
        return as_buffer(file.read_bytes())

    def __setitem__(self, key: str, value: "Buffer") -> None:
        write(self.folder / key, value.to_bytes())

    def __delitem__(self, key: str) -> None:
        (self.folder / key).unlink(missing_ok=True)

    def __iter__(self) -> Iterator[str]:
        return (
            x.relative_to(self.folder).as_posix() for x in self.folder.rglob("*") if x.is_file()
        )

    def __len__(self) -> int:
        return sum(1 for _ in self)
