"""The Gibbs models in JAGS, through its command line: one process, one chain."""

import re
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.models.model import Data
from benchmarks.timing import Timed

NUM_WARMUP = 500


class Program(NamedTuple):
    source: str
    init: dict[str, Any]
    monitored: tuple[str, ...]
    num_draws: int
    modules: tuple[str | None, ...] = (None,)
    """The optional modules worth trying, each in a run of its own."""


# Written so that JAGS finds every conjugate update there is. Names follow `models.gibbs`.
PROGRAMS = {
    "pumps": Program(
        """
        for (i in 1:length(hours)) {
          theta[i] ~ dgamma(alpha, beta)
          failures[i] ~ dpois(theta[i] * hours[i])
        }
        alpha ~ dexp(1)
        beta ~ dgamma(0.1, 1)
        """,
        {"alpha": 1, "beta": 1},
        ("alpha", "beta", "theta"),
        100_000,
    ),
    "coal_mining": Program(
        """
        for (i in 2:length(year)) { chance[i - 1] <- 1 }
        index ~ dcat(chance)
        switch <- year[1] + index
        for (i in 1:length(year)) { disasters[i] ~ dpois(rate[1 + step(year[i] - switch)]) }
        for (k in 1:2) { rate[k] ~ dgamma(1, 1) }
        early <- rate[1]
        late <- rate[2]
        """,
        {"index": 55, "rate": [1, 1]},
        ("switch", "early", "late"),
        6000,
    ),
    "rats": Program(
        """
        for (i in 1:length(weight[, 1])) {
          for (j in 1:length(age)) { weight[i, j] ~ dnorm(line[1, i] + line[2, i] * age[j], tau_y) }
          for (k in 1:2) { line[k, i] ~ dnorm(mu[k], tau[k]) }
        }
        for (k in 1:2) {
          mu[k] ~ dnorm(0, 1e-6)
          tau[k] ~ dgamma(1e-3, 1e-3)
        }
        tau_y ~ dgamma(1e-3, 1e-3)
        """,
        {"mu": [240, 6], "tau": [0.01, 1], "tau_y": 1},
        ("line", "mu", "tau", "tau_y"),
        20_000,
        (None, "glm"),
    ),
    "wells": Program(
        """
        for (i in 1:length(switched)) {
          logit(chance[i]) <- inprod(X[i, ], b)
          switched[i] ~ dbern(chance[i])
        }
        for (k in 1:3) { b[k] ~ dnorm(0, 0.01) }
        """,
        {"b": [0, 0, 0]},
        ("b",),
        5000,
        ("glm",),
    ),
    "mixture": Program(
        """
        for (i in 1:length(y)) {
          label[i] ~ dbern(theta)
          y[i] ~ dnorm(mu[2 - label[i]], precision[2 - label[i]])
        }
        for (k in 1:2) {
          mu[k] ~ dnorm(0, 0.25)
          sigma[k] ~ dnorm(0, 0.25) T(0, )
          precision[k] <- pow(sigma[k], -2)
        }
        theta ~ dbeta(5, 5)
        low <- mu[1]
        high <- mu[2]
        """,
        # The means start apart and never cross, so ordering them would only cost conjugacy.
        {"mu": [-3, 3], "sigma": [1, 1], "theta": 0.5},
        ("low", "high", "sigma", "theta"),
        5000,
    ),
}


def _r_dump(values: dict[str, Any]) -> str:
    def literal(array: np.ndarray) -> str:
        vector = f"c({', '.join(map(repr, array.ravel('F').tolist()))})"
        return vector if array.ndim < 2 else f"structure({vector}, .Dim = c{array.shape})"

    return "".join(f'"{name}" <- {literal(np.asarray(x))}\n' for name, x in values.items())


def _read_coda(folder: Path) -> dict[str, np.ndarray]:
    """Each variable as a (1, draw, element) array, elements in JAGS's column-major order."""
    values = np.loadtxt(folder / "CODAchain1.txt", usecols=1)
    columns = defaultdict(list)
    for line in (folder / "CODAindex.txt").read_text().splitlines():
        element, first, last = line.split()
        columns[re.sub(r"\[.*", "", element)].append(values[int(first) - 1 : int(last)])
    return {name: np.stack(series, -1)[None] for name, series in columns.items()}


def run(program: Program, data: Data, module: str | None) -> Timed:
    """Time warm-up and sampling alone; compiling and writing the draws as text are left out."""
    # JAGS has no timer, so it is made to write small files and their times are read.
    script = [
        *([f"load {module}"] if module else []),
        *('model in "model.bug"', 'data in "data.R"', "compile", 'parameters in "init.R"'),
        *("initialize", 'parameters to "begun.R"', f"update {NUM_WARMUP}"),
        *(f"monitor {name}" for name in program.monitored),
        *(f"update {program.num_draws}", 'parameters to "ended.R"', "coda *", "exit\n"),
    ]
    seed = '".RNG.name" <- "base::Mersenne-Twister"\n".RNG.seed" <- 1\n'
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "model.bug").write_text(f"model {{{program.source}}}\n")
        (folder / "data.R").write_text(_r_dump(data))
        (folder / "init.R").write_text(_r_dump(program.init) + seed)
        (folder / "script").write_text("\n".join(script))
        finished = subprocess.run(["jags", "script"], cwd=folder, capture_output=True, text=True)
        if not (folder / "CODAindex.txt").exists():
            raise RuntimeError(f"JAGS failed:\n{finished.stdout}{finished.stderr}")
        launched, begun, ended = (
            (folder / file).stat().st_mtime for file in ("script", "begun.R", "ended.R")
        )
        return Timed(_read_coda(folder), ended - begun, begun - launched)
