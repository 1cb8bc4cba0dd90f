"""The derivative of `smc`'s log evidence, by Fisher's identity at its particles."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmc.core.jaxprs import open_closure
from jaxmc.core.pytrees import PyTree, is_float, precision, shapes_of, take
from jaxmc.gradients.covariance import log_normaliser_changes
from jaxmc.gradients.expectation import refuse_bounds
from jaxmc.gradients.integrand import Integrand
from jaxmc.model.data import cast
from jaxmc.model.target import Target
from jaxmc.run.result import Result
from jaxmc.sequential.bayes import Bayes
from jaxmc.sequential.driver import Driver, Start


def with_evidence_derivative(driver: Driver, start: Start | None) -> Result:
    """The driver's result inside the caller's trace. No derivative flows through the sampling."""
    bayes = driver.bayes
    refuse_bounds(bayes.model.target.constraints)
    opened, closed_over = open_closure(partial(driver.finish, start))
    result = opened(lax.stop_gradient(closed_over))
    annealed = result.run.kernel
    with precision(result.settings.dtype == "float64"):
        changes = _changes(
            bayes, result.draws if annealed.positions is None else annealed.positions
        )
    annealed = replace(annealed, log_evidences=annealed.log_evidences + changes.mean())
    # The particles do move with the inputs, so a derivative of zero for them would be wrong.
    spoil = partial(_with_undefined_derivative, changes.mean())
    draws, mean, std = jax.tree.map(spoil, (result.draws, result.mean, result.std))
    result = replace(
        result, draws=draws, mean=mean, std=std, run=replace(result.run, kernel=annealed)
    )
    vars(result).update(_model=bayes.model, _call=(bayes, driver.options))
    return result


def _changes(bayes: Bayes, positions: PyTree) -> Array:
    parts = [jax.tree.map(jnp.asarray, cast(x)) for x in (bayes.log_prior, *bayes.batches)]
    joint = Target(lambda position: sum(part.unchecked(position) for part in parts))
    example = shapes_of(take(positions, (0, 0)))
    # With every leaf held, the integrand traces no gradient in the position.
    held = (True,) * len(jax.tree.leaves(example))
    integrand, inputs, _ = Integrand.of(lambda _: 0.0, joint, example, held)
    return log_normaliser_changes(integrand, [*map(jnp.asarray, inputs)], positions)


def _with_undefined_derivative(source: Array, value: Any) -> Any:
    return _tied(source, value) if is_float(value) else value


@jax.custom_jvp
def _tied(source: Array, value: Array) -> Array:
    return value


_tied.defjvps(lambda change, out, source, value: jnp.full_like(out, jnp.nan) * change, None)
