"""An image in which each pixel has a spectrum with one line, weak or strong, in unit noise."""

from typing import Any

import jax.numpy as jnp
import numpy as np

import jaxmc

WAVELENGTHS, TWICE_VARIANCE = np.linspace(-5, 5, 24), 0.72


def log_density(p: dict[str, Any], y: Any) -> Any:
    line = p["height"] * jnp.exp(-((WAVELENGTHS - p["centre"]) ** 2) / TWICE_VARIANCE)
    return -p["height"] / 3 - ((y - line) ** 2).sum() / 2


def arguments(count: int) -> dict[str, Any]:
    """Those of `sample_many`."""
    rng = np.random.default_rng(0)
    height, centre = rng.uniform(0, 6, (count, 1)), rng.uniform(-3, 3, (count, 1))
    lines = height * np.exp(-((WAVELENGTHS - centre) ** 2) / TWICE_VARIANCE)
    return {
        "log_density": log_density,
        "init": {"height": 2.0, "centre": 0.0},
        "data": lines + rng.normal(size=lines.shape),
        "constraints": {"height": jaxmc.positive, "centre": jaxmc.interval(-5, 5)},
    }


def exact_centres(spectra: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The posterior mean and sd of each pixel's centre, by quadrature."""
    height, centre = (np.arange(120)[:, None] + 0.5) / 10, (np.arange(250) + 0.5) / 25 - 5
    shapes = np.exp(-((WAVELENGTHS - centre[:, None]) ** 2) / TWICE_VARIANCE)
    fixed = -height / 3 - height**2 * (shapes**2).sum(1) / 2
    weights = np.array([np.exp(fixed + height * (shapes @ y)).sum(0) for y in spectra])
    weights /= weights.sum(1, keepdims=True)
    mean = weights @ centre
    return mean, np.sqrt(weights @ centre**2 - mean**2)


def are_wrong(centres: np.ndarray, spectra: np.ndarray) -> np.ndarray:
    """Whether each pixel's draws have a mean 0.3 sd off, or an sd 40% off."""
    (mean, sd), pooled = exact_centres(spectra), centres.reshape(len(centres), -1)
    return ~(abs(pooled.mean(1) - mean) < 0.3 * sd) | ~(abs(pooled.std(1) / sd - 1) < 0.4)
