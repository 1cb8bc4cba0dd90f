"""The kernel that `sample` uses when it is given none."""

import jax
import numpy as np

from jaxmc.core.pytrees import PyTree
from jaxmc.core.variables import variables
from jaxmc.kernels.base import (
    Kernel,
)
from jaxmc.kernels.gibbs.discrete import discrete
from jaxmc.kernels.gibbs.sweep import gibbs
from jaxmc.kernels.hmc import hmc
from jaxmc.kernels.integer_walk import integer_walk
from jaxmc.model.constraints import Integers
from jaxmc.model.data import as_arrays
from jaxmc.model.target import Target

_MOST_ENUMERATED = 512


def default_kernel(target: Target, position: PyTree) -> Kernel:
    """HMC for the continuous variables, after a block for each discrete one."""
    position = as_arrays(position, "init")
    target.validate(position)
    names = list(variables(position))
    if not names:
        return _discrete_kernel(target, position) or hmc()
    kernels = {name: _discrete_kernel(*target.block((name,), position)) for name in names}
    blocks: dict[str | tuple[str, ...], Kernel] = {n: k for n, k in kernels.items() if k}
    if not blocks:
        return hmc()
    if continuous := tuple(name for name in names if name not in blocks):
        blocks[continuous] = hmc()
    return gibbs(blocks)


def _discrete_kernel(target: Target, position: PyTree) -> Kernel | None:
    leaves = jax.tree.leaves(position)
    if leaves and all(np.dtype(getattr(leaf, "dtype", type(leaf))).kind == "b" for leaf in leaves):
        return discrete([False, True])
    constraints = target.constraints_of(position)
    ranges = [constraint for constraint in constraints if isinstance(constraint, Integers)]
    if not ranges or len(ranges) < len(constraints):
        return None
    low, high = min(each.low for each in ranges), max(each.high for each in ranges)
    if high - low < _MOST_ENUMERATED:
        return discrete(range(int(low), int(high) + 1))
    return integer_walk()
