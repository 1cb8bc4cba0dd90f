"""Trace the user's model once, to validate it and to learn what a run of it needs."""

import contextlib
import re
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxmc.checks.indices import Use, index_uses, require_in_range
from jaxmc.core.cache import signature
from jaxmc.core.chain_map import CHAIN_AXIS, one_chain
from jaxmc.core.closures import Snapshot
from jaxmc.core.jaxprs import calls_back, digest_program, trace
from jaxmc.core.pytrees import Opaque, PyTree, is_traced, leaf_names
from jaxmc.kernels.base import Kernel, Plan, discrete_leaves, typed_position
from jaxmc.kernels.default import default_kernel
from jaxmc.model.data import cast, fix_integers, missing_values, text_columns
from jaxmc.model.starts import Drawn, Start
from jaxmc.model.target import Target
from jaxmc.noise import Noise
from jaxmc.run import loops
from jaxmc.state.moments import Layout, Shapes
from jaxmc.state.run import Job, Model

_REMEMBERED = 64


@dataclass
class Analysis:
    """`begun` has the shapes that `loops.begin` returns, and the digests hash the user's code."""

    default_kernel: Kernel | None
    fixes_integers: bool
    position: PyTree
    discrete: tuple[bool, ...]
    plan: Plan
    num_chains: int
    begun: tuple[Any, ...]
    layout: Layout
    has_checks: bool
    digest: str
    start_digest: str
    closes_over_tracers: bool
    closes_over_arrays: bool
    calls_back: bool
    index_uses: tuple[Use, ...]
    reach: Snapshot | None = None
    first_leg: int = 2

    def inputs(self, model: Model, noise: Noise) -> tuple[Job, Kernel, Start]:
        """The model as arguments for compiled programs, in the current precision."""
        kernel = cast(model.kernel or self.default_kernel)
        job = Job(_target(model, self.fixes_integers), noise, Opaque(model.keep), self.discrete)
        return job, kernel, model.start.typed(self.position)

    def remember(self, model: Model) -> None:
        """Note what the model's functions can reach, now that tracing them is over."""
        self.reach = _reach(model)


_known: OrderedDict[Any, Analysis] = OrderedDict()


def analyse(model: Model, num_chains: int | None, multiple: int = 1) -> Analysis:
    """The model's analysis, reused if nothing that it depends on has changed."""
    analysis, data = _recall_or_analyse(model, num_chains, multiple), model.target.data
    require_in_range(analysis.index_uses, fix_integers(data) if analysis.fixes_integers else data)
    return analysis


def _recall_or_analyse(model: Model, num_chains: int | None, multiple: int) -> Analysis:
    arguments = (model.target, model.start, model.kernel)
    options = (Opaque(model.keep), num_chains, multiple, jax.enable_x64.value)
    fixed: Any = jax.tree.structure(fix_integers(model.target.data))
    keys = {False: (signature(arguments), options), True: (signature(arguments), options, fixed)}
    for known in map(_known.get, keys.values()):
        if known and known.reach and known.reach.matches(_reach(model)):
            return known
    with _blaming(model.target.data):
        try:
            analysis = _analyse(model, num_chains, multiple, False)
        except (TypeError, IndexError, ValueError):
            # Whole numbers in the data are traced like the rest, unless their values are needed.
            if fixed == jax.tree.structure(model.target.data):
                raise
            analysis = _analyse(model, num_chains, multiple, True)
    if not (analysis.closes_over_tracers or is_traced(arguments)):
        _known[keys[analysis.fixes_integers]] = analysis
        while len(_known) > _REMEMBERED:
            _known.popitem(last=False)
    return analysis


