"""Read a NumPyro model as the arguments of `sample`."""

import contextlib
import inspect
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from itertools import combinations, compress, islice
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmc.core.jaxprs import reached_outputs
from jaxmc.core.pytrees import PyTree, is_traced
from jaxmc.model import constraints
from jaxmc.model.constraints import Constraint
from jaxmc.model.data import Fixed, as_arrays, cast, clean_data, is_number_list, unfix, unwrap
from jaxmc.model.target import Target

Site = dict[str, Any]
Position = dict[str, Any]

# As many as NumPyro makes to find a start.
_ATTEMPTS = 100
# Starts move out by this factor each time, and so reach about 1e4 by the last attempt.
_GROWTH = 1.1
# The first feasible start may lie far out in a tail, so the best of this many is taken.
_CANDIDATES = 4

_NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
    TypeError,
)
_NAMED_SUPPORTS = {
    "real": constraints.real,
    "positive": constraints.positive,
    "nonnegative": constraints.positive,
    "simplex": constraints.simplex,
    "ordered_vector": constraints.ordered,
    "positive_ordered_vector": constraints.positive_ordered,
    "corr_cholesky": constraints.correlation_cholesky,
    "positive_definite": constraints.positive_definite,
    "circular": constraints.circular(),
    "sphere": constraints.unit_vector,
}


