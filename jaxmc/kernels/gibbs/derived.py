"""Full conditionals that are worked out from the joint density.

Its form in the block gives the family, and its derivatives give the parameters.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmc import dist
from jaxmc.core.graph import Node, evaluate
from jaxmc.core.primitives import POINTWISE
from jaxmc.core.pytrees import PyTree, leaf_names, pytree, static
from jaxmc.kernels.base import Kernel, Spec
from jaxmc.kernels.gibbs.exact import Conditional
from jaxmc.model.constraints import Constraint, Interval, Ordered, Positive, Simplex, UnitInterval
from jaxmc.model.findings import Check
from jaxmc.model.target import Target
from jaxmc.model.terms.blame import place_of
from jaxmc.model.terms.forms import COMPLEMENT, CONSTANT, Forms, NoForm
from jaxmc.model.terms.interactions import Block, flat
from jaxmc.noise import Noise
from jaxmc.tuning.tuner import Tuner


@dataclass(frozen=True)
class Family:
    """`power` is that of the block which is Gamma. `groups` lists the sites that a Normal ties."""

    name: str
    forms: Forms
    power: float = 1.0
    groups: Any = None


def _bounds(constraints: list[Constraint]) -> tuple[float, float]:
    """The ends of a range that holds the whole block."""

    def of(constraint: Constraint) -> tuple[float, float]:
        if isinstance(constraint, UnitInterval | Simplex):
            return 0, 1
        return 0 if isinstance(constraint, Positive) else -math.inf, math.inf

    lows, highs = zip(*map(of, constraints), strict=True)
    return min(lows), max(highs)


def family_of(target: Target, position: PyTree) -> Family | str:
    """The family of the block's conditional, or else what rules one out."""
    block, constraints = Block(target, position), target.constraints_of(position)
    kinds, bounds = frozenset(map(type, constraints)), _bounds(constraints)

    def find() -> Family | str:
        if any(leaf.aval.dtype.kind != "f" for leaf in block.leaves):
            return "it is discrete"
        try:
            forms = Forms(block.graph, block.leaves, *bounds, kinds == {Simplex})
        except NoForm as error:
            return f"of the operation {error.args[0].name} in {_term(error.args[0])}"
        return _matched(block, forms, constraints, bounds) or _misfit(forms)

    return block.remembered(("family", kinds, bounds), find)


def _matched(
    block: Block, forms: Forms, constraints: list[Constraint], bounds: tuple[float, float]
) -> Family | None:
    powers, first = forms.total.powers - {CONSTANT}, constraints[0]
    is_alike = all(_bounds([each]) == bounds and type(each) is type(first) for each in constraints)
    if is_alike and not powers and bounds == (0, 1):
        is_simplex = isinstance(first, Simplex)
        if not (is_simplex and len(constraints) > 1):
            return Family("Dirichlet" if is_simplex else "Beta", forms)
    if not all(x.is_bijective and (x.rank == 0 or isinstance(x, Ordered)) for x in constraints):
        return None
    groups = block.interactions(forms.frozen).components
    if is_alike and bounds == (0, math.inf) and len(powers) == 1 and groups.shape[1] == 1:
        ((power, complement),) = powers
        if not complement:
            return Family("Gamma" if power > 0 else "inverse Gamma", forms, power)
    if forms.total.degree != 2:
        return None
    if groups.shape[1] > 1:
        return Family("multivariate Normal", forms, groups=groups) if forms.is_polynomial else None
    is_cut = all(isinstance(each, Positive | Interval) for each in constraints)
    return Family("truncated Normal" if is_cut else "Normal", forms, groups=groups)


def _misfit(forms: Forms) -> str:
    """Where the sum of the terms last took on a new shape."""
    node = next(reversed(forms.of))
    while same := [
        x
        for x in node.inputs
        if x in forms.of and forms.of[x].powers | {CONSTANT} == forms.of[node].powers | {CONSTANT}
    ]:
        node = same[0]
    parts = [x for x in node.inputs if x in forms.of] or [node]
    odd = max(parts, key=lambda x: max(abs(sum(power)) for power in forms.of[x].powers))
    node = odd if node.name in ("add", "sub") else node
    return f"{_term(node)} fits no family together with the rest and its constraint"


