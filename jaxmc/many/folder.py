"""Many fits on disk, as a checkpoint or a saved result.

    fits.json       the manifest: the format, the number of fits, and hashes of the call
    from_123.npz    some finished fits, named for the first of them

Each file is put in place in one step and never changed, so a kill loses only the fits that were
under way. A group's runs are in the schema of one run, with a leading axis.
"""

import contextlib
import io
import json
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np

from jaxmc.many.group import Group
from jaxmc.model.findings import Problem
from jaxmc.storage import files, folders, schema
from jaxmc.storage.folders import Location
from jaxmc.storage.identity import require_same

FORMAT, MANIFEST = 1, "fits.json"


class Folder:
    """The right to write fits at a path. With no `identity` of a call, the path must be new."""

    def __init__(self, path: Location, count: int, identity: dict[str, Any] | None) -> None:
        self.path, self._count, self._identity = folders.locate(path), count, identity
        self._held = contextlib.ExitStack()

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            stack.enter_context(folders.locked(self.path))
            if self._identity is not None and holds_fits(self.path):
                self._require_same_call(self._identity)
            else:
                self._create()
            self._held = stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self._held.close()

    def _require_same_call(self, identity: dict[str, Any]) -> None:
        stored = _manifest(self.path)["identity"]
        if not stored:
            raise FileExistsError(f"{self.path} holds a saved result. Choose another path.")
        require_same(stored, identity, set(), f"The checkpoint at {self.path}")

    def _create(self) -> None:
        if folders.is_taken(self.path):
            raise FileExistsError(
                f"{self.path} already holds something else, which will not be overwritten. Choose "
                "another path, or remove it yourself."
            )
        hashes = {name: np.asarray(x).tolist() for name, x in (self._identity or {}).items()}
        manifest = {"format": FORMAT, "count": self._count, "identity": hashes}
        with folders.writing(self.path):
            files.write(self.path / MANIFEST, json.dumps(manifest).encode())

    def write(self, groups: Sequence[Group]) -> None:
        arrays: dict[str, Any] = {}
        records = []
        for number, group in enumerate(groups):
            record: dict[str, Any] = {
                "indices": group.indices.tolist(),
                "problems": [[(x.kind, x.message) for x in found] for found in group.problems],
            }
            if group.saved:
                record["settings"] = schema.settings_record(group.saved.settings)
                arrays[f"{number}.runs"] = np.frombuffer(schema.encode(group.saved), np.uint8)
                leaves = enumerate(jax.tree.leaves(group.stored))
                arrays |= {f"{number}.draws.{index}": leaf for index, leaf in leaves}
            records.append(record)
        np.savez(bundle := io.BytesIO(), groups=json.dumps(records), **arrays)
        first = min(group.indices.min() for group in groups)
        with folders.writing(self.path):
            files.write(self.path / f"from_{first}.npz", bundle.getvalue())


def holds_fits(path: Location) -> bool:
    return (folders.locate(path) / MANIFEST).exists()


def _manifest(path: Location) -> dict[str, Any]:
    with _reading(file := folders.locate(path) / MANIFEST):
        found = json.loads(file.read_bytes())
    if found["format"] > FORMAT:
        raise ValueError(f"{path} is from a newer jaxmc. Upgrade jaxmc to open it.")
    return found


def count_at(path: Location) -> int:
    return _manifest(path)["count"]


def groups_at(path: Location) -> Iterator[Group]:
    for file in sorted(folders.locate(path).glob("from_*.npz")):
        with _reading(file), np.load(file, allow_pickle=False) as bundle:
            records = enumerate(json.loads(str(bundle["groups"])))
            groups = [_decoded(record, bundle, number) for number, record in records]
        yield from groups


def _decoded(record: dict[str, Any], bundle: Any, number: int) -> Group:
    indices = np.array(record["indices"])
    problems = [tuple(Problem(*pair) for pair in found) for found in record["problems"]]
    if "settings" not in record:
        return Group(indices, problems)
    run, settings, layout = schema.decode(bundle[f"{number}.runs"].tobytes(), record["settings"])
    run = replace(run, noise=replace(run.noise, chain=np.zeros(len(indices), np.uint32)))
    leaves = (bundle[f"{number}.draws.{index}"] for index in range(len(layout.per_draw.leaves)))
    stored = layout.per_draw.structure.unflatten(leaves) if settings.stores_draws else None
    return Group(indices, problems, schema.Saved(run, settings, layout), stored)


@contextlib.contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise ValueError(
            f"{file} is damaged ({error}). Restore it from a copy, or remove it and repeat the "
            "call that made it."
        ) from error
