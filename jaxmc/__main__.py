"""`python -m jaxmc`: two small posteriors, each beside its exact answer."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxmc

_NUM_CHAINS = 256

Rows = dict[str, tuple[float, float]]


def poisson_rate() -> tuple[jaxmc.Result, Rows]:
    """Poisson rate with a Gamma(5, 2) prior: Metropolis, 10,000 steps"""
    counts = np.random.default_rng(0).poisson(5, 50)

    def log_density(rate: Array, counts: Array) -> Array:
        prior = 4 * jnp.log(rate) - 2 * rate
        likelihood = counts.sum() * jnp.log(rate) - counts.size * rate
        return jnp.where(rate > 0, prior + likelihood, -jnp.inf)

    result = jaxmc.sample(
        jax.random.key(0),
        log_density,
        3.0,
        data=counts,
        kernel=jaxmc.random_walk(1.0),
        num_chains=_NUM_CHAINS,
        num_warmup=500,
        num_draws=9500,
    )
    shape, rate = 5 + counts.sum(), 2 + counts.size
    return result, {"mean": (result.mean, shape / rate), "sd": (result.std, shape**0.5 / rate)}


def two_modes() -> tuple[jaxmc.Result, Rows]:
    """exp(-(x^2 y^2 + x^2 + y^2 - 8x - 8y) / 2): Gibbs, 25,000 sweeps"""

    def given(other: Array) -> jaxmc.dist.Normal:
        precision = 1 + other**2
        return jaxmc.dist.Normal(4 / precision, precision**-0.5)

    blocks = {
        "x": jaxmc.conditional(lambda p: given(p["y"])),
        "y": jaxmc.conditional(lambda p: given(p["x"])),
    }
    result = jaxmc.sample(
        jax.random.key(1),
        None,
        {"x": 1.0, "y": 6.0},
        kernel=jaxmc.gibbs(blocks),
        num_chains=_NUM_CHAINS,
        num_warmup=500,
        num_draws=24_500,
    )
    x, y = np.asarray(result.draws["x"]), np.asarray(result.draws["y"])
    # The exact values are by quadrature.
    return result, {
        "mean of x": (result.mean["x"], 1.85997),
        "mean of y": (result.mean["y"], 1.85997),
        "sd of x": (result.std["x"], 1.66587),
        "mean of xy": (np.mean(x * y, dtype=float), 1.13158),
        "P(x > y)": (np.mean(x > y), 0.5),
    }


def main() -> None:
    for example in (poisson_rate, two_modes):
        result, rows = example()
        print(f"{example.__doc__} on each of {_NUM_CHAINS} chains")
        print(f"  {'':<12}{'sampled':>9}{'exact':>9}")
        for name, (sampled, exact) in rows.items():
            print(f"  {name:<12}{float(sampled):>9.4f}{exact:>9.4f}")
        print(*(f"  {line}" for line in result.problems or ["No problems found."]), "", sep="\n")


if __name__ == "__main__":
    main()
