"""Non-reversible parallel tempering (Syed et al. 2022)."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxmc.core.arguments import require_count
from jaxmc.core.pytrees import (
    AnyArray,
    Opaque,
    PyTree,
    instances,
    namespace,
    pytree,
    select,
    static,
    take,
)
from jaxmc.kernels.base import (
    EVALUATIONS,
    ChainState,
    Info,
    Kernel,
    Spec,
    State,
    with_more_evaluations,
)
from jaxmc.kernels.custom import as_kernel, spec_of
from jaxmc.kernels.gibbs.collapsed import CollapsedGibbs
from jaxmc.kernels.metropolis import acceptance_probability
from jaxmc.kernels.tempering.ladder import first_ladder, respace
from jaxmc.kernels.tempering.mode_jumps import VISIT_EVALUATIONS, ModeJumps
from jaxmc.kernels.tempering.reference import Reference
from jaxmc.kernels.tempering.verdict import LadderJudge
from jaxmc.model.target import Target, Temperature
from jaxmc.noise import Noise
from jaxmc.tuning.tuner import Memory, Observation, Phase, Tuner, chain

_REFERENCE_ENDS = 0.3
_LADDER_ENDS = 0.7
_REFITS_PER_ROUND = 24


def tempered(kernel: Any, reference: Any = None, *, num_levels: int = 24) -> Kernel:
    """Run `kernel` at a ladder of temperatures that swap states, to cross between modes.

    Each level also jumps between the modes that warm-up found. Only the target level is stored.
    The result has `log_evidence` and `log_evidence_error`.

    Args:
        kernel: Any Metropolis-type kernel or sweep. A `conditional` block becomes a
            Metropolis-Hastings proposal; `conditional_draw` is refused. With `hmc` alone, any
            discrete variables get the default kernel's blocks, and are summed out.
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


