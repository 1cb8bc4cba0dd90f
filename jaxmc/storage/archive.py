"""The layout of a run on disk: a Zarr group that xarray and ArviZ can open.

    zarr.json       the manifest: format, settings, the arrays' names, and which state is current
    posterior/      one array per variable, (chain, draw, ...), in chunks of draws
    sample_stats/   one array per scalar stat
    state/          two slots, each holding the arrays that resuming needs as .npz bytes

A commit writes the spare slot and then replaces the manifest in one atomic step. Each file is on
the disk before the next is begun. Whatever a crash leaves beyond the current state's draw count is
ignored and later overwritten.
"""

import json
import re
import shutil
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxmc.core.pytrees import PyTree, leaf_names
from jaxmc.state.layout import Layout
from jaxmc.state.run import Run, Settings
from jaxmc.storage import files, schema
from jaxmc.storage.disk_array import DiskArray, chunk_key
from jaxmc.storage.files import METADATA
from jaxmc.storage.schema import FORMAT, Saved

GROUPS = ("posterior", "sample_stats")
CHUNKS_AT_ONCE = 8
_RESERVED = ("chain", "draw", METADATA)
_CHUNK_BYTES = 2**23
_MOST_DRAWS_PER_CHUNK = 1024
# File systems allow 255, and a name may need a suffix to be unique.
_MOST_NAME_BYTES = 200
_DAMAGE = (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile)


def manifest(path: Path) -> dict[str, Any] | None:
    """The manifest of the run at `path`, or None if something else is there."""
    try:
        found = json.loads(files.find(path, METADATA).read_bytes())["attributes"]["jaxmc"]
        return found if isinstance(found["format"], int) else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _array_paths(layout: Layout) -> list[str]:
    # Some file systems ignore case.
    paths, taken = [], {f"{group}/{name}" for group in GROUPS for name in _RESERVED}
    for group, tree in zip(GROUPS, layout.per_draw.tree, strict=True):
        for name in leaf_names(tree):
            short = name.encode()[:_MOST_NAME_BYTES].decode(errors="ignore")
            path = group + "/" + (re.sub(r'[/\\:*?"<>|]', "_", short).lstrip("_.") or "x")
            while path.lower() in taken:
                path += "_"
            paths.append(path)
            taken.add(path.lower())
    return paths


def draws_per_chunk(settings: Settings, layout: Layout) -> int:
    fitting = _CHUNK_BYTES // (max(layout.kept.bytes(), 1) * settings.num_chains)
    return min(max(fitting, 1), _MOST_DRAWS_PER_CHUNK)


def windows(stored: PyTree, saved: Saved) -> Iterator[tuple[int, PyTree]]:
    """As many draws as `saved` counts, a few chunks at a time, each with its first index."""
    count = int(saved.run.moments.count) if stored else 0
    step = CHUNKS_AT_ONCE * draws_per_chunk(saved.settings, saved.layout)
    # Indexing a JAX array compiles.
    stored = jax.tree.map(lambda x: np.asarray(x) if isinstance(x, jax.Array) else x, stored)
    for start in range(0, count, step):
        span = slice(start, min(start + step, count))
        yield start, jax.tree.map(lambda x, span=span: x[:, span], stored)


