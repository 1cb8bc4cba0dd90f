"""Models from posteriordb and from applied work, as people write them, with reference answers.

In reference.json, eight_schools, radon and the applied models are by quadrature, but for frailty,
by importance sampling, volatility, from two other parameterisations, and million_rows, by Laplace's
method. The rest are from runs of jaxmc 0.3.2 with an ESS of 1,100 or more, with which NUTS agrees
wherever it converged.
"""

import json
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.models.model import Accuracy, Data, compare

#: These real models are written in PyMC too.
IN_PYMC = (
    "eight_schools",
    "radon",
    "dugongs",
    "rats",
    "bones",
    "glmm_poisson",
    "seeds_bugs",
    "mth",
)
#: The applied models, each with whether it is written in PyMC.
APPLIED = dict.fromkeys(
    (
        "nile",
        "seasonal",
        "latent_gp",
        "baseball",
        "frailty",
        "probit",
        "compositions",
        "one_factor",
    ),
    True,
) | dict.fromkeys(("volatility", "sparse_regression", "million_rows"), False)
_REFERENCES = json.loads(Path(__file__).with_name("reference.json").read_text())


def real_names() -> list[str]:
    from benchmarks.models.corpus import in_numpyro

    return [model.__name__ for model in in_numpyro.DATA]


def names() -> list[str]:
    return [*real_names(), *APPLIED]


def is_written_in_pymc(name: str) -> bool:
    return APPLIED.get(name, False)


def has_pymc_form(name: str) -> bool:
    return name in IN_PYMC or is_written_in_pymc(name)


def has_answer(name: str) -> bool:
    return name in _REFERENCES


def data_name(name: str) -> str:
    from benchmarks.models.corpus import in_numpyro

    return in_numpyro.DATA[getattr(in_numpyro, name)]


def read_json(stem: str, posteriordb: Path) -> dict[str, Any]:
    with zipfile.ZipFile(posteriordb / f"posterior_database/data/data/{stem}.json.zip") as archive:
        return json.loads(archive.read(next(x for x in archive.namelist() if x[:2] != "__")))


def read_file(stem: str, posteriordb: Path) -> Data:
    return {name: np.asarray(x) for name, x in read_json(stem, posteriordb).items() if np.ndim(x)}


def as_written(name: str, posteriordb: Path) -> Any:
    """A PyMC model, a NumPyro model with its data, or the arguments of `sample`."""
    from benchmarks.models.corpus import applied, in_numpyro

    if name in APPLIED:
        return getattr(applied, name)(posteriordb)
    model = getattr(in_numpyro, name)
    return model, in_numpyro.PREPARE.get(model, dict)(read_file(data_name(name), posteriordb))


def in_pymc_form(name: str, posteriordb: Path) -> Any:
    import pymc

    from benchmarks.models.corpus import in_pymc

    if name in APPLIED:
        return as_written(name, posteriordb)
    with pymc.Model() as model:
        getattr(in_pymc, name)(as_written(name, posteriordb)[1])
    return model


def accuracy(name: str, draws: dict[str, np.ndarray]) -> Accuracy | None:
    """Right means that each listed mean is within 0.15 sd, and each sd within 15%."""
    if name not in _REFERENCES:
        return None
    columns = []
    for label in _REFERENCES[name]:
        variable, _, index = label.removeprefix("log ").partition("[")
        values = np.asarray(draws[variable], float)
        values = values[:, :, *map(int, index[:-1].split(","))] if index else values
        columns.append(np.log(values) if label.startswith("log ") else values)
    found = np.mean(columns, (1, 2)), np.std(columns, (1, 2))
    return compare(found, tuple(np.transpose([*_REFERENCES[name].values()])), 0.09, 0.09)
