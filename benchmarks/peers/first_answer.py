"""Each sampler's ordinary call on a model of the corpus, ready to be timed.

A function here imports its library and builds the model, and returns the call. That gives draws by
name, led by (chain, draw), and what the sampler itself found wrong. Every peer runs four chains of
1,000 + 1,000, on all cores.
"""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxmc
from benchmarks.models import corpus
from benchmarks.models.corpus import stan
from benchmarks.scoring import describe_problems, sample
from benchmarks.timing import NUM_CORES

Call = Callable[[], tuple[dict[str, np.ndarray], str]]


def with_jaxmc(name: str, posteriordb: Path, seed: int) -> Call:
    model = corpus.as_written(name, posteriordb)

    def call() -> Any:
        if isinstance(model, tuple):
            result = sample(jaxmc.from_numpyro(*model), seed)
        else:
            result = sample(model if isinstance(model, dict) else jaxmc.from_pymc(model), seed)
        return jax.device_get(result.draws), describe_problems(result)

    return call


def with_numpyro(name: str, posteriordb: Path, seed: int) -> Call:
    from numpyro.infer import MCMC, NUTS

    model = corpus.as_written(name, posteriordb)
    if not isinstance(model, tuple | dict):
        from pymc.sampling.jax import sample_numpyro_nuts

        options = {"random_seed": seed, "progressbar": False, "compute_convergence_checks": False}
        return lambda: _of_arviz(sample_numpyro_nuts(model=model, **options))

    def call() -> Any:
        program, data = model if isinstance(model, tuple) else _in_numpyro(**model)
        lengths = {"num_warmup": 1000, "num_samples": 1000, "num_chains": 4}
        mcmc = MCMC(NUTS(program), **lengths, progress_bar=False)
        mcmc.run(jax.random.key(seed), data)
        return jax.device_get(mcmc.get_samples(group_by_chain=True)), ""

    return call


def _in_numpyro(log_density: Any, init: Any, data: Any, constraints: Any) -> tuple[Any, Any]:
    """A density by hand as a factor, over variables with flat priors."""
    import numpyro
    from numpyro.distributions import ImproperUniform
    from numpyro.distributions import constraints as theirs

    def support(name: str) -> Any:
        if (ours := constraints.get(name)) is None:
            return theirs.real
        return theirs.positive if ours is jaxmc.positive else theirs.interval(ours.low, ours.high)

    def program(data: Any) -> None:
        flat = {name: ImproperUniform(support(name), (), np.shape(x)) for name, x in init.items()}
        numpyro.factor("all", log_density({x: numpyro.sample(x, flat[x]) for x in flat}, data))

    return program, data


def with_nutpie(name: str, posteriordb: Path, seed: int) -> Call:
    # PyTensor would otherwise find the code that an earlier run compiled.
    os.environ["PYTENSOR_FLAGS"] = f"base_compiledir={tempfile.mkdtemp()}"
    import nutpie

    model = corpus.in_pymc_form(name, posteriordb)
    options = {"chains": 4, "cores": NUM_CORES, "seed": seed + 1, "progress_bar": False}
    return lambda: _of_arviz(
        nutpie.sample(nutpie.compile_pymc_model(model), save_warmup=False, **options)
    )


def _of_arviz(data: Any) -> Any:
    variables = data.posterior.data_vars.items()
    return {name: x.values for name, x in variables if not name.endswith("__")}, ""


def with_stanli(name: str, posteriordb: Path, seed: int) -> Call:
    import stanli

    code, data, parameters = stan.read(name, posteriordb)

    def call() -> Any:
        fit = stanli.Model(stan_code=code, data=data, fast_math=True).sample(
            seed=seed + 1, refresh=0
        )
        return {stan.RENAMED.get(x, x): fit.draws(x) for x in parameters}, ""

    return call
