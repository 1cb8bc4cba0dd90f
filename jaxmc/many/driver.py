"""One call of `sample_many`: blocks of fits, each taken through all its attempts and then saved."""

import contextlib
import math
from collections import defaultdict

import jax
import numpy as np

from jaxmc.checks.problems import FATAL
from jaxmc.core.cache import num_cores
from jaxmc.core.pytrees import backend, one_blas_thread, precision
from jaxmc.kernels.base import Kernel
from jaxmc.many.attempts import Attempts
from jaxmc.many.fits import Fits
from jaxmc.many.folder import Folder, groups_at
from jaxmc.many.group import Group
from jaxmc.many.policy import Attempt, next_attempt
from jaxmc.many.result import ManyResult
from jaxmc.model.data import overflows
from jaxmc.noise import Noise
from jaxmc.run import continuing
from jaxmc.run.config import Request, on_devices
from jaxmc.run.progress import open_bar
from jaxmc.run.session import keep_work
from jaxmc.storage.buffers import require_memory
from jaxmc.storage.identity import hash_tree

# Compiling for tiles takes about as long as this many calls of `sample` on a compiled model.
_FEWEST_IN_TILES = 24
# From this much work in one evaluation on, a fit gains more from the rewrites that only `sample`
# can make, since they read its data.
_MOST_WORK_IN_TILES = 2e5
# A block gives each core this many tiles, so that its further attempts mostly fill theirs.
_TILES_PER_CORE, _TILES_ELSEWHERE = 32, 2


class Driver:
    def __init__(self, fits: Fits, noise: Noise, request: Request) -> None:
        self._fits, self._noise, self._request = fits, noise, request
        self._attempts = Attempts(fits, noise, request)
        self._may_use_float64 = request.is_double is None
        self._is_double = bool(request.is_double) or (
            self._may_use_float64
            and bool(jax.enable_x64.value or overflows(fits.model.target.data))
        )
        self._result = ManyResult(fits.count, fits)
        self._has_sampled = False

    def run(self) -> ManyResult:
        with contextlib.ExitStack() as stack, on_devices(self._request.mesh), one_blas_thread():
            first, block_size = self._plan()
            folder, is_done = None, np.zeros(self._fits.count, bool)
            if (path := self._request.checkpoint) is not None:
                folder = stack.enter_context(Folder(path, self._fits.count, self._identity()))
                for group in groups_at(path):
                    self._take(group._replace(kernel=self._kernel_of(group)))
                    is_done[group.indices] = True
            options = {"total": self._fits.count, "initial": int(is_done.sum()), "unit": " fits"}
            if (bar := open_bar(self._request.progress, **options)) is not None:
                stack.enter_context(bar)
            pending = np.flatnonzero(~is_done)
            try:
                for start in range(0, len(pending), block_size):
                    groups = self._finish(first, block := pending[start : start + block_size])
                    self._require_some_start(groups, is_last=start + block_size >= len(pending))
                    if folder:
                        folder.write(groups)
                    for group in groups:
                        self._take(group)
                    if bar is not None:
                        bar.update(len(block))
            except (KeyboardInterrupt, Exception) as error:
                keep_work(error, (lambda: self._result) if self._has_sampled else None)
                raise
        return self._result

    def _plan(self) -> tuple[Attempt, int]:
        """The first attempt at a fit, and how many fits are finished at a time."""
        tiles, count = self._attempts.tiles(self._is_double), self._fits.count
        if self._request.stores_draws:
            size = tiles.layout.per_draw.bytes() * tiles.settings.num_chains * tiles.num_draws
            mend = 'Store less with keep=fn or keep="moments", or split the data.'
            require_memory(count * size, f"The draws of {count:,} fits", mend)
        is_costly = tiles.setup.work > _MOST_WORK_IN_TILES and backend() == "cpu"
        if self._request.mesh is None and (count < _FEWEST_IN_TILES or is_costly):
            # The steps of a cheap fit take far less time than the rest of a call.
            return Attempt(is_alone=True, is_double=self._is_double, level=int(not is_costly)), 1
        num_tiles = _TILES_PER_CORE * num_cores() if backend() == "cpu" else _TILES_ELSEWHERE
        return Attempt(is_double=self._is_double), num_tiles * tiles.size

    def _identity(self) -> dict[str, np.ndarray]:
        tiles, request = self._attempts.tiles(self._is_double), self._request
        options = (request.num_warmup, request.stores_draws, request.is_double, request.thin)
        with precision(self._is_double):
            hashes = continuing.hashes_of(tiles.model, tiles.setup)
        with precision(True):
            hashes["data"] = hash_tree(self._fits.model.target.data)
        return hashes | {
            "key": np.asarray(self._noise.words),
            "options": hash_tree(str((tiles.settings.num_chains, tiles.num_draws, *options))),
        }

    def _kernel_of(self, group: Group) -> Kernel | None:
        """Only a fit that was run alone has an identity of its own."""
        was_alone = bool(group.saved and group.saved.run.identity)
        return (self._fits if was_alone else self._attempts.tiles(self._is_double)).model.kernel

    def _take(self, group: Group) -> None:
        self._has_sampled |= group.saved is not None
        self._result._add(group)

    def _finish(self, first: Attempt, block: np.ndarray) -> list[Group]:
        """Each fit's attempt with the fewest kinds of problem, and of those its last."""
        is_blurred = self._fits.needs_float64(block) & self._may_use_float64
        pending: dict[Attempt, list[int]] = defaultdict(list)
        for index, flag in zip(block, is_blurred, strict=True):
            pending[first._replace(is_double=first.is_double or bool(flag))].append(index)
        groups: list[Group] = []
        best: dict[int, tuple[float, int]] = {}
        while pending:
            attempt = min(pending)
            for group in self._attempts.make(attempt, np.sort(pending.pop(attempt))):
                for index, problems in zip(group.indices, group.problems, strict=True):
                    faults = len({x.kind for x in problems}) if group.saved else math.inf
                    if index not in best or faults <= best[index][0]:
                        best[index] = faults, len(groups)
                    if further := next_attempt(attempt, problems, self._may_use_float64):
                        pending[further].append(index)
                groups.append(group)
        kept = [
            group.where(np.array([best[index][1] == number for index in group.indices]))
            for number, group in enumerate(groups)
        ]
        kept = [group for group in kept if len(group.indices)]
        return kept if self._request.stores_draws else [group.without_draws() for group in kept]

    def _require_some_start(self, groups: list[Group], is_last: bool) -> None:
        """If every fit so far is refused, the fault is the model's, and is raised."""
        verdicts = [x for group in groups for x in zip(group.indices, group.problems, strict=True)]
        is_refused = all(any(x.kind in FATAL for x in problems) for _, problems in verdicts)
        if self._has_sampled or not is_refused:
            return
        indices = np.array([index for index, _ in verdicts])
        num_complete = (~self._fits.has_missing_values(indices)).sum()
        if is_last or num_complete >= _FEWEST_IN_TILES:
            index, problems = min(verdicts, key=lambda verdict: verdict[0])
            error = IndexError if problems[0].kind == "bad_index" else ValueError
            raise error(f"No fit can be sampled. In data set {index}: {problems[0].message}")