def from_numpyro(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """Keyword arguments for `sample`, as in `sample(key, **from_numpyro(model, x, y=y))`.

    The draws hold every latent and deterministic site, by name and on the natural scale. Array
    and pandas arguments travel in `data` under their parameters' names, unless the model needs
    their values while it is traced. A DataFrame arrives as a dict of its columns. A list stays a
    list, unless the model runs only if it is an array.

    A site whose support has no jaxmc constraint, or moves with another site or with the data, is
    sampled through NumPyro's bijection. Its entry in `init`, and in the position that a kernel
    sees, is then unconstrained. Subsampled plates and supports with no bijection are refused.
    """
    try:
        import numpyro  # noqa: F401
    except ImportError as error:
        raise ImportError("from_numpyro needs NumPyro: pip install numpyro") from error

    program, data = _read_arguments(model, inspect.signature(model).bind(*args, **kwargs))
    sites = program.propose(0)
    latents = {name: site for name, site in sites.items() if _is_latent(site)}
    if not latents:
        raise ValueError("The model has no latent site: every numpyro.sample in it is observed.")
    values = {name: site["value"] for name, site in latents.items()}

    try:
        with_latents, with_data = _moving_supports(program, values, data)
    except _NEEDS_VALUES:
        # Models often count groups with NumPy, which only works on constants.
        data = {}
        with_latents, with_data = _moving_supports(program, values, data)
    found = {
        name: _integers(site, name in with_latents)
        if site["fn"].support.is_discrete
        else (None if name in with_latents | with_data else _constraint(site["fn"].support))
        for name, site in latents.items()
    }
    imputed = [f"{n}_unobserved" for n in sites if f"{n}_observed" in sites]
    imputed = [name for name in imputed if name in latents]
    # A unit normal suits unconstrained numbers, whatever the scale of the bounds.
    bounded = constraints.Positive | constraints.Interval
    found |= {name: None for name in imputed if isinstance(found[name], bounded)}
    mapped = tuple(name for name in found if found[name] is None)
    origin = values | {name: _origin(latents[name]) for name in mapped}
    program = replace(program, mapped=mapped, fillers={name: origin[name] for name in imputed})
    declared = {name: found[name] for name in found if name not in mapped}
    init = _feasible_start(program, Target(program.log_density, data or None, declared), origin)
    keeps_more = mapped or any(site["type"] == "deterministic" for site in sites.values())
    return {
        "log_density": program.log_density,
        "init": as_arrays(init, "init"),
        "data": data or None,
        "constraints": declared,
        "keep": program.values if keeps_more else None,
    }


@dataclass(frozen=True, eq=False)
class _Program:
    """A model with its arguments. The position holds `mapped` sites unconstrained.

    `obs_mask` makes a latent site with an entry for every observation, and leaves those that were
    observed with no density. These get a unit normal around their value in `fillers`.
    """

    model: Callable[..., Any]
    call: inspect.BoundArguments
    mapped: Collection[str] = ()
    fillers: Position = field(default_factory=dict)

    def run(self, choose: Callable[[Site], Any], data: PyTree, seed: int = 0) -> dict[str, Site]:
        from numpyro import handlers

        arguments = {**self.call.arguments, **(data or {})}
        call = inspect.BoundArguments(self.call.signature, arguments)  # type: ignore[arg-type]
        model = handlers.seed(_refusing_subsamples(self.model), seed)
        model = handlers.substitute(model, substitute_fn=choose)
        return handlers.trace(model).get_trace(*call.args, **call.kwargs)

    def propose(self, attempt: int) -> dict[str, Site]:
        """The sites at a possible start, which may give some of them invalid parameters."""
        from numpyro import validation_enabled

        choose = partial(_propose, attempt, np.random.default_rng(attempt))
        with validation_enabled(False):
            return self.run(choose, None, attempt)

    def sites(self, position: Position, data: PyTree) -> dict[str, Site]:
        def choose(site: Site) -> Any:
            if not _is_latent(site):
                return None
            value = position[site["name"]]
            return _bijection(site)(value) if site["name"] in self.mapped else value

        return self.run(choose, data)

    def log_density(self, position: Position, data: PyTree = None) -> Array:
        total, sites = jnp.zeros(()), self.sites(position, data)
        for name, site in sites.items():
            if site["type"] != "sample":
                continue
            with jax.named_scope(site["name"]):
                terms, extra = site["fn"].log_prob(site["value"]), jnp.zeros(())
            if name in self.mapped:
                extra = _bijection(site).log_abs_det_jacobian(position[name], site["value"])
            if name in self.fillers:
                squares = (position[name] - self.fillers[name]) ** 2
                filler = -squares.reshape(*terms.shape, -1).sum(-1) / 2
                extra = jnp.where(_is_unused(name, sites), filler, extra)
            total += jnp.sum(terms if site["scale"] is None else site["scale"] * terms)
            total += extra.sum()
        return total

    def values(self, position: Position, data: PyTree = None) -> Position:
        sites = self.sites(position, data)
        kept = [n for n, site in sites.items() if n in position or site["type"] == "deterministic"]
        return {name: _stored(sites[name]) for name in kept}


def _read_arguments(
    model: Callable[..., Any], call: inspect.BoundArguments
) -> tuple[_Program, dict[str, PyTree]]:
    """The model with its arguments, and those of them that hold arrays.

    A list may be a setting, as in `[1] + hidden`, or observations. It stays a list, as it does in
    NumPyro, unless the model runs only if it is an array.
    """
    leaves, structure = jax.tree.flatten(dict(call.arguments), is_leaf=is_number_list)
    lists = {index for index, leaf in enumerate(leaves) if is_number_list(leaf)}

    def read(kept: set[int]) -> tuple[_Program, dict[str, PyTree]]:
        marked = [Fixed(leaf) if index in kept else leaf for index, leaf in enumerate(leaves)]
        given = clean_data(jax.tree.unflatten(structure, marked))
        data = {name: x for name, x in given.items() if any(map(np.ndim, jax.tree.leaves(x)))}
        bound = inspect.BoundArguments(call.signature, call.arguments | unfix(data))
        return _Program(model, bound), data

    def density(program: _Program) -> Array:
        sites = program.propose(0).items()
        return program.log_density({name: x["value"] for name, x in sites if _is_latent(x)})

    def runs(kept: set[int]) -> bool:
        try:
            jax.eval_shape(partial(density, read(kept)[0]))
        except Exception:  # An error that no choice avoids is raised when the model next runs.
            return False
        return True

    if not lists or runs(lists):
        return read(lists)
    fewest_first = (set(c) for size in range(len(lists)) for c in combinations(lists, size))
    kept = next(filter(runs, islice(fewest_first, _ATTEMPTS)), set())
    for index in sorted(lists - kept):
        kept |= {index} if runs(kept | {index}) else set()
    return read(kept)


def _refusing_subsamples(model: Callable[..., Any]) -> Callable[..., Any]:
    from numpyro import handlers

    def look(site: Site) -> bool:
        if site["type"] == "plate" and site["args"][1] not in (None, site["args"][0]):
            raise ValueError(
                f"Plate {site['name']!r} subsamples, so the density would be that of a part of the "
                "data. Remove subsample_size."
            )
        if site["type"] == "control_flow":
            # The body of a `scan` and the branches of a `cond` hide their plates from outside.
            bodies = (0,) if callable(site["args"][0]) else (1, 2)
            args = enumerate(site["args"])
            site["args"] = tuple(_refusing_subsamples(x) if i in bodies else x for i, x in args)
        return False

    return handlers.block(model, hide_fn=look)


def _is_unused(name: str, sites: dict[str, Site]) -> Array:
    """Which entries of the latent site from `obs_mask` were observed, or are masked padding."""
    from numpyro.distributions import ExpandedDistribution, MaskedDistribution

    def masks(site: Site) -> Iterator[Any]:
        fn = site["fn"]
        while isinstance(fn, MaskedDistribution | ExpandedDistribution):
            yield getattr(fn, "_mask", True)
            fn = fn.base_dist

    observed = sites[name.removesuffix("unobserved") + "observed"]
    is_observed = reduce(jnp.logical_and, masks(observed), jnp.bool_(True))
    # A plain `.mask(False)` is how NumPyro writes a flat prior on entries that are used.
    padding = (jnp.logical_not(mask) for mask in masks(sites[name]) if mask is not False)
    return reduce(jnp.logical_or, padding, is_observed)


def _stored(site: Site) -> Array:
    from numpyro.distributions import constraints as theirs

    value = site["value"]
    if _is_latent(site) and _elementwise(site["fn"].support) is theirs.corr_matrix:
        # Rounding would otherwise pass for a spread in the unit diagonal.
        return jnp.where(np.eye(value.shape[-1], dtype=bool), 1, value)
    return value


def _is_latent(site: Site) -> bool:
    return site["type"] == "sample" and not site["is_observed"]


def _bijection(site: Site) -> Any:
    from numpyro.distributions import biject_to

    try:
        return biject_to(site["fn"].support)
    except NotImplementedError:
        raise ValueError(
            f"Site {site['name']!r} has the support {site['fn'].support}, which has no map from "
            "unconstrained numbers. Rewrite it with numpyro.handlers.reparam."
        ) from None


def _shape(site: Site) -> tuple[int, ...]:
    return site["fn"].shape(site["kwargs"].get("sample_shape", ()))


def _origin(site: Site) -> np.ndarray:
    return np.zeros(_bijection(site).inverse_shape(_shape(site)))


def _propose(attempt: int, rng: np.random.Generator, site: Site) -> Any:
    """A start for one site. Discrete ones are left to their priors.

    The first is the unconstrained origin, since a prior may be improper or very wide. Later ones
    are in turn ever further from it, and from the prior.
    """
    from numpyro.distributions import constraints as theirs

    if not _is_latent(site) or site["fn"].support.is_discrete:
        return None
    if isinstance(_elementwise(site["fn"].support), type(theirs.sphere)):
        direction = 1 + attempt * rng.normal(size=_shape(site))
        return jnp.asarray(direction / np.linalg.norm(direction, axis=-1, keepdims=True))
    if attempt and attempt % 2 == 0:
        with contextlib.suppress(NotImplementedError):
            return site["fn"](**site["kwargs"])
    free = _origin(site)
    if attempt:
        # NumPyro's own scatter, and a common shift to find regions where all entries are large.
        free = rng.uniform(-2, 2, free.shape) + _GROWTH**attempt * rng.uniform(-1, 1)
    return _bijection(site)(jnp.asarray(free))


def _feasible_start(program: _Program, target: Target, origin: Position) -> Position:
    """The origin, unless its density is not finite and that of some other proposal is."""
    density = partial(jax.jit(Target.log_density), cast(target))
    if is_traced(at_origin := density(origin)) or np.isfinite(at_origin):
        return origin

    def position(attempt: int) -> Position:
        sites = program.propose(attempt)
        free = {name: _bijection(sites[name]).inv(sites[name]["value"]) for name in program.mapped}
        return {name: sites[name]["value"] for name in origin} | free

    feasible = (x for x in map(position, range(1, _ATTEMPTS)) if np.isfinite(density(x)))
    return max(islice(feasible, _CANDIDATES), key=density, default=origin)


def _moving_supports(
    program: _Program, position: Position, data: PyTree
) -> tuple[set[str], set[str]]:
    """The sites whose support is computed from the position, and those from the data."""

    def supports(position: Position, data: PyTree) -> dict[str, list[Any]]:
        sites = program.sites(position, unwrap(data))
        for site in filter(lambda site: site["type"] == "sample", sites.values()):
            site["fn"].log_prob(site["value"])  # This too may need the values of the data.
        return {name: jax.tree.leaves(sites[name]["fn"].support) for name in position}

    traced, shapes = jax.make_jaxpr(supports, return_shape=True)(position, data)
    names = [name for name, leaves in shapes.items() for _ in leaves]
    is_latent = np.arange(len(traced.in_avals)) < len(position)
    by_latents, by_data = (reached_outputs(traced, list(x)) for x in (is_latent, ~is_latent))
    return set(compress(names, by_latents)), set(compress(names, by_data))


def _elementwise(support: Any) -> Any:
    while hasattr(support, "base_constraint"):
        support = support.base_constraint
    return support


def _constraint(support: Any) -> Constraint | None:
    from numpyro.distributions import constraints as theirs

    support = _elementwise(support)
    for name, constraint in _NAMED_SUPPORTS.items():
        if type(support) is type(getattr(theirs, name)):
            return constraint
    if isinstance(support, theirs.zero_sum) and support.event_dim == 1:
        return constraints.sum_to_zero
    if isinstance(support, theirs.interval | theirs.greater_than | theirs.less_than):
        return constraints.interval(*_bounds(support))
    return None


def _bounds(support: Any) -> tuple[Any, Any]:
    return getattr(support, "lower_bound", -np.inf), getattr(support, "upper_bound", np.inf)


def _integers(site: Site, moves: bool) -> Constraint:
    from numpyro.distributions import constraints as theirs

    support = _elementwise(site["fn"].support)
    if type(support) is type(theirs.boolean):
        return constraints.integers(0, 1)
    if isinstance(support, theirs.integer_interval | theirs.integer_greater_than) and not moves:
        low, high = map(np.unique, _bounds(support))
        if low.size == high.size == 1:
            return constraints.integers(low[0], high[0])
    raise ValueError(
        f"Discrete site {site['name']!r} needs one fixed range of whole numbers for all its "
        "elements, but its support varies or ties them together. Sum it out of the model, or give "
        "it a fixed range and rule out the rest with numpyro.factor."
    )
