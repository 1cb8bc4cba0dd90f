"""A NumPyro model with its arguments: its density, its values and its predictions."""

import contextlib
import inspect
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmc.checks.indices import has_indices, index_checks
from jaxmc.core.in_numpy import briefly
from jaxmc.core.jaxprs import trace
from jaxmc.core.pytrees import PyTree
from jaxmc.interop.numpyro_supports import bijection, elementwise, is_sphere
from jaxmc.model.data import Columns, clean_data, unfix
from jaxmc.model.source import Annotations, Inputs, MapDraws, Source, outdated

Site = dict[str, Any]
Position = dict[str, Any]

# Starts move out by this factor each time, and so reach about 1e4 by the hundredth attempt.
_GROWTH = 1.1


@dataclass(frozen=True, eq=False)
class BoundModel(Source):
    """The position holds `mapped` sites unconstrained.

    `obs_mask` makes a latent site with an entry for every observation, and leaves those that were
    observed with no density. These get a unit normal around their value in `fillers`.
    """

    model: Callable[..., Any]
    call: inspect.BoundArguments
    mapped: Collection[str] = ()
    fillers: Position = field(default_factory=dict)

    def run(self, choose: Callable[[Site], Any], data: PyTree, seed: Any = 0) -> dict[str, Site]:
        from numpyro import handlers

        arguments = {**self.call.arguments, **(data or {})}
        call = inspect.BoundArguments(self.call.signature, arguments)  # type: ignore[arg-type]
        model = handlers.seed(_refusing_subsamples(self.model), seed)
        model = handlers.substitute(model, substitute_fn=choose)
        return handlers.trace(model).get_trace(*call.args, **call.kwargs)

    def propose(self, attempt: int, data: PyTree = None) -> dict[str, Site]:
        """The sites at a possible start, which may give some of them invalid parameters."""
        from numpyro import validation_enabled

        choose = partial(_propose, attempt, np.random.default_rng(attempt))
        with validation_enabled(False):
            return self.run(choose, data, attempt)

    def sites(self, position: Position, data: PyTree) -> dict[str, Site]:
        def choose(site: Site) -> Any:
            if not is_latent(site):
                return None
            value = position[site["name"]]
            return to_support(site)(value) if site["name"] in self.mapped else value

        return self.run(choose, data)

    def __call__(self, position: Position, data: PyTree = None) -> Array:
        total, sites = jnp.zeros(()), self.sites(position, data)
        for name, site in sites.items():
            if site["type"] != "sample":
                continue
            with jax.named_scope(site["name"]):
                terms, extra = site["fn"].log_prob(site["value"]), jnp.zeros(())
            if name in self.mapped:
                extra = to_support(site).log_abs_det_jacobian(position[name], site["value"])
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

    def log_densities(self, draw: Position, data: PyTree = None) -> tuple[Array, Position]:
        natural = replace(self, mapped=(), fillers={})
        observed = _observed(natural.sites(draw, data))
        pointwise = {name: x["fn"].log_prob(x["value"]) for name, x in observed.items()}
        return natural(draw, data), pointwise

    def labels(self, data: PyTree) -> Annotations:
        from numpyro.distributions import Unit

        sites = self.propose(0, data)
        observed = {name: np.asarray(x["value"]) for name, x in _observed(sites).items()}
        masks = {
            name: np.broadcast_to(mask, value.shape[: value.ndim - sites[name]["fn"].event_dim])
            for name, value in observed.items()
            if not (mask := reduce(np.logical_and, _masks(sites[name]), np.True_)).all()
        }
        dims = {x: found for x, site in sites.items() if x not in masks and (found := _dims(site))}
        factors = [name for name, x in sites.items() if isinstance(_layers(x)[-1], Unit)]
        unmasked = observed | {x: observed[x][masks[x]] for x in masks}
        return Annotations(unmasked, {}, dims, masks, factors)

    def predict(self, key: Array, draws: PyTree, over: MapDraws, data: PyTree, new: Inputs) -> Any:
        first = {name: jnp.asarray(leaf[0, 0]) for name, leaf in draws.items()}
        sites, program = replace(self, mapped=()).sites(first, data), self
        kept = {name for name, site in sites.items() if is_latent(site)} - new.redraw
        if new.args or new.kwargs:
            program, data = self._called(new.args, new.kwargs), None
            kept -= self.fillers.keys()
            program._require_fitting({name: first[name] for name in kept}, sites)

        def again(key: Array, draw: Position) -> Position:
            latents = {name: draw[name] for name in kept}
            return program._simulated(key, latents, data, sites, _observed(sites), is_fitted=True)

        return over(again, key)

    def _require_fitting(self, draw: Position, fitted: dict[str, Site]) -> None:
        """Raise an error if these inputs have rows or groups that a draw says nothing about."""
        rows = {np.shape(site["value"])[:1] for site in _observed(fitted).values()} - {(), (1,)}

        def checked(site: Site) -> Any:
            value, old = draw.get(site["name"]), fitted.get(site["name"], {})
            # A scan that has grown draws its further steps by itself.
            if value is not None and not old.get("_control_flow_done"):
                shape, is_by_row = _shape(site), value.shape[:1] in rows
                has_grown = len(shape) != value.ndim or np.greater(shape, value.shape).any()
                priors = (each["fn"].log_prob(value) for each in (site, old))
                if has_grown or (is_by_row and (shape != value.shape or not np.allclose(*priors))):
                    raise outdated(site["name"], value.shape, shape)
            return value

        def parameters(draw: Position) -> list[Array]:
            sites = self.run(lambda site: draw.get(site["name"]), None)
            return jax.tree.leaves([x["fn"] for x in sites.values() if x["type"] == "sample"])

        self.run(checked, None)
        if has_indices(jaxpr := trace(parameters, draw)):
            watch = partial(index_checks, jaxpr, names=[""] * len(draw))
            for check in briefly(watch, leaves := jax.tree.leaves(draw))(leaves):
                if check.severity > 1:
                    raise IndexError(f"{check.problem.message} A new group needs redraw=.")

    def predict_prior(self, key: Array, num_draws: int, data: PyTree) -> Position:
        sites = self.propose(0, data)
        names = [n for n, x in sites.items() if is_latent(x) or x["type"] == "deterministic"]
        simulate = partial(
            self._simulated, given={}, data=data, fitted=sites, names=[*names, *_observed(sites)]
        )
        return jax.jit(jax.vmap(simulate))(jax.random.split(key, num_draws))

    def _simulated(
        self,
        key: Array,
        given: Position,
        data: PyTree,
        fitted: dict[str, Site],
        names: Collection[str],
        is_fitted: bool = False,
    ) -> Position:
        """The values of some sites, with a new draw in place of each observation.

        Once the model `is_fitted`, what depends on an observation, such as a covariate with gaps,
        sees the value that was passed.
        """
        observed = _observed(fitted)
        first, *rest = jax.random.split(key, len(observed) + 1)
        # With no `obs_mask`, NumPyro no longer splits a site in two.
        keys = dict(zip(observed, rest, strict=True))
        keys = {name.removesuffix("_observed"): key for name, key in keys.items()} | keys
        # One key cannot serve every pass of a scan, so its sites are drawn once it has ended.
        held = {x for x in keys if is_fitted or observed.get(x, {}).get("_control_flow_done")}

        def redrawn(site: Site) -> Array:
            fn, shape = site["fn"], np.shape(site["value"])
            batch = np.broadcast_shapes(fn.batch_shape, shape[: len(shape) - fn.event_dim])
            return fn.expand(batch).sample(keys[site["name"]])

        def choose(site: Site) -> Any:
            is_due = site["name"] in observed.keys() - held and site.get("is_observed")
            return redrawn(site) if is_due else given.get(site["name"])

        sites = self.run(choose, data, first)
        late = {x: redrawn(sites[x]) for x in held if sites.get(x, {}).get("is_observed")}
        names = [name if name in sites else name.removesuffix("_observed") for name in names]
        return {name: late.get(name, sites[name]["value"]) for name in names}

    def _called(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "BoundModel":
        """The model with new arguments, each read as it was in the first call."""
        call = self.call.signature.bind(*args, **kwargs)
        for name, value in call.arguments.items():
            if isinstance(self.call.arguments.get(name), np.ndarray | jax.Array | Columns):
                call.arguments[name] = unfix(clean_data(value))
        return replace(self, call=call)


def _observed(sites: dict[str, Site]) -> dict[str, Site]:
    """The observed sites, without those that `factor` makes."""
    return {
        name: site
        for name, site in sites.items()
        if site["type"] == "sample" and site["is_observed"] and np.size(site["value"])
    }


def _dims(site: Site) -> list[str]:
    """The names of a site's axes, if its plates give any."""
    if site["type"] not in ("sample", "deterministic") or not np.size(site["value"]):
        return []
    shape, event = np.shape(site["value"]), getattr(site.get("fn"), "event_dim", 0)
    names = {
        axis: plate.name
        for plate in site.get("cond_indep_stack", ())
        if (axis := len(shape) - event + plate.dim) >= 0 and shape[axis] == plate.size
    }
    return [names.get(i, f"{site['name']}_dim_{i}") for i in range(len(shape) * bool(names))]


def to_support(site: Site) -> Any:
    return bijection(site["name"], site["fn"].support)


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


def _layers(site: Site) -> list[Any]:
    """A site's distribution, and each that it masks or expands."""
    from numpyro.distributions import ExpandedDistribution, MaskedDistribution

    layers = [site.get("fn")]
    while isinstance(outer := layers[-1], MaskedDistribution | ExpandedDistribution):
        layers.append(outer.base_dist)
    return layers


def _masks(site: Site) -> Iterator[Any]:
    return (getattr(fn, "_mask", True) for fn in _layers(site)[:-1])


def _is_unused(name: str, sites: dict[str, Site]) -> Array:
    """Which entries of the latent site from `obs_mask` were observed, or are masked padding."""
    observed = sites[name.removesuffix("unobserved") + "observed"]
    is_observed = reduce(jnp.logical_and, _masks(observed), jnp.bool_(True))
    # A plain `.mask(False)` is how NumPyro writes a flat prior on entries that are used.
    padding = (jnp.logical_not(mask) for mask in _masks(sites[name]) if mask is not False)
    return reduce(jnp.logical_or, padding, is_observed)


def _stored(site: Site) -> Array:
    from numpyro.distributions import constraints as theirs

    value = site["value"]
    if is_latent(site) and elementwise(site["fn"].support) is theirs.corr_matrix:
        # Rounding would otherwise pass for a spread in the unit diagonal.
        return jnp.where(np.eye(value.shape[-1], dtype=bool), 1, value)
    return value


def is_latent(site: Site) -> bool:
    return site["type"] == "sample" and not site["is_observed"]


def _shape(site: Site) -> tuple[int, ...]:
    return site["fn"].shape(site["kwargs"].get("sample_shape", ()))


def origin_of(site: Site) -> np.ndarray:
    return np.zeros(to_support(site).inverse_shape(_shape(site)))


def _propose(attempt: int, rng: np.random.Generator, site: Site) -> Any:
    """A start for one site. Discrete ones are left to their priors.

    The first is the unconstrained origin, since a prior may be improper or very wide. Later ones
    are in turn ever further from it, and from the prior.
    """

    if not is_latent(site) or site["fn"].support.is_discrete:
        return None
    if is_sphere(site["fn"].support):
        direction = 1 + attempt * rng.normal(size=_shape(site))
        return jnp.asarray(direction / np.linalg.norm(direction, axis=-1, keepdims=True))
    if attempt and attempt % 2 == 0:
        with contextlib.suppress(NotImplementedError):
            return site["fn"](**site["kwargs"])
    free = origin_of(site)
    if attempt:
        # NumPyro's own scatter, and a common shift to find regions where all entries are large.
        free = rng.uniform(-2, 2, free.shape) + _GROWTH**attempt * rng.uniform(-1, 1)
    return to_support(site)(jnp.asarray(free))
