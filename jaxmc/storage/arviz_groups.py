"""Fill the groups of ArviZ's schema from a run, its model, and what the caller adds."""

import sys
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol

import jax
import numpy as np

from jaxmc.core.pytrees import PyTree, instances
from jaxmc.core.variables import quoted
from jaxmc.kernels.hamiltonian.hmc import Hmc
from jaxmc.model.findings import Problem
from jaxmc.model.source import Annotations
from jaxmc.state.run import Run
from jaxmc.storage.arviz_export import to_arviz
from jaxmc.storage.observations import Posterior, require_observed

_LEFT_OUT = (
    "The log likelihood leaves out {}, since a factor or a Potential may be part of the prior. If "
    "it holds observations, such as censored ones, LOO will be wrong: write them as an observed "
    "site, or give log_likelihood= a function of the position."
)
_POINTWISE = ("log_likelihood", "log_prior")


class Selection(Protocol):
    """Which chains, draws and variables are exported."""

    def of(self, tree: PyTree, is_thinned: bool = True) -> PyTree: ...

    def named(self, draws: PyTree) -> PyTree: ...


def arviz_data(
    posterior: Posterior,
    run: Run,
    problems: Sequence[Problem],
    selection: Selection,
    is_widened: bool = False,
    coords: Any = None,
    dims: Any = None,
    **given: Any,
) -> Any:
    """`given` has groups as `Result.to_arviz` takes them. PyMC needs draws that are widened."""
    if posterior.stored is None:
        raise ValueError('ArviZ needs draws, but this run had keep="moments". Sample without it.')
    posterior = replace(posterior, stored=selection.of(posterior.stored))
    (draws, stats), labels = posterior.stored, posterior.labels()
    groups = {"posterior": selection.named(draws), "sample_stats": stats | _step_size(run, draws)}
    groups |= {"observed_data": labels.observed, "constant_data": dict(labels.constants)}
    if wanted := [name for name in _POINTWISE if given.get(name) is True]:
        groups["sample_stats"]["lp"], found = _from_model(posterior, labels, wanted)
        groups |= found
    for name, value in given.items():
        if callable(value):
            groups[name] = posterior.map(value)
        elif not (value is None or isinstance(value, bool)):
            groups[name] = value if name.endswith("_data") else selection.of(value)
    if run.trace is not None:
        early_draws, groups["warmup_sample_stats"] = selection.of(run.trace, is_thinned=False)
        groups["warmup_posterior"] = selection.named(early_draws)
    if is_widened:
        groups["posterior"] = jax.tree.map(_widened, groups["posterior"])
    library = {
        "inference_library": "jaxmc",
        "inference_library_version": sys.modules["jaxmc"].__version__,
    }
    # Text and numbers are all that every file format keeps.
    verdict = {"jaxmc_ok": int(not problems), "jaxmc_problems": "\n".join(map(str, problems))}
    attrs = {name: library | (verdict if name == "posterior" else {}) for name in groups}
    return to_arviz(groups, coords, dims, labels, attrs)


def _step_size(run: Run, draws: PyTree) -> dict[str, np.ndarray]:
    """That of the only Hamiltonian kernel, at the target's own temperature."""
    found = instances(run.kernel, Hmc)
    if len(found) != 1 or found[0].step_size is None:
        return {}
    return {
        "step_size": np.full(jax.tree.leaves(draws)[0].shape[:2], np.ravel(found[0].step_size)[-1])
    }


def _from_model(
    posterior: Posterior, labels: Annotations, wanted: list[str]
) -> tuple[PyTree, dict[str, PyTree]]:
    """The joint log density of each draw, and those of the pointwise groups that are wanted."""
    source = posterior.source(f"{wanted[0]}=True")

    def densities(draw: PyTree, data: PyTree = None) -> tuple[Any, dict[str, PyTree]]:
        joint, *parts = source.log_densities(draw, data)
        return joint, {x: part for x, part in zip(_POINTWISE, parts, strict=True) if x in wanted}

    joint, found = posterior.map(densities)
    if "log_likelihood" in found:
        pointwise = require_observed(found["log_likelihood"], "log_likelihood")
        pointwise |= {x: np.asarray(pointwise[x])[:, :, mask] for x, mask in labels.masks.items()}
        if labels.factors:
            warnings.warn(_LEFT_OUT.format(quoted(labels.factors)), stacklevel=5)
    return joint, found


def _widened(leaf: Any) -> np.ndarray:
    return np.asarray(leaf, {"f": np.float64, "i": np.int64}.get(leaf.dtype.kind))
