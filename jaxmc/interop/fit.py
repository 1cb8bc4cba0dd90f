"""The entry point `fit`: a PyMC, Bambi or NumPyro model in, and ArviZ data out."""

import inspect
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxmc.checks.export import Export
from jaxmc.core.arguments import optional_count
from jaxmc.core.pytrees import PyTree, is_key
from jaxmc.core.variables import quoted, require_known
from jaxmc.interop import bambi_model
from jaxmc.interop.numpyro_model import from_numpyro, numpyro_start
from jaxmc.interop.pymc_model import pymc_start, read_pymc
from jaxmc.kernels.default import with_discrete_blocks
from jaxmc.kernels.hamiltonian.adaptive import hmc
from jaxmc.model.containers import is_instance
from jaxmc.model.target import Target
from jaxmc.run import config
from jaxmc.run.config import Request
from jaxmc.run.result import Result
from jaxmc.run.sample import warned
from jaxmc.run.session import Session
from jaxmc.storage.arviz_export import require_arviz

# These keywords of `pm.sample` and of Bambi's `fit` choose among samplers and processes.
_IGNORED = ("cores", "init", "n_init", "nuts_sampler", "inference_method", "blas_cores")
_OF_PYMC: dict[str, Any] = {"target_accept": None}
_OF_BAMBI = {"omit_offsets": True, "include_response_params": False}
# NumPyro has no later call that adds these groups, so they are there unless they would be larger.
_MOST_POINTWISE_NUMBERS = 2.5e7


def fit(
    model: Any = None,
    *args: Any,
    random_seed: Any = None,
    draws: int | None = None,
    tune: int | None = None,
    chains: int | None = None,
    initvals: Mapping[Any, Any] | None = None,
    var_names: Sequence[str] | None = None,
    progressbar: bool | None = None,
    discard_tuned_samples: bool = True,
    idata_kwargs: Mapping[str, Any] | None = None,
    **kwargs: Any,
) -> Any:
    """Sample a PyMC, Bambi or NumPyro model, and return ArviZ data as its own library would.

    It goes on until the returned chains have an R-hat of at most 1.01 and an ESS of 100 each. Each
    problem is issued as a warning, and is in `posterior.attrs["jaxmc_problems"]`.

    Args:
        model: By default the PyMC model in context. A NumPyro model's own arguments follow it.
        random_seed: An integer, a NumPy generator or a JAX key. None gives other draws each time.
        draws: How many each chain returns. By default up to 500 or 1,000, as few as pass. If more
            steps are needed, they are thinned to this many.
        tune: The steps of warm-up, which goes on if the chains have not settled by then.
        chains: How many are returned. By default 16, or 8 for a costly model. The checks and the
            tuning may use more.
        initvals: Starts by variable, on the natural scale. The chains are scattered around them.
        var_names: The variables to return. By default, all that the model's library would.
        progressbar: None shows one in a terminal or a notebook.
        discard_tuned_samples: False adds the groups of warm-up.
        idata_kwargs: Options of `Result.to_arviz`, such as `{"log_likelihood": True}`. For NumPyro
            that and `log_prior` are the default, up to 25 million numbers.
        kwargs: A NumPyro model's keyword arguments. For PyMC `target_accept`, and for Bambi also
            `omit_offsets` and `include_response_params`. `cores`, `init` and the choice of a
            sampler are accepted, and have no effect.
    """
    require_arviz()
    if isinstance(model, int) and draws is None:  # As in pm.sample(1000).
        model, draws = None, model
    model = _model_in_context() if model is None else model
    is_bambi = is_instance(model, "bambi", "Model")
    is_numpyro = not (is_bambi or is_instance(model, "pymc", "Model"))
    names = (var_names,) if isinstance(var_names, str) else tuple(var_names or ())
    export = Export(optional_count("chains", chains, 1), optional_count("draws", draws, 1))
    request = Request(
        num_warmup=optional_count("tune", tune, 0),
        progress=None if progressbar is None else bool(progressbar),
        save_warmup=not discard_tuned_samples,
        # Bambi needs every term to undo its centring, so its variables are picked last.
        export=replace(export, names=None if is_bambi else names or None),
    )
    options = _arviz_options(idata_kwargs)
    if is_numpyro:
        call = _read_numpyro(model, args, kwargs, initvals)
    else:
        own = _library_options(args, kwargs, _OF_PYMC | (_OF_BAMBI if is_bambi else {}))
        call = _read_pymc(model, is_bambi, names, initvals, own.pop("target_accept"))
    sampled = config.read_model(**{"kernel": None, "data": None} | call).with_repairs(request)
    if names and not is_bambi:
        require_known(names, _drawn_names(sampled), "var_names")
    result = warned(Session(sampled, config.read_key(_key_of(random_seed)), request).run())
    assert request.export is not None
    if is_numpyro:
        options = _pointwise_defaults(result, request.export) | options
    exported = result._exported(request.export, is_widened=not is_numpyro, **options)
    if not is_bambi:
        return exported
    exported = bambi_model.finished(model, exported, **own)
    if names:
        require_known(names, exported.posterior.data_vars, "var_names")
        exported["posterior"] = exported["posterior"].to_dataset()[list(names)]
    return exported


