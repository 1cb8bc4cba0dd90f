"""Time `jaxmc.diagnostics.summary` against `arviz.summary` on the same draws."""

import time

import numpy as np
from scipy.signal import lfilter
from tabulate import tabulate

from jaxmc import diagnostics

# Tail ESS is left out: ArviZ 1 takes it at other quantiles.
ARVIZ_COLUMNS = {
    "mean": "mean",
    "sd": "sd",
    "mcse_mean": "mcse_mean",
    "ess_bulk": "ess_bulk",
    "rhat": "r_hat",
}


def best_of(repeats, function):
    """The answer of `function`, and its shortest time in seconds."""
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        answer = function()
        seconds.append(time.perf_counter() - start)
    return answer, min(seconds)


def main(shape=(256, 1000, 20), repeats=2):
    try:
        import arviz
    except ImportError:
        print("Skipping the summary benchmark: ArviZ is not installed.")
        return

    noise = np.random.default_rng(0).standard_normal(shape)
    draws = {"beta": (3 + lfilter([1], [1, -0.7], noise, axis=1)).astype(np.float32)}
    if arviz.__version__.startswith("0."):
        converted = arviz.from_dict(posterior=draws)
    else:
        converted = arviz.from_dict({"posterior": draws})

    ours, our_seconds = best_of(repeats, lambda: diagnostics.summary(draws))
    theirs, their_seconds = best_of(repeats, lambda: arviz.summary(converted, round_to="none"))
    for title, their_title in ARVIZ_COLUMNS.items():
        expected = theirs[their_title].to_numpy(float)
        np.testing.assert_allclose(ours[title], expected, rtol=1e-3, err_msg=title)

    row = [" × ".join(map(str, shape)), our_seconds, their_seconds, their_seconds / our_seconds]
    headers = ["summary of", "jaxmc (s)", f"ArviZ {arviz.__version__} (s)", "speed-up"]
    print(tabulate([row], headers, tablefmt="github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
