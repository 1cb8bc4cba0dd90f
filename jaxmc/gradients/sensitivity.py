"""Prior sensitivity from a finished run."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.core.pytrees import PyTree, leaf_names, precision
from jaxmc.core.variables import quoted, require_known, variables, with_variables
from jaxmc.gradients.estimate import Estimate
from jaxmc.gradients.expectation import integrand_for, means_by_chain, require_density
from jaxmc.model.data import clean_data
from jaxmc.model.target import Target
from jaxmc.run.result import Result
from jaxmc.storage.identity import densities_agree, witness


def sensitivity(
    result: Result,
    wrt: str | Sequence[str] | None = None,
    fn: Callable[..., PyTree] | None = None,
    *,
    log_density: Callable[..., Any] | None = None,
    data: PyTree = None,
) -> Estimate:
    """How each posterior mean changes with entries of the data, from the draws already taken.

    With `wrt=["shape"]`, `.value["rate"]["shape"]` is d E[rate] / d shape, and `.error` its error.

    Args:
        wrt: The names of entries of `data`, such as a prior's parameters. None means all of it.
        fn: The function whose mean is meant; by default the position.
        log_density: Needed, with `data`, only for a result that no longer holds its model. Both
            must be those that were sampled.
    """
    target = _sampled_target(result, log_density, data)
    names = [wrt] if isinstance(wrt, str) else wrt
    require_known(names or (), variables(target.data), "wrt")
    chosen = (
        target.data if names is None else {name: variables(target.data)[name] for name in names}
    )

    def by_chain(chosen: PyTree) -> PyTree:
        changed = chosen if names is None else with_variables(target.data, chosen)
        return means_by_chain(fn or (lambda x: x), target.replace(data=changed), result)

    with precision(result.settings.dtype == "float64"):
        try:
            derivatives = jax.jacfwd(by_chain)(
                jax.tree.map(lambda x: jnp.asarray(x, float), chosen)
            )
        except (TypeError, IndexError) as error:
            pairs = zip(leaf_names(chosen), jax.tree.leaves(chosen), strict=True)
            if whole := [name for name, leaf in pairs if np.asarray(leaf).dtype.kind in "iub"]:
                raise TypeError(
                    f"{error}\nAn index or a size has no derivative, and {quoted(whole)} may be "
                    "one. Name only the entries to differentiate in wrt=."
                ) from error
            raise
    return Estimate(jax.tree.map(np.asarray, derivatives), result)


def _sampled_target(result: Result, log_density: Any, data: PyTree) -> Target:
    model = result.model
    if np.ndim(result.run.iteration):
        raise ValueError("sensitivity takes one data set's run. Pass result[index] and its data.")
    if result.draws is None or (model and model.keep):
        raise ValueError("sensitivity needs the draws of every variable. Sample without keep=.")
    if model is None and log_density is None:
        raise ValueError(
            "A result that was loaded, or returned from jit or vmap, does not hold its model. "
            "Pass the log_density= and data= that were sampled."
        )
    own = model.target if model else Target(None)
    target = own.replace(
        function=log_density or own.function, data=own.data if data is None else clean_data(data)
    )
    require_density(target.function)
    if target.data is None:
        raise ValueError("sensitivity differentiates with respect to data=, but there is none.")
    positions, known = witness(result.run)
    if known is not None and (log_density is not None or data is not None):
        with precision(result.settings.dtype == "float64"):
            integrand, inputs, _ = integrand_for(lambda x: x, target, result)
            found = jax.vmap(lambda x: integrand.values(inputs, x)[1], -1)(positions)
        if not densities_agree(found, known):
            raise ValueError(
                "These draws came from a different log_density or data. Pass those that were "
                "sampled, or sample again."
            )
    return target
