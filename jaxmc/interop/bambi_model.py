"""Sample the PyMC model inside a Bambi model, and finish the draws as Bambi's own `fit` does."""

from typing import Any


def pymc_parts(model: Any) -> tuple[Any, list[Any]]:
    """Its PyMC model, and the deterministics to keep.

    The likelihood's parameters have a value for each row, and Bambi works them out when asked.
    """
    if not model.built:
        model.build()
    if not hasattr(model.backend, "_clean_results"):
        raise NotImplementedError(
            "jaxmc.fit does not know how this release of Bambi finishes its draws, and would give "
            "wrong intercepts. Use Bambi 0.21, or upgrade jaxmc."
        )
    inner, parameters = model.backend.model, model.family.likelihood.params
    return inner, [x for x in inner.deterministics if x.name not in parameters]


def finished(model: Any, exported: Any, omit_offsets: bool, include_response_params: bool) -> Any:
    """The draws with the centring of the predictors undone, which changes each intercept."""
    # Bambi has no public step between sampling and this one.
    return model.backend._clean_results(exported, omit_offsets, include_response_params)
