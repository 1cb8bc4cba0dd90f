"""The entry points: `sample`, `resume` and `load`."""

import os
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from jax import Array

from jaxmc.core.arguments import optional_count, require_count
from jaxmc.core.pytrees import PyTree, on_host, take
from jaxmc.core.staging import is_tracing
from jaxmc.model.findings import SamplingWarning
from jaxmc.model.starts import Drawn
from jaxmc.run import config
from jaxmc.run.config import Model, Request
from jaxmc.run.continuing import Earlier
from jaxmc.run.inline import sample_inline
from jaxmc.run.result import Result
from jaxmc.run.session import Session


def sample(
    key: Array,
    log_density: Callable[..., Any] | None,
    init: Any,
    *,
    kernel: Any = None,
    data: PyTree = None,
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
    target_ess: float | None = None,
    max_seconds: float | None = None,
    reparameterize: bool = True,
    save_warmup: bool = False,
    rewrite: bool = True,
) -> Result:
    """Draw from a density with many Markov chains at once, and check the outcome.

    It also works under `jax.jit` and `jax.vmap`. There it takes a fixed number of draws in one
    precision, and what it would have raised or warned about is in `result.problems`.

    Args:
        key: One JAX key. The same call with the same key gives the same draws.
        log_density: A function of the position, unnormalised and on the natural scale. None if
            every block of the kernel is a conditional.
        init: One position to scatter the chains around, `per_chain(positions)`, or a function
            from a key to a position. A position is a number, an array, a dict or any pytree.
        kernel: By default `hmc()`, with a Gibbs block for each `integers` variable.
        data: Passed last to every function that you supply. Any pytree of arrays, lists and
            pandas objects. New data of the same shape compiles nothing, unless its rows are merged
            into another number.
        constraints: A dict by variable name, or one constraint for an unnamed position.
        num_chains: By default 128, or from 32 down to 8 for a costly density, and up to 2,048 on
            a GPU. For `ensemble`, 256 or more.
        num_warmup: Steps before the first draw. The default suits the kernel, and grows to at
            most 15 times its first length while the chains have not settled.
        num_draws: Kept draws per chain. The default goes on while more steps can mend a
            problem, and to 12,000 effective draws, or about 1,300 for a costly density.
        thin: Steps per kept draw.
        dtype: float32 or float64. None uses JAX's default, and float64 if that is too coarse.
        progress: Whether to show a bar. None shows one in a terminal or a notebook.
        keep: A function of the position whose value is stored instead, or "moments" for no draws.
        checkpoint: A folder that the run streams to. The same call continues from it.
        devices: A list of devices, a count or "all", to share the chains among.
        target_ess: Sample until every variable has this many effective draws, up to `num_draws`.
        max_seconds: Take no longer than about this, compiling included. Warm-up is cut short if
            need be, to leave time for draws.
        reparameterize: Whether to undo a hierarchy's funnels and whiten Gaussian blocks.
        save_warmup: Whether to keep `result.warmup_draws` and `result.warmup_stats`.
        rewrite: False samples the density exactly as it is written, with no rows merged, funnels
            undone or labels summed out. `result.rewrites` says what was done otherwise.
    """
    model = config.read_model(log_density, init, kernel, data, constraints, keep)
    request = Request(
        num_chains=config.read_chains(model, num_chains),
        num_warmup=optional_count("num_warmup", num_warmup, 0),
        num_draws=optional_count("num_draws", num_draws, 1),
        thin=require_count("thin", thin, 1),
        stores_draws=not isinstance(keep, str),
        is_double=config.read_dtype(dtype),
        target_ess=target_ess,
        max_seconds=max_seconds,
        mesh=config.read_devices(devices),
        progress=progress,
        checkpoint=checkpoint,
        save_warmup=bool(save_warmup),
    )
    model = model.with_repairs(request, bool(reparameterize), bool(rewrite))
    noise = config.read_key(key)
    if is_tracing():
        return sample_inline(model, noise, request)
    return warned(Session(model, noise, request).run())


