"""The layout of a run on disk: a Zarr group that xarray and ArviZ can open.

    zarr.json       the manifest: format, settings, the arrays' names, and which state is current
    posterior/      one array per variable, (chain, draw, ...), in chunks of draws
    sample_stats/   one array per scalar stat
    state/          two slots, each holding the arrays that resuming needs as .npz bytes

A commit writes the spare slot and then replaces the manifest in one atomic step. Whatever a crash
leaves beyond the manifest's draw count is ignored and later overwritten.
"""

import dataclasses
import io
import json
import math
import re
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmc.core.pytrees import PyTree, leaf_names
from jaxmc.state.moments import Layout, Shapes
from jaxmc.state.run import Run, Settings
from jaxmc.storage import codec
from jaxmc.storage.disk_array import DiskArray, native

FORMAT = 1
_GROUPS = ("posterior", "sample_stats")
_RESERVED = ("chain", "draw", "zarr.json")
_CHUNK_BYTES = 2**23
_MOST_DRAWS_PER_CHUNK = 1024


class Saved(NamedTuple):
    run: Run
    settings: Settings
    layout: Layout


def manifest(path: Path) -> dict[str, Any] | None:
    """The manifest of the run at `path`, or None if something else is there."""
    try:
        found = json.loads((path / "zarr.json").read_text())["attributes"]["jaxmc"]
        return found if isinstance(found["format"], int) else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def foreign_entries(path: Path) -> list[str]:
    """What someone else has put into the run at `path`, such as a variable added with xarray."""
    ours = {*_GROUPS, "state", *(manifest(path) or {}).get("arrays", ())}
    folders = [folder for folder in (path, *(path / group for group in _GROUPS)) if folder.is_dir()]
    entries = [e for folder in folders for e in folder.iterdir() if e.name != "zarr.json"]
    return sorted({entry.relative_to(path).as_posix() for entry in entries} - ours)


def _array_paths(layout: Layout) -> list[str]:
    # Some file systems ignore case.
    paths, taken = [], {f"{group}/{name}" for group in _GROUPS for name in _RESERVED}
    for group, tree in zip(_GROUPS, layout.per_draw.tree, strict=True):
        for name in leaf_names(tree):
            path = group + "/" + (re.sub(r'[/\\:*?"<>|]', "_", name).lstrip("_.") or "x")
            while path.lower() in taken:
                path += "_"
            paths.append(path)
            taken.add(path.lower())
    return paths


