"""emcee on a linear regression, with a vectorised NumPy density and a start at the best fit."""

from collections.abc import Callable

import emcee
import numpy as np

from benchmarks.models import Model
from benchmarks.scoring import Score, score_draws
from benchmarks.timing import time_once

# Wide ensembles spread emcee's cost per step, which is mostly Python, over more draws.
WALKER_COUNTS = (64, 256)
NUM_WARMUP, NUM_DRAWS = 300, 2000


def score(model: Model, predictors: np.ndarray, log_sigma_prior: Callable) -> Score:
    """The best over ensemble sizes and over stretch and differential-evolution moves."""
    y = model.data["y"]

    def log_density(walkers: np.ndarray) -> np.ndarray:
        beta, log_sigma = walkers[:, :-1], walkers[:, -1]
        residuals, sigma = y - beta @ predictors.T, np.exp(log_sigma)
        misfit = np.einsum("wn,wn->w", residuals, residuals) / (2 * sigma**2)
        return log_sigma_prior(sigma) + log_sigma - len(y) * log_sigma - misfit

    beta = np.linalg.lstsq(predictors, y)[0]
    best_fit = np.append(beta, np.log(np.std(y - predictors @ beta)))

    def attempt(num_walkers: int, move: emcee.moves.Move) -> Score:
        sampler = emcee.EnsembleSampler(
            num_walkers, len(best_fit), log_density, moves=move, vectorize=True
        )
        rng = np.random.RandomState(0)
        starts = best_fit + 1e-3 * rng.normal(size=(num_walkers, len(best_fit)))
        state = emcee.State(starts, random_state=rng.get_state())
        timed = time_once(lambda: sampler.run_mcmc(state, NUM_WARMUP + NUM_DRAWS))
        chains = sampler.get_chain(discard=NUM_WARMUP).swapaxes(0, 1)
        draws = {"beta": chains[..., :-1], "sigma": np.exp(chains[..., -1])}
        note = f"{num_walkers} × {NUM_DRAWS}, {type(move).__name__}"
        return score_draws(model, draws, timed, note)

    moves = (emcee.moves.StretchMove, emcee.moves.DEMove)
    attempts = (attempt(count, move()) for count in WALKER_COUNTS for move in moves)
    return max(attempts, key=lambda attempt: attempt.rate)
