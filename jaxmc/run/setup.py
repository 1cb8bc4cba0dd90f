"""Trace the model once, and settle the kernel and the number of chains from what that shows."""

import contextlib
import re
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxmc.checks import scouts
from jaxmc.core import cost
from jaxmc.core.chain_map import CHAIN_AXIS
from jaxmc.core.fingerprints import Traced
from jaxmc.core.pytrees import (
    PyTree,
    backend,
    instances,
    is_traced,
    leaf_names,
    on_host,
    same_structure,
)
from jaxmc.kernels.base import Kernel, Spec, typed_position
from jaxmc.kernels.custom import has_foreign_part, spec_of
from jaxmc.kernels.default import default_kernel, is_default
from jaxmc.kernels.gibbs.sweep import Gibbs
from jaxmc.kernels.tempering.jumping import can_jump
from jaxmc.model.data import cast, fix_integers, missing_values, text_columns
from jaxmc.model.starts import Drawn, PerChain, Start, in_turn
from jaxmc.model.target import Target
from jaxmc.model.terms.interactions import with_indices_fixed
from jaxmc.noise import Noise
from jaxmc.rewrites import rewritten
from jaxmc.run.config import Model, Request
from jaxmc.run.program import Program
from jaxmc.run.sizing import chains_for, evaluation_work
from jaxmc.state.layout import Shapes

# Blocks leave the tuners only a few numbers to learn about, and make each step costly.
_WHITENED_WARMUP = 120


@dataclass(frozen=True)
class Setup:
    """A model in the current precision. `position` has one chain's shapes and types.

    `rewrites` says what was done to its density, and is None if nothing may be. `merged_rows` is
    how many rows fewer ones stand for.
    """

    program: Program
    kernel: Kernel
    start: Start
    position: PyTree
    spec: Spec
    num_chains: int
    has_scouts: bool = False
    rewrites: tuple[str, ...] | None = ()
    merged_rows: int = 0

    @property
    def work(self) -> float:
        """What one chain's evaluation costs."""
        return evaluation_work(self.program.work, Shapes.of(self.position).size)


def set_up(
    model: Model, noise: Noise, num_chains: int | None, request: Request | None = None
) -> Setup:
    """Trace the user's functions as they behave now. A request's goals bear on the chains."""
    request = request or Request()
    data = model.target.data
    with _blaming(data):
        try:
            return _set_up(model, data, noise, num_chains, request)
        except (TypeError, IndexError, ValueError):
            # Whole numbers in the data are traced like the rest, unless their values are needed.
            if same_structure(fix_integers(data), data):
                raise
            return _set_up(model, fix_integers(data), noise, num_chains, request)