@contextlib.contextmanager
def _blaming(data: PyTree) -> Iterator[None]:
    """Name the entries of the data that may be behind one of JAX's errors about types."""
    try:
        yield
    except (TypeError, ValueError) as error:
        # JAX refuses some uses of a text column itself, and then names only its class or protocol.
        columns = text_columns(data)
        if columns and ("TextColumn" in str(error) or "__jax_array__" in str(error)):
            raise TypeError(f"Some data is not numeric. {' '.join(columns)}") from error
        if (
            re.search("integer (or boolean )?type", str(error))
            and not is_traced(data)
            and (missing := missing_values(data))
        ):
            raise TypeError(
                f"{error}\n{'; '.join(missing)}. A missing value turns a column of integers into "
                "floats: drop or fill it."
            ) from error
        raise


def _reach(model: Model) -> Snapshot:
    fixed = [model.target.function, model.keep]
    pending: list[Any] = [jax.tree.structure((model.target.data, model.start, model.kernel))]
    while pending:
        node = pending.pop()
        pending += node.children()
        fixed += _contents(node.node_data()[1]) if node.node_data() else []
    return Snapshot(fixed)


def _contents(value: Any) -> list[Any]:
    """Static fields without their wrappers, which are made afresh for every call."""
    if isinstance(value, tuple | list):
        return [entry for item in value for entry in _contents(item)]
    is_wrapper = type(value).__module__.startswith("jaxmc.") and not callable(value)
    return _contents(getattr(value, "value", ())) if is_wrapper else [value]


def _target(model: Model, fixes_integers: bool) -> Target:
    data = fix_integers(model.target.data) if fixes_integers else model.target.data
    return cast(model.target.replace(data=data))


def _analyse(model: Model, num_chains: int | None, multiple: int, fixes: bool) -> Analysis:
    target, noise = _target(model, fixes), Noise.placeholder()
    example = model.start.example(target)
    if not sum(np.size(leaf) for leaf in jax.tree.leaves(example)):
        raise ValueError("init holds no numbers. Give a start for each variable.")
    default = None if model.kernel else default_kernel(target, example)
    kernel = cast(model.kernel or default)
    position = typed_position(kernel, target, example)
    target.validate(position)
    position = jax.tree.map(lambda leaf: np.ones(leaf.shape, leaf.dtype), position)
    discrete = discrete_leaves(kernel, target, position)
    job = Job(target, noise, Opaque(model.keep), tuple(n in discrete for n in leaf_names(position)))
    start = model.start.typed(position)

    def user_code(job: Job, position: PyTree) -> Any:
        density = None if job.target.function is None else job.target(position)
        return job.kept(position), density, kernel.user_code(job.noise, job.target, position)

    program, (kept, *_) = trace(user_code, job, position, return_shape=True)
    starting = trace(start.draw if isinstance(start, Drawn) else lambda *_: (), noise, target)
    plan = kernel.plan(target, position, num_chains)
    if num_chains is None:
        unit = plan.team * multiple
        num_chains = -(-plan.num_chains // unit) * unit
        plan = kernel.plan(target, position, num_chains)
    lanes = jax.ShapeDtypeStruct((num_chains,), np.uint32)
    begun = trace(loops.begin, job, kernel, start, lanes, return_shape=True)[1]
    move = lambda kernel, state: kernel.move(noise, target, state)[1].stats  # noqa: E731
    options = {"axis_env": [(CHAIN_AXIS, num_chains)], "return_shape": True}
    stats = trace(move, begun[0], one_chain(begun[2]), **options)[1]
    closes_over_tracers = is_traced([*program.consts, *starting.consts])
    return Analysis(
        default_kernel=default,
        fixes_integers=fixes,
        position=position,
        discrete=job.discrete,
        plan=plan,
        num_chains=num_chains,
        begun=jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), begun),
        layout=Layout(Shapes.of(kept), Shapes.of(stats), begun[2].log_density is not None),
        has_checks=any(
            type(p.kernel).check is not Kernel.check for p in kernel.parts(target, position)
        ),
        digest="" if closes_over_tracers else digest_program(program),
        start_digest="" if closes_over_tracers else digest_program(starting),
        closes_over_tracers=closes_over_tracers,
        closes_over_arrays=any(isinstance(value, np.ndarray) for value in program.consts),
        calls_back=calls_back(program),
        index_uses=index_uses(program, len(jax.tree.leaves(target.data))),
    )
