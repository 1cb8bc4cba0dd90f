"""Read a NumPyro model as the arguments of `sample`."""

import contextlib
import copy
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import combinations, compress, islice
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxmc.core.in_numpy import briefly
from jaxmc.core.jaxprs import reached_outputs
from jaxmc.core.pytrees import PyTree, collector_paused
from jaxmc.core.variables import require_known
from jaxmc.interop.numpyro_program import BoundModel
from jaxmc.interop.numpyro_sites import Position, is_latent, origin_of, to_support
from jaxmc.interop.numpyro_supports import (
    constraint_for,
    held_support,
    integers_for,
    is_sphere,
    limits_of,
    released_support,
    support_of,
)
from jaxmc.interop.redraws import NEEDS_VALUES
from jaxmc.interop.starts import ATTEMPTS, feasible_start
from jaxmc.model import constraints
from jaxmc.model.containers import is_labelled, is_number_list
from jaxmc.model.data import (
    Fixed,
    as_arrays,
    clean_data,
    unfix,
    unwrap,
)
from jaxmc.model.target import Target


@collector_paused()
def from_numpyro(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """Keyword arguments for `sample`, as in `sample(key, **from_numpyro(model, x, y=y))`.

    The draws hold every latent and deterministic site, by name and on the natural scale. Array
    and pandas arguments travel in `data` under their parameters' names. A model that needs their
    values while it is traced, or calls pandas on them, gets them as they were given. A list stays
    a list, unless the model runs only if it is an array.

    A site whose support has no jaxmc constraint, or moves with another site or with the data, is
    sampled through NumPyro's bijection. Its entry in `init`, and in the position that a kernel
    sees, is then unconstrained. Subsampled plates and supports with no bijection are refused.
    """
    try:
        import numpyro  # noqa: F401
    except ImportError as error:
        raise ImportError("from_numpyro needs NumPyro: pip install numpyro") from error

    # The result goes on reading them, so a later change to a table must not reach it.
    if _has_labels((args, kwargs)):
        args, kwargs = jax.tree.map(
            lambda x: copy.deepcopy(x) if is_labelled(x) else x, (args, kwargs)
        )
    given = BoundModel(model, inspect.signature(model).bind(*args, **kwargs))
    program, data = _read_arguments(model, given.call)
    if _has_labels((args, kwargs)) and _differs(given, program):
        program, data = given, {}
    try:
        latents, names, moving = _read_sites(program, data)
    except NEEDS_VALUES:
        # Models often count groups with NumPy, which only works on constants.
        latents, names, moving = _read_sites(program, data := {})
    found = {
        name: integers_for(name, site.support, name in moving[0])
        if site.support.is_discrete
        else (None if name in moving[0] | moving[1] else constraint_for(site.support))
        for name, site in latents.items()
    }
    found |= {name: constraints.circular() for name in latents if _is_unwrapped_angle(name, names)}
    imputed = [n for n in latents if n.endswith("_unobserved") and f"{n[:-10]}observed" in names]
    # A unit normal suits unconstrained numbers, whatever the scale of the bounds.
    bounded = constraints.Positive | constraints.Interval
    found |= {name: None for name in imputed if isinstance(found[name], bounded)}
    mapped = tuple(name for name in found if found[name] is None)
    origin = {name: site.origin if name in mapped else site.value for name, site in latents.items()}
    program = replace(program, mapped=mapped, fillers={name: origin[name] for name in imputed})
    declared = {name: found[name] for name in found if name not in mapped}
    target = Target(program, data or None, declared)
    init = feasible_start(target, origin, _other_starts(program, origin))
    return {
        "log_density": program,
        "init": as_arrays(init, "init"),
        "data": data or None,
        "constraints": declared,
        "keep": program.values if mapped or "deterministic" in names.values() else None,
    }


def numpyro_start(call: Mapping[str, Any], initvals: Mapping[str, Any]) -> Position:
    """The `init` of a model that has been read, with these natural values by site."""
    program, start = call["log_density"], dict(call["init"])
    require_known(initvals, start, "initvals")
    for name in [name for name in start if name in initvals]:
        value = np.broadcast_to(
            initvals[name], np.shape((site := program.sites(start, None)[name])["value"])
        )
        start[name] = to_support(site).inv(value * 1.0) if name in program.mapped else value
    return start


def _is_unwrapped_angle(name: str, types: dict[str, str]) -> bool:
    """Whether `CircularReparam` made this site. The density repeats along it without end."""
    angle = name.removesuffix("_unwrapped")
    return angle != name and types.get(angle) == "deterministic" and f"{angle}_factor" in types


def _has_labels(arguments: PyTree) -> bool:
    return any(map(is_labelled, jax.tree.leaves(arguments)))


class _Latent(NamedTuple):
    value: Any
    support: Any
    origin: np.ndarray | None


def _origin(site: dict[str, Any]) -> np.ndarray | None:
    """Unconstrained zeros. A sphere has a constraint of its own, and no bijection."""
    support = support_of(site)
    return None if support.is_discrete or is_sphere(support) else origin_of(site)


def _read_sites(
    program: BoundModel, data: PyTree
) -> tuple[dict[str, _Latent], dict[str, str], tuple[set[str], set[str]]]:
    """The latent sites at the first start, each site's type, and `_moving_supports`."""
    types: dict[str, str] = {}

    def read(data: PyTree) -> dict[str, _Latent]:
        sites = program.propose(0, unwrap(data))
        types.update({name: site["type"] for name, site in sites.items()})
        return {
            name: _Latent(site["value"], held_support(support_of(site)), _origin(site))
            for name, site in sites.items()
            if is_latent(site)
        }

    latents = briefly(read, data)(data)
    if not latents:
        raise ValueError("The model has no latent site: every numpyro.sample in it is observed.")
    latents = {name: x._replace(support=released_support(x.support)) for name, x in latents.items()}
    values = {name: site.value for name, site in latents.items()}
    return latents, types, _moving_supports(program, values, data)


def _terms_at(attempt: int, program: BoundModel) -> dict[str, Array]:
    sites = program.propose(attempt).items()
    sites = program.sites({name: x["value"] for name, x in sites if is_latent(x)}, None).items()
    return {name: x["fn"].log_prob(x["value"]) for name, x in sites if x["type"] == "sample"}


def _differs(given: BoundModel, converted: BoundModel) -> bool:
    """Whether the model runs on labelled data, and does something else on its arrays.

    It may fail there, or differ quietly: `std` divides by n for an array and by n - 1 in pandas.
    """
    try:
        terms = briefly(partial(_terms_at, 1, given))()
    except Exception:
        return False
    with contextlib.suppress(Exception):
        same = partial(np.allclose, rtol=2e-6, atol=0, equal_nan=True)
        return not jax.tree.all(
            jax.tree.map(same, terms, briefly(partial(_terms_at, 1, converted))())
        )
    return True


def _read_arguments(
    model: Callable[..., Any], call: inspect.BoundArguments
) -> tuple[BoundModel, dict[str, PyTree]]:
    """The model with its arguments, and those of them that hold arrays.

    A list may be a setting, as in `[1] + hidden`, or observations. It stays a list, as it does in
    NumPyro, unless the model runs only if it is an array.
    """
    leaves, structure = jax.tree.flatten(dict(call.arguments), is_leaf=is_number_list)
    lists = {index for index, leaf in enumerate(leaves) if is_number_list(leaf)}

    def read(kept: set[int]) -> tuple[BoundModel, dict[str, PyTree]]:
        marked = [Fixed(leaf) if index in kept else leaf for index, leaf in enumerate(leaves)]
        given = clean_data(jax.tree.unflatten(structure, marked))
        data = {name: x for name, x in given.items() if any(map(np.ndim, jax.tree.leaves(x)))}
        bound = inspect.BoundArguments(call.signature, call.arguments | unfix(data))
        return BoundModel(model, bound), data

    def runs(kept: set[int]) -> bool:
        try:
            jax.eval_shape(partial(_terms_at, 0, read(kept)[0]))
        except Exception:  # An error that no choice avoids is raised when the model next runs.
            return False
        return True

    if not lists or runs(lists):
        return read(lists)
    fewest_first = (set(c) for size in range(len(lists)) for c in combinations(lists, size))
    kept = next(filter(runs, islice(fewest_first, ATTEMPTS)), set())
    for index in sorted(lists - kept):
        kept |= {index} if runs(kept | {index}) else set()
    return read(kept)


def _other_starts(program: BoundModel, names: Collection[str]) -> Iterator[Position]:
    for attempt in range(1, ATTEMPTS):
        sites = program.propose(attempt)
        free = {name: to_support(sites[name]).inv(sites[name]["value"]) for name in program.mapped}
        yield {name: sites[name]["value"] for name in names} | free


def _moving_supports(
    program: BoundModel, position: Position, data: PyTree
) -> tuple[set[str], set[str]]:
    """The sites whose support is computed from the position, and those from the data."""

    def supports(position: Position, data: PyTree) -> dict[str, list[Any]]:
        sites = program.sites(position, unwrap(data))
        for site in filter(lambda site: site["type"] == "sample", sites.values()):
            site["fn"].log_prob(site["value"])  # This too may need the values of the data.
        return {name: limits_of(support_of(sites[name])) for name in position}

    traced, shapes = jax.make_jaxpr(supports, return_shape=True)(position, data)
    names = [name for name, leaves in shapes.items() for _ in leaves]
    is_latent = np.arange(len(traced.in_avals)) < len(position)
    by_latents, by_data = (reached_outputs(traced, list(x)) for x in (is_latent, ~is_latent))
    return set(compress(names, by_latents)), set(compress(names, by_data))