def _term(node: Node) -> str:
    place = place_of(node) if node.caller else ""
    return f"the term at {place}" if place else "a term"


class _Mapped(dist.Distribution):
    """A distribution of the block, as that of some function of its sites."""

    def __init__(self, base: Any, to_block: Any, from_block: Any, log_slope: Any = None) -> None:
        self.parts = base, to_block, from_block, log_slope

    @property
    def event_shape(self) -> tuple[int, ...]:
        return self.parts[0].event_shape

    def sample(self, key: Any, sample_shape: Any = ()) -> PyTree:
        return self.parts[1](self.parts[0].sample(key))

    def log_prob(self, value: PyTree) -> Array:
        base, _, from_block, log_slope = self.parts
        sites = flat(value)
        return base.log_prob(from_block(sites)).sum() + (log_slope(sites) if log_slope else 0)


@jax.custom_vjp
def _ignoring_nan(value: Array) -> Array:
    """A row that is masked, or has no exposure, adds nothing, though its derivative is NaN."""
    return value


_ignoring_nan.defvjp(lambda x: (x, None), lambda _, slope: (jnp.where(jnp.isnan(slope), 0, slope),))


def _density(
    block: Block, forms: Forms, apart: Callable[[Node], bool | None]
) -> Callable[..., Array]:
    """The log density of two copies of the block, whose gradient gives two coefficients with no
    cancellation. `apart` says which values come from the second alone, or from the first."""

    has_mask = any(node.name == "select_n" for node in forms.of)

    def read(node: Node, source: Node, value: Any) -> Any:
        # The last place where the rows are apart, on the way back to the block.
        is_edge = source.size < node.size or source.name not in POINTWISE
        is_guarded = (
            has_mask and source in forms.of and is_edge and node.name in POINTWISE and node.size > 1
        )
        return _ignoring_nan(jnp.broadcast_to(value, node.shape)) if is_guarded else value

    def density(first: Array, second: Array) -> Array:
        copies, known = (block.known(first), block.known(second)), block.known(first)
        for node in block.graph.nodes:
            if node in forms.idle:
                copies[0][node] = copies[1][node] = known[node] = jnp.zeros(node.shape, bool)
            elif node in forms.frozen:
                known[node] = lax.stop_gradient(evaluate([node], copies[0])[0])
                copies[0][node] = copies[1][node] = known[node]
            elif node in forms.of and node.eqn and (is_second := apart(node)) is not None:
                known[node] = evaluate([node], copies[is_second], read)[0]
        return evaluate(block.graph.outputs, known, read)[0]

    return density


def _gamma(block: Block, family: Family) -> _Mapped:
    density = _density(block, family.forms, lambda x: x.name in ("log", "log1p") or None)
    power, ones = family.power, jnp.ones(block.size)
    slope, count = jax.grad(density, (0, 1))(ones, ones)
    base = dist.Gamma((count + 1) / power, -slope / power)

    def log_slope(x: Array) -> Array:
        return (math.log(abs(power)) + (power - 1) * jnp.log(x)).sum()

    def to_block(u: Array) -> PyTree:
        return block.position(u if power == 1 else u ** (1 / power))

    return _Mapped(base, to_block, lambda x: x**power, log_slope)


def _beta(block: Block, family: Family) -> _Mapped:
    def is_complement(node: Node) -> bool | None:
        form = family.forms.of[node]
        if node.name == "log1p":
            line = family.forms.of[node.inputs[0]].line
            return bool(line and line[1] != -1)
        return COMPLEMENT in form.powers if form.line else None

    half = jnp.full(block.size, 0.5)
    ones, zeros = jax.grad(_density(block, family.forms, is_complement), (0, 1))(half, half)
    return _Mapped(dist.Beta(1 + ones / 2, 1 - zeros / 2), block.position, lambda x: x)


def _dirichlet(block: Block, family: Family) -> _Mapped:
    shape = block.leaves[0].shape
    even = jnp.full(block.size, 1 / shape[-1])
    counts = jax.grad(_density(block, family.forms, lambda node: None))(even, even) * even
    base = dist.Dirichlet(1 + counts.reshape(shape))
    return _Mapped(base, lambda x: block.position(x.ravel()), lambda x: x.reshape(shape))