@pytree(stored_as="tempered")
class Tempered(Kernel, LadderJudge):
    """Once it has `betas`, the leaves of `kernel` are led by the level.

    `offsets` estimate the log ratios of neighbouring normalisers, to keep weights in range.
    """

    kernel: Kernel
    betas: Any = None
    offsets: Any = None
    reference: Reference | None = None
    jumps: ModeJumps | None = None
    given: tuple[tuple[str | None, Opaque], ...] = static(default=())
    num_levels: int = static(default=24)

    def target_level(self) -> Kernel:
        return self.kernel if self.betas is None else take(self.kernel, -1)

    def during(self, phase: Phase) -> Kernel:
        if self.betas is None:
            return super().during(phase)

        def by_level(leaf: AnyArray) -> AnyArray:
            """What the phase has added is the same at every level."""
            return leaf if leaf.shape else namespace(leaf).full(self.num_levels - 1, leaf)

        return replace(self, kernel=jax.tree.map(by_level, self.kernel.during(phase)))

    def _first_reference(self, spec: Spec, target: Target, position: PyTree) -> Reference:
        given = dict(self.given)
        return Reference.build(given.get(None, given or None), spec, target, position)

    def with_ladder(self, target: Target, position: PyTree) -> Self:
        """The kernel with its first ladder, if it has none yet."""
        if self.betas is not None:
            return self
        spec, gaps = self.kernel.spec(target, position, None), self.num_levels - 1
        return replace(
            self,
            kernel=jax.vmap(lambda: self.kernel, axis_size=gaps)(),
            betas=first_ladder(self.num_levels),
            offsets=jnp.zeros(gaps),
            reference=self._first_reference(spec, target, position),
            jumps=ModeJumps.build(self.kernel, target, position),
        )

    def enter(
        self,
        target: Target,
        position: PyTree,
        previous: ChainState = None,
        log_density: Array | None = None,
    ) -> LadderState:
        self = self.with_ladder(target, position)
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
            return kernel.enter(
                target.replace(temperature=Temperature(beta, self.reference)), position
            )

        levels = jax.vmap(enter_level)(self.kernel, self.betas[1:])
        log_density = target(position)
        spread = jax.vmap(lambda: (position, log_density), axis_size=self.num_levels)()
        origins = jnp.zeros(self.num_levels, bool), jnp.zeros(self.num_levels, jnp.int32)
        return LadderState(position, log_density, *spread, levels, *origins, jnp.int32(0))

    def move(self, noise: Noise, target: Target, state: LadderState) -> tuple[LadderState, Info]:
        self = self.with_ladder(target, state.position)
        reference, jumps = self.reference, self.jumps
        assert reference is not None and jumps is not None

        def explore(level: Array, kernel: Kernel, beta: Array, *chain: Any) -> tuple[Any, Info]:
            position, log_density, previous = chain
            temperature = Temperature(beta, reference)
            heated = target.replace(temperature=temperature)
            known = temperature.blend(log_density, reference.log_density(target, position))
            # Levels share the run's common stream, so they take equally long trajectories.
            own = noise.fork("explore").on_chain(noise.chain * self.num_levels + level)
            if summing := _summing(kernel):
                # The labels no longer suit the position then, but the sweep draws them afresh.
                marginal = summing.marginal(heated)
                position, _ = jumps.move(own.fork("jump"), marginal, position, marginal(position))
            else:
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
        seen = summing.marginal(target) if (summing := _summing(self.kernel)) else target
        height = cold[1] if seen is target else seen(cold[0])
        visit, is_unknown = jumps.visit(noise.fork("visit"), seen, cold[0], height)
        rejections, log_weights = 1 - acceptance_probability(log_ratios), gaps * gains[:-1]
        # No spacing of the ladder helps a state that lies where the reference is zero.
        rejections = jnp.where(gains[1:] < jnp.inf, rejections, 0)
        stats = {
            **jax.tree.map_with_path(_at_target_level, infos.stats),
            "round_trips": arrived[-1],
            "unrenewed": renewed_at[-1] <= state.step // 2,
            "unknown_mode": is_unknown,
            "covered": reference.log_density(target, cold[0]) > -jnp.inf,
            "barrier": rejections.sum(),
            "swap_rejection": rejections,
            "stepping_stones": jnp.exp(log_weights - self.offsets),
        }
        coordinates = reference.space(target, cold[0]).unconstrain(cold[0])
        own = self.num_levels + gaps.size * jumps.num_evaluations + VISIT_EVALUATIONS
        info = Info(stats, (infos, log_weights, coordinates, visit))
        return moved, with_more_evaluations(info, own)

    def spec(self, target: Target, position: PyTree, num_chains: int | None) -> Spec:
        if target.given is not None or target.temperature is not None:
            raise ValueError("tempered must be outermost. Use tempered(gibbs(...)), not a block.")
        inner = spec_of(self.target_level(), target, position, num_chains)

        def user_code(noise: Noise) -> Array:
            reference = self._first_reference(inner, target, position)
            return reference.log_density(target, reference.draw(noise, target, position))

        # A state needs a few hundred steps to cross the ladder and come back.
        spec = inner | Spec(num_warmup=25 * self.num_levels, user_code=(user_code,))
        # No map goes around the ladder, since none can suit every temperature.
        return replace(spec, scale_free=(), crosses_modes=True)

    def tuner(self, target: Target, position: PyTree) -> Tuner:
        inner = self.target_level().tuner(target, position)

        def init(ladder: Tempered, states: LadderState) -> tuple[Tempered, Memory]:
            ladder = ladder.with_ladder(target, position)
            kernels, memory = jax.vmap(inner.init)(ladder.kernel, states.levels)
            return replace(ladder, kernel=kernels), memory

        def update(ladder: Tempered, memory: Memory, seen: Observation) -> tuple[Tempered, Memory]:
            def at_level(beta: Array, kernel: Kernel, memory: Memory, *chains: Any) -> Any:
                heated = target.replace(temperature=Temperature(beta, ladder.reference))
                (states, info), own = chains, kernel.tuner(heated, position).update
                assert own is not None
                return own(
                    kernel, memory, Observation(states, info.stats, info.feedback, seen.clock)
                )

            levels = (ladder.betas[1:], ladder.kernel, memory, seen.states.levels, seen.feedback[0])
            kernels, memory = jax.vmap(at_level)(*levels)
            return replace(ladder, kernel=kernels), memory

        def no_rejections(ladder: Tempered, states: LadderState) -> tuple[Tempered, Memory]:
            return ladder, (jnp.zeros(self.num_levels - 1), jnp.zeros(()))

        of_ladder = Tuner(no_rejections, Tempered._tune_ladder)
        return chain(Tuner(init, update if inner.update else None), of_ladder)

    def _tune_ladder(self, memory: Memory, seen: Observation) -> tuple["Tempered", Memory]:
        assert self.reference is not None and self.jumps is not None
        clock, (_, log_weights, coordinates, visits) = seen.clock, seen.feedback
        due = clock.every(_REFITS_PER_ROUND)
        fitted = self.reference.fit(coordinates)
        reference = select(due & (clock.fraction < _REFERENCE_ENDS), fitted, self.reference)
        rejected, count = memory[0] + seen.stats["swap_rejection"].mean(-1), memory[1] + 1
        is_respaced = due & (clock.fraction < _LADDER_ENDS) & (clock.step > 0)
        betas = jnp.where(is_respaced, respace(self.betas, rejected / count), self.betas)
        offsets = jax.nn.logsumexp(log_weights, -1) - jnp.log(log_weights.shape[-1])
        offsets = jnp.where(jnp.isfinite(offsets), offsets, self.offsets)
        jumps = self.jumps.tune(visits, clock)
        ladder = replace(self, betas=betas, offsets=offsets, reference=reference, jumps=jumps)
        return ladder, (rejected * ~due, count * ~due)


def _at_target_level(path: tuple[Any, ...], by_level: Array) -> Array:
    """A stat of the coldest level, except that evaluations are those of all levels."""
    return by_level.sum(0) if path[-1].key == EVALUATIONS else by_level[-1]


def _summing(kernel: Kernel) -> CollapsedGibbs | None:
    """The sweep, if its first block is continuous and reads none of the labels that follow."""
    return next((x for x in instances(kernel, CollapsedGibbs) if x.continuous == 0), None)


def _log_densities(target: Target, positions: PyTree) -> Array:
    values = jax.vmap(target)(positions)
    return jnp.where(jnp.isnan(values), -jnp.inf, values)


def _swap(values: Array, swaps: Array) -> Array:
    """Exchange each level with the one above it where `swaps` says so."""
    swaps = swaps.reshape(-1, *[1] * (values.ndim - 1))
    never = jnp.zeros_like(swaps[:1])
    from_above = jnp.where(jnp.concatenate([swaps, never]), jnp.roll(values, -1, 0), values)
    return jnp.where(jnp.concatenate([never, swaps]), jnp.roll(values, 1, 0), from_above)
