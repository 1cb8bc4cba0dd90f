"""Make one attempt at some fits, in tiles or alone, and judge each."""

from dataclasses import replace
from functools import partial

import numpy as np

from jaxmc.checks.problems import Verdict
from jaxmc.checks.screening import are_beyond_doubt
from jaxmc.core.cache import in_background
from jaxmc.core.pytrees import backend, collector_paused, on_host, precision, take
from jaxmc.many.fits import Fits
from jaxmc.many.group import Group
from jaxmc.many.policy import Attempt
from jaxmc.many.tiles import Tiles, noise_of
from jaxmc.model.data import missing_values
from jaxmc.model.findings import Problem, Remedy
from jaxmc.noise import Noise
from jaxmc.run.config import Request
from jaxmc.run.session import Session
from jaxmc.storage.schema import Saved

_CANNOT_START = "log_density is not finite at init, or anywhere near it."


class Attempts:
    def __init__(self, fits: Fits, noise: Noise, request: Request) -> None:
        self._fits, self._noise, self._request = fits, noise, request
        self._tiles: dict[bool, Tiles] = {}

    def tiles(self, is_double: bool) -> Tiles:
        if is_double not in self._tiles:
            with precision(is_double), collector_paused():
                self._tiles[is_double] = Tiles(self._fits, self._noise, self._request)
        return self._tiles[is_double]

    def make(self, attempt: Attempt, indices: np.ndarray) -> list[Group]:
        if attempt.is_alone:
            return [self._alone(attempt, index) for index in indices]
        tiles = self.tiles(attempt.is_double)
        with precision(attempt.is_double):
            with collector_paused():
                tiles.compile()
            run = partial(self._in_tile, tiles, attempt.level)
            parts = np.split(indices, range(tiles.size, len(indices), tiles.size))
            # XLA runs small arrays on one core, so on a CPU the tiles run side by side.
            if backend() == "cpu" and self._request.mesh is None:
                futures = [in_background("sample", run, part) for part in parts]
                found = [group for future in futures for group in future.result()]
            else:
                found = [group for part in parts for group in run(part)]
        ran = [group for group in found if group.saved]
        return [group for group in found if not group.saved] + ([Group.joined(ran)] if ran else [])

    def _in_tile(self, tiles: Tiles, level: int, indices: np.ndarray) -> list[Group]:
        is_valid, runs, stored = tiles.run(indices, level)
        groups = [self._not_started(index, _CANNOT_START) for index in indices[~is_valid]]
        if runs is None:
            return groups
        settings, layout = replace(tiles.settings, thin=tiles.thin(level)), tiles.layout

        def verdict(row: int) -> tuple[Problem, ...]:
            return Verdict(take(runs, row), settings, layout, lambda: take(stored[0], row)).problems

        is_clear = are_beyond_doubt(runs, settings, layout, stored[0])
        problems = [() if flag else verdict(row) for row, flag in enumerate(is_clear)]
        saved = Saved(runs, settings, layout)
        return [*groups, Group(indices[is_valid], problems, saved, stored, tiles.model.kernel)]

    def _alone(self, attempt: Attempt, index: int) -> Group:
        tiles, model = self.tiles(attempt.is_double), self._fits.model_of(index)
        request = replace(
            self._request,
            num_chains=tiles.settings.num_chains,
            num_draws=tiles.num_draws,
            thin=tiles.thin(attempt.level),
            stores_draws=True,
            is_double=attempt.is_double or self._request.is_double,
            mesh=None,
            progress=False,
            checkpoint=None,
        )
        noise = on_host(noise_of(self._noise, np.uint32(index), np.uint32(attempt.level)))
        try:
            return Group.of_one(index, Session(model, noise, request).run(), model.kernel)
        except (ValueError, IndexError) as error:
            # The model has been traced, so it is this fit's data that `sample` refuses.
            return self._not_started(index, str(error), isinstance(error, IndexError))

    def _not_started(self, index: int, message: str, is_index: bool = False) -> Group:
        kind, remedy = (
            ("bad_index", Remedy.NONE) if is_index else ("invalid_density", Remedy.FLOAT64)
        )
        if missing := missing_values(self._fits.model_of(index).target.data):
            message, remedy = f"{'; '.join(missing)}. Drop, fill or mask them.", Remedy.NONE
        return Group(np.array([index]), [(Problem(kind, message, remedy=remedy),)])
