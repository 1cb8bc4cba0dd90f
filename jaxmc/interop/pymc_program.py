"""A PyMC model with its data: its density, its values and its predictions."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmc.core.pytrees import PyTree
from jaxmc.core.variables import require_known
from jaxmc.interop.pymc_graphs import Position, fixed, jaxified, shape_of, with_checks
from jaxmc.model.source import Annotations, Inputs, MapDraws, Source, outdated


class PymcProgram(Source):
    """The position holds the variables in `mapped` unconstrained, by those transforms."""

    def __init__(self, model: Any, mapped: Mapping[Any, Any]) -> None:
        self.model, self.kept = model, [*model.free_RVs, *model.deterministics]
        inputs, terms, replaced = self._graph(mapped)
        terms = with_checks(terms) if model.check_bounds else terms
        self._density = jaxified(inputs, [sum(term.sum() for term in terms)])
        self._values = (
            jaxified(inputs, replaced(self.kept)) if mapped or model.deterministics else None
        )
        self._names = [x.name for x in model.data_vars if hasattr(x, "get_value")]
        self._as_read = self._state()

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

    def _graph(self, mapped: Mapping[Any, Any]) -> tuple[list[Any], list[Any], Callable[..., Any]]:
        """The inputs, each variable's terms with the observed first, and a way to express other
        values by those inputs."""
        from pymc.logprob.basic import transformed_conditional_logp
        from pymc.logprob.utils import replace_rvs_by_values

        model = self.model
        values = {rv: model.rvs_to_values[rv] for rv in (*model.observed_RVs, *model.free_RVs)}
        values |= {
            rv: (values[rv] if rv in mapped else rv).type(name=rv.name) for rv in model.free_RVs
        }
        maps = {"rvs_to_values": values, "rvs_to_transforms": dict.fromkeys(values) | dict(mapped)}

        def replaced(graphs: Sequence[Any]) -> list[Any]:
            return list(replace_rvs_by_values(graphs, **maps))

        terms = [*transformed_conditional_logp(list(values), **maps), *replaced(model.potentials)]
        return [values[rv] for rv in model.free_RVs], terms, replaced

    def __call__(self, position: Position) -> Array:
        return self._density(position)[0]

    def values(self, position: Position) -> Position:
        assert self._values
        return {x.name: value for x, value in zip(self.kept, self._values(position), strict=True)}

    @contextlib.contextmanager
    def _with_data(self, coords: Any = None, **changed: Any) -> Iterator[Any]:
        """The model with the data that it was read with, except for some. It is put back after."""
        import pymc

        if unknown := changed.keys() - set(self._names):
            raise ValueError(
                f"The model has no pm.Data called {unknown.pop()!r}. It has {self._names}."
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

    @cached_property
    def _natural(self) -> Callable[[Position], list[Array]]:
        with self._with_data():
            inputs, terms, _ = self._graph({})
            return jaxified(
                inputs, [sum(x.sum() for x in terms), *terms[: len(self.model.observed_RVs)]]
            )

    def log_densities(self, draw: Position, data: PyTree = None) -> tuple[Array, Position]:
        joint, *pointwise = map(jnp.asarray, self._natural(draw))
        return joint, {rv.name: x for rv, x in zip(self.model.observed_RVs, pointwise, strict=True)}

    def labels(self, data: PyTree) -> Annotations:
        model = self.model
        with self._with_data():
            observed = {rv.name: fixed(model.rvs_to_values[rv]) for rv in model.observed_RVs}
        coords = {name: labels for name, labels in self._as_read[1].items() if labels is not None}
        dims = {
            name: [dim or f"{name}_dim_{axis}" for axis, dim in enumerate(axes)]
            for name, axes in model.named_vars_to_dims.items()
        }
        return Annotations(observed, coords, dims, factors=[x.name for x in model.potentials])

    def predict(self, key: Array, draws: PyTree, over: MapDraws, data: PyTree, new: Inputs) -> Any:
        if new.args:
            raise TypeError("A PyMC model takes new inputs by the names of its pm.Data: x=new_x.")
        from pytensor.graph import ancestors

        model, fitted = self.model, self.labels(None)
        kept = [rv for rv in model.free_RVs if rv.name not in new.redraw]
        values = [np.asarray(draws[rv.name], rv.dtype) for rv in kept]
        # A variable with missing entries is whole only as a deterministic of its two parts.
        whole = [x for x in model.deterministics if set(ancestors([x])) & set(model.observed_RVs)]
        if not (wanted := [*model.observed_RVs, *whole]):
            return {}
        # PyMC's own predictive sampler chooses which variables to redraw, differently by release.
        with self._with_data(**new.kwargs) as pymc:
            forward = partial(pymc.compile, kept, wanted, _seed(key), on_unused_input="ignore")
            if new.kwargs:
                self._require_fitting(dict(zip(kept, values, strict=True)), fitted)
                # PyTensor's Python code refuses an index out of range, and its numba code does not.
                forward(mode="FAST_COMPILE")(*(x[0, 0] for x in values))
            simulate, lead = forward(), jax.tree.leaves(draws)[0].shape[:2]
            drawn = [simulate(*(x[index] for x in values)) for index in np.ndindex(lead)]
        columns = zip(wanted, zip(*drawn, strict=True), strict=True)
        return {x.name: np.reshape(each, lead + np.shape(each[0])) for x, each in columns}

    def _require_fitting(self, draws: dict[Any, np.ndarray], fitted: Annotations) -> None:
        """Raise an error if the model's data has rows or groups that the draws say nothing of."""
        from pytensor.graph import ancestors

        model, (values, coords) = self.model, self._as_read
        changed = {x for x, old in values.items() if not np.array_equal(x.get_value(), old)}
        changed |= set(model.free_RVs) - draws.keys()
        rows = {np.shape(x)[:1] for x in fitted.observed.values()} - {(), (1,)}
        for rv, value in draws.items():
            shape, dims = tuple(shape_of(rv).tolist()), fitted.dims.get(rv.name, ())
            reads = changed.intersection(ancestors(rv.owner.inputs, model.free_RVs))
            is_relabelled = any(model.coords.get(x) != coords.get(x) for x in dims)
            if shape != value.shape[2:] or is_relabelled or (reads and shape[:1] in rows):
                raise outdated(rv.name, value.shape[2:], shape)

    def predict_prior(self, key: Array, num_draws: int, data: PyTree) -> Position:
        with self._with_data() as pymc:
            options = {"random_seed": _seed(key), "return_inferencedata": False}
            return pymc.sample_prior_predictive(num_draws, self.model, **options)


def _seed(key: Array) -> int:
    return int(jax.random.bits(key, dtype=np.uint32))