def _set_up(
    model: Model, data: PyTree, noise: Noise, num_chains: int | None, request: Request
) -> Setup:
    mesh, ess = request.mesh, request.target_ess or 0
    # Data on a device may be committed to another one than the run's.
    target = cast(on_host(model.target.replace(data=data)))
    example = model.start.example(target)
    if not sum(np.size(leaf) for leaf in jax.tree.leaves(example)):
        raise ValueError("init holds no numbers. Give a start for each variable.")
    kernel = cast(on_host(default_kernel(target, example, model.kernel)))
    example = typed_position(kernel, target, example)
    position = jax.tree.map(lambda leaf: np.ones(leaf.shape, leaf.dtype), example)
    written: Any = None
    density = None
    if target.function is not None:
        structured = kernel.spec(target, position, None).structured if model.fixes_data else ()
        target = target.replace(function=target.traced(target.function, position))
        target = with_indices_fixed(target, position, structured)
        written = target.function
        if model.fixes_data and model.rewrites:
            density = rewritten(target, example, is_swept=bool(instances(kernel, Gibbs)))
        if density:
            target = target.replace(function=density.function, operands=density.operands)
        if is_default(model.kernel) and not target.luck:
            kernel = model.repairs.with_sums(kernel, target, position)
    spec, start = spec_of(kernel, target, position, num_chains), model.start.typed(position)
    keep = target.traced(model.keep, position) if model.keep else None
    map_work = sum(block.work for block in model.repairs.blocks)
    if num_chains is None:
        unit = spec.group_size * (mesh.size if mesh else 1)
        size = Shapes.of(position).size
        work = evaluation_work(map_work + target.work if target.function else 0, size)
        kept = Shapes.of(keep.shapes if keep else position)
        is_serial = not isinstance(target.function, Traced) or cost.is_serial(target.function.jaxpr)
        is_serial |= map_work > 0
        wanted = chains_for(spec, work, size, backend(), kept.bytes(), ess, is_serial)
        wanted = request.export.sampled_chains(wanted) if request.export else wanted
        num_chains = -(-wanted // unit) * unit
        spec = spec_of(kernel, target, position, num_chains)

    kernel = model.repairs.around(kernel, spec, target, position, num_chains)
    spec = spec_of(kernel, target, position, num_chains) if model.repairs.jumps else spec
    spec = replace(spec, num_warmup=min(spec.num_warmup, _WHITENED_WARMUP)) if map_work else spec

    def user_code(target: Target, position: PyTree, kernel: Kernel, noise: Noise) -> PyTree:
        return [call(noise) for call in spec_of(kernel, target, position, num_chains).user_code]

    looks_across = spec.group_size > 1 or has_foreign_part(kernel)
    as_written = target.replace(function=written, operands=None)
    examples = (as_written, position, kernel, Noise.placeholder())
    axes = [(CHAIN_AXIS, num_chains)] if looks_across else None
    program = Program(
        target,
        noise,
        values=tuple(
            spec.values.get(name, ()) if name in spec.discrete else None
            for name in leaf_names(position)
        ),
        keep=keep,
        code=Traced(user_code, *examples, axis_env=axes) if spec.user_code else None,
        start_code=Traced(start.draw, examples[3], as_written)
        if isinstance(start, Drawn)
        else None,
        looks_across=looks_across,
        written=None if written is target.function else written,
        mesh=mesh,
        map_work=map_work,
    )
    if model.seeds is not None:
        seeded = (np.moveaxis(leaf, -1, 0) for leaf in in_turn(model.seeds, num_chains))
        start = PerChain(jax.tree.unflatten(jax.tree.structure(position), seeded)).typed(position)
    has_scouts = num_chains >= scouts.LEAST_CHAINS and _can_scout(kernel, spec, target, position)
    said, merged_rows = (density.sentences, density.merged_rows) if density else ((), 0)
    rewrites = said if model.rewrites else None
    return Setup(
        program, kernel, start, position, spec, num_chains, has_scouts, rewrites, merged_rows
    )


def _can_scout(kernel: Kernel, spec: Spec, target: Target, position: PyTree) -> bool:
    # Far out, a solver's loop may never end.
    return (
        isinstance(target.function, Traced)
        and not target.function.is_opaque
        and can_jump(kernel, spec, target, position)
    )


@contextlib.contextmanager
def _blaming(data: PyTree) -> Iterator[None]:
    """Name what may be behind an error from inside another library."""
    try:
        yield
    except AssertionError as error:
        # Outside NumPyro's handlers, its `sample` asserts that it has a key.
        if "numpyro" in traceback.extract_tb(error.__traceback__)[-1].filename:
            error.add_note("For a NumPyro model, pass **jaxmc.from_numpyro(model, *arguments).")
        raise
    except (TypeError, ValueError) as error:
        # JAX refuses some uses of a text column itself, and then names only its class or protocol.
        columns = text_columns(data)
        if columns and ("TextColumn" in str(error) or "__jax_array__" in str(error)):
            raise TypeError(f"Some data is not numeric. {' '.join(columns)}") from error
        wants_integers = re.search("integer (or boolean )?type", str(error))
        if wants_integers and not is_traced(data) and (missing := missing_values(data)):
            raise TypeError(
                f"{error}\n{'; '.join(missing)}. A missing value turns a column of integers into "
                "floats: drop or fill it."
            ) from error
        raise
