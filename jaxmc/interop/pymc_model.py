"""Read a PyMC model as the arguments of `sample`."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.core.pytrees import collector_paused
from jaxmc.core.variables import require_known
from jaxmc.interop.pymc_graphs import fixed, shape_of
from jaxmc.interop.pymc_program import Position, PymcProgram
from jaxmc.interop.starts import ATTEMPTS, feasible_start, scattered
from jaxmc.model import constraints
from jaxmc.model.constraints import Constraint
from jaxmc.model.coordinates import Coordinates
from jaxmc.model.target import Target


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
    return read_pymc(model, model.deterministics)


@collector_paused()
def read_pymc(model: Any, deterministics: Sequence[Any]) -> dict[str, Any]:
    """The arguments of `sample`, for draws that hold these deterministics."""
    if not model.free_RVs:
        raise ValueError("The model has no free variable: every one in it is observed.")
    found = {rv: _constraint(model, rv) for rv in model.free_RVs}
    mapped = {rv: model.rvs_to_transforms[rv] for rv, each in found.items() if each is None}
    program = PymcProgram(model, mapped, deterministics)
    declared = {rv.name: each for rv, each in found.items() if each is not None}
    target, first = Target(program, None, declared), _start_function(model, mapped)(0)
    return {
        "log_density": program,
        "init": feasible_start(target, first, _other_starts(model, mapped, target, first)),
        "constraints": declared,
        "keep": program.values if mapped or deterministics else None,
    }


def pymc_start(call: Mapping[str, Any], initvals: Mapping[Any, Any]) -> Position:
    """The `init` of a model that has been read, with these natural values by variable or name."""
    model = call["log_density"].model
    named = {getattr(key, "name", key): value for key, value in initvals.items()}
    require_known(named, call["init"], "initvals")
    mapped = [rv for rv in model.free_RVs if rv.name not in call["constraints"]]
    overrides = {model[name]: value for name, value in named.items()}
    return _start_function(model, mapped, overrides=overrides)(0)


def _start_function(
    model: Any, mapped: Collection[Any], strategy: str = "support_point", overrides: Any = None
) -> Callable[[int], Position]:
    """PyMC's start for a seed, with the variables in `mapped` unconstrained."""
    from pymc.initial_point import make_initial_point_fn

    prepare = partial(
        make_initial_point_fn, model=model, default_strategy=strategy, overrides=overrides
    )
    natural = prepare(return_transformed=False)
    if not mapped:
        return natural
    transformed = prepare(return_transformed=True)

    def start(seed: int) -> Position:
        free = transformed(seed)
        return natural(seed) | {rv.name: free[model.rvs_to_values[rv].name] for rv in mapped}

    return start


def _other_starts(
    model: Any, mapped: Collection[Any], target: Target, first: Position
) -> Iterator[Position]:
    """Starts that are in turn ever further from the unconstrained origin, and from the prior."""
    from_prior, rng = _start_function(model, mapped, "prior"), np.random.default_rng(0)
    limits = target.constraints_of(first)
    is_discrete = tuple(isinstance(each, constraints.Integers) for each in limits)
    space = Coordinates(target, jax.tree.map(jnp.asarray, first), is_discrete)
    for attempt in range(1, ATTEMPTS // 2):
        coordinates = jnp.asarray(scattered(2 * attempt, rng, (space.dimension,)))
        yield jax.tree.map(np.asarray, space.constrain(coordinates)[0])
        try:
            drawn = from_prior(attempt)
        except (NotImplementedError, ValueError, AssertionError):
            continue  # The prior is improper, or what was drawn is invalid for a later variable.
        yield drawn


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
    low, high = (usual if end is None else fixed(end) for end, usual in ends)
    return None if low is None or high is None else constraints.interval(low, high)


def _integers(rv: Any) -> Constraint:
    """A range that holds the support. PyMC's density is zero wherever that is narrower."""
    op = rv.owner.op
    name, parameters = type(op).__name__.removesuffix("RV"), getattr(op, "dist_params", None)
    if name in ("Multinomial", "DirichletMultinomial"):
        raise ValueError(f"The counts in {rv.name!r} have a fixed sum, which no kernel keeps.")
    ends: dict[str, Callable[..., Any]] = {
        "Bernoulli": lambda p: (0, 1),
        "Categorical": lambda p: (0, shape_of(p)[-1] - 1),
        "Binomial": lambda n, p: (0, fixed(n)),
        "BetaBinomial": lambda n, *_: (0, fixed(n)),
        "DiscreteUniform": lambda low, high: (fixed(low), fixed(high)),
    }
    low, high = ends[name](*parameters(rv.owner)) if name in ends and parameters else (None, None)
    if name == "DiscreteMarkovChain":
        low, high = 0, shape_of(rv.owner.inputs[0])[-1] - 1
    return constraints.integers(
        *(x if x is None else f(x) for x, f in ((low, np.min), (high, np.max)))
    )
