"""A PyMC model with its data: its density, its values and its predictions."""

import contextlib
import copy
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmc.core.pytrees import PyTree
from jaxmc.core.variables import require_known
from jaxmc.interop.pymc_checks import with_checks
from jaxmc.interop.pymc_graphs import JaxFunction, Named, fixed, shape_of
from jaxmc.interop.redraws import Change, Fitted, is_same, kept_latents
from jaxmc.model.source import Annotations, Inputs, LogDensities, MapDraws, Source, improper_prior

Position = dict[str, Any]

_IMPROPER = ("FlatRV", "HalfFlatRV", "ICARRV")
# PyTensor interprets this many operations in about the time that it takes to compile a graph.
_MOST_INTERPRETED = 4e5


class PymcProgram(Source):
    """The position holds the variables in `mapped` unconstrained, by those transforms.

    A draw has these `deterministics` too. `data` may hold other values for some `pm.Data`.
    """

    def __init__(
        self, model: Any, mapped: Mapping[Any, Any], deterministics: Sequence[Any]
    ) -> None:
        self.model, self._free = model, [rv.name for rv in model.free_RVs]
        self._mapped = mapped
        self._shared = {x.name: x for x in model.data_vars if hasattr(x, "get_value")}
        self._as_read = self._state()
        self._functions: dict[Any, JaxFunction] = {}
        self._sampled, self._deterministics = self._graph(mapped), list(deterministics)

    def inputs(self) -> dict[str, Any]:
        return {name: self._as_read[0][shared] for name, shared in self._shared.items()}

    def _evaluated(
        self, graph: Callable[[], tuple[list[Any], Named]], position: Position, data: PyTree
    ) -> Named:
        """The outputs of a graph, with `data` in place of some `pm.Data`."""
        require_known(data := data or {}, self._shared, "data")
        shapes = tuple((name, np.shape(value)) for name, value in data.items())
        if (key := (graph.__name__, shapes)) not in self._functions:
            with self._with_data():
                free = {self._shared[name]: shape for name, shape in shapes}
                self._functions[key] = JaxFunction(*graph(), free)
        function = self._functions[key]
        values = function(*(position[name] for name in self._free), *data.values())
        return list(zip(function.names, map(jnp.asarray, values), strict=True))

    def _density_graph(self) -> tuple[list[Any], Named]:
        from pymc.logprob.transforms import SimplexTransform

        (inputs, terms, _), model = self._sampled, self.model
        pairs = zip(inputs, (model.rvs_to_transforms[rv] for rv in model.free_RVs), strict=True)
        simplexes = [value for value, transform in pairs if type(transform) is SimplexTransform]
        return inputs, with_checks(terms, simplexes, model.check_bounds)

    def _values_graph(self) -> tuple[list[Any], Named]:
        inputs, _, replaced = self._sampled
        return inputs, replaced([*self.model.free_RVs, *self._deterministics])

    def _natural_graph(self) -> tuple[list[Any], Named]:
        return self._graph({})[:2]

    def _state(self) -> tuple[dict[Any, Any], dict[str, Any]]:
        """All that `pm.set_data` changes: the shared values, and the coords."""
        shared = (*self.model.data_vars, *self.model.dim_lengths.values())
        return {x: x.get_value() for x in shared if hasattr(x, "get_value")}, dict(
            self.model.coords
        )

    def _restore(self, values: dict[Any, Any], coords: dict[str, Any]) -> None:
        self.model.coords.update(coords)
        for shared, value in values.items():
            shared.set_value(value)

    def _graph(
        self, mapped: Mapping[Any, Any], frees_observed: bool = False
    ) -> tuple[list[Any], Named, Callable[[Sequence[Any]], Named]]:
        """The inputs, the terms with the observed first, and a way to express other values.

        The inputs are the free variables, and after them the observed if it `frees_observed`.
        """
        from pymc.logprob.basic import transformed_conditional_logp
        from pymc.logprob.utils import replace_rvs_by_values

        model = self.model
        free = [*model.free_RVs, *(model.observed_RVs if frees_observed else ())]
        values = {rv: model.rvs_to_values[rv] for rv in (*model.observed_RVs, *model.free_RVs)}
        values |= {rv: (values[rv] if rv in mapped else rv).type(name=rv.name) for rv in free}
        maps = {"rvs_to_values": values, "rvs_to_transforms": dict.fromkeys(values) | dict(mapped)}

        def named(variables: Sequence[Any], expressions: Sequence[Any]) -> Named:
            return list(zip((x.name for x in variables), expressions, strict=True))

        def replaced(variables: Sequence[Any]) -> Named:
            return named(variables, replace_rvs_by_values(variables, **maps))

        terms = named(list(values), transformed_conditional_logp(list(values), **maps))
        return [values[rv] for rv in free], [*terms, *replaced(model.potentials)], replaced

    def __call__(self, position: Position, data: PyTree = None) -> Array:
        total = jnp.zeros(())
        for name, term in self._evaluated(self._density_graph, position, data):
            with jax.named_scope(name):
                total += jnp.sum(term)
        return total

    def prior_and_likelihood(self, position: Position, data: PyTree = None) -> tuple[Array, Array]:
        for rv in self.model.free_RVs:
            if type(rv.owner.op).__name__ in _IMPROPER:
                raise improper_prior(rv.name)
        parts = {True: jnp.zeros(()), False: jnp.zeros(())}
        for name, term in self._evaluated(self._density_graph, position, data):
            parts[name in self._free] += jnp.sum(term)
        return parts[True], parts[False]

    def draw_prior(self, key: Array, count: int, data: PyTree) -> Position:
        """PyTensor draws them, on the host."""
        from pytensor.graph import clone_replace

        model = self.model
        with self._with_data() as pymc:
            wanted = [
                self._mapped[rv].forward(rv, *rv.owner.inputs) if rv in self._mapped else rv
                for rv in model.free_RVs
            ]
            observed = {rv: model.rvs_to_values[rv] for rv in model.observed_RVs}
            wanted = clone_replace(wanted, observed, rebuild_strict=False)
            firsts = pymc.draw(wanted, random_seed=0, mode="FAST_COMPILE")
        types = [jax.dtypes.canonicalize_dtype(x.dtype) for x in firsts]
        # A callback's thread has no 64-bit types.
        narrow = [np.dtype(f"{dtype.kind}{min(dtype.itemsize, 4)}") for dtype in types]

        def draw(seed: Any) -> list[np.ndarray]:
            with self._with_data(), np.errstate(all="ignore"):
                drawn = pymc.draw(wanted, count, random_seed=int(seed), mode="FAST_COMPILE")
            return [np.asarray(x, dtype) for x, dtype in zip(drawn, narrow, strict=True)]

        shapes = map(jax.ShapeDtypeStruct, ((count, *x.shape) for x in firsts), narrow)
        seed = jax.random.bits(key, dtype=np.uint32)
        drawn = jax.pure_callback(draw, list(shapes), seed, vmap_method="sequential")
        return dict(zip(self._free, map(jnp.asarray, drawn, types), strict=True))

    def values(self, position: Position, data: PyTree = None) -> Position:
        return dict(self._evaluated(self._values_graph, position, data))

    def _read_with(self, data: PyTree) -> "PymcProgram":
        """The program as if the model had held this data when it was read."""
        if not data:
            return self
        other, (values, coords) = copy.copy(self), self._as_read
        given = {self._shared[x]: np.asarray(data[x], self._shared[x].dtype) for x in data}
        other._as_read, other._functions = (values | given, coords), {}
        return other

    @contextlib.contextmanager
    def _with_data(self, coords: Any = None, **changed: Any) -> Iterator[Any]:
        """The model with the data that it was read with, except for some. It is put back after."""
        import pymc

        if unknown := changed.keys() - self._shared.keys():
            raise ValueError(
                f"The model has no pm.Data called {unknown.pop()!r}. It has {list(self._shared)}."
            )
        require_known(coords or (), self.model.coords, "coords")
        before = self._state()
        try:
            self._restore(*self._as_read)
            # `set_data` would pass over a dimension that none of the changed data has.
            for name, labels in (coords or {}).items():
                if hasattr(self.model.dim_lengths[name], "set_value"):
                    self.model.set_dim(name, len(labels), labels)
            pymc.set_data(changed, self.model, coords=coords)
            yield pymc
        finally:
            self._restore(*before)

    def log_densities(self, draw: Position, data: PyTree = None) -> LogDensities:
        terms = dict(self._evaluated(self._natural_graph, draw, data))
        return LogDensities(
            joint=jnp.asarray(sum(term.sum() for term in terms.values())),
            likelihood={rv.name: terms[rv.name] for rv in self.model.observed_RVs},
            prior={name: terms[name] for name in self._free},
        )

    def labels(self, data: PyTree) -> Annotations:
        from pytensor.graph import ancestors

        model, self = self.model, self._read_with(data)
        with self._with_data():
            observed = {rv.name: fixed(model.rvs_to_values[rv]) for rv in model.observed_RVs}
        coords = {name: labels for name, labels in self._as_read[1].items() if labels is not None}
        dims = {
            name: [dim or f"{name}_dim_{axis}" for axis, dim in enumerate(axes)]
            for name, axes in model.named_vars_to_dims.items()
        }
        observing = set(ancestors([model.rvs_to_values[rv] for rv in model.observed_RVs]))
        constants = {
            x: value for x, value in self.inputs().items() if self._shared[x] not in observing
        }
        factors = [x.name for x in model.potentials]
        return Annotations(observed, coords, dims, factors=factors, constants=constants)

    def predict(self, key: Array, draws: PyTree, over: MapDraws, data: PyTree, new: Inputs) -> Any:
        if new.args:
            raise TypeError("A PyMC model takes new inputs by the names of its pm.Data: x=new_x.")
        from pytensor.graph import ancestors

        model, names, self = self.model, self._free, self._read_with(data)
        if new.kwargs or new.redraw:
            names = kept_latents(self._fitted(draws, new), {x: draws[x] for x in names}, new)
        kept = [rv for rv in model.free_RVs if rv.name in names]
        values = [np.asarray(draws[rv.name], rv.dtype) for rv in kept]
        # A variable with missing entries is whole only as a deterministic of its two parts.
        whole = [x for x in model.deterministics if set(ancestors([x])) & set(model.observed_RVs)]
        require_known(
            new.variables, [x.name for x in (*model.basic_RVs, *model.deterministics)], "variables"
        )
        if not (wanted := [model[name] for name in new.variables] or [*model.observed_RVs, *whole]):
            return {}
        # PyMC's own predictive sampler chooses which variables to redraw, differently by release.
        with self._with_data(**new.kwargs) as pymc:
            forward = partial(pymc.compile, kept, wanted, _seed(key), on_unused_input="ignore")
            simulate, lead = forward(mode="FAST_COMPILE"), jax.tree.leaves(draws)[0].shape[:2]
            if math.prod(lead) * len(simulate.maker.fgraph.apply_nodes) > _MOST_INTERPRETED:
                # PyTensor's Python code refuses an index out of range, and its numba code does not.
                simulate(*(x[0, 0] for x in values))
                simulate = forward()
            drawn = [simulate(*(x[index] for x in values)) for index in np.ndindex(lead)]
        columns = zip(wanted, zip(*drawn, strict=True), strict=True)
        return {x.name: np.reshape(each, lead + np.shape(each[0])) for x, each in columns}

    def _fitted(self, draws: PyTree, new: Inputs) -> Fitted:
        """The model as it was read, and how the new data and labels differ."""
        from pytensor.graph import ancestors

        model, (values, coords), labels = self.model, self._as_read, self.labels(None)
        with self._with_data(**new.kwargs):
            pairs = {x: Change(values[x], x.get_value()) for x in model.data_vars if x in values}
            shapes = {rv.name: tuple(shape_of(rv).tolist()) for rv in model.free_RVs}
            relabelled = {x for x, old in coords.items() if model.coords[x] != old}
        changed = {x: change for x, change in pairs.items() if not is_same(*change)}
        # A single number may be a length, which cannot be traced.
        arrays = [x for x, change in changed.items() if change.old.ndim]
        numbers = changed.keys() - arrays
        renamed = [name for name, dims in labels.dims.items() if relabelled.intersection(dims)]
        resized = [name for name, shape in shapes.items() if shape != draws[name].shape[2:]]

        def reads(expressions: Sequence[Any], data: Collection[Any]) -> bool:
            return any(x in data for x in ancestors(expressions, model.basic_RVs))

        return Fitted(
            terms=self._terms_by_site(arrays),
            observed={
                x.name: np.asarray(labels.observed[x.name], x.dtype) for x in model.observed_RVs
            },
            changes={x.name: changed[x] for x in arrays},
            shapes=shapes,
            moved=[rv.name for rv in model.free_RVs if reads(rv.owner.inputs, numbers)],
            relabelled=[*renamed, *resized],
            measured=[
                x.name for x in model.observed_RVs if reads([model.rvs_to_values[x]], changed)
            ],
            improper=[x.name for x in model.free_RVs if type(x.owner.op).__name__ in _IMPROPER],
        )

    def _terms_by_site(self, data: Sequence[Any]) -> Callable[[Position, Position], Position]:
        """Each term as a function of all sites, and of either these `pm.Data` or none."""

        @cache
        def converted(takes_data: bool) -> tuple[list[Any], JaxFunction]:
            with self._with_data():
                sites, terms, _ = self._graph({}, frees_observed=True)
                free = {x: x.get_value().shape for x in data if takes_data}
                return [*sites, *free], JaxFunction(sites, terms, free)

        def terms(sites: Position, given: Position) -> Position:
            inputs, function = converted(bool(given))
            found = function(*((sites | given)[x.name] for x in inputs))
            return dict(zip(function.names, map(jnp.asarray, found), strict=True))

        return terms

    def predict_prior(self, key: Array, num_draws: int, data: PyTree) -> Position:
        with self._with_data() as pymc:
            options = {"random_seed": _seed(key), "return_inferencedata": False}
            return pymc.sample_prior_predictive(num_draws, self.model, **options)


def _seed(key: Array) -> int:
    return int(jax.random.bits(key, dtype=np.uint32))
