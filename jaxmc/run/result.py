"""What `sample` returns."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxmc import diagnostics
from jaxmc.checks.problems import FATAL, Verdict
from jaxmc.core.arguments import optional_count
from jaxmc.core.pytrees import (
    PyTree,
    instances,
    is_traced,
    namespace,
    on_host,
    pytree,
    static,
    take,
)
from jaxmc.kernels.base import EVALUATIONS, Judge, Kernel
from jaxmc.kernels.repairs import Repairs
from jaxmc.model.findings import Problem
from jaxmc.model.source import Inputs
from jaxmc.model.target import Target
from jaxmc.run.config import Model
from jaxmc.state.layout import Layout, restricted, unwrapped
from jaxmc.state.run import Run, Settings
from jaxmc.storage import store
from jaxmc.storage.arviz_groups import Selection, arviz_data
from jaxmc.storage.observations import Posterior, Thinning
from jaxmc.storage.schema import Saved

#: The class of a result, by that of its kernel, where it is not `Result`.
RESULT_TYPES: dict[type[Kernel], type["Result"]] = {}
# With any of these, what the runs or chains agree on says nothing of the evidence's error.
_UNSETTLING = {
    *("chains_disagree", "drift", "few_round_trips", "improper", "late_mode", "lost_mode"),
    *("other_mode", "precision", "stuck_ladder", "unfinished", "unsettled_evidence", *FATAL),
}


@pytree
class Result:
    """The draws of a run, with what is needed to judge it and to continue it. A pytree.

    Attributes:
        draws: Shaped like `init`, or like the value of `keep`, with each leaf led by
            (chain, draw). None with `keep="moments"`.
        stats: What the kernel reported, such as `acceptance`, by block in a sweep. Numbers and
            `diverging` are shaped (chain, draw). Other flags, arrays, and everything with
            `keep="moments"` are means for each chain. `restarts` counts each chain's restarts
            during warm-up.
        mean: The mean over all chains and draws, shaped like one draw.
        std: The standard deviation, likewise.
    """

    draws: PyTree
    stats: dict[str, Any]
    mean: PyTree
    std: PyTree
    run: Run
    settings: Settings = static()
    layout: Layout = static()

    @staticmethod
    def of(
        run: Run, settings: Settings, layout: Layout, stored: PyTree, model: Model | None = None
    ) -> "Result":
        total = run.moments.total
        with np.errstate(all="ignore"):
            mean, std = layout.mean_and_std(*total.pooled())
        draws, per_draw = stored or (None, {})
        stats = overlaid(layout.stats.unravel(total.stats.T), per_draw)
        stats = {**stats, "restarts": run.warmup.restarts}
        kind = RESULT_TYPES.get(type(run.kernel), Result)
        result = kind(draws, stats, mean, std, run, settings, layout)
        # Kept out of the tree, so that mapping over a result never copies the user's data.
        object.__setattr__(result, "_model", model)
        return result

    @property
    def model(self) -> Model | None:
        """What was sampled. None once the result has been stored or passed through a transform."""
        return getattr(self, "_model", None)

    @property
    def kernel(self) -> Kernel:
        """The tuned kernel. Pass it to `sample` again, or step it in a loop of your own."""
        return self.run.kernel

    @property
    def reparameterized(self) -> tuple[str, ...]:
        """The variables that were sampled in other coordinates: funnels, then Gaussian blocks."""
        repairs = Repairs.of(self.kernel)
        return (*(repairs.funnels or ()), *(x for block in repairs.blocks for x in block.names))

    @property
    def rewrites(self) -> tuple[str, ...]:
        """What was done to the model to sample it, as sentences. None of it changes the answer."""
        return (*(self.run.rewrites or ()), *Repairs.of(self.kernel).sentences())

    @property
    def num_draws(self) -> Any:
        """The number of kept draws in each chain."""
        return self.run.moments.count[()]

    @property
    def num_warmup(self) -> Any:
        """The number of steps that each chain took before its first kept draw."""
        return self.run.iteration - self.num_draws * self.settings.thin

    @property
    def num_evaluations(self) -> Any:
        """How often all chains together evaluated the density for their draws, after warm-up.

        An evaluation with its gradient counts as one. A sweep also evaluates each block once as it
        enters it, which is not counted.
        """
        counts = [
            x for path, x in jax.tree.leaves_with_path(self.stats) if path[-1].key == EVALUATIONS
        ]
        per_step = sum(count.sum(-1) for count in counts) if counts else np.nan
        return per_step * self.num_draws * self.settings.thin

    @property
    def warmup_draws(self) -> PyTree:
        """With `save_warmup=True`, the draws of warm-up, led by (chain, step); otherwise None."""
        return self.run.trace and self.run.trace[0]

    @property
    def warmup_stats(self) -> Any:
        """Their stats, such as `num_gradients`, likewise."""
        return self.run.trace and self.run.trace[1]

    @property
    def last(self) -> PyTree:
        """Each chain's final position, in the form that `per_chain` takes."""
        axis = len(self._batch)
        return jax.tree.map(lambda x: namespace(x).moveaxis(x, -1, axis), self.run.states.position)

    @property
    def log_evidence(self) -> Any:
        """The log of the density's integral, from `smc` or `tempered`; None for other kernels."""
        return self._evidence[0]

    @property
    def log_evidence_error(self) -> Any:
        """The Monte Carlo standard error of `log_evidence`, or infinity if that has not settled."""
        error = self._evidence[1]
        if error is None or is_traced(self):
            return error
        is_unsettled = np.zeros(self._batch, bool)
        for problem in self.problems:
            is_unsettled[problem.batch] |= problem.kind in _UNSETTLING
        return np.where(is_unsettled, np.inf, error)[()]

    @property
    def _evidence(self) -> tuple[Any, Any]:
        with np.errstate(all="ignore"):
            judges = instances(self.kernel, Judge)
            return judges[0].evidence(self.stats) if judges else (None, None)

    @property
    def _batch(self) -> tuple[int, ...]:
        return np.shape(self.run.iteration)

    def __getitem__(self, index: Any) -> "Result":
        """One data set's result, from a run under `jax.vmap`."""
        if not self._batch or isinstance(index, str):
            raise TypeError(
                "Only a result from jax.vmap can be indexed. Draws are in result.draws."
            )
        if isinstance(index, int) and not -self._batch[0] <= index < self._batch[0]:
            raise IndexError(f"There are {self._batch[0]} data sets, so {index} is out of range.")
        return take(self, index)

    def _finished(self, progress: bool | None) -> "Result | None":
        """What `resume` gives for a result that is not one of Markov chains."""
        return None

    def require_values(self) -> None:
        if is_traced(self):
            raise TypeError(
                "A result's problems and summary need its values. Read them outside jit."
            )
        if self._batch:
            raise ValueError(
                f"This result holds {self._batch} data sets. Take one, as in result[0]."
            )

    def _verdict(self) -> Verdict:
        self.require_values()
        return Verdict(on_host(self.run), self.settings, self.layout, lambda: self.draws)

    @cached_property
    def problems(self) -> tuple[Problem, ...]:
        """Every reason found to doubt the result; empty if there is none."""
        if is_traced(self) or not self._batch:
            return self._verdict().problems
        results = on_host(self)
        return tuple(
            problem.in_batch(index)
            for index in np.ndindex(self._batch)
            for problem in results[index].problems
        )

    @property
    def ok(self) -> Any:
        """Whether `problems` is empty. For a run under `jax.vmap`, an array with a flag for each
        data set."""
        problems = self.problems
        if not self._batch:
            return not problems
        flags = np.ones(self._batch, bool)
        for problem in problems:
            flags[problem.batch] = False
        return flags

    def summary(self, variables: str | Sequence[str] | None = None) -> diagnostics.Summary:
        """A table of each variable's moments, quantiles and diagnostics, above any problems.

        With `variables`, a name or several, it has the rows of those alone, and shows them all.
        """
        table = self._summary(verdict := self._verdict())
        remarks = () if self.problems else verdict.remarks
        table = replace(table, notes=(*table.notes, *remarks), rewrites=self.rewrites)
        return table if variables is None else table.of(variables)

    def _summary(self, verdict: Verdict) -> diagnostics.Summary:
        if self.draws is not None and self.num_draws > 0:
            return self._with_angles(diagnostics.summary(self))
        kept, numbers = self.layout.kept, self.layout.numbers
        with np.errstate(all="ignore"):
            # An angle has two rows of moments, and is as good as the worse of them.
            ess, rhat = np.full(kept.size, np.inf), np.zeros(kept.size)
            np.minimum.at(ess, numbers, verdict.ess())
            np.maximum.at(rhat, numbers, verdict.mixing.rhat()[: len(numbers)])
            mean, sd = _flat(self.mean), _flat(self.std)
            ess = np.where(sd > 0, ess, np.nan)
            columns = {
                "mean": mean,
                "sd": sd,
                "mcse_mean": sd / np.sqrt(ess),
                "ess": ess,
                "rhat": rhat,
            }
        notes = tuple(problem.message for problem in self.problems) or ("No problems found.",)
        return diagnostics.Summary(tuple(kept.names), columns, notes)

    @property
    def unwrapped_draws(self) -> PyTree:
        """The draws with each `circular` variable within half a turn of its mean."""
        return unwrapped(self.draws, self.layout, self.mean) if self.layout.circles else self.draws

    def _with_angles(self, summary: diagnostics.Summary) -> diagnostics.Summary:
        for index, circle in self.layout.angles.items():
            rows, columns = self.layout.kept.spans[index], summary.columns
            columns["mean"][rows], columns["sd"][rows] = (
                _flat(self.mean)[rows],
                _flat(self.std)[rows],
            )
            for column in (values for title, values in columns.items() if title.endswith("%")):
                column[rows] = circle.low + (column[rows] - circle.low) % (circle.high - circle.low)
        return summary

    def map_draws(
        self, fn: Callable[..., PyTree], key: Any = None, *, data: PyTree = None
    ) -> PyTree:
        """`fn(position)`, or with a key `fn(key, position)`, for every draw, a batch at a time.

        The values are led by (chain, draw). The function takes the data last: the run's, or `data`.
        """
        return self._posterior(data).map(fn, key)

    def _posterior(self, data: PyTree = None) -> Posterior:
        self.require_values()
        model, is_double = self.model, self.settings.dtype == "float64"
        target = model.target if model and data is None else Target(None, data)
        return Posterior(self.stored, target, model.start if model else None, is_double)

    def predict(
        self,
        key: Any,
        /,
        *args: Any,
        redraw: str | Sequence[str] = (),
        reuse: str | Sequence[str] = (),
        variables: str | Sequence[str] | None = None,
        max_draws: int | None = None,
        **kwargs: Any,
    ) -> dict[str, Any]:
        """The observed sites of a NumPyro or PyMC model, drawn again for every draw.

        Each is led by (chain, draw). With no other arguments they are for the fitted inputs. A
        NumPyro model takes its own arguments, with None for what is observed. A PyMC model takes
        new values for its `pm.Data` by name, and `coords=` if they change a dimension's length.

        A latent variable whose prior or rows depend on what changed is drawn again from its prior,
        given the rest, where that is exact. Otherwise an error asks for one of these.

        Args:
            redraw: Variables to draw from their prior, given the rest, as for new groups.
            reuse: Variables that keep their fitted draws, as for the fitted rows at other inputs.
            variables: The sites to give instead, deterministic ones included.
            max_draws: Thin every chain alike first, as `to_arviz` does.
        """
        redrawn, reused, wanted = (
            [x] if isinstance(x, str) else x for x in (redraw, reuse, variables)
        )
        new = Inputs(
            args, kwargs, frozenset(redrawn or ()), frozenset(reused or ()), tuple(wanted or ())
        )
        return self._posterior().thinned(max_draws).predict(key, new)

    def to_arviz(
        self,
        *,
        coords: Mapping[str, Any] | None = None,
        dims: Mapping[str, Sequence[str]] | None = None,
        log_likelihood: Any = None,
        posterior_predictive: PyTree = None,
        observed_data: PyTree = None,
        max_draws: int | None = None,
        log_prior: Any = None,
        predictions: PyTree = None,
        constant_data: PyTree = None,
    ) -> Any:
        """The result as the installed ArviZ's container: InferenceData, or a DataTree from 1.0.

        A NumPyro or PyMC model supplies the observed and constant data, the coords and the dims.
        A saved warm-up has groups of its own, and the verdict is in the posterior's attributes.

        Args:
            coords: Labels by dimension name.
            dims: Dimension names by variable.
            log_likelihood: The pointwise log likelihood, as `arviz.loo` needs. True takes it, and
                `lp`, from a NumPyro or PyMC model. Otherwise a function of the position, or its
                values from `map_draws`.
            posterior_predictive: Values from `predict`, or from `map_draws` with a key.
            observed_data: The observations, by the same names.
            max_draws: Thin every chain alike, to at most this many draws in all.
            log_prior: Each variable's log prior, as `arviz.psense` needs, given likewise.
            predictions: Values from `predict` for new inputs.
            constant_data: The inputs that are no observations, by name.
        """
        groups = {
            "log_likelihood": log_likelihood,
            "log_prior": log_prior,
            "posterior_predictive": posterior_predictive,
            "predictions": predictions,
            "observed_data": observed_data,
            "constant_data": constant_data,
        }
        selection = Thinning(optional_count("max_draws", max_draws, 1))
        return self._exported(selection, coords=coords, dims=dims, **groups)

    def _exported(self, selection: Selection, **options: Any) -> Any:
        posterior = self._posterior()
        return arviz_data(posterior, on_host(self.run), self.problems, selection, **options)

    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write the result as a Zarr folder that `jaxmc.load` and xarray open.

        An earlier state of this run at `path` is replaced. Any other run is replaced only with
        `overwrite=True`, and what is not a jaxmc run never is.
        """
        self.require_values()
        saved = Saved(on_host(self.run), self.settings, self.layout)
        store.save(path, saved, self.stored, overwrite)

    @property
    def stored(self) -> PyTree:
        """The draws and per-draw stats, or None if there are none."""
        if self.draws is None:
            return None
        return self.draws, restricted(self.stats, self.layout.per_draw.tree[1])

    def __repr__(self) -> str:
        if (
            is_traced(self)
            or self._batch
            or not isinstance(self.run.iteration, np.ndarray | jax.Array)
        ):
            return f"Result({self.settings.num_chains} chains, batch shape {self._batch})"
        kinds = ", ".join(problem.kind for problem in self.problems) or "none"
        size = f"{self.settings.num_chains} chains of {self.num_draws} draws"
        return f"Result({size}; problems: {kinds})"


def _flat(tree: PyTree) -> np.ndarray:
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def overlaid(base: dict[str, Any], top: dict[str, Any]) -> dict[str, Any]:
    """The stats of `base`, each replaced by that of `top` if it has one."""
    return {
        name: overlaid(value, top.get(name, {}))
        if isinstance(value, dict)
        else top.get(name, value)
        for name, value in base.items()
    }
