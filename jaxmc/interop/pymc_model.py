"""Read a PyMC model as the arguments of `sample`."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmc.core.pytrees import PyTree
from jaxmc.core.variables import require_known
from jaxmc.model import constraints
from jaxmc.model.constraints import Constraint
from jaxmc.model.source import Annotations, Inputs, MapDraws, Source, outdated

Position = dict[str, Any]

# The operations by which PyMC gathers conditions into one.
_CONJUNCTIONS = ("AND", "MakeVector", "DimShuffle", "ScalarFromTensor", "TensorFromScalar")


def from_pymc(model: Any) -> dict[str, Any]:
    """Keyword arguments for `sample`, as in `sample(key, **from_pymc(model))`.

    The draws hold every free and deterministic variable, by name and on the natural scale. A
    variable whose transform has no jaxmc constraint is sampled through that transform. Its entry in
    `init`, and in the position that a kernel sees, is then unconstrained. The model's data is read
    now, so call this again after `pm.set_data`.
    """
    try:
        import pymc
    except ImportError as error:
        raise ImportError("from_pymc needs PyMC: pip install pymc") from error
    if not isinstance(model, pymc.Model):
        raise TypeError(f"from_pymc takes a pymc.Model, but got {model!r}.")
    if not model.free_RVs:
        raise ValueError("The model has no free variable: every one in it is observed.")
    found = {rv: _constraint(model, rv) for rv in model.free_RVs}
    mapped = {rv: model.rvs_to_transforms[rv] for rv, each in found.items() if each is None}
    program, start = PymcProgram(model, mapped), model.initial_point(0)
    init = {rv.name: start[model.rvs_to_values[rv].name] for rv in found}
    for rv in found.keys() - mapped.keys():
        if transform := model.rvs_to_transforms[rv]:
            init[rv.name] = transform.backward(init[rv.name], *rv.owner.inputs).eval(
                mode="FAST_COMPILE"
            )
    return {
        "log_density": program,
        "init": init,
        "constraints": {rv.name: each for rv, each in found.items() if each is not None},
        "keep": program.values if mapped or model.deterministics else None,
    }


def _fixed(value: Any) -> np.ndarray | None:
    """The value of an expression, unless it depends on a random variable."""
    from pymc.pytensorf import rvs_in_graph
    from pytensor.tensor import as_tensor

    return None if rvs_in_graph([as_tensor(value)]) else as_tensor(value).eval(mode="FAST_COMPILE")


def _constraint(model: Any, rv: Any) -> Constraint | None:
    from pymc.logprob import transforms

    transform = model.rvs_to_transforms[rv]
    if rv.dtype.startswith(("int", "uint", "bool")):
        return _integers(rv)
    known = {
        type(None): constraints.real,
        transforms.LogTransform: constraints.positive,
        transforms.LogOddsTransform: constraints.interval(0, 1),
        transforms.SimplexTransform: constraints.simplex,
        transforms.CircularTransform: constraints.circular(),
    }
    if not isinstance(transform, transforms.IntervalTransform):
        return known.get(type(transform))
    ends = zip(transform.args_fn(*rv.owner.inputs), (-np.inf, np.inf), strict=True)
    low, high = (usual if end is None else _fixed(end) for end, usual in ends)
    return None if low is None or high is None else constraints.interval(low, high)


def _integers(rv: Any) -> Constraint:
    """A range that holds the support. PyMC's density is zero wherever that is narrower."""
    op = rv.owner.op
    name, parameters = type(op).__name__.removesuffix("RV"), getattr(op, "dist_params", None)
    if name in ("Multinomial", "DirichletMultinomial"):
        raise ValueError(f"The counts in {rv.name!r} have a fixed sum, which no kernel keeps.")
    ends: dict[str, Callable[..., Any]] = {
        "Bernoulli": lambda p: (0, 1),
        "Categorical": lambda p: (0, _shape(p)[-1] - 1),
        "Binomial": lambda n, p: (0, _fixed(n)),
        "BetaBinomial": lambda n, *_: (0, _fixed(n)),
        "DiscreteUniform": lambda low, high: (_fixed(low), _fixed(high)),
    }
    low, high = ends[name](*parameters(rv.owner)) if name in ends and parameters else (None, None)
    if name == "DiscreteMarkovChain":
        low, high = 0, _shape(rv.owner.inputs[0])[-1] - 1
    return constraints.integers(
        *(x if x is None else f(x) for x, f in ((low, np.min), (high, np.max)))
    )


