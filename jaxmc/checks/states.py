"""What the chains' states show with no further evaluation. Arrays end in the chain axis."""

from collections.abc import Iterator

import numpy as np

from jaxmc.core.pytrees import AnyArray, instances, leaf_names, namespace
from jaxmc.core.variables import listed
from jaxmc.kernels.base import ChainState
from jaxmc.model.coordinates import Point
from jaxmc.model.findings import Check

# A few chains may not have moved since a start at which no gradient was taken.
_MOST_NAN = 0.9


def invalid_density(is_invalid: AnyArray) -> Check:
    message = (
        "log_density is not finite at the start of some chain, or is +inf somewhere. Look for "
        "missing values in the data and for limits that constraints= should declare. Outside jit "
        "and vmap the same call raises an error with the details."
    )
    return Check(2.0 * is_invalid, 2.0 * is_invalid, message, "invalid_density")


def gradient_checks(states: ChainState) -> Iterator[Check]:
    """A gradient that is NaN everywhere leaves a gradient kernel walking at random."""
    for point in instances(states, Point):
        if point.gradient is not None and point.gradient.size:
            xp = namespace(point)
            is_nan = xp.isnan(point.gradient) & xp.isfinite(point.log_density)[..., None, :]
            count = (is_nan.mean(-1) > _MOST_NAN).sum(dtype=np.float32)
            message = (
                f"The gradient of log_density is NaN all over, in {{size:.0f}} coordinates of "
                f"{listed(leaf_names(point.position), 4)}, although its value is finite. "
                "jnp.where hides a NaN from the value but not from the gradient: replace missing "
                "data and invalid arguments before they enter the arithmetic, as in "
                "jnp.where(is_seen, y, 0), and mask the result afterwards."
            )
            yield Check(2 * count, count, message, "nan_gradient")
