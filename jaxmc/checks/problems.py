"""The verdict on a run: what is wrong with it, and the next thing to try."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxmc import diagnostics
from jaxmc.checks import rounding
from jaxmc.checks.mixing import Mixing
from jaxmc.core.pytrees import PyTree, leaf_names, rows
from jaxmc.state.moments import Layout
from jaxmc.state.run import Run, Settings

LEAST_ESS = 400
_MOST_DIVERGENT = 1e-3
_MOST_NAN = 0.05
_LEAST_STEPS_TO_FREEZE = 100
# With fewer chains, their means say too little, and the draws themselves are cheap to analyse.
_FEW_CHAINS = 16
_LEAST_ROUND_TRIPS_PER_CHAIN = 2
_MOST_UNRENEWED = 0.15


class SamplingWarning(UserWarning):
    """Issued for each problem that a run finds."""


@dataclass(frozen=True)
class Problem:
    """Something that makes a result doubtful. `batch` indexes the data set of a mapped run."""

    kind: str
    message: str
    batch: tuple[int, ...] = ()

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}"


def _listed(items: Any, most: int = 8) -> str:
    items = list(items)
    return ", ".join(map(str, items[:most])) + f" and {len(items) - most} more" * (
        len(items) > most
    )


class Verdict:
    """Reads one finished run, whose leaves are NumPy arrays."""

    def __init__(self, run: Run, settings: Settings, layout: Layout, draws: PyTree) -> None:
        self.run, self.settings, self.layout = run, settings, layout
        total, early = (jax.tree.map(np.float64, m) for m in (run.tally.total, run.tally.early))
        self.total, self.mixing = total, Mixing(total, early, settings)
        self.size = layout.kept.size
        kinds = [[leaf.dtype.kind == "f"] * leaf.size for leaf in layout.kept.leaves]
        self.is_real = np.array([flag for flags in kinds for flag in flags], bool)
        self.draws = draws if self.reads_draws(settings) else None

    @staticmethod
    def reads_draws(settings: Settings) -> bool:
        return settings.num_chains < _FEW_CHAINS

    def _names(self, flags: np.ndarray, order: np.ndarray | None = None) -> str:
        found = np.flatnonzero(flags)
        found = found if order is None else found[np.argsort(order[found])]
        shown = [self.layout.kept.name(int(row)) for row in found[:4]]
        return ", ".join(shown) + f" and {len(found) - 4} more" * (len(found) > 4)

    def _stats(self, wanted: str) -> Iterator[tuple[str, np.ndarray]]:
        """For each block that reports a stat, how to name the block, and each chain's mean."""
        stats = self.layout.stats
        for name, span in zip(leaf_names(stats.tree), stats.spans, strict=True):
            block, _, stat = name.rpartition(".")
            if stat == wanted:
                yield f" in block {block!r}" * bool(block), self.total.stats[span].mean(0)

    def _from_draws(self, diagnostic: Any) -> np.ndarray:
        return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(diagnostic(self.draws))])

    def ess(self, optimistic: bool = False) -> np.ndarray:
        """Each kept number's effective sample size; infinite for one that is constant."""
        with np.errstate(all="ignore"):
            if self.draws is not None:
                ess = np.nan_to_num(self._from_draws(diagnostics.ess_bulk))
            elif self.settings.num_chains == 1:
                ess = np.zeros(self.size)
            else:
                ess = (self.mixing.most_ess() if optimistic else self.mixing.ess())[: self.size]
            return np.where(self.mixing.variance[: self.size] == 0, np.inf, ess)

    @cached_property
    def problems(self) -> tuple[Problem, ...]:
        with np.errstate(all="ignore"):
            if fatal := tuple(self._fatal()):
                return fatal
            chains = (self._constant, self._frozen, self._duplicated, self._lost_mode)
            groups = (self._precision, *chains, self._mixing, self._steps, self._ladder)
            return tuple(problem for group in groups for problem in group())

    def _fatal(self) -> Iterator[Problem]:
        """Problems that leave nothing else worth saying."""
        for check in self.run.checks:
            if check.severity > 1:
                yield Problem("failed_check", check.message.format(size=float(check.size)))
        if self.total.count == 0:
            yield Problem("no_draws", "The run stopped before any draw. Go on with jaxmc.resume.")
        elif np.isnan(self.run.rounding):
            yield Problem(
                "invalid_density",
                "log_density is not finite at the start of some chain, or is +inf somewhere. Look "
                "for missing values in the data and for limits that constraints= should declare. "
                "Outside jit and vmap the same call raises an error with the details.",
            )

    def _precision(self) -> Iterator[Problem]:
        dtype = np.dtype(self.settings.dtype)
        mean, sd = (values[: self.size] for values in self.total.pooled())
        narrow = self.is_real & (sd > 0) & rounding.is_narrow(mean, sd, dtype)
        # A kept value may be constant up to rounding, as the sum of a simplex is, with no harm.
        narrow &= rounding.is_too_narrow(self.run.states.position) or self.settings.num_chains < 8
        noise = float(self.run.rounding)
        if self.layout.has_density:
            noise = max(noise, rounding.least_noise(self.total.mean[-1], dtype))
        if narrow.any() or noise > rounding.MOST_NOISE:
            what = f"{self._names(narrow)}, whose spread is a few representable numbers"
            what = what if narrow.any() else f"the log density, whose rounding error is {noise:.2g}"
            mend = "Rescale the model, centre the data or drop large constants from the density."
            if dtype == np.float32:
                mend = "Use float64: leave dtype=None outside jit, or use jax.enable_x64(True)."
            yield Problem("precision", f"{dtype} is too coarse for {what}. {mend}")

    def _constant(self) -> Iterator[Problem]:
        is_constant = (self.mixing.variance == 0)[: self.size]
        spans = [span for span in self.layout.kept.spans if span.stop > span.start]
        whole = np.zeros(self.size, bool)
        for span in spans:
            whole[span] = is_constant[span].all() & self.is_real[span]
        if whole.any() or is_constant.all():
            yield Problem(
                "constant",
                f"Every draw of {self._names(whole if whole.any() else is_constant)} is the same, "
                "so R-hat and ESS are undefined. Unless that is meant, try a smaller step, and "
                "check that the kernel returns its new value.",
            )

    def _frozen(self) -> Iterator[Problem]:
        num_steps = self.total.count * self.settings.thin
        can_tell = self._is_continuous and (self.layout.has_density or self.is_real.any())
        frozen = (self.total.deviance == 0).all(0) & can_tell
        for _, acceptance in self._stats("acceptance"):
            frozen = frozen | ((acceptance == 0) & (acceptance.mean() * num_steps > 20))
        # In a short run a healthy chain may stay put by chance, but hardly while most others move.
        is_telling = num_steps >= _LEAST_STEPS_TO_FREEZE or (
            num_steps >= 50 and frozen.mean() < 0.1
        )
        if frozen.any() and is_telling:
            yield Problem(
                "frozen_chains",
                f"{frozen.sum()} of {frozen.size} chains never moved: "
                f"{_listed(np.flatnonzero(frozen), 20)}. Start them elsewhere, or use a smaller "
                "step or a kernel that tunes itself.",
            )
        else:
            yield from self._sticky(num_steps)

    def _sticky(self, num_steps: int) -> Iterator[Problem]:
        """What a divergence is to HMC: a sign of a narrow region that the steps do not fit."""
        for block, acceptance in self._stats("acceptance"):
            usual = np.median(acceptance)
            # Half is always too little; so is 70%, if four robust sd below the other chains.
            least = np.clip(usual - 6 * np.median(abs(acceptance - usual)), usual / 2, usual * 0.7)
            if usual * num_steps > 200 and (sticky := np.flatnonzero(acceptance < least)).size:
                yield Problem(
                    "sticky_chains",
                    f"Chains {_listed(sticky)} accepted far less often than the rest"
                    f"{block}, so part of the posterior is too narrow for the steps and is "
                    f"sampled badly.{self._sharpest(-acceptance)} Write hierarchical parts "
                    "non-centred, or use jaxmc.hmc().",
                )

    @property
    def _is_continuous(self) -> bool:
        return any(leaf.dtype.kind == "f" for leaf in jax.tree.leaves(self.run.states.position))

    def _duplicated(self) -> Iterator[Problem]:
        total = self.total
        moving = np.flatnonzero(total.deviance.any(0) & self._is_continuous)
        marks = np.concatenate([rows(self.run.states.position), total.mean, total.deviance])
        marks = np.ascontiguousarray(marks[:, moving].T).view(f"V{marks.itemsize * len(marks)}")
        if (copies := np.delete(moving, np.unique(marks, return_index=True)[1])).size:
            yield Problem(
                "duplicated_chains",
                f"{copies.size} chains are copies of others ({_listed(copies, 20)}), so every ESS "
                "is too high. Draw all random numbers from the key that your function is given.",
            )

    def _lost_mode(self) -> Iterator[Problem]:
        # A chain or two may stall anywhere; a tenth of them stalling marks a mode.
        if (lost := self.run.watch.lost_to_mode).mean() > 0.1:
            yield Problem(
                "lost_mode",
                f"Chains {_listed(np.flatnonzero(lost))} settled in another, lower mode and were "
                "restarted during warm-up. If it may hold real mass, use "
                "kernel=jaxmc.tempered(jaxmc.hmc()).",
            )

    def _mixing(self) -> Iterator[Problem]:
        mixing = self.mixing
        has_spread = self.total.count * self.settings.num_chains > 1
        overflowed = ~np.isfinite(mixing.variance) & has_spread
        if (runaway := overflowed | mixing.spreads_out()).any():
            yield Problem(
                "improper",
                f"The chains keep spreading out, or are not finite, in {self._names(runaway)}. The "
                "posterior may be improper or unidentified there: give it a proper prior. If it "
                "has one, the steps are too small for it, so use a kernel that tunes itself.",
            )
            return
        if (drifts := mixing.drifts()).any():
            yield Problem(
                "drift",
                f"The chains are still drifting in {self._names(drifts)}. Raise num_warmup or "
                "start nearer the posterior. If it never ends, the posterior may be improper.",
            )
        yield from self._disagreement()
        yield from self._effective_draws()

    def _disagreement(self) -> Iterator[Problem]:
        mixing = self.mixing
        disagrees, rhat = mixing.disagrees(), mixing.rhat()
        if self.draws is not None:
            ranked = self._from_draws(diagnostics.rhat)
            rhat[: self.size] = np.fmax(rhat[: self.size], ranked)
            disagrees[: self.size] |= ranked > 1.1
        if disagrees.any():
            strays = np.flatnonzero(mixing.strays().any(0))
            apart = f" Chains {_listed(strays)} are far from the rest." if strays.size else ""
            is_tempered = any(self._stats("round_trips"))
            mend = "a reference with a peak near each"
            mend = mend if is_tempered else "kernel=jaxmc.tempered(jaxmc.hmc())"
            yield Problem(
                "chains_disagree",
                f"The chains disagree about {self._names(disagrees, -rhat)} (R-hat up to "
                f"{np.nanmax(rhat[disagrees]):.3g}).{apart} Run longer. If that does not help, the "
                "posterior is improper or unidentified, or has separated modes, whose weights "
                f"need {mend}.",
            )

    def _effective_draws(self) -> Iterator[Problem]:
        ess = self.ess()
        if (few := ~(self.ess(optimistic=True) >= LEAST_ESS)).any():
            yield Problem(
                "low_ess",
                f"Only about {np.nan_to_num(ess[few]).min():.0f} effective draws of "
                f"{self._names(few, ess)}; {LEAST_ESS} are needed to trust a summary. Raise "
                "num_draws or num_chains, or go on with jaxmc.resume.",
            )
        elif (heavy := self.mixing.has_heavy_tails()[: self.size] & self.is_real).any():
            yield Problem(
                "heavy_tails",
                f"A few far excursions dominate the spread of {self._names(heavy)}, so its mean, "
                "sd and outer quantiles are unreliable and may not exist. Use the median, a "
                "lighter-tailed prior, or a transform of the variable.",
            )

    def _steps(self) -> Iterator[Problem]:
        for block, rate in self._stats("diverging"):
            if rate.mean() > _MOST_DIVERGENT:
                yield Problem(
                    "divergences",
                    f"{rate.mean():.2%} of trajectories{block} diverged, so part of the posterior "
                    f"is too sharply curved to be reached.{self._sharpest(rate)} Write "
                    "hierarchical parts non-centred, or try jaxmc.hmc(target_acceptance=0.99).",
                )
        for block, rate in self._stats("nan_proposal"):
            if rate.mean() > _MOST_NAN:
                yield Problem(
                    "nan_proposals",
                    f"{rate.mean():.0%} of proposals{block} gave NaN and were rejected, which is "
                    "right only if the density is zero there. Declare the limits of "
                    f"{_listed(leaf_names(self.run.states.position), 4)} in constraints=.",
                )

    def _ladder(self) -> Iterator[Problem]:
        # A few quick states can make many round trips while the rest stay trapped in one mode.
        for _, rate in self._stats("unrenewed"):
            if rate.mean() > _MOST_UNRENEWED:
                yield Problem(
                    "stuck_ladder",
                    f"{rate.mean():.0%} of the draws come from states that had not been at the "
                    "reference for half the run, so the weights of modes and the evidence have "
                    "not settled. Raise num_warmup. If that does not help, a mode is too narrow "
                    "to enter and leave: give a reference with a peak near every mode.",
                )
        for _, rate in self._stats("unknown_mode"):
            if rate.any():
                yield Problem(
                    "late_mode",
                    f"Chains {_listed(np.flatnonzero(rate))} reached a high mode that warm-up had "
                    "not found, so its weight and the evidence are too low. Sample again from "
                    "jaxmc.per_chain(result.last), or raise num_warmup.",
                )
        for _, rate in self._stats("round_trips"):
            trips = rate.mean() * self.total.count * self.settings.thin
            if trips < _LEAST_ROUND_TRIPS_PER_CHAIN:
                yield Problem(
                    "few_round_trips",
                    f"Each chain made {trips:.1f} round trips between reference and target, too "
                    "few to trust the weights of modes or the evidence. Raise num_draws or "
                    "num_levels, or give a reference closer to the posterior.",
                )

    def _sharpest(self, rate: np.ndarray) -> str:
        """Names the variable whose chain means best predict which chains fail."""
        means = self.total.mean[: self.size]
        centred = (means - means.mean(1, keepdims=True)) / means.std(1, keepdims=True)
        association = np.nan_to_num(np.abs(centred @ (rate - rate.mean())))
        return f" They go most with {self.layout.kept.name(int(association.argmax()))}."
