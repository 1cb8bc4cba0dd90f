"""Notice an edge or a jump that moves with the inputs, which a derivative would miss.

The score identity sees only smooth changes at a fixed draw. So each draw is evaluated at a few
inputs on either side of the given ones. An edge shows as a draw that leaves the support. A jump
shows as a large third difference that does not fade on ever finer grids.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmc.core.pytrees import PyTree, take
from jaxmc.gradients.integrand import Inputs, Integrand, over_draws, subset, with_inputs

MOVING_EDGE = (
    "The support of log_density, or a jump in fn or log_density, moves with a value that is being "
    "differentiated, and the derivative would miss that. Sample a variable whose limits are "
    "fixed, such as x / bound, or smooth the jump."
)

# Inputs are nudged by this share of their size to see whether an edge moves with them.
_NUDGE = 0.02
# Smaller steps may be rounding: in the log density, in a value's sd, and in the size of either.
_LEAST_LOG_STEP, _LEAST_STEP_IN_SD, _LEAST_RELATIVE_STEP = 0.1, 0.02, 2e-5
_NUM_CELLS, _NUM_ZOOMS, _NUM_COMPARED = 8, 4, 64
_LEAST_CONTRAST = 20


@partial(jax.jit, static_argnums=(0, 1))
def has_moving_edge(
    integrand: Integrand, moving: tuple[int, ...], inputs: Inputs, draws: PyTree
) -> Array:
    """Whether nudging the inputs drops some draws from the support, or makes some of them jump."""
    signs = [np.random.default_rng(i).choice([-1, 1], np.shape(inputs[i])) for i in moving]
    steps = [_NUDGE * sign * (abs(inputs[i]) + 0.1) for i, sign in zip(moving, signs, strict=True)]

    def outputs(amount: Array, x: PyTree) -> Array:
        """The values, and last the log density."""
        pairs = zip(moving, steps, strict=True)
        nudged = [(inputs[i] + amount * step).astype(inputs[i].dtype) for i, step in pairs]
        return jnp.append(*integrand.values(with_inputs(inputs, moving, nudged), x))

    draws = subset(draws)
    table = lax.map(lambda a: over_draws(partial(outputs, a), draws), jnp.linspace(-1, 1, 4))
    table = table.reshape(4, -1, table.shape[-1])
    dropped = table[..., -1] == -jnp.inf
    # A nudge that makes an input itself invalid affects every draw alike, and is no edge.
    drops_some = (dropped.any(1) & ~dropped.all(1)).any()

    least = (_LEAST_STEP_IN_SD * table[1].std(0)).at[-1].set(_LEAST_LOG_STEP)
    roughness = _roughness(table, least)[0]
    suspect, column = jnp.unravel_index(roughness.argmax(), roughness.shape)
    others = np.linspace(0, len(roughness) - 1, _NUM_COMPARED - 1).astype(int)
    step, chain = jnp.divmod(jnp.append(suspect, others), len(jax.tree.leaves(draws)[0]))
    compared = take(draws, (chain, step))

    def at(amount: Array) -> Array:
        return jax.vmap(partial(outputs, amount))(compared)[:, column]

    jumps = lax.cond(roughness.max() > 1, lambda: _stays_rough(at, least[column]), lambda: False)
    return drops_some | jumps


def _roughness(table: Array, least: Array) -> Array:
    """Third differences along the first axis, in units of the smallest step that counts."""
    unit = least + _LEAST_RELATIVE_STEP * abs(table).max(0)
    return jnp.nan_to_num(abs(jnp.diff(table, 3, 0)) / unit, posinf=0)


def _stays_rough(at: Callable[[Array], Array], least: Array) -> Array:
    """Zoom in on where the first draw is roughest. A bend or a kink fades, but a jump does not."""

    def zoom(interval: tuple[Array, Array], _: None) -> tuple[Any, Array]:
        start, width = interval[0], interval[1] / _NUM_CELLS
        roughness = _roughness(lax.map(at, start + width * jnp.arange(-1, _NUM_CELLS + 2)), least)
        return (start + width * roughness[:, 0].argmax(), width), roughness

    last = lax.scan(zoom, (jnp.array(-1.0), jnp.array(2.0)), length=_NUM_ZOOMS)[1][-1]
    # Rounding shows in the other draws just as much. A jump that ignores the position shows in
    # most of them, though it may be far larger in one.
    is_shared = jnp.median(last.max(0)) > 1
    return ~is_shared & (last[:, 0].max() > jnp.maximum(1, _LEAST_CONTRAST * last.mean()))
