"""`map_chains` must give what `jax.vmap` gives, for each rule and for what has none."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import linalg, stats

from jaxmc.core.chain_map import CHAIN_AXIS, for_half, map_chains

RNG = np.random.default_rng(0)
MATRIX, LONG, GROUPS = RNG.normal(size=(40, 6)), RNG.normal(size=5003), RNG.integers(0, 6, 40)
CUBE = RNG.normal(size=(5, 6, 7))


def recurrence(x):
    def step(carry, y):
        total, count = carry
        return (jnp.tanh(total * x[0] + y), count + 1), (total, count)

    return lax.scan(step, (0.0, 0), LONG[:9].astype(np.float32), reverse=True)


def gaussian_process(x):
    covariance = jnp.exp(-((x[:, None] - x) ** 2)) + jnp.eye(6)
    return stats.multivariate_normal.logpdf(LONG[:6], x, covariance)


def count_up(limit, step):
    start = (0.0, jnp.zeros(6))
    return lax.while_loop(lambda c: c[0] < limit, lambda c: (c[0] + 1, c[1] + step), start)


def shifting_carry(x):
    """The chain's value reaches the last part of the carry only on the third pass."""
    return lax.fori_loop(0, 3, lambda i, c: (c[0] + x[i], c[0], c[1]), (0.0, 1.0, 2.0))


CASES = {
    "broadcasting": lambda x: x[:, None] * x + MATRIX[:6] - x[0] / jnp.clip(x, 0.5, 2)[None],
    "shapes": lambda x: (x.reshape(2, 3).T.ravel()[::-2], jnp.pad(x, (1, 2)), jnp.split(x, 2)),
    "joining": lambda x: (jnp.stack([x, LONG[:6]], -1), jnp.append(x, 1.0), jnp.tile(x, 2)),
    "reductions": lambda x: (x.max(), x.argmin(), x.prod(), x.cumsum(), (x > 0).sum(), x.sort()),
    "long sums": lambda x: (jnp.sin(LONG * x[0]).sum(), (MATRIX * x).sum(), (MATRIX * x).sum(0)),
    "inner sums": lambda x: ((MATRIX * x).sum(1), (MATRIX * x).T.sum(1), x[:0].sum()),
    "products": lambda x: (MATRIX @ x, x @ MATRIX.T, x @ x, MATRIX[:2] @ x, jnp.outer(x, x) @ x),
    "matrix products": lambda x: (
        (MATRIX * x) @ MATRIX.T,
        MATRIX @ jnp.outer(x, x),
        (MATRIX * x).T @ (MATRIX + x),
    ),
    "einsum": lambda x: (
        jnp.einsum("ijk,lj->kli", CUBE, MATRIX * x),
        jnp.einsum("lj,ijk", MATRIX * x, CUBE),
        jnp.einsum("ij,ij->i", MATRIX * x, MATRIX),
    ),
    "shared indices": lambda x: (
        x[GROUPS],
        jnp.zeros(6).at[GROUPS].add(MATRIX @ x),
        x.at[2].set(x[0]),
        (MATRIX * x)[GROUPS, 1:3],
    ),
    "own indices": lambda x: (
        x[x.argmax()],
        x[(x > 0) * 9],
        jnp.asarray(LONG)[x.argsort()],
        x.at[x.argmin()].add(1),
        jnp.take(x, (x > 0) * 9),
        x[x.argsort()[:, None] - 3],
    ),
    "scan": recurrence,
    "ragged loop under vmap": lambda x: jax.vmap(count_up, (0, None))(abs(x) * 3, 1.0),
    "shared loop under vmap": lambda x: jax.vmap(count_up, (0, 0))(jnp.arange(6.0), x),
    "carry": shifting_carry,
    "ragged loop": lambda x: lax.while_loop(
        lambda c: c[0] < 3, lambda c: (c[0] + x[0] ** 2 + 0.1, c[1] + 1), (0.0, 0)
    ),
    "branches": lambda x: (
        lax.cond(x[0] > 0, lambda: x, lambda: jnp.ones(6)),
        lax.switch(2, [jnp.sin, jnp.zeros_like, jnp.cos], x),
    ),
    "gradients": jax.grad(
        lambda x: jnp.logaddexp(MATRIX @ x, x[GROUPS]).sum() + recurrence(x)[0][0]
    ),
    "linear algebra": jax.value_and_grad(gaussian_process),
    "platform rules": lambda x: (
        jnp.diag(jnp.outer(x, x)),
        linalg.solve(jnp.outer(x, x) + jnp.eye(6), x),
    ),
    "keys": lambda x: jax.random.normal(jax.random.split(jax.random.key(x.argmax()))[1], (3,)),
    "collectives": lambda x: (
        lax.all_gather(x, CHAIN_AXIS)[lax.axis_index(CHAIN_AXIS) - 1],
        lax.psum(x, CHAIN_AXIS),
    ),
    "own column": lambda x: lax.dynamic_index_in_dim(
        lax.all_gather(x, CHAIN_AXIS, axis=1)[:, ::-1],
        lax.axis_index(CHAIN_AXIS),
        axis=1,
        allow_negative_indices=False,
    ),
    "constant": lambda x: (1.0, jnp.arange(3), lax.optimization_barrier((x, jnp.ones(2)))),
}


@pytest.mark.parametrize("name", CASES)
def test_matches_vmap(name):
    # Seven chains and six variables, so that a swapped axis cannot pass unseen.
    chains = jnp.asarray(np.random.default_rng(1).normal(size=(6, 7)))
    mapped = jax.jit(lambda x: map_chains(CASES[name], x))(chains)
    expected = jax.jit(jax.vmap(CASES[name], -1, -1, axis_name=CHAIN_AXIS))(chains)
    for found, wanted in zip(jax.tree.leaves(mapped), jax.tree.leaves(expected), strict=True):
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
        np.testing.assert_allclose(found, wanted, rtol=2e-4, atol=2e-4)


@pytest.mark.parametrize("parity", [0, 1])
@pytest.mark.parametrize("num_chains", [7, 10])
def test_for_half_serves_the_chains_of_its_parity(parity, num_chains):
    chains = jnp.asarray(np.random.default_rng(1).normal(size=(6, num_chains)))

    def mapped(parity, chains):
        return map_chains(lambda x: for_half(parity, lambda: jnp.tanh(MATRIX @ x)), chains)

    found = jax.jit(mapped)(parity, chains)
    np.testing.assert_allclose(
        found[:, parity::2], np.tanh(MATRIX @ chains)[:, parity::2], atol=1e-5
    )


def test_long_sums_keep_their_precision():
    terms = jnp.asarray(RNG.uniform(1, 2, 1_000_003), jnp.float32)
    totals = jax.jit(lambda x: map_chains(lambda scale: (scale * terms).sum(), x))(jnp.ones(8))
    np.testing.assert_allclose(totals, np.asarray(terms, np.float64).sum(), rtol=1e-6)