def _normal(block: Block, family: Family, sites: Array, limits: list[Constraint]) -> _Mapped:
    density, groups = _density(block, family.forms, lambda node: None), family.groups
    slope, bend = jax.linearize(jax.grad(lambda x: density(x, x)), sites)
    if groups.shape[1] == 1:
        variance = -1 / bend(jnp.ones_like(sites))
        moments = sites + variance * slope, jnp.sqrt(variance)
        base: Any = dist.Normal(*moments)
        if family.name == "truncated Normal":
            low, high = (
                flat(
                    [
                        jnp.full(x.shape, getattr(c, end, usual), float)
                        for c, x in zip(limits, block.leaves, strict=True)
                    ]
                )
                for end, usual in (("low", 0), ("high", np.inf))
            )
            base = dist.TruncatedNormal(*moments, low=low, high=high)
        return _Mapped(base, block.position, lambda x: x)
    # One product with the Hessian gives the same row of every group's block.
    is_real, order = groups >= 0, np.argsort(groups.ravel())[-block.size :]
    columns = np.equal.outer(np.arange(groups.shape[1]), order % groups.shape[1])
    rows = -jax.vmap(bend)(columns.astype(sites.dtype))[:, groups].swapaxes(0, 1)
    precision = jnp.where(is_real[:, None] & is_real[..., None], rows, np.eye(groups.shape[1]))
    information = jnp.where(is_real, slope[groups], 0)
    step = dist.MultivariateNormal(precision_matrix=precision, information_vector=information)

    def to_block(steps: Array) -> PyTree:
        return block.position(sites + steps.ravel()[order])

    return _Mapped(step, to_block, lambda x: jnp.where(is_real, (x - sites)[groups], 0))


@pytree(stored_as="derived")
class Derived(Conditional):
    """`family` is filled in when a run begins, to be shown."""

    fn: Any = static(default=None)
    family: str = static(default="")

    @property
    def _num_evaluations(self) -> int:
        return 1

    def _family(self, target: Target, position: PyTree) -> Family:
        if target.function is None:
            raise ValueError(f"conditional() for {target.label} needs a log_density to work from.")
        if isinstance(found := family_of(target, position), Family):
            return found
        raise ValueError(
            f"No exact conditional was found for {target.label}, because {found}. Declare any "
            "limits in constraints=, or use jaxmc.hmc(), jaxmc.slice_sampler() or, for whole "
            "numbers, jaxmc.discrete. jaxmc.gibbs() with no blocks chooses for you."
        )

    def distribution(self, target: Target, position: PyTree) -> _Mapped:
        block, family = Block(target, position), self._family(target, position)
        if "Normal" in family.name:
            return _normal(block, family, flat(position), target.constraints_of(position))
        return {"Beta": _beta, "Dirichlet": _dirichlet}.get(family.name, _gamma)(block, family)

    def _check(
        self, noise: Noise, target: Target, position: PyTree, num_draws: Array
    ) -> Check | None:
        message = (
            f"The conditional that was worked out for {target.label} differs from log_density by "
            "{size:.3g}. It may be improper, as for a group with no data under a flat prior. If "
            "not, give that block jaxmc.hmc() or jaxmc.slice_sampler()."
        )
        check = super()._check(noise, target, position, num_draws)
        return check and replace(check, message=message)

    def value_types(self, target: Target, position: PyTree) -> dict[str, type]:
        return {}

    def spec(self, target: Target, position: PyTree, num_chains: int | None) -> Spec:
        spec = super().spec(target, position, num_chains)
        return replace(spec, user_code=(), least_chains=16, structured=tuple(leaf_names(position)))

    def tuner(self, target: Target, position: PyTree) -> Tuner:
        def name(kernel: Kernel, states: PyTree) -> tuple[Kernel, None]:
            return replace(self, family=self._family(target, position).name), None

        return Tuner(name)

    def __str__(self) -> str:
        return f"exact {self.family or 'conditional'}"
