"""Threefry-2x32-20 (Salmon et al. 2011) as one elementwise operation.

JAX's own is a loop on CPU, which does not vectorise. Written with `jax.numpy`, its 120 steps would
be traced and mapped again at every place that draws a number, and that took a third of a first
call's tracing.
"""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.extend.mlir.dialects import stablehlo as hlo
from jax.interpreters import batching, mlir

_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_KEY_PARITY = 0x1BD11BDA

PRIMITIVE = Primitive("jaxmc_threefry")
PRIMITIVE.multiple_results = True


@jax.jit
def threefry(key: tuple[Array, Array], counter: tuple[Array, Array]) -> tuple[Array, Array]:
    """Two random words for each pair of counter words."""
    words = jnp.broadcast_arrays(counter[0] + key[0], counter[1] + key[1], *key)
    left, right = PRIMITIVE.bind(*words)
    return left, right


def _rounds(ops: Any, word: Callable[[int], Any], left: Any, right: Any, *key: Any) -> list[Any]:
    shifts = {bits: (word(bits), word(32 - bits)) for bits in _ROTATIONS}
    schedule = (*key, ops.xor(ops.xor(*key), word(_KEY_PARITY)))
    for index in range(20):
        up, down = shifts[_ROTATIONS[index % 8]]
        left = ops.add(left, right)
        rotated = ops.or_(ops.shift_left(right, up), ops.shift_right_logical(right, down))
        right = ops.xor(rotated, left)
        if index % 4 == 3:
            injection = index // 4 + 1
            left = ops.add(left, schedule[injection % 3])
            right = ops.add(right, ops.add(schedule[(injection + 1) % 3], word(injection)))
    return [left, right]


_NUMPY = SimpleNamespace(
    add=np.add,
    xor=np.bitwise_xor,
    or_=np.bitwise_or,
    shift_left=np.left_shift,
    shift_right_logical=np.right_shift,
)
in_numpy = partial(_rounds, _NUMPY, np.uint32)


def _lower(context: Any, *words: Any) -> list[Any]:
    shape = mlir.dense_int_array(context.avals_out[0].shape)
    return _rounds(hlo, lambda x: hlo.broadcast(mlir.ir_constant(np.uint32(x)), shape), *words)


def _batch(words: list[Array], axes: list[int | None]) -> tuple[list[Array], list[int]]:
    size = next(x.shape[axis] for x, axis in zip(words, axes, strict=True) if axis is not None)
    return PRIMITIVE.bind(*map(batching.bdim_at_front, words, axes, [size] * 4)), [0, 0]


PRIMITIVE.def_impl(jax.jit(PRIMITIVE.bind))
PRIMITIVE.def_abstract_eval(lambda left, *others: (left, left))
mlir.register_lowering(PRIMITIVE, _lower)
batching.primitive_batchers[PRIMITIVE] = _batch
