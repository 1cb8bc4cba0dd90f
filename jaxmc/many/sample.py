"""The entry point `sample_many`."""

import os
import warnings
from collections.abc import Callable
from typing import Any

from jax import Array

from jaxmc.core.arguments import optional_count, require_count
from jaxmc.core.pytrees import PyTree
from jaxmc.core.staging import is_tracing
from jaxmc.many.driver import Driver
from jaxmc.many.fits import Fits, stacked
from jaxmc.many.result import ManyResult
from jaxmc.model.findings import SamplingWarning
from jaxmc.run import config
from jaxmc.run.config import Request


def sample_many(
    key: Array,
    log_density: Callable[..., Any] | None,
    init: Any,
    data: PyTree = None,
    *,
    kernel: Any = None,
    constraints: Any = None,
    num_chains: int | None = None,
    num_warmup: int | None = None,
    num_draws: int | None = None,
    thin: int = 1,
    dtype: Any = None,
    progress: bool | None = None,
    keep: Callable[..., PyTree] | str | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    devices: Any = None,
) -> ManyResult:
    """Fit one model to each of many data sets, and check each fit as `sample` does.

    A fit that has a problem is tried again with more steps, in float64 or in other modes, and the
    others do not wait for it. One warning covers all that are still not `ok`. Arguments that are
    not listed are as for `sample`.

    Args:
        init: One position for all fits, or a function of a key and a fit's data.
        data: Arrays whose first axis runs over the fits, or a list of data sets of one shape.
            Single numbers are shared. For a NumPyro or PyMC model that was read with one data
            set, a dict of the arguments or `pm.Data` that differ between fits.
        kernel: By default as for `sample`. Up to 8 dimensions, it also leaps between peaks.
        num_chains: Of each fit. By default 16.
        num_draws: Kept draws per chain. By default 100. Further steps are thinned to as many.
        thin: Steps per kept draw, in a fit's first attempt.
        checkpoint: A folder that finished fits are written to. The same call continues from it.
        devices: A list of devices, a count or "all", to share the fits among.
    """
    if is_tracing():
        raise TypeError(
            "sample_many decides on the host which fits need more, so it cannot run under jit, "
            "vmap or grad. There, use jax.vmap of jaxmc.sample, or jaxmc.persistent."
        )
    if data is None:
        raise TypeError(
            "sample_many needs data=, with one entry for each fit along its first axis."
        )
    model = config.read_model(log_density, init, kernel, stacked(data), constraints, keep)
    request = Request(
        num_chains=config.read_chains(model, num_chains),
        num_warmup=optional_count("num_warmup", num_warmup, 0),
        num_draws=optional_count("num_draws", num_draws, 1),
        thin=require_count("thin", thin, 1),
        stores_draws=not isinstance(keep, str),
        is_double=config.read_dtype(dtype),
        mesh=config.read_devices(devices),
        progress=progress,
        checkpoint=checkpoint,
    )
    fits = Fits.of(model.with_repairs(request))
    result = Driver(fits, config.read_key(key), request).run()
    if not result.ok.all():
        warnings.warn(SamplingWarning(result._overview()), stacklevel=2)
    return result
