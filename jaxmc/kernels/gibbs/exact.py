"""Exact draws from a block's full conditional."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from jax import Array

from jaxmc.core.pytrees import PyTree, all_finite, pytree, select, static
from jaxmc.kernels import blockwise
from jaxmc.kernels.base import ChainState, Info, Kernel, Spec, State, evaluations
from jaxmc.kernels.gibbs import checks
from jaxmc.kernels.metropolis_hastings import hastings_move
from jaxmc.model.findings import Check
from jaxmc.model.target import Target
from jaxmc.noise import Noise


@pytree
class ExactDraw(Kernel):
    fn: Callable[..., Any] = static()
    collapsed: bool = static(default=False)

    @property
    def _num_evaluations(self) -> int:
        """A conditional that the user gave does not evaluate the density."""
        return 0

    def value(self, noise: Noise, target: Target, position: PyTree) -> Any:
        raise NotImplementedError

    def corrected_move(self, noise: Noise, target: Target, state: State) -> tuple[State, Info]:
        """The move at other temperatures, where the draw is no longer exact."""
        raise ValueError(
            f"tempered cannot correct the draw for {target.label} at other temperatures. Give it "
            "as jaxmc.conditional with a log_prob, not collapsed, or use a Metropolis kernel."
        )

    def draw(self, noise: Noise, target: Target, position: PyTree) -> PyTree:
        return blockwise.new_position(self.value(noise, target, position), target, position)

    def enter(
        self,
        target: Target,
        position: PyTree,
        previous: ChainState = None,
        log_density: Array | None = None,
    ) -> State:
        if target.temperature is not None:
            return super().enter(target, position, previous, log_density)
        return State(position, None)

    def move(self, noise: Noise, target: Target, state: State) -> tuple[State, Info]:
        if target.temperature is not None:
            return self.corrected_move(noise, target, state)
        value = self.value(noise, target, state.position)
        drawn = blockwise.new_position(value, target, state.position)
        is_finite = all_finite(value)
        # Refusing draws outside the constraints is the Metropolis rule for the truncated law.
        accepted = is_finite & target.contains(drawn)
        stats = {"acceptance": accepted, "nan_proposal": ~is_finite}
        return State(select(accepted, drawn, state.position), None), Info(
            stats | evaluations(self._num_evaluations)
        )

    def spec(self, target: Target, position: PyTree, num_chains: int | None) -> Spec:
        def check(noise: Noise, num_draws: Array) -> Check | None:
            if checks.involves_auxiliary(self.draw, noise, target, position):
                return None
            return self._check(noise, target, position, num_draws)

        return Spec(
            num_warmup=200,
            num_draws=500,
            discrete=self.value_types(target, position),
            checks=() if target.function is None or self.collapsed else (check,),
            user_code=(lambda noise: self._user_code(noise, target, position),),
        )

    def value_types(self, target: Target, position: PyTree) -> dict[str, type]:
        propose = partial(self.value, Noise.placeholder(), target)
        return blockwise.drawn_types(propose, target, position)

    def _user_code(self, noise: Noise, target: Target, position: PyTree) -> PyTree:
        return self.draw(noise, target, position)

    def _check(
        self, noise: Noise, target: Target, position: PyTree, num_draws: Array
    ) -> Check | None:
        return checks.balance_check(self.draw, noise, target, position, num_draws)


@pytree(stored_as="conditional")
class Conditional(ExactDraw):
    def distribution(self, target: Target, position: PyTree) -> Any:
        return target.call(self.fn, target.whole(position))

    def value(self, noise: Noise, target: Target, position: PyTree) -> Any:
        return blockwise.draw(self.distribution(target, position), noise)

    def corrected_move(self, noise: Noise, target: Target, state: State) -> tuple[State, Info]:
        if self.collapsed:
            return super().corrected_move(noise, target, state)
        return hastings_move(self.distribution, noise, target, state)

    def _user_code(self, noise: Noise, target: Target, position: PyTree) -> PyTree:
        distribution = self.distribution(target, position)
        if type(distribution).__module__.startswith("jaxmc.dist."):
            # Its parameters say all there is to say, and tracing a sampler takes milliseconds.
            return distribution, np.frombuffer(type(distribution).__name__.encode(), np.uint8)
        return self.draw(noise, target, position)

    def _check(
        self, noise: Noise, target: Target, position: PyTree, num_draws: Array
    ) -> Check | None:
        distribution = self.distribution(target, position)
        if not blockwise.has_density(distribution):
            return super()._check(noise, target, position, num_draws)
        return checks.ratio_check(distribution, noise, target, position)


@pytree(stored_as="conditional_draw")
class ConditionalDraw(ExactDraw):
    def value(self, noise: Noise, target: Target, position: PyTree) -> Any:
        return target.call(self.fn, noise.key(), target.whole(position))

    def spec(self, target: Target, position: PyTree, num_chains: int | None) -> Spec:
        spec = super().spec(target, position, num_chains)
        return replace(spec, check_evaluations=checks.BALANCE_EVALUATIONS)
