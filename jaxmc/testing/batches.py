"""Run replicates in batches, so that one compiled program serves any number of them."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxmc.core.pytrees import PyTree, precision
from jaxmc.noise import Noise
from jaxmc.run.config import read_key


def batched(key: Any, batch: Callable[[Noise], PyTree], size: int) -> Callable[[int], PyTree]:
    """A function that gives at least so many replicates, fresh at each call.

    `batch` gives `size` of them, along the first axis of each of its arrays.
    """
    noise, numbers = read_key(key), itertools.count()

    @jax.jit
    def program(noise: Noise, number: int) -> PyTree:
        with precision():
            return batch(noise.at(number))

    def replicates(count: int) -> PyTree:
        batches = [jax.device_get(program(noise, next(numbers))) for _ in range(0, count, size)]
        return jax.tree.map(lambda *parts: np.concatenate(parts), *batches)

    return replicates
