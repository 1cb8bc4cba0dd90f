"""Look at a run in float64: check the user's code, and measure float32's rounding."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxmc.checks import rounding
from jaxmc.core.cache import compile_soon, precision
from jaxmc.core.pytrees import PyTree, on_host, take
from jaxmc.kernels.base import Check
from jaxmc.model.coordinates import Chart
from jaxmc.model.data import cast
from jaxmc.run import loops
from jaxmc.run.analysis import Analysis
from jaxmc.state.run import Job, Model, Settings

_CHECKED_CHAINS = 128


@contextlib.contextmanager
def _isolated() -> Iterator[None]:
    """Free dead traces before and after, or JAX would reuse their constants in the wrong type."""
    gc.collect()
    try:
        yield
    finally:
        gc.collect()


class Inspector:
    def __init__(self, model: Model, analysis: Analysis, settings: Settings, job: Job) -> None:
        self.model, self.analysis, self.job = model, analysis, job
        chains = settings.num_chains
        checked = chains if settings.team > 1 else min(chains, _CHECKED_CHAINS)
        self._checked = np.arange(checked, dtype=np.uint32)
        probed = min(rounding.NUM_PROBED, chains)
        self._probed = np.arange(probed) * chains // probed
        self._is_probed = settings.dtype == "float32" and job.target.function is not None

    def compile_ahead(self) -> None:
        _ = self._check, self._probe, self._exact

    def _compile(self, fn: Callable[..., Any], *args: Any, **options: Any) -> Future[Any]:
        return compile_soon(
            fn, args, self.analysis.digest, is_brief=fn is not loops.check, **options
        )

    def _compile_in_float64(self, fn: Callable[..., Any], args: Callable[[], Any]) -> Any:
        """None if the model cannot be traced in float64, as when it fixes float32 somewhere."""
        tracing = _isolated if self.analysis.closes_over_arrays else contextlib.nullcontext
        with precision(True), contextlib.suppress(TypeError, ValueError):
            return self._compile(fn, *args(), tracing=tracing)
        return None

    def _inputs(self) -> tuple[Any, ...]:
        return self.analysis.inputs(self.model, self.job.noise)[:2]

    def _blank(self, count: int) -> PyTree:
        return jax.tree.map(lambda x: np.zeros((*x.shape, count), x.dtype), self.analysis.position)

    def _check_args(self, positions: PyTree) -> tuple[Any, ...]:
        return *self._inputs(), cast(positions), self._checked

    @cached_property
    def _check(self) -> Future[Any] | None:
        if not self.analysis.has_checks:
            return None
        blank = self._blank(len(self._checked))
        return self._compile_in_float64(loops.check, lambda: self._check_args(blank))

    def check(self, positions: PyTree) -> tuple[Check, ...]:
        if not self.analysis.has_checks:
            return ()
        positions = take(positions, (..., slice(len(self._checked))))
        with precision(self._check is not None or jax.enable_x64.value):
            args = self._check_args(positions)
            return on_host((self._check or self._compile(loops.check, *args)).result()(*args))

    @cached_property
    def _probe(self) -> Future[Any] | None:
        blank = self._blank(len(self._probed))
        return self._compile(rounding.probe_points, self.job, blank) if self._is_probed else None

    @cached_property
    def _exact(self) -> Future[Any] | None:
        if not self._is_probed:
            return None
        count = len(self._probed) * len(rounding.REACHES)
        dimension = Chart(self.job.target, self.analysis.position, self.job.discrete).dimension
        blanks = (self._blank(count), np.zeros((dimension, count)))
        return self._compile_in_float64(
            rounding.evaluate, lambda: (self._inputs()[0], *cast(blanks))
        )

    def rounding_noise(self, positions: PyTree) -> float:
        """How far float32 distorts the log density around these positions."""
        if self._probe is None:
            return 0.0
        probed = take(positions, (..., self._probed))
        positions, points, values = on_host(self._probe.result()(self.job, probed))
        if self._exact is None:
            return rounding.least_noise(values[: len(self._probed)], np.float32)
        with precision(True):
            args = (self._inputs()[0], cast(positions), rounding.between_floats(points))
            return rounding.noise_between(values, np.asarray(self._exact.result()(*args)))
