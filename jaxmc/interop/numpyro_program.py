"""A NumPyro model with its arguments: its density, its values and its predictions."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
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
from jaxmc.core.pytrees import PyTree, is_key
from jaxmc.core.variables import require_known
from jaxmc.interop.numpyro_changes import compared
from jaxmc.interop.numpyro_sites import (
    Position,
    Site,
    dims_of,
    is_latent,
    is_unused,
    layers_of,
    masks_of,
    observed_sites,
    proposed_value,
    refusing_subsamples,
    require_proper,
    stored_value,
    to_support,
)
from jaxmc.interop.redraws import is_same, kept_latents
from jaxmc.model.data import Columns, as_arrays, clean_data, unfix
from jaxmc.model.source import Annotations, Inputs, LogDensities, MapDraws, Source

_VALUED = ("sample", "deterministic")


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

        call = self._with_arguments(data).call
        model = handlers.seed(refusing_subsamples(self.model), seed)
        model = handlers.substitute(model, substitute_fn=choose)
        return handlers.trace(model).get_trace(*call.args, **call.kwargs)

    def inputs(self) -> dict[str, Any]:
        return dict(self.call.arguments)

    def propose(self, attempt: int, data: PyTree = None) -> dict[str, Site]:
        """The sites at a possible start, which may give some of them invalid parameters."""
        from numpyro import validation_enabled

        choose = partial(proposed_value, attempt, np.random.default_rng(attempt))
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
        total = jnp.zeros(())
        for site, terms, extra in self._terms(position, data):
            total += jnp.sum(terms if site["scale"] is None else site["scale"] * terms)
            total += extra.sum()
        return total

    def _terms(self, position: Position, data: PyTree) -> Iterator[tuple[Site, Array, Array]]:
        """Each sample site with its log probabilities, and what its place in the position adds."""
        sites = self.sites(position, data)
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
                extra = jnp.where(is_unused(name, sites), filler, extra)
            yield site, terms, extra

    def prior_and_likelihood(self, position: Position, data: PyTree = None) -> tuple[Array, Array]:
        prior = likelihood = jnp.zeros(())
        for site, terms, extra in self._terms(position, data):
            if is_latent(site):
                require_proper(site["name"], site["fn"])
                prior += jnp.sum(terms) + extra.sum()
            if site["scale"] is not None:
                likelihood += jnp.sum((site["scale"] - is_latent(site)) * terms)
            elif not is_latent(site):
                likelihood += jnp.sum(terms)
        return prior, likelihood

    def draw_prior(self, key: Array, count: int, data: PyTree) -> Position:
        def draw(key: Array) -> Position:
            sites = self.run(lambda site: None, data, key)
            return {
                name: to_support(site).inv(site["value"]) if name in self.mapped else site["value"]
                for name, site in sites.items()
                if is_latent(site)
            }

        return jax.vmap(draw)(jax.random.split(key, count))

    def values(self, position: Position, data: PyTree = None) -> Position:
        sites = self.sites(position, data)
        kept = [n for n, site in sites.items() if n in position or site["type"] == "deterministic"]
        return {name: stored_value(sites[name]) for name in kept}

    def log_densities(self, draw: Position, data: PyTree = None) -> LogDensities:
        natural = replace(self, mapped=(), fillers={})
        sites = natural.sites(draw, data)
        latent = {name: site for name, site in sites.items() if is_latent(site)}
        likelihood, prior = (
            {name: site["fn"].log_prob(site["value"]) for name, site in each.items()}
            for each in (observed_sites(sites), latent)
        )
        return LogDensities(natural(draw, data), likelihood, prior)

    def labels(self, data: PyTree) -> Annotations:
        from numpyro.distributions import Unit

        sites = self.propose(0, data)
        observed = {name: np.asarray(x["value"]) for name, x in observed_sites(sites).items()}
        masks = {
            name: np.broadcast_to(mask, value.shape[: value.ndim - sites[name]["fn"].event_dim])
            for name, value in observed.items()
            if not (mask := reduce(np.logical_and, masks_of(sites[name]), np.True_)).all()
        }
        dims = {
            x: found for x, site in sites.items() if x not in masks and (found := dims_of(site))
        }
        factors = [name for name, x in sites.items() if isinstance(layers_of(x)[-1], Unit)]
        unmasked = observed | {x: observed[x][masks[x]] for x in masks}
        constants = _constants(self._with_arguments(data).call.arguments, observed)
        return Annotations(unmasked, {}, dims, masks, factors, constants)

    def predict(self, key: Array, draws: PyTree, over: MapDraws, data: PyTree, new: Inputs) -> Any:
        first = {name: jnp.asarray(leaf[0, 0]) for name, leaf in draws.items()}
        natural = replace(self, mapped=())._with_arguments(data)
        sites = natural.sites(first, None)
        program = natural._called(new.args, new.kwargs) if new.args or new.kwargs else natural
        kept = [name for name, site in sites.items() if is_latent(site)]
        if new.variables:
            offered = [x for x, site in program.propose(0).items() if site["type"] in _VALUED]
            require_known(new.variables, offered, "variables")
        lengths: dict[str, slice] = {}
        if program is not natural:
            # What was imputed belongs to the fitted gaps.
            new = new._replace(redraw=new.redraw | (self.fillers.keys() - new.reuse))
        if program is not natural or new.redraw:
            fitted = compared(natural, program, sites)
            kept = kept_latents(fitted, {name: draws[name] for name in kept}, new)
            kept = [name for name in kept if name in fitted.shapes]
            lengths = {name: slice(fitted.shapes[name][0]) for name in fitted.series}

        def latents(draw: Position) -> Position:
            return {name: draw[name][lengths.get(name, ...)] for name in kept}

        def again(key: Array, draw: Position) -> Position:
            wanted = new.variables or observed_sites(sites)
            return program._simulated(key, latents(draw), None, sites, wanted, is_fitted=True)

        if program is not natural:
            program._require_valid_indices(latents(first))
        return over(again, key)

    def _with_arguments(self, data: PyTree) -> "BoundModel":
        arguments = {**self.call.arguments, **(data or {})}
        return replace(self, call=inspect.BoundArguments(self.call.signature, arguments))  # type: ignore[arg-type]

    def _require_valid_indices(self, draw: Position) -> None:
        """Raise an error if these inputs name a group that a draw says nothing about."""

        def parameters(draw: Position) -> list[Array]:
            sites = self.run(lambda site: draw.get(site["name"]), None)
            return jax.tree.leaves([x["fn"] for x in sites.values() if x["type"] == "sample"])

        if has_indices(jaxpr := trace(parameters, draw)):
            watch = partial(index_checks, jaxpr, names=[""] * len(draw))
            for check in briefly(watch, leaves := jax.tree.leaves(draw))(leaves):
                if check.severity > 1:
                    raise IndexError(f"{check.problem.message} A new group needs redraw=.")

    def predict_prior(self, key: Array, num_draws: int, data: PyTree) -> Position:
        sites = self.propose(0, data)
        names = [n for n, x in sites.items() if is_latent(x) or x["type"] == "deterministic"]
        simulate = partial(
            self._simulated,
            given={},
            data=data,
            fitted=sites,
            names=[*names, *observed_sites(sites)],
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
        observed = observed_sites(fitted)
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


def _constants(arguments: Mapping[str, Any], observed: Position) -> dict[str, np.ndarray]:
    """The arrays among a model's arguments that are no observations, each under its last name."""
    found = {}
    for path, leaf in jax.tree.leaves_with_path(as_arrays(dict(arguments), "data")):
        is_array = isinstance(leaf, np.ndarray | jax.Array) and not is_key(leaf)
        if is_array and not any(is_same(np.asarray(leaf), x) for x in observed.values()):
            name = jax.tree_util.keystr(path[-1:], simple=True)
            is_free = name.isidentifier() and name not in found
            found[name if is_free else jax.tree_util.keystr(path, simple=True, separator=".")] = (
                leaf
            )
    return jax.tree.map(np.asarray, found)