def warned(result: Result) -> Result:
    """The result, once each problem has been issued as a warning to the caller's caller."""
    for problem in result.problems:
        warnings.warn(SamplingWarning(problem), stacklevel=3)
    return result


def resume(
    result: Result,
    log_density: Callable[..., Any] | None = None,
    init: Any = None,
    *,
    num_draws: int | None = None,
    kernel: Any = None,
    data: PyTree = None,
    constraints: Any = None,
    keep: Callable[..., PyTree] | None = None,
    progress: bool | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    devices: Any = None,
    target_ess: float | None = None,
    max_seconds: float | None = None,
) -> Result:
    """Continue a run. The new result holds old and new draws, and equals one long run.

    A result that was loaded, or came out of `jit`, no longer has its model: pass `log_density`,
    `data`, `constraints` and `keep` again, `kernel` if it holds functions of yours, and `init` if
    the position is a class of yours. A model that differs is refused. Other arguments are as for
    `sample`.

    Args:
        num_draws: How many more draws each chain takes. By default, the rest of an interrupted run.
    """
    if not isinstance(result, Result):
        raise TypeError(
            f"resume takes a Result, not {result!r}. Open a stored one with jaxmc.load."
        )
    result.require_values()
    if (finished := result._finished(progress)) is not None:
        return warned(finished)
    run, settings = on_host(result.run), result.settings
    goes_further = not (num_draws is None and target_ess is None and max_seconds is None)
    if not (goes_further or run.intent):
        num_draws, goes_further = int(run.goal - result.num_draws), True
        if num_draws <= 0:
            raise ValueError("This run is complete. Say how far to go on, as in num_draws=1000.")
    given = (log_density, init, kernel, data, constraints, keep)
    model = result.model
    if model is None or any(part is not None for part in given):
        model = _model_for(result, *given)
    request = Request(
        num_chains=settings.num_chains,
        num_warmup=settings.num_warmup,
        num_draws=optional_count("num_draws", num_draws, 1),
        thin=settings.thin,
        stores_draws=settings.stores_draws,
        is_double=settings.dtype == "float64",
        target_ess=target_ess,
        max_seconds=max_seconds,
        mesh=config.read_devices(devices),
        progress=progress,
        checkpoint=checkpoint,
        save_warmup=run.trace is not None,
    )
    if run.intent:
        lengths = {"num_draws": request.num_draws, "target_ess": target_ess} if goes_further else {}
        request = replace(request, **run.intent.value["options"] | lengths)
    request.require_countable(int(run.iteration))
    earlier = Earlier(
        run, settings, result.layout, result.stored, "This run", has_own_kernel=kernel is None
    )
    done = int(run.moments.count) if goes_further else None
    return warned(Session(model, run.noise, request, done).run(earlier))


def _model_for(result: Result, *given: Any) -> Model:
    """The model from what the caller gave, completed by what the result still knows."""
    known: tuple[Any, ...]
    if old := result.model:
        target = old.target
        known = (target.function, old.start, old.kernel, target.data, target.constraints, old.keep)
    else:
        run = on_host(result.run)
        start, kernel = take(run.states.position, (..., 0)), run.kernel
        if run.intent:
            # It may yet start over, and then does so as its first call would have.
            first = run.intent.value
            start = start if isinstance(first["start"], Drawn) else first["start"]
            kernel = first["kernel"]
        known = (None, start, kernel, None, None, None)
    log_density, *rest = (b if a is None else a for a, b in zip(given, known, strict=True))
    had_density = result.layout.has_density or "witness" in result.run.identity
    if log_density is None and had_density:
        raise ValueError(
            "This result does not hold its model. Pass it again, as in "
            "jaxmc.resume(result, log_density, data=data, constraints=constraints, num_draws=1000)."
        )
    return config.read_model(log_density, *rest)