class Archive:
    """An open run on disk. It does no locking."""

    def __init__(self, path: Path, settings: Settings, layout: Layout, mode: Any) -> None:
        import zarr

        self.path, self.settings, self.layout = path, settings, layout
        self._root = zarr.open_group(path, mode=mode)
        self._slot = 1
        self._arrays: list[Any] = []

    @staticmethod
    def create(path: Path, settings: Settings, layout: Layout) -> "Archive":
        archive = Archive(path, settings, layout, "w-")
        if settings.stores_draws:
            archive._arrays = [*map(archive._create, _array_paths(layout), layout.per_draw.leaves)]
        return archive

    @property
    def draws_per_chunk(self) -> int:
        fitting = _CHUNK_BYTES // (max(self.layout.kept.bytes(), 1) * self.settings.num_chains)
        return min(max(fitting, 1), _MOST_DRAWS_PER_CHUNK)

    def _create(self, path: str, leaf: jax.ShapeDtypeStruct) -> Any:
        chains, name = self.settings.num_chains, path.partition("/")[2]
        dimensions = ("chain", "draw", *(f"{name}_dim_{axis}" for axis in range(leaf.ndim)))
        chunks = (chains, self.draws_per_chunk, *(max(size, 1) for size in leaf.shape))
        return self._new_array(path, (chains, 0, *leaf.shape), chunks, leaf.dtype, dimensions)

    def _new_array(self, path: str, shape: Any, chunks: Any, dtype: Any, dimensions: Any) -> Any:
        from zarr.codecs import Crc32cCodec

        # Draws barely compress, so the only codec is a checksum.
        options: dict[str, Any] = {"compressors": Crc32cCodec(), "dimension_names": dimensions}
        return self._root.create_array(
            path, shape=shape, chunks=chunks, dtype=dtype, overwrite=True, **options
        )

    @staticmethod
    def open(path: Path, mode: str) -> tuple["Archive", Saved]:
        found = manifest(path)
        if found is None:
            raise ValueError(f"{path} is not a jaxmc run, or its zarr.json is damaged.")
        if found["format"] > FORMAT:
            raise ValueError(
                f"{path} has format {found['format']}, from a newer jaxmc; this one reads up to "
                f"format {FORMAT}. Upgrade jaxmc to open it."
            )
        import zarr

        try:
            raw = zarr.open_array(path / "state" / f"slot_{found['slot']}", mode="r")[:]
            with np.load(io.BytesIO(np.asarray(raw).tobytes()), allow_pickle=False) as bundle:
                arrays = [bundle[f"arr_{index}"] for index in range(len(bundle.files) - 1)]
                run, kept, stats = codec.decode(json.loads(str(bundle["tree"])), arrays)
            layout = Layout(Shapes.of(kept), Shapes.of(stats), run.states.log_density is not None)
            saved = Saved(run, Settings(**found["settings"]), layout)
            archive = Archive(path, saved.settings, layout, mode)
            archive._slot = found["slot"]
            archive._arrays = [archive._root[name] for name in found["arrays"]]
            archive._require_chunks(int(run.tally.count))
        except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
            raise damaged(path, error) from error
        return archive, saved

    def _require_chunks(self, count: int) -> None:
        """Zarr reads a missing chunk as zeros, so look for each one, at its full size."""
        for array in self._arrays:
            size = math.prod(array.chunks) * array.dtype.itemsize + 4
            for index in range(-(-count // array.chunks[1]) if all(array.shape[2:]) else 0):
                key = array.metadata.encode_chunk_key((0, index) + (0,) * (array.ndim - 2))
                if (self.path / array.path / key).stat().st_size != size:
                    raise ValueError(f"{array.path}/{key} is cut short")
            if array.shape[1] < count:
                raise ValueError(f"{array.path} has lost draws")

    def write(self, start: int, window: PyTree) -> None:
        for array, values in zip(self._arrays, jax.tree.leaves(window), strict=True):
            stop = start + values.shape[1]
            if array.shape[1] < stop:
                _set_length(array, stop)
            array.with_config({"write_empty_chunks": True})[:, start:stop] = np.asarray(values)

    def commit(self, run: Run) -> None:
        arrays: list[np.ndarray] = []
        tree = codec.encode((run, self.layout.kept.tree, self.layout.stats.tree), arrays)
        bundle = io.BytesIO()
        np.savez(bundle, *arrays, tree=json.dumps(tree))
        raw, slot = np.frombuffer(bundle.getbuffer(), np.uint8), 1 - self._slot
        name, count = f"slot_{slot}", int(run.tally.count)
        spare = self._new_array(f"state/{name}", raw.shape, raw.shape, raw.dtype, (f"{name}_byte",))
        spare[:] = raw
        self._root.attrs["jaxmc"] = {
            "format": FORMAT,
            "slot": slot,
            "num_draws": count,
            "arrays": [array.path for array in self._arrays],
            "settings": dataclasses.asdict(self.settings),
        }
        self._slot = slot
        for array in self._arrays:
            if array.shape[1] > count:
                _set_length(array, count)

    def contents(self, count: int, most_bytes: float) -> PyTree:
        """The first `count` draws: in memory if they are small, and otherwise left on disk."""
        if self.layout.per_draw.bytes() * self.settings.num_chains * count <= most_bytes:
            try:
                leaves = [native(array[:, :count]) for array in self._arrays]
            except ValueError as error:
                raise damaged(self.path, error) from error
        else:
            leaves = [DiskArray(array, count) for array in self._arrays]
        return self.layout.per_draw.structure.unflatten(leaves)


def _set_length(array: Any, length: int) -> None:
    array.resize((array.shape[0], length, *array.shape[2:]))


def damaged(path: Path, error: Exception) -> ValueError:
    return ValueError(
        f"The run at {path} is truncated or damaged ({error}). Restore it from a copy."
    )
