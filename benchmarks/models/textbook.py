"""Small posteriors with exact answers, which need no data folder."""

import dataclasses

import jax
import numpy as np
from jax.scipy import stats
from scipy import special

from benchmarks.models import posteriordb
from benchmarks.models.model import Data, Model, Moments, Position, report_variables


def poisson_rate() -> Model:
    """Fifty counts under a Gamma(5, 2) prior. Negative proposals are simply rejected."""
    counts = np.random.default_rng(0).poisson(5, 50)
    shape, rate = 5 + counts.sum(), 2 + len(counts)

    def log_density(p: Position, data: Data) -> jax.Array:
        prior = stats.gamma.logpdf(p["rate"], 5, scale=1 / 2)
        return prior + stats.poisson.logpmf(data["counts"], p["rate"]).sum()

    return Model(
        "poisson_rate",
        log_density,
        {"rate": 3.0},
        {"counts": counts},
        {},
        report_variables("rate"),
        reference_mean=np.array([shape / rate]),
        reference_sd=np.array([np.sqrt(shape) / rate]),
    )


def two_modes() -> Model:
    """Each variable is normal given the other. The reference is by quadrature."""

    def log_density(p: Position, data: Data) -> jax.Array:
        x, y = p["x"], p["y"]
        return -(x**2 * y**2 + x**2 + y**2 - 8 * x - 8 * y) / 2

    return Model(
        "two_modes",
        log_density,
        {"x": 1.0, "y": 6.0},
        {},
        {},
        report_variables("x", "y"),
        reference_mean=np.full(2, 1.85997),
        reference_sd=np.full(2, 1.66587),
    )


def eight_schools() -> Model:
    """Rubin's (1981) data. All else is normal given tau, which leaves one integral."""
    y = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
    sigma = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])

    tau = np.arange(0.005, 200, 0.01)[:, None]
    precision = 1 / (sigma**2 + tau**2)
    mu_variance = 1 / (1 / 5**2 + precision.sum(1, keepdims=True))
    mu = mu_variance * (precision * y).sum(1, keepdims=True)
    misfit = (precision * y**2).sum(1, keepdims=True) - mu**2 / mu_variance
    evidence = np.sqrt(mu_variance * precision.prod(1, keepdims=True)) * np.exp(-misfit / 2)
    weights = (evidence / (1 + (tau / 5) ** 2)).ravel()

    pooling = sigma**2 * precision
    means = np.hstack([y + pooling * (mu - y), mu, tau])
    variances = np.hstack([pooling * tau**2 + pooling**2 * mu_variance, mu_variance, 0 * tau])
    mean = np.average(means, 0, weights)
    sd = np.sqrt(np.average(variances + (means - mean) ** 2, 0, weights))
    model = posteriordb.eight_schools({"y": y, "sigma": sigma})
    return dataclasses.replace(model, reference_mean=mean, reference_sd=sd)


def flat_regression_moments(X: np.ndarray, y: np.ndarray) -> Moments:
    """The exact moments of (beta, sigma) under flat priors, over any leading batch axes."""
    # Beta is a multivariate t and sigma squared an inverse gamma. Columns of equal length keep
    # the pseudo-inverse from discarding small ones.
    lengths = np.linalg.norm(X, axis=-2, keepdims=True)
    estimator = np.linalg.pinv(X / lengths) / lengths.mT
    beta = estimator @ y[..., None]
    shape, scale = (X.shape[-2] - X.shape[-1] - 1) / 2, ((y[..., None] - X @ beta) ** 2).sum(-2) / 2
    sigma, sigma_squared = np.sqrt(scale) * special.poch(shape, -0.5), scale / (shape - 1)
    variances = [sigma_squared * (estimator**2).sum(-1), sigma_squared - sigma**2]
    return np.concatenate([beta[..., 0], sigma], -1), np.sqrt(np.concatenate(variances, -1))
