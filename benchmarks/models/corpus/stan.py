"""The Stan programs in posteriordb that the NumPyro models were transcribed from."""

import re
from pathlib import Path
from typing import Any

from benchmarks.models import corpus

#: Each model's program, where that has another name.
PROGRAMS = {
    "eight_schools": "eight_schools_centered",
    "radon": "radon_variable_intercept_slope_centered",
    "radon_all_slopes": "radon_variable_intercept_slope_centered",
    "election88": "election88_full",
    "glmm_poisson": "GLMM_Poisson_model",
    "glmm1": "GLMM1_model",
    "mth": "Mth_model",
    "bones": "bones_model",
    "dugongs": "dugongs_model",
    "latent_reg_2pl": "2pl_latent_reg_irt",
    "lsat": "lsat_model",
    "one_comp_mm": "one_comp_mm_elim_abs",
    "rats": "rats_model",
    "seeds_bugs": "seeds_model",
}
#: The names that the reference answers use, where a program has others.
RENAMED = {
    "sigma_a": "sigma_age",
    "sigma_c": "sigma_age_edu",
    "sigma_d": "sigma_state",
    "sigma_e": "sigma_region_full",
}


def read(name: str, posteriordb: Path) -> tuple[str, dict[str, Any], list[str]]:
    """The program, its data, and the names of its parameters."""
    file = posteriordb / f"posterior_database/models/stan/{PROGRAMS.get(name, name)}.stan"
    code = file.read_text()
    block = re.search(r"^parameters \{(.*?)^\}", re.sub("//.*", "", code), re.DOTALL | re.MULTILINE)
    return (
        code,
        corpus.read_json(corpus.data_name(name), posteriordb),
        re.findall(r"(\w+);", block[1]),
    )
