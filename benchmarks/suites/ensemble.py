"""`jaxmc.ensemble()` from zeros against emcee at its best: worst ESS per second."""

import numpy as np

import jaxmc
from benchmarks import peers, tables
from benchmarks.models import Model
from benchmarks.options import Options
from benchmarks.scoring import Score, score_jaxmc

# For the NumPy density: the predictors given the data, and the log prior of sigma.
REGRESSIONS = {
    "kidiq": (
        lambda data: np.vander(data["x"], 2, increasing=True),
        lambda sigma: -np.log1p((sigma / 2.5) ** 2),
    ),
    "mesquite": (lambda data: data["X"], lambda sigma: 0.0),
}


def score_all(model: Model) -> dict[str, Score]:
    scores = {"jaxmc": score_jaxmc(model, kernel=jaxmc.ensemble())}
    if peers.installed("emcee"):
        from benchmarks.peers import emcee_ensemble

        predictors, log_sigma_prior = REGRESSIONS[model.name]
        scores["emcee"] = emcee_ensemble.score(model, predictors(model.data), log_sigma_prior)
    return scores


def main(options: Options) -> None:
    models = {name: model for name, model in options.posteriors().items() if name in REGRESSIONS}
    tables.compare(models, score_all)