def _model_in_context() -> Any:
    model = sys.modules["pymc"].Model.get_context(False) if "pymc" in sys.modules else None
    if model is None:
        raise TypeError("fit needs a PyMC, Bambi or NumPyro model, or a call inside `with model:`.")
    return model


def _key_of(seed: Any) -> Any:
    if is_key(seed) or (isinstance(seed, jax.Array) and seed.shape == (2,)):
        return seed
    words = np.random.default_rng(seed).integers(2**32, size=2, dtype=np.uint32)
    return jax.random.wrap_key_data(jax.device_put(words), impl="threefry2x32")


def _arviz_options(given: Mapping[str, Any] | None) -> dict[str, Any]:
    known = set(inspect.signature(Result.to_arviz).parameters) - {"self", "max_draws"}
    require_known(given or (), sorted(known), "idata_kwargs")
    return dict(given or {})


def _library_options(
    args: tuple[Any, ...], kwargs: dict[str, Any], defaults: dict[str, Any]
) -> dict[str, Any]:
    if args:
        raise TypeError("A PyMC or Bambi model holds its data, so name each option: draws=1000.")
    given = {name: value for name, value in kwargs.items() if name not in _IGNORED}
    if unknown := given.keys() - defaults.keys():
        raise TypeError(
            f"fit has no option {quoted(sorted(unknown))}. For kernels and other settings, use "
            "jaxmc.sample(key, **jaxmc.from_pymc(model))."
        )
    return defaults | given


def _read_numpyro(
    model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], initvals: Any
) -> dict[str, Any]:
    if not callable(model):
        raise TypeError(f"fit takes a PyMC, Bambi or NumPyro model, but got {model!r}.")
    call = from_numpyro(model, *args, **kwargs)
    return call | {"init": numpyro_start(call, _one_start(initvals))} if initvals else call


def _read_pymc(
    model: Any, is_bambi: bool, names: Any, initvals: Any, target_accept: float | None
) -> dict[str, Any]:
    if is_bambi:
        model, deterministics = bambi_model.pymc_parts(model)
    else:
        deterministics = [x for x in model.deterministics if not names or x.name in names]
    call = read_pymc(model, deterministics)
    if initvals:
        call["init"] = pymc_start(call, _one_start(initvals))
    if target_accept is not None:
        target, strict = (
            Target(call["log_density"], None, call["constraints"]),
            hmc(target_acceptance=target_accept),
        )
        call["kernel"] = with_discrete_blocks(strict, target, call["init"])
    return call


def _one_start(initvals: Any) -> Mapping[Any, Any]:
    if not isinstance(initvals, Mapping):
        raise TypeError(
            "initvals must be one dict of starts, which the chains are scattered around. For a "
            "start for each chain, use jaxmc.sample with jaxmc.per_chain."
        )
    return initvals


def _drawn_names(model: config.Model) -> PyTree:
    position = model.start.example(model.target)
    return model.target.traced(model.keep, position).shapes if model.keep else position


def _pointwise_defaults(result: Result, export: Export) -> dict[str, bool]:
    labels = result._posterior().labels()
    numbers = sum(map(np.size, labels.observed.values()))
    num_draws = export.of(np.broadcast_to(0, jax.tree.leaves(result.draws)[0].shape[:2])).size
    # A factor may be prior or likelihood, so neither group would be sure to be whole.
    is_wanted = 0 < numbers * num_draws <= _MOST_POINTWISE_NUMBERS and not labels.factors
    return {"log_likelihood": is_wanted, "log_prior": is_wanted}
