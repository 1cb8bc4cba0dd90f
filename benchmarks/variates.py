"""Nanoseconds per variate for `jaxmc.dist` against `jax.random`.

Run `python -m benchmarks.variates`. Each side draws one array from one key, and the same amount
under `vmap` over keys. A draw of a vector or a matrix counts as one variate.
"""

import argparse
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import random
from scipy import stats
from tabulate import tabulate

from jaxmc import dist

# A right sampler is this many standard errors off about once in a million checks.
Z_LIMIT = 5
MATRIX = np.array([[2.0, 0.9, -0.3], [0.9, 1.0, 0.1], [-0.3, 0.1, 0.5]])


class Case(NamedTuple):
    name: str
    parameter: Any
    ours: Callable[[Any], dist.Distribution]
    theirs: Callable[[Any, Any], Any] | None
    moments: tuple[float, float]  # The mean and the variance of the first entry of a draw.


class Timing(NamedTuple):
    nanoseconds: float
    compile_seconds: float
    is_right: bool


def cases() -> list[Case]:
    def truncated(key: Any, low: Any) -> Any:
        return random.truncated_normal(key, low, jnp.inf)

    def categorical(classes: int) -> Case:
        weights = np.arange(1, classes + 1) / (classes * (classes + 1) / 2)
        return Case(
            f"Categorical, {classes} classes",
            np.log(weights),
            lambda logits: dist.Categorical(logits=logits),
            random.categorical,
            stats.rv_discrete(values=(np.arange(classes), weights)).stats(),
        )

    return [
        Case(
            "Normal",
            1.0,
            dist.Normal,
            lambda key, loc: loc + random.normal(key, loc.shape),
            (1, 1),
        ),
        Case(
            "LogNormal",
            0.5,
            lambda scale: dist.LogNormal(0, scale),
            lambda key, scale: random.lognormal(key, scale, scale.shape),
            stats.lognorm(0.5).stats(),
        ),
        Case(
            "MultivariateNormal, 3",
            np.zeros(3),
            lambda loc: dist.MultivariateNormal(loc, MATRIX),
            lambda key, loc: random.multivariate_normal(key, loc, MATRIX),
            (0, MATRIX[0, 0]),
        ),
        Case(
            "Uniform",
            -1.0,
            dist.Uniform,
            lambda key, low: random.uniform(key, low.shape, minval=low),
            (0, 1 / 3),
        ),
        Case(
            "Exponential",
            2.0,
            dist.Exponential,
            lambda key, rate: random.exponential(key, rate.shape) / rate,
            (1 / 2, 1 / 4),
        ),
        *(Case(f"Gamma({a:g})", a, dist.Gamma, random.gamma, (a, a)) for a in (0.1, 2.5, 100, 1e8)),
        Case(
            "InverseGamma(12)",
            12.0,
            dist.InverseGamma,
            lambda key, a: 1 / random.gamma(key, a),
            stats.invgamma(12).stats(),
        ),
        Case(
            "Beta(2, 5)",
            2.0,
            lambda a: dist.Beta(a, 5),
            lambda key, a: random.beta(key, a, 5.0),
            stats.beta(2, 5).stats(),
        ),
        Case(
            "Dirichlet(0.5, 1, 2, 4, 8)",
            [0.5, 1, 2, 4, 8],
            dist.Dirichlet,
            random.dirichlet,
            stats.beta(0.5, 15).stats(),
        ),
        Case("Wishart(5), 3 by 3", 5.0, lambda df: dist.Wishart(df, MATRIX), None, (10, 40)),
        Case("Bernoulli", 0.3, dist.Bernoulli, random.bernoulli, (0.3, 0.21)),
        *(categorical(classes) for classes in (2, 3, 100)),
        *(
            Case(
                f"Binomial({trials:g}, 0.3)",
                trials,
                lambda trials: dist.Binomial(trials, 0.3),
                lambda key, trials: random.binomial(key, trials, 0.3),
                stats.binom(trials, 0.3).stats(),
            )
            for trials in (10, 1e3, 1e8)
        ),
        *(Case(f"Poisson({r:g})", r, dist.Poisson, random.poisson, (r, r)) for r in (3, 100, 1e8)),
        *(
            Case(
                f"TruncatedNormal, x > {low}",
                low,
                lambda low: dist.TruncatedNormal(low=low),
                truncated,
                stats.truncnorm(low, np.inf).stats(),
            )
            for low in (0, 6)
        ),
        Case("PolyaGamma(1, 0)", 0.0, lambda c: dist.PolyaGamma(1, c), None, (1 / 4, 1 / 24)),
    ]


def has_moments(draws: Any, mean: float, variance: float) -> bool:
    centred = np.asarray(draws, float).reshape(len(draws), -1)[:, 0] - mean
    return all(
        abs(values.mean() - expected) < Z_LIMIT * values.std() / np.sqrt(values.size)
        for values, expected in ((centred, 0), (centred**2, variance))
    )


def measure(draw: Callable[..., Any], case: Case, size: int, mapped: bool, repeats: int) -> Timing:
    # Each variate gets its own traced parameter, as in a Gibbs sweep.
    parameters = jnp.asarray(np.repeat([case.parameter], size, 0), float)
    key = random.split(random.key(0), size) if mapped else random.key(0)
    jax.clear_caches()
    start = time.perf_counter()
    compiled = jax.jit(jax.vmap(draw) if mapped else draw).lower(key, parameters).compile()
    compile_seconds = time.perf_counter() - start
    is_right = has_moments(compiled(key, parameters), *case.moments)
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        compiled(key, parameters).block_until_ready()
        seconds.append(time.perf_counter() - start)
    return Timing(1e9 * float(np.median(seconds)) / size, compile_seconds, is_right)


def compare(case: Case, size: int, mapped: bool, repeats: int) -> list[str]:
    def cells(timing: Timing) -> list[str]:
        verdict = "right" if timing.is_right else "WRONG"
        return [f"{timing.nanoseconds:.1f}", f"{timing.compile_seconds:.2f}", verdict]

    ours = measure(lambda key, x: case.ours(x).sample(key), case, size, mapped, repeats)
    row = [case.name, "vmap" if mapped else "array", *cells(ours)]
    if case.theirs is None:
        return [*row, "-", "-", "-", "-"]
    theirs = measure(case.theirs, case, size, mapped, repeats)
    speed_up = theirs.nanoseconds / ours.nanoseconds
    return [*row, *cells(theirs), f"{speed_up:.2f}x" + (" (loss)" if speed_up < 1 else "")]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=2**16, help="variates per call")
    parser.add_argument("--repeats", type=int, default=7, help="timed calls; the median counts")
    parser.add_argument("--only", default="", help="run the cases whose name starts with this")
    options = parser.parse_args(arguments or [])
    rows = [
        compare(case, options.size, mapped, options.repeats)
        for case in cases()
        if case.name.startswith(options.only)
        for mapped in (False, True)
    ]
    headers = ["variate", "form", "jaxmc ns", "compile s", "answer"]
    headers += ["jax.random ns", "compile s", "answer", "speed-up"]
    print(f"JAX {jax.__version__}, {jax.default_backend()}, {options.size} variates per call\n")
    print(tabulate(rows, headers, tablefmt="github", disable_numparse=True))


if __name__ == "__main__":
    main(sys.argv[1:])