class Archive:
    """An open run on disk. It does no locking."""

    def __init__(self, path: Path, settings: Settings, layout: Layout) -> None:
        self.path, self.settings, self.layout = path, settings, layout
        self.draws_per_chunk = draws_per_chunk(settings, layout)
        self._slot = 1
        self._arrays: list[Any] = []

    @staticmethod
    def create(path: Path, settings: Settings, layout: Layout) -> "Archive":
        archive = Archive(path, settings, layout)
        if settings.stores_draws:
            archive._arrays = [*map(archive._create, _array_paths(layout), layout.per_draw.leaves)]
        return archive

    def _create(self, path: str, leaf: jax.ShapeDtypeStruct) -> Any:
        chains, name = self.settings.num_chains, path.partition("/")[2]
        dimensions = ("chain", "draw", *(f"{name}_dim_{axis}" for axis in range(leaf.ndim)))
        chunks = (chains, self.draws_per_chunk, *(max(size, 1) for size in leaf.shape))
        return self._new_array(path, (chains, 0, *leaf.shape), chunks, leaf.dtype, dimensions)

    def _new_array(self, path: str, shape: Any, chunks: Any, dtype: Any, dimensions: Any) -> Any:
        from zarr import create_array
        from zarr.codecs import Crc32cCodec

        # Draws barely compress, so the only codec is a checksum.
        options = {"shape": shape, "chunks": chunks, "dtype": dtype, "dimension_names": dimensions}
        options |= {"compressors": Crc32cCodec(), "zarr_format": 3}
        return create_array(_store(self.path), name=path, **options)

    @staticmethod
    def open(path: Path, to_write: bool = False) -> tuple["Archive", Saved]:
        """The run at its last commit that is whole."""
        found = manifest(path)
        if found is None:
            raise ValueError(f"{path} is not a jaxmc run, or its zarr.json is damaged.")
        if found["format"] > FORMAT:
            raise ValueError(
                f"{path} has format {found['format']}, from a newer jaxmc; this one reads up to "
                f"format {FORMAT}. Upgrade jaxmc to open it."
            )
        try:
            return Archive._open(path, found, found["slot"])
        except _DAMAGE as error:
            cause = error
        try:
            archive, saved = Archive._open(path, found, 1 - found["slot"])
        except _DAMAGE:
            raise _damaged(path, cause) from cause
        # A slot with more draws than the manifest counts may be of draws since overwritten.
        if saved.run.moments.count > found["num_draws"] or manifest(path) != found:
            raise _damaged(path, cause) from cause
        warnings.warn(
            f"The last commit at {path} is damaged ({cause}), so the one before it was opened, "
            f"with {saved.run.moments.count} of {found['num_draws']} draws. Resume it for more.",
            RuntimeWarning,
            stacklevel=2,
        )
        if to_write:
            # Chunks that are half rewritten must not make the damaged commit look whole.
            archive._publish(archive._slot, int(saved.run.moments.count))
        return archive, saved

    @staticmethod
    def _open(path: Path, found: dict[str, Any], slot: int) -> tuple["Archive", Saved]:
        import zarr

        state, *arrays = (
            zarr.open_array(_store(path), path=name, mode="r+", zarr_format=3)
            for name in (f"state/slot_{slot}", *found["arrays"])
        )
        saved = schema.decode(np.asarray(state[:]).tobytes(), found["settings"])
        archive = Archive(path, saved.settings, saved.layout)
        archive._slot, archive._arrays = slot, arrays
        for array in arrays:
            # This looks for every chunk, and verifies the one that was written last.
            DiskArray(path, array, int(saved.run.moments.count))[:1, -1:]
        return archive, saved

    def write(self, start: int, window: PyTree) -> None:
        for array, values in zip(self._arrays, jax.tree.leaves(window), strict=True):
            stop = start + values.shape[1]
            if array.shape[1] < stop:
                _set_length(array, stop)
            # Zarr would read the last chunk to fill a part of it, and a crash may have torn it.
            if (last := (stop - 1) // array.chunks[1]) * array.chunks[1] >= start:
                (self.path / chunk_key(array, last)).unlink(missing_ok=True)
            array.with_config({"write_empty_chunks": True})[:, start:stop] = np.asarray(values)

    def commit(self, run: Run) -> None:
        raw = np.frombuffer(schema.encode(Saved(run, self.settings, self.layout)), np.uint8)
        slot, count = 1 - self._slot, int(run.moments.count)
        name = f"slot_{slot}"
        shutil.rmtree(self.path / "state" / name, ignore_errors=True)
        spare = self._new_array(f"state/{name}", raw.shape, raw.shape, raw.dtype, (f"{name}_byte",))
        spare[:] = raw
        self._publish(slot, count)
        for array in self._arrays:
            if array.shape[1] > count:
                _set_length(array, count)

    def _publish(self, slot: int, count: int) -> None:
        """Replace the manifest, and drop any consolidated copy of the metadata, which is stale."""
        for file in (self.path / group / METADATA for group in (*GROUPS, "state", "")):
            metadata = json.loads(file.read_bytes()) if file.exists() else {}
            is_stale = metadata.pop("consolidated_metadata", None)
            if is_root := file.parent == self.path:
                metadata.setdefault("attributes", {})["jaxmc"] = {
                    "format": FORMAT,
                    "slot": slot,
                    "num_draws": count,
                    "arrays": [array.path for array in self._arrays],
                    "settings": schema.settings_record(self.settings),
                }
            if is_root or is_stale:
                files.write(file, json.dumps(metadata, indent=2).encode())
        self._slot = slot

    def contents(self, count: int, most_bytes: float) -> PyTree:
        """The first `count` draws: in memory if they are small, and otherwise left on disk."""
        if not self.settings.stores_draws:
            return None
        try:
            leaves = [DiskArray(self.path, array, count) for array in self._arrays]
        except _DAMAGE as error:
            raise _damaged(self.path, error) from error
        is_small = self.layout.per_draw.bytes() * self.settings.num_chains * count <= most_bytes
        return self.layout.per_draw.structure.unflatten(x[...] if is_small else x for x in leaves)


def _store(path: Path) -> Any:
    from zarr.storage import MemoryStore

    # Despite its name, this store serves any mapping.
    return MemoryStore(files.Files(path))


def _set_length(array: Any, length: int) -> None:
    array.resize((array.shape[0], length, *array.shape[2:]))


def _damaged(path: Path, error: Exception) -> ValueError:
    return ValueError(
        f"The run at {path} is truncated or damaged ({error}). Restore it from a copy."
    )
