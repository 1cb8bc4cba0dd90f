"""Metropolis-Hastings with any proposal distribution."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from jaxmc.core.pytrees import PyTree, pytree, static
from jaxmc.kernels import blockwise
from jaxmc.kernels.base import Info, Kernel, Spec, State, evaluations
from jaxmc.kernels.metropolis import accept_or_reject
from jaxmc.model.target import Target
from jaxmc.noise import Noise


def metropolis_hastings(proposal: Callable[..., Any]) -> Kernel:
    """Propose from `proposal(position)` and accept by the Hastings ratio.

    The function sees every variable on its natural scale. It returns a distribution for the
    block's new value, or a dict of independent ones by variable name.
    """
    example = "lambda x: jaxmc.dist.Normal(x, 1.0)"
    blockwise.require_function("metropolis_hastings", proposal, example)
    return MetropolisHastings(proposal)


def hastings_move(
    propose: Callable[[Target, PyTree], Any], noise: Noise, target: Target, state: State
) -> tuple[State, Info]:
    forward = propose(target, state.position)
    value = blockwise.draw(forward, noise)
    if not blockwise.has_density(forward):
        raise TypeError(f"The proposal for {target.label} needs a log_prob, but has none.")
    position = blockwise.new_position(value, target, state.position)
    proposal = State(position, target(position))
    backward = propose(target, proposal.position)
    way_back = blockwise.in_form_of(value, target, state.position)
    hastings = blockwise.log_prob(backward, way_back) - blockwise.log_prob(forward, value)
    log_ratio = (proposal.log_density - state.log_density) + hastings
    # Outside the support the way back may be undefined, which is a plain rejection.
    log_ratio = jnp.where(proposal.log_density == -jnp.inf, -jnp.inf, log_ratio)
    state, stats = accept_or_reject(noise, state, proposal, log_ratio)
    return state, Info(stats | evaluations(1))


@pytree(stored_as="metropolis_hastings")
class MetropolisHastings(Kernel):
    proposal: Callable[..., Any] = static()

    def distribution(self, target: Target, position: PyTree) -> Any:
        return target.call(self.proposal, target.whole(position))

    def move(self, noise: Noise, target: Target, state: State) -> tuple[State, Info]:
        return hastings_move(self.distribution, noise, target, state)

    def spec(self, target: Target, position: PyTree, num_chains: int | None) -> Spec:
        def propose(position: PyTree) -> Any:
            return blockwise.draw(self.distribution(target, position), Noise.placeholder())

        def user_code(noise: Noise) -> PyTree:
            distribution = self.distribution(target, position)
            value = blockwise.draw(distribution, noise)
            has_density = blockwise.has_density(distribution)
            log_prob = has_density and blockwise.log_prob(distribution, value)
            return blockwise.new_position(value, target, position), log_prob

        discrete = blockwise.drawn_types(propose, target, position)
        return Spec(num_warmup=1000, discrete=discrete, user_code=(user_code,))
