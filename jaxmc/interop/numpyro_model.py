"""Read a NumPyro model as the arguments of `sample`."""

import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmc.model import constraints
from jaxmc.model.constraints import Constraint
from jaxmc.model.data import Columns, as_arrays, clean_data, unwrap

Site = dict[str, Any]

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
}


def from_numpyro(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """Keyword arguments for `sample`, as in `sample(key, **from_numpyro(model, x, y=y))`.

    The draws hold every latent and deterministic site, by name and on the natural scale. Array
    and pandas arguments travel in `data` under their parameters' names, unless the model needs
    their values while it is traced. A DataFrame arrives as a dict of its columns.

    A site whose support has no jaxmc constraint, or moves with another site or with the data, is
    sampled through NumPyro's bijection. Its entry in `init`, and in the position that a kernel
    sees, is then unconstrained. Subsampled plates and supports with no bijection are refused.
    """
    try:
        import numpyro  # noqa: F401
    except ImportError as error:
        raise ImportError("from_numpyro needs NumPyro: pip install numpyro") from error

    call = inspect.signature(model).bind(*args, **kwargs)
    given = {name: clean_data({name: value})[name] for name, value in call.arguments.items()}
    data = {name: value for name, value in given.items() if _holds_arrays(value)}
    call.arguments.update({name: as_arrays(call.arguments[name], name, Columns) for name in data})
    program = _Program(model, call)
    sites = program.run(_first_value, None)
    latents = {name: site for name, site in sites.items() if _is_latent(site)}
    if not latents:
        raise ValueError("The model has no latent site: every numpyro.sample in it is observed.")
    init = {name: site["value"] for name, site in latents.items()}

    try:
        with_latents, with_data = _moving_supports(program, init, data)
    except _NEEDS_VALUES:
        # Models often count groups with NumPy, which only works on constants.
        data = {}
        with_latents, with_data = _moving_supports(program, init, data)
    found = {
        name: _integers(site, name in with_latents)
        if site["fn"].support.is_discrete
        else (None if name in with_latents | with_data else _constraint(site["fn"].support))
        for name, site in latents.items()
    }
    mapped = tuple(name for name in found if found[name] is None)
    program = replace(program, mapped=mapped)
    init |= {name: _origin(latents[name]) for name in mapped}
    keeps_more = mapped or any(site["type"] == "deterministic" for site in sites.values())
    return {
        "log_density": program.log_density,
        "init": as_arrays(init, "init"),
        "data": data or None,
        "constraints": {name: found[name] for name in found if name not in mapped},
        "keep": program.values if keeps_more else None,
    }


@dataclass(frozen=True, eq=False)
class _Program:
    """A model with its arguments. The position holds `mapped` sites unconstrained."""

    model: Callable[..., Any]
    call: inspect.BoundArguments
    mapped: Collection[str] = ()

    def run(self, choose: Callable[[Site], Any], data: dict[str, Any] | None) -> dict[str, Site]:
        from numpyro import handlers

        arguments = {**self.call.arguments, **(data or {})}
        call = inspect.BoundArguments(self.call.signature, arguments)  # type: ignore[arg-type]
        model = handlers.substitute(handlers.seed(self.model, 0), substitute_fn=choose)
        return handlers.trace(model).get_trace(*call.args, **call.kwargs)

    def sites(self, position: dict[str, Array], data: dict[str, Any] | None) -> dict[str, Site]:
        def choose(site: Site) -> Any:
            if not _is_latent(site):
                return None
            value = position[site["name"]]
            return _bijection(site)(value) if site["name"] in self.mapped else value

        return self.run(choose, data)

    def log_density(self, position: dict[str, Array], data: Any = None) -> Array:
        total = jnp.zeros(())
        for name, site in self.sites(position, data).items():
            if site["type"] != "sample":
                continue
            terms = site["fn"].log_prob(site["value"])
            total += jnp.sum(terms if site["scale"] is None else site["scale"] * terms)
            if name in self.mapped:
                total += jnp.sum(
                    _bijection(site).log_abs_det_jacobian(position[name], site["value"])
                )
        return total

    def values(self, position: dict[str, Array], data: Any = None) -> dict[str, Array]:
        sites = self.sites(position, data)
        kept = [n for n, site in sites.items() if n in position or site["type"] == "deterministic"]
        return {name: _stored(sites[name]) for name in kept}


def _stored(site: Site) -> Array:
    from numpyro.distributions import constraints as theirs

    value = site["value"]
    if _is_latent(site) and _elementwise(site["fn"].support) is theirs.corr_matrix:
        # Rounding would otherwise pass for a spread in the unit diagonal.
        return jnp.where(np.eye(value.shape[-1], dtype=bool), 1, value)
    return value


def _holds_arrays(value: Any) -> bool:
    return any(np.ndim(leaf) > 0 for leaf in jax.tree.leaves(value))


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


def _origin(site: Site) -> np.ndarray:
    shape = site["fn"].shape(site["kwargs"].get("sample_shape", ()))
    return np.zeros(_bijection(site).inverse_shape(shape))


def _first_value(site: Site) -> Any:
    """A start that needs no draw from a continuous prior, which may be improper or very wide."""
    if site["type"] == "plate" and site["args"][1] not in (None, site["args"][0]):
        raise ValueError(
            f"Plate {site['name']!r} subsamples, so the density would be that of a part of the "
            "data. Remove subsample_size."
        )
    if not _is_latent(site) or site["fn"].support.is_discrete:
        return None
    return _bijection(site)(jnp.asarray(_origin(site)))


def _moving_supports(
    program: _Program, position: dict[str, Any], data: dict[str, Any]
) -> tuple[set[str], set[str]]:
    """The sites whose support is computed from the position, and those from the data."""

    def supports(position: dict[str, Array], data: dict[str, Any]) -> dict[str, list[Any]]:
        sites = program.sites(position, unwrap(data))
        return {name: jax.tree.leaves(sites[name]["fn"].support) for name in position}

    traced, shapes = jax.make_jaxpr(supports, return_shape=True)(position, data)
    names = [name for name, leaves in shapes.items() for _ in leaves]
    jaxpr = traced.jaxpr

    def reached_from(inputs: list[Any]) -> set[str]:
        reached = set(map(id, inputs))
        for equation in jaxpr.eqns:
            if reached.intersection(map(id, equation.invars)):
                reached.update(map(id, equation.outvars))
        return {name for name, out in zip(names, jaxpr.outvars, strict=True) if id(out) in reached}

    return reached_from(jaxpr.invars[: len(position)]), reached_from(jaxpr.invars[len(position) :])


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
