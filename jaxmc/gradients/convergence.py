"""Whether a climb of the evidence has reached the top."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmc.core.pytrees import PyTree, leaf_names, on_host, precision
from jaxmc.gradients.estimate import Estimate
from jaxmc.gradients.expectation import means_by_chain
from jaxmc.model.findings import Problem
from jaxmc.model.target import Target
from jaxmc.run.result import Result

# The log evidence that may be left to gain: that of a fifth of a standard error in the parameters.
_MOST_GAIN = 0.02
_NUM_ERRORS = 4


def judge_climb(
    posterior: Result,
    fitted: PyTree,
    history: PyTree,
    as_data: Callable[[PyTree], PyTree],
    is_normalised: bool,
) -> tuple[Problem, ...]:
    """The slope of the evidence can be read from `posterior` only if the prior `is_normalised`."""
    model, unfinished = posterior.model, _still_moving(history)
    if model is None or model.keep or posterior.draws is None:
        return unfinished

    def target_at(params: PyTree) -> Target:
        return model.target.replace(data=as_data(params))

    with precision(posterior.settings.dtype == "float64"):
        # Fisher's identity fails at a moving edge too, and any derivative looks for one.
        jax.vjp(lambda params: means_by_chain(lambda _: 0.0, target_at(params), posterior), fitted)
        if unfinished or not is_normalised:
            return unfinished
        return _still_rising(posterior, fitted, history, target_at)


def _still_moving(history: PyTree) -> tuple[Problem, ...]:
    def goes_straight(leaf: np.ndarray) -> bool:
        """Near an optimum noise turns a parameter back; far from one it goes straight."""
        late = leaf[-len(leaf) // 4 :]
        net, travelled = abs(late[-1] - late[0]), abs(np.diff(late, axis=0)).sum(0)
        return bool(((net > 0.8 * travelled) & (net > 0.01 * abs(late[-1] - leaf[0]))).any())

    pairs = zip(leaf_names(history), jax.tree.leaves(history), strict=True)
    names = ", ".join(name for name, leaf in pairs if goes_straight(leaf))
    message = f"{names} had not stopped moving. Raise num_steps or the optimiser's learning rate."
    return (Problem("not_converged", message),) if names else ()


def _still_rising(
    posterior: Result, fitted: PyTree, history: PyTree, target_at: Callable[[PyTree], Target]
) -> tuple[Problem, ...]:
    """Noise can hide a slow climb from the history, but not from the final run's many draws."""
    heading = jax.tree.map(lambda x, past: x - past[: len(past) // 2].mean(0), fitted, history)

    def ahead(distance: Array) -> Target:
        return target_at(jax.tree.map(lambda x, step: x + distance * step, fitted, heading))

    def slopes(distance: Array) -> Array:
        def slope(position: PyTree) -> Array:
            return jax.grad(lambda d: ahead(d).unchecked(position))(distance)

        return means_by_chain(slope, ahead(distance), posterior)

    # A kink in the density is harmless here. Under jit it only makes the curvature NaN.
    both = jax.jit(lambda distance: jax.jvp(slopes, (distance,), (jnp.ones(()),)))
    slope, curvature = map(Estimate, on_host(both(jnp.zeros(()))))
    least_slope = abs(slope.value) - _NUM_ERRORS * slope.error
    most_curvature = abs(curvature.value) + _NUM_ERRORS * curvature.error
    # The top of a parabola is slope² / (2 curvature) higher.
    if not (least_slope > 0 and least_slope**2 > 2 * most_curvature * _MOST_GAIN):
        return ()
    message = (
        "The evidence is still rising at the fitted parameters. Raise num_steps or num_chains, or "
        "write the variables that they govern non-centred."
    )
    return (Problem("not_converged", message),)
