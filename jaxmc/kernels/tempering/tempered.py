"""Non-reversible parallel tempering (Syed et al. 2022)."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxmc.core.pytrees import Opaque, PyTree, namespace, pytree, select, static, take
from jaxmc.kernels.base import Composite, Info, Kernel, Part, Plan, State, require_count
from jaxmc.kernels.custom import as_kernel
from jaxmc.kernels.metropolis import acceptance_probability
from jaxmc.kernels.tempering.mode_jumps import ModeJumps
from jaxmc.kernels.tempering.reference import Reference
from jaxmc.model.target import Heat, Target
from jaxmc.noise import Noise
from jaxmc.tuning.clock import Clock
from jaxmc.tuning.ladder import first_ladder, respace

_REFERENCE_ENDS = 0.3
_LADDER_ENDS = 0.7
_REFITS_PER_ROUND = 24


def tempered(kernel: Any, reference: Any = None, *, num_levels: int = 24) -> Kernel:
    """Run `kernel` at a ladder of temperatures that swap states, to cross between modes.

    Each level also jumps between the modes that warm-up found. Only the target level is stored.
    The result has `log_evidence` and `log_evidence_error`.

    Args:
        kernel: Any Metropolis-type kernel or sweep. A `conditional` block becomes a
            Metropolis-Hastings proposal; `conditional_draw` is refused.
        reference: Normalised distributions by variable name, such as the priors, that cover every
            mode. A variable without one is uniform if its kernel is `discrete`, and otherwise
            gets a broad one fitted during warm-up.
        num_levels: Including the reference and the target. About twice `stats["barrier"]` is best.
    """
    given = reference.items() if isinstance(reference, Mapping) else [(None, reference)]
    members = tuple((name, Opaque(member)) for name, member in given if reference is not None)
    for _, member in members:
        if not (hasattr(member.value, "sample") and hasattr(member.value, "log_prob")):
            raise TypeError(f"A reference needs sample(key) and log_prob(value), but got {member}.")
    inner = as_kernel(kernel, "tempered's first argument")
    return Tempered(inner, given=members, num_levels=require_count("num_levels", num_levels, 2))


@pytree
class LadderState(State):
    """Arrays are led by the level, hottest first. The reference level has no kernel state.

    A position is `from_reference` if it has been at the reference level since it was last at the
    target's, and `renewed_at` is the step of that visit.
    """

    positions: PyTree
    log_densities: Array
    levels: Any
    from_reference: Array
    renewed_at: Array
    step: Array


@pytree
class Tempered(Composite):
    """Once prepared, the leaves of `kernel` are led by the level.

    `offsets` estimate the log ratios of neighbouring normalisers, to keep weights in range.
    """

    kernel: Kernel
    betas: Any = None
    offsets: Any = None
    reference: Reference | None = None
    jumps: ModeJumps | None = None
    given: tuple[tuple[str | None, Opaque], ...] = static(default=())
    num_levels: int = static(default=24)

    def _members(self, target: Target, position: PyTree) -> list[Part]:
        if target.given is not None or target.heat is not None:
            raise ValueError("tempered must be outermost. Use tempered(gibbs(...)), not a block.")
        return [
            Part(self.kernel if self.betas is None else take(self.kernel, -1), target, position)
        ]

    def _first_reference(self, target: Target, position: PyTree) -> Reference:
        given = dict(self.given)
        return Reference.build(given.get(None, given or None), self, target, position)

    def prepare(self, target: Target, position: PyTree, num_chains: int) -> tuple[Self, Any]:
        ((kernel, _, _),) = self._members(target, position)
        reference = self._first_reference(target, position)
        gaps = self.num_levels - 1
        kernels, tunings = jax.vmap(
            lambda: kernel.prepare(target, position, num_chains), axis_size=gaps
        )()
        tuning = (tunings, jnp.zeros(gaps), jnp.zeros(()))
        if self.betas is not None:
            return self, tuning
        ladder = replace(self, betas=first_ladder(self.num_levels), offsets=jnp.zeros(gaps))
        jumps = ModeJumps.build(self, target, position)
        return replace(ladder, kernel=kernels, reference=reference, jumps=jumps), tuning

    def _ready(self, target: Target, position: PyTree) -> Self:
        return self.prepare(target, position, 1)[0] if self.betas is None else self

    def enter(
        self, target: Target, position: PyTree, previous: Any = None, log_density: Any = None
    ) -> LadderState:
        self = self._ready(target, position)
        if previous is not None:
            positions = jax.tree.map(lambda x, y: x.at[-1].set(y), previous.positions, position)
            log_densities = _log_densities(target, positions)
            return replace(
                previous,
                position=position,
                log_density=log_densities[-1],
                positions=positions,
                log_densities=log_densities,
            )

        def enter_level(kernel: Kernel, beta: Array) -> Any:
            return kernel.enter(target.replace(heat=Heat(beta, self.reference)), position)

        levels = jax.vmap(enter_level)(self.kernel, self.betas[1:])
        log_density = target(position)
        spread = jax.vmap(lambda: (position, log_density), axis_size=self.num_levels)()
        origins = jnp.zeros(self.num_levels, bool), jnp.zeros(self.num_levels, jnp.int32)
        return LadderState(position, log_density, *spread, levels, *origins, jnp.int32(0))

    def move(self, noise: Noise, target: Target, state: LadderState) -> tuple[LadderState, Info]:
        self = self._ready(target, state.position)
        reference, jumps = self.reference, self.jumps
        assert reference is not None and jumps is not None

        def explore(level: Array, kernel: Kernel, beta: Array, *chain: Any) -> tuple[Any, Info]:
            position, log_density, previous = chain
            heat = Heat(beta, reference)
            heated = target.replace(heat=heat)
            known = heat.blend(log_density, reference.log_density(target, position))
            # Levels share the run's common stream, so they take equally long trajectories.
            own = noise.fork("explore").on_lane(noise.lane * self.num_levels + level)
            position, known = jumps.move(own.fork("jump"), heated, position, known)
            return kernel.move(own, heated, kernel.enter(heated, position, previous, known))

        above = take((state.positions, state.log_densities), slice(1, None))
        numbers = jnp.arange(1, self.num_levels, dtype=jnp.uint32)
        levels, infos = jax.vmap(explore)(
            numbers, self.kernel, self.betas[1:], *above, state.levels
        )
        fresh = reference.draw(noise.fork("reference"), target, state.position)
        positions = jax.tree.map(lambda x, y: jnp.concatenate([x[None], y]), fresh, levels.position)
        log_densities = _log_densities(target, positions)
        gains = log_densities - jax.vmap(lambda p: reference.log_density(target, p))(positions)
        gains = jnp.where(log_densities > -jnp.inf, gains, -jnp.inf)

        gaps = jnp.diff(self.betas)
        log_ratios = gaps * (gains[:-1] - gains[1:])
        is_due = jnp.arange(gaps.size) % 2 == state.step % 2
        swaps = is_due & (-noise.exponential(gaps.shape) < log_ratios)
        origins = state.from_reference.at[0].set(True), state.renewed_at.at[0].set(state.step)
        positions, log_densities, arrived, renewed_at = jax.tree.map(
            lambda x: _swap(x, swaps), (positions, log_densities, *origins)
        )
        origins = arrived.at[-1].set(False), renewed_at
        cold = take((positions, log_densities), -1)
        moved = LadderState(*cold, positions, log_densities, levels, *origins, state.step + 1)
        visit, is_unknown = jumps.visit(noise.fork("visit"), target, *cold)
        rejections, log_weights = 1 - acceptance_probability(log_ratios), gaps * gains[:-1]
        # No spacing of the ladder helps a state that lies where the reference is zero.
        rejections = jnp.where(gains[1:] < jnp.inf, rejections, 0)
        stats = {
            **take(infos.stats, -1),
            "round_trips": arrived[-1],
            "unrenewed": renewed_at[-1] <= state.step // 2,
            "unknown_mode": is_unknown,
            "covered": reference.log_density(target, cold[0]) > -jnp.inf,
            "barrier": rejections.sum(),
            "swap_rejection": rejections,
            "stepping_stones": jnp.exp(log_weights - self.offsets),
        }
        coordinates = reference.chart(target, cold[0]).coordinates(cold[0])
        return moved, Info(stats, (infos.feedback, rejections, log_weights, coordinates, visit))

    def tune(self, tuning: Any, feedback: Any, clock: Clock) -> tuple[Self, Any]:
        assert self.reference is not None and self.jumps is not None
        tunings, rejected, count = tuning
        reports, rejections, log_weights, coordinates, visits = feedback
        kernels = self.kernel
        if tunings is not None:
            kernels, tunings = jax.vmap(lambda k, *rest: k.tune(*rest, clock))(
                kernels, tunings, reports
            )
        due = clock.every(_REFITS_PER_ROUND)
        fitted = self.reference.fit(coordinates)
        reference = select(due & (clock.fraction < _REFERENCE_ENDS), fitted, self.reference)
        rejected, count = rejected + rejections.mean(-1), count + 1
        is_respaced = due & (clock.fraction < _LADDER_ENDS) & (clock.step > 0)
        betas = jnp.where(is_respaced, respace(self.betas, rejected / count), self.betas)
        offsets = jax.nn.logsumexp(log_weights, -1) - jnp.log(log_weights.shape[-1])
        offsets = jnp.where(jnp.isfinite(offsets), offsets, self.offsets)
        kernel = replace(self, betas=betas, offsets=offsets, reference=reference)
        kernel = replace(kernel, kernel=kernels, jumps=self.jumps.tune(visits, clock))
        return kernel, (tunings, rejected * ~due, count * ~due)

    def plan(self, target: Target, position: PyTree, num_chains: int | None) -> Plan:
        # A state needs a few hundred steps to cross the ladder and come back.
        return super().plan(target, position, num_chains) | Plan(25 * self.num_levels, 1000)

    def user_code(self, noise: Noise, target: Target, position: PyTree) -> Any:
        reference = self._first_reference(target, position)
        drawn = reference.draw(noise, target, position)
        return super().user_code(noise, target, position), reference.log_density(target, drawn)

    def evidence(self, averages: dict[str, Any]) -> tuple[Any, Any]:
        weights, covered = averages["stepping_stones"], averages["covered"]
        xp = namespace((weights, self.offsets))
        # The stones reach only the part of the target where the reference is not zero.
        means, share = weights.mean(-2), covered.mean(-1)
        # To first order the estimate is a mean of one term per chain, and chains are independent.
        terms = (weights / means[..., None, :]).sum(-1) - covered / share[..., None]
        error = terms.std(-1, ddof=1) / terms.shape[-1] ** 0.5
        return (xp.asarray(self.offsets) + xp.log(means)).sum(-1) - xp.log(share), error


def _log_densities(target: Target, positions: PyTree) -> Array:
    values = jax.vmap(target)(positions)
    return jnp.where(jnp.isnan(values), -jnp.inf, values)


def _swap(values: Array, swaps: Array) -> Array:
    """Exchange each level with the one above it where `swaps` says so."""
    swaps = swaps.reshape(-1, *[1] * (values.ndim - 1))
    never = jnp.zeros_like(swaps[:1])
    from_above = jnp.where(jnp.concatenate([swaps, never]), jnp.roll(values, -1, 0), values)
    return jnp.where(jnp.concatenate([never, swaps]), jnp.roll(values, 1, 0), from_above)