def _shape(value: Any) -> np.ndarray:
    return value.shape.eval(mode="FAST_COMPILE")


def _walls(terms: Sequence[Any]) -> list[Any]:
    """Terms that are -inf where a parameter is invalid. PyMC's JAX code leaves those checks out.

    They stand beside the others, element by element, so that rows and sites stay apart.
    """
    from pymc.logprob.utils import CheckParameterValue
    from pytensor.graph import ancestors
    from pytensor.tensor import switch

    ops = ((x.owner.op, x.owner.inputs) for x in ancestors(terms) if x.owner)
    checked = (x[1:] for op, x in ops if isinstance(op, CheckParameterValue))
    found = (part for conditions in checked for each in conditions for part in _bounds(each))
    return [switch(bound, 0.0, -np.inf) for bound in dict.fromkeys(found)]


def _bounds(condition: Any) -> Iterator[Any]:
    """The elementwise parts of a condition, less any that ask for a sum to be close to a number.

    Those enclose no region, and their tolerances are too fine for float32.
    """

    def name(value: Any) -> str:
        op = value.owner and value.owner.op
        return type(getattr(op, "scalar_op", op)).__name__

    def is_closeness(value: Any) -> bool:
        inputs = value.owner.inputs if value.owner and value.dtype == "bool" else []
        return (name(value) == "LE" and name(inputs[0]) == "Abs") or any(map(is_closeness, inputs))

    if name(condition) in _CONJUNCTIONS:
        for part in condition.owner.inputs:
            yield from _bounds(part)
    elif not is_closeness(condition):
        yield condition


def _jaxified(inputs: Sequence[Any], outputs: Sequence[Any]) -> Callable[[Position], list[Array]]:
    was_double = jax.enable_x64.get_global()
    try:
        from pymc.sampling.jax import get_jaxified_graph

        def build(is_double: bool) -> Callable[..., list[Array]]:
            with jax.core.eval_context(), jax.enable_x64(is_double), _any_precision():
                return get_jaxified_graph(list(inputs), list(outputs))

        # A function holds its constants as JAX arrays, so each precision needs its own.
        by_precision = {is_double: build(is_double) for is_double in (False, True)}
    finally:
        # PyTensor turns 64-bit types on for the whole process when its JAX module is imported.
        jax.config.update("jax_enable_x64", was_double)

    def call(position: Position) -> list[Array]:
        with _any_precision():
            return by_precision[jax.enable_x64.value](*(position[each.name] for each in inputs))

    return call


def _any_precision() -> Any:
    """PyTensor asks for float64, and JAX warns when it gives the run's precision instead."""
    return warnings.catch_warnings(action="ignore", category=UserWarning)


class PymcProgram(Source):
    """The position holds the variables in `mapped` unconstrained, by those transforms."""

    def __init__(self, model: Any, mapped: Mapping[Any, Any]) -> None:
        self.model, self.kept = model, [*model.free_RVs, *model.deterministics]
        inputs, terms, replaced = self._graph(mapped)
        walls = _walls(terms) if model.check_bounds else []
        self._density = _jaxified(inputs, [sum(term.sum() for term in (*terms, *walls))])
        self._values = (
            _jaxified(inputs, replaced(self.kept)) if mapped or model.deterministics else None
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
                self.model.set_dim(name, len(labels), labels)
            pymc.set_data(changed, self.model, coords=coords)
            yield pymc
        finally:
            self._restore(*before)

    @cached_property
    def _natural(self) -> Callable[[Position], list[Array]]:
        with self._with_data():
            inputs, terms, _ = self._graph({})
            return _jaxified(
                inputs, [sum(x.sum() for x in terms), *terms[: len(self.model.observed_RVs)]]
            )

    def log_densities(self, draw: Position, data: PyTree = None) -> tuple[Array, Position]:
        joint, *pointwise = map(jnp.asarray, self._natural(draw))
        return joint, {rv.name: x for rv, x in zip(self.model.observed_RVs, pointwise, strict=True)}

    def labels(self, data: PyTree) -> Annotations:
        model = self.model
        with self._with_data():
            observed = {rv.name: _fixed(model.rvs_to_values[rv]) for rv in model.observed_RVs}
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
            shape, dims = tuple(_shape(rv).tolist()), fitted.dims.get(rv.name, ())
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
