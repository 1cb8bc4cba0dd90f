"""The base class: a frozen pytree of parameters that is checked once, when it is built."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmc.core.jaxprs import refusing_derivative
from jaxmc.noise import Noise, Shape

Key = Array | Noise


class Distribution:
    """A batch of distributions whose parameters broadcast against each other.

    Every distribution has `sample`, and all but `PolyaGamma` have `log_prob(value)`, which has
    one entry per batch element and is -inf outside the support. Results have JAX's default float
    or int type at the time of the call.

    An invalid parameter raises `ValueError` if its value is known at construction. If it is
    traced, it gives NaN, or -1 where draws are integers.

    In float32, the `log_prob` of a concentration or a count n is off by up to about
    n log(n) / 10⁷, as it is in `jax.scipy.stats`. Draws have no such error.
    """

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_with_keys(cls, cls._flatten, cls._unflatten)

    @property
    def batch_shape(self) -> Shape:
        """The shape that the parameters broadcast to."""
        return np.broadcast_shapes(*(np.shape(leaf) for leaf in jax.tree.leaves(self)))

    @property
    def event_shape(self) -> Shape:
        """The shape of one draw from one member of the batch."""
        return ()

    def sample(self, key: Key, sample_shape: Shape | int = ()) -> Array:
        """Independent draws of shape `sample_shape + batch_shape + event_shape`.

        `key` is one JAX key, typed or legacy, or a `jaxmc.Noise`.
        """
        shape = (sample_shape,) if isinstance(sample_shape, int) else sample_shape
        return self._draw(Noise.of(key).fork("sample"), (*shape, *self.batch_shape))

    def _draw(self, noise: Noise, shape: Shape) -> Array:
        """Draws of shape `shape + event_shape`."""
        raise NotImplementedError(f"{type(self).__name__} must define sample(key).")

    def _check_shapes(self) -> None:
        try:
            _ = self.batch_shape
        except ValueError:
            shapes = " and ".join(str(np.shape(leaf)) for leaf in jax.tree.leaves(self))
            raise ValueError(
                f"{type(self).__name__} got parameters of shapes {shapes}, which do not "
                "broadcast. Give them matching batch axes, or axes of length 1."
            ) from None

    def _check_event(self, value: Array) -> None:
        if value.shape[-len(self.event_shape) :] != self.event_shape:
            raise ValueError(
                f"{type(self).__name__}.log_prob got a value of shape {value.shape}. "
                f"Pass one whose shape ends in {self.event_shape}."
            )

    def __setattr__(self, name: str, value: Any) -> None:
        # Each attribute can be set once, so that a subclass can have an ordinary `__init__`.
        if name in vars(self):
            raise dataclasses.FrozenInstanceError(
                f"Cannot change {name} of a {type(self).__name__}. Build a new one."
            )
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        given = (f"{name}={value}" for name, value in vars(self).items() if value is not None)
        return f"{type(self).__name__}({', '.join(given)})"

    def _flatten(self) -> tuple[list[tuple[Any, Any]], tuple[str, ...]]:
        children = [(jax.tree_util.GetAttrKey(name), leaf) for name, leaf in vars(self).items()]
        return children, tuple(vars(self))

    @classmethod
    def _unflatten(cls, names: tuple[str, ...], leaves: Any) -> Self:
        # Transformations put placeholders in the leaves, so `__init__` must not see them.
        instance = object.__new__(cls)
        vars(instance).update(zip(names, leaves, strict=True))
        return instance


def floats(*values: Any) -> list[Array]:
    """Each value as an array of JAX's current default float type."""
    return [jnp.asarray(value, float) for value in values]


def nan_unless(valid: Any, value: Array) -> Array:
    return jnp.where(valid, value, jnp.nan)


def on_support(inside: Any, value: Array, log_density: Array) -> Array:
    """`log_density` inside the support, -inf outside it, and NaN at a NaN value."""
    return jnp.where(inside, log_density, jnp.where(jnp.isnan(value), jnp.nan, -jnp.inf))


def strictly_positive(draw: Array) -> Array:
    """Move draws that underflowed or overflowed to the nearest normal float."""
    limits = jnp.finfo(draw.dtype)
    return jnp.clip(draw, limits.tiny, limits.max)


def without_gradient(owner: Distribution, *parameters: Any) -> tuple[Any, ...]:
    """`parameters`, made to raise if differentiated, where autodiff would be quietly wrong."""

    return refusing_derivative(
        f"{type(owner).__name__}.sample has no gradient with respect to its parameters. Use "
        "jaxmc.expectation to differentiate an average, or wrap the parameters in "
        "jax.lax.stop_gradient."
    )(parameters)
