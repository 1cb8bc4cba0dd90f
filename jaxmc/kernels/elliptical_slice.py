"""Elliptical slice sampling (Murray, Adams and MacKay 2010)."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmc.core.jaxprs import used_leaves
from jaxmc.core.pytrees import PyTree, pytree, select, static
from jaxmc.kernels import blockwise
from jaxmc.kernels.base import Info, Kernel, Spec, State, evaluations
from jaxmc.model.findings import Check
from jaxmc.model.target import Target
from jaxmc.noise import Noise

_MOST_SHRINKS = 40


def elliptical_slice(prior: Callable[..., Any]) -> Kernel:
    """Gradient-free moves for a block with a Gaussian prior, at most 40 evaluations a step.

    `prior(position)` returns that prior, a Normal or MultivariateNormal that may depend on the
    other blocks. `log_density` stays the whole joint, prior included.
    """
    example = "lambda p: jaxmc.dist.MultivariateNormal(mean, covariance)"
    blockwise.require_function("elliptical_slice", prior, example)
    return EllipticalSlice(prior)


@pytree(stored_as="elliptical_slice")
class EllipticalSlice(Kernel):
    prior: Callable[..., Any] = static()

    def _ellipse(
        self, noise: Noise, target: Target, position: PyTree
    ) -> tuple[Callable[[Any], PyTree], Callable[[PyTree], Array]]:
        """The position at each angle of a random ellipse, and the prior's log density."""
        prior = target.call(self.prior, target.whole(position))
        value = blockwise.draw(prior, noise)
        other = blockwise.new_position(value, target, position)
        centre = blockwise.new_position(blockwise.mean(prior, value), target, position)

        def at(angle: Any) -> PyTree:
            cos, sin = jnp.cos(angle), jnp.sin(angle)
            return jax.tree.map(
                lambda x, y, mean: mean + (x - mean) * cos + (y - mean) * sin,
                position,
                other,
                centre,
            )

        def log_prior(block: PyTree) -> Array:
            return blockwise.log_prob(prior, blockwise.in_form_of(value, target, block))

        return at, log_prior

    def move(self, noise: Noise, target: Target, state: State) -> tuple[State, Info]:
        at, log_prior = self._ellipse(noise, target, state.position)
        start_prior, depth = log_prior(state.position), noise.exponential()
        high = 2 * jnp.pi * noise.uniform()

        def shrink(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            index, _, _, low, high, _ = carry
            # The first trial is the bracket's end, which is itself a uniform angle.
            angle = jnp.where(index == 0, high, low + (high - low) * noise.at(index).uniform())
            trial = self.enter(target, at(angle))
            change = trial.log_density - state.log_density
            found = change - (log_prior(trial.position) - start_prior) > -depth
            bracket = jnp.where(angle < 0, angle, low), jnp.where(angle < 0, high, angle)
            return index + 1, found, select(found, trial, state), *bracket, jnp.isnan(change)

        start = (jnp.int32(0), jnp.bool_(False), state, high - 2 * jnp.pi, high, jnp.bool_(False))
        trials, found, state, _, _, is_nan = lax.while_loop(
            lambda carry: ~carry[1] & (carry[0] < _MOST_SHRINKS), shrink, start
        )
        return state, Info({"acceptance": found, "nan_proposal": is_nan} | evaluations(trials))

    def spec(self, target: Target, position: PyTree, num_chains: int | None) -> Spec:
        def user_code(noise: Noise) -> Array:
            at, log_prior = self._ellipse(noise, target, position)
            return log_prior(at(1.0))

        check = partial(self._check, target, position)
        return Spec(num_warmup=1000, checks=(check,), user_code=(user_code,))

    def _check(self, target: Target, position: PyTree, noise: Noise, _: Array) -> Check:
        def prior_draw(block: PyTree) -> Any:
            return blockwise.draw(target.call(self.prior, target.whole(block)), noise)

        if any(used_leaves(prior_draw, position)):
            raise ValueError(
                f"The prior for {target.label} reads the block's own value, so elliptical_slice "
                "would be wrong. Build it from the data and the other blocks alone."
            )
        # Only a Gaussian gives every pair of points a quarter turn apart the same total density.
        start = blockwise.new_position(prior_draw(position), target, position)
        at, log_prior = self._ellipse(noise.fork("turn"), target, start)
        terms = jax.vmap(lambda turn: log_prior(at(turn * jnp.pi / 4)))(jnp.arange(4.0))
        mismatch = jnp.abs(terms[0] + terms[2] - terms[1] - terms[3])
        mismatch = jnp.nan_to_num(mismatch, nan=jnp.inf, posinf=jnp.inf)
        message = (
            f"The prior for {target.label} is not a valid Gaussian (off by {{size:.3g}} in log "
            "density). Use Normal or MultivariateNormal with a positive definite covariance."
        )
        return Check(mismatch / (0.05 + 1e-3 * jnp.nan_to_num(abs(terms[0]))), mismatch, message)
