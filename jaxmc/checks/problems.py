"""The verdict on a run: what is wrong with it, and the next thing to try."""

from collections.abc import Iterator
from functools import cached_property

import jax
import numpy as np

from jaxmc.checks import probes
from jaxmc.checks.effective_draws import LEAST_ESS, MOST_RANKED_RHAT
from jaxmc.checks.reading import REMARKED_SHARE, Reading
from jaxmc.checks.warmup import SHARED_START
from jaxmc.core.pytrees import leaf_names, rows
from jaxmc.core.variables import listed
from jaxmc.model.findings import FOR_MODES, Check, Problem, Remedy

MOST_DIVERGENT = 1e-3
# One step in a default run. Below this acceptance, runs of rejections are no surprise.
_MOST_STUCK, _HEALTHY_ACCEPTANCE = 1e-5, 0.7
MOST_NAN = 0.05
#: A chain whose acceptance is above this share of the usual one is never taken to be sticky.
LEAST_STICKY_SHARE = 0.7
_LEAST_STEPS_TO_FREEZE = 100
_CENTRED = "centred"
#: Failed checks that leave nothing else worth saying, and that stop a run where they can.
FATAL = ("bad_index", "invalid_density", "nan_gradient", "failed_check")


class Verdict(Reading):
    """Puts what the reading of a run shows into words."""

    @property
    def rank(self) -> tuple[int, float]:
        """Lower for the better of two runs: the one with fewer problems, and then more draws."""
        return len({problem.kind for problem in self.problems}), -self.least_ess()

    def _tail_remedy(self) -> Remedy:
        # A few chains that arrive late look like heavy tails, but only in the early draws.
        if not (self.lacks_variance().any() or self.has_long_tails(is_late=True).any()):
            return Remedy.WARM_UP
        return Remedy.SPARE_DRAWS if self.has_tameable_tails() else Remedy.NONE

    @property
    def remarks(self) -> tuple[str, ...]:
        """What limits a figure of the summary, although the draws are sound."""
        if not (long := self.has_long_tails(share=REMARKED_SHARE)).any():
            return ()
        with np.errstate(all="ignore"):
            errors = self.mixing.variance_error()[: self.size] / 2
        return (
            f"Long tails leave the sd of {self._names(long, -errors)} uncertain, by "
            f"{errors[long].max():.0%} or more. If they fall off as a power, it may be far too "
            "low. The quantiles describe them better.",
        )

    @cached_property
    def problems(self) -> tuple[Problem, ...]:
        with np.errstate(all="ignore"):
            failed = [check.problem for check in self.run.checks if check.severity > 1]
            for kind in FATAL:
                if fatal := tuple(problem for problem in failed if problem.kind == kind):
                    return fatal
            if self.total.count == 0:
                message = "The run stopped before any draw. Go on with jaxmc.resume."
                return (Problem("no_draws", message),)
            # Several probes may find one fault, and its mend is the same.
            probed = {problem.kind: problem for problem in (*self._precision(), *failed[::-1])}
            for kind in (probes.POWER_TAIL, SHARED_START):
                probed.pop(kind, None)
            chains = (self._constant, self._frozen, self._duplicated, self._lost_mode)
            groups = (probed.values, self._of_kernel, *chains, self._mixing, self._steps)
            return tuple(problem for group in groups for problem in group())

    def _precision(self) -> Iterator[Problem]:
        dtype = np.dtype(self.settings.dtype)
        mean, sd = (values[: self.size] for values in self.total.pooled())
        narrow = self.is_real & (sd > 0) & probes.is_narrow(mean, sd, dtype)
        # More chains are judged by their positions. A kept value may be constant up to rounding,
        # as the sum of a simplex is, with no harm.
        if narrow.any() and self.settings.num_chains < probes.LEAST_CHAINS_FOR_WIDTH:
            message = probes.too_narrow(self._names(narrow), dtype)
            yield Problem("precision", message, remedy=Remedy.FLOAT64)

    def _constant(self) -> Iterator[Problem]:
        is_constant = (self.mixing.variance == 0)[: self.size]
        whole = np.zeros(self.size, bool)
        for span in self.layout.kept.spans:
            whole[span] = is_constant[span].all() & self.is_real[span]
        # A value that `keep` derives may be constant although every variable moves.
        leaves = [x for x in jax.tree.leaves(self.run.states.position) if x.dtype.kind == "f"]
        is_stuck = not leaves or any((x == x[..., :1]).all() for x in leaves if x.size)
        if is_stuck and (whole.any() or is_constant.all()):
            yield Problem(
                "constant",
                f"Every draw of {self._names(whole if whole.any() else is_constant)} is the same, "
                "so R-hat and ESS are undefined. Unless that is meant, try a smaller step, and "
                "check that the kernel returns its new value.",
            )
        else:
            yield from self._constant_from_the_start(is_constant)

    def _constant_from_the_start(self, is_constant: np.ndarray) -> Iterator[Problem]:
        """A discrete variable may be certain, but only chains that began apart can show that."""
        spans = dict(zip(leaf_names(self.layout.kept.tree), self.layout.kept.spans, strict=True))
        names = leaf_names(self.run.states.position)
        for check in self.run.checks:
            if check.kind == SHARED_START and check.severity > 1:
                span = spans.get(names[int(check.size)])
                if span and is_constant[span].all():
                    yield Problem("constant", check.problem.message)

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
                f"{listed(np.flatnonzero(frozen), 20)}. Start them elsewhere, or use a smaller "
                "step or a kernel that tunes itself.",
                remedy=Remedy.WARM_UP,
            )
        else:
            yield from self._sticky(num_steps)

    def _sticky(self, num_steps: int) -> Iterator[Problem]:
        """What a divergence is to HMC: a sign of a narrow region that the steps do not fit."""
        stuck = dict(self._stats("stuck"))
        for block, acceptance in self._stats("acceptance"):
            usual = np.median(acceptance)
            # Half is always too little; so is 70%, if four robust sd below the other chains.
            least = usual - 6 * np.median(abs(acceptance - usual))
            least = np.clip(least, usual / 2, LEAST_STICKY_SHARE * usual)
            rate = stuck.get(block, np.zeros(1))
            was_stuck = (rate > 0) & (rate.mean() > _MOST_STUCK) & (usual > _HEALTHY_ACCEPTANCE)
            sticky = np.flatnonzero((acceptance < least) | was_stuck)
            kernel = "jaxmc.hmc(target_acceptance=0.99)" if block in stuck else "jaxmc.hmc()"
            if usual * num_steps > 200 and sticky.size:
                yield Problem(
                    "sticky_chains",
                    f"Chains {listed(sticky)} were rejected far more often or longer than the "
                    f"rest{block}, so part of the posterior is too narrow for the steps and "
                    f"is sampled badly.{self._sharpest(-acceptance)} {self._mend(kernel)}",
                    remedy=Remedy.ONE_MORE_TUNING,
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
                f"{copies.size} chains are copies of others ({listed(copies, 20)}), so every ESS "
                "is too high. Draw all random numbers from the key that your function is given.",
            )

    def _lost_mode(self) -> Iterator[Problem]:
        # A chain or two may stall anywhere; a tenth of them stalling marks a mode.
        if (lost := self.run.warmup.lost_to_mode).sum() > max(lost.size / 10, 2):
            yield Problem(
                "lost_mode",
                f"Chains {listed(np.flatnonzero(lost))} settled in another, lower mode and were "
                f"restarted during warm-up. If it may hold real mass, use {FOR_MODES}.",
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
                remedy=Remedy.WARM_UP,
            )
            return
        late = self._effective.late_chains(np.flatnonzero(self._looks_heavy))
        if (drifts := mixing.drifts() & ~self._is_excused).any():
            yield Problem(
                "drift",
                f"The chains are still drifting in {self._names(drifts)}. Raise num_warmup or "
                "start nearer the posterior. If it never ends, the posterior may be improper.",
                remedy=Remedy.WARM_UP,
            )
        elif late.size:
            yield Problem(
                "drift",
                f"Chains {listed(late)} were still far out when the draws began, and make most of "
                f"the spread of {self._names(self._looks_heavy)}. Raise num_warmup or start nearer "
                "the posterior.",
                remedy=Remedy.WARM_UP,
            )
        yield from self._disagreement()
        # Late chains would be taken for heavy tails, or for too few draws.
        if not late.size:
            yield from self._effective_draws()

    def _disagreement(self) -> Iterator[Problem]:
        mixing = self.mixing
        differs, rhat = mixing.differs(), mixing.rhat()
        ranked = self._effective.ranked_rhat
        rhat[: self.size] = np.fmax(rhat[: self.size], ranked)
        differs[: self.size] |= ranked > MOST_RANKED_RHAT
        remembers, strays = mixing.remembers_start(), mixing.strays()
        # The means of a variable that has none differ however well the chains mix.
        is_judged = ~self._is_excused & ~self._is_sound_by_ranks(
            differs | remembers | strays.any(1)
        )
        differs, remembers, strays = (
            differs & is_judged,
            remembers & is_judged,
            strays & is_judged[:, None],
        )
        if not (disagrees := differs | remembers | strays.any(1)).any():
            return
        signs = [f"R-hat is up to {np.nanmax(rhat[differs]):.3g}"] if differs.any() else []
        if remembers.any():
            signs.append("chains that started together are still closer to each other than chance")
        if strays.any():
            chains, gap = listed(np.flatnonzero(strays.any(0))), mixing.gaps()[strays].max()
            signs.append(f"the means of chains {chains} are up to {gap:.2g} sd from the rest")
        mend = "jaxmc.smc or a reference with a peak near each" if self._has_ladder else FOR_MODES
        yield Problem(
            "chains_disagree",
            f"The chains disagree about {self._names(disagrees, -rhat)}: {'; '.join(signs)}. Run "
            "longer. If that does not help, the posterior is improper or unidentified, or has "
            f"heavy tails, or has separated modes, whose weights need {mend}.",
            remedy=Remedy.WARM_UP,
        )

    def _is_sound_by_ranks(self, doubted: np.ndarray) -> np.ndarray:
        """Those of these rows that have long tails, but ranks on which the chains agree."""
        flags = np.zeros_like(doubted)
        if doubted.any():
            flags[: self.size] = doubted[: self.size] & self.has_long_tails(share=REMARKED_SHARE)
            flags[flags] = self._effective.agree_in_ranks(np.flatnonzero(flags))
        return flags

    @cached_property
    def _looks_heavy(self) -> np.ndarray:
        """Where a few excursions carry the spread."""
        lingers = self.has_long_tails() & self.mixing.lingers()[: self.size]
        return self.lacks_mean() | self.lacks_variance() | lingers

    def _effective_draws(self) -> Iterator[Problem]:
        ess = self.ess()
        if (few := self._effective.is_unproven).any():
            yield Problem(
                "low_ess",
                f"Only about {ess[few].min():.0f} effective draws of {self._names(few, ess)}; a "
                f"summary can be trusted once there are surely {LEAST_ESS}. Raise num_draws or "
                "num_chains, or go on with jaxmc.resume.",
                remedy=Remedy.MORE_DRAWS,
            )
        elif (heavy := self._looks_heavy).any():
            names, is_scale = (
                self._names(heavy),
                self._effective.are_positive(np.flatnonzero(heavy)),
            )
            message = (
                f"A few far excursions dominate the spread of {names}, so its mean, sd and outer "
                "quantiles are unreliable and may not exist. Use the median, a lighter-tailed "
                "prior, or a transform of the variable."
            )
            if is_scale and not heavy.all() and not self._has_other_doubts():
                message += (
                    " This is no fault of the sampling: the chains agree on its median and its "
                    "logarithm, and the other variables can be trusted."
                )
            yield Problem("heavy_tails", message, remedy=self._tail_remedy())

    def _has_other_doubts(self) -> bool:
        checks = (self._frozen, self._disagreement, self._steps)
        return any(True for check in checks for _ in check()) or bool(self.mixing.drifts().any())

    def _steps(self) -> Iterator[Problem]:
        for block, rate in self._stats("diverging"):
            if rate.mean() > MOST_DIVERGENT:
                yield Problem(
                    "divergences",
                    f"{rate.mean():.2%} of trajectories{block} diverged, so part of the posterior "
                    f"is too sharply curved to be reached.{self._sharpest(rate)} "
                    + self._mend("jaxmc.hmc(target_acceptance=0.99)"),
                    remedy=Remedy.ONE_MORE_TUNING,
                )
        for block, rate in self._stats("nan_proposal"):
            if rate.mean() > MOST_NAN:
                yield Problem(
                    "nan_proposals",
                    f"{rate.mean():.0%} of proposals{block} gave NaN and were rejected, which is "
                    "right only if the density is zero there. Declare the limits of "
                    f"{listed(leaf_names(self.run.states.position), 4)} in constraints=.",
                )

    def _of_kernel(self) -> Iterator[Problem]:
        stats = self.layout.stats.unravel(self.total.stats.T)
        for judge in self.judges:
            yield from judge.problems(stats, int(self.total.count) * self.settings.thin)

    def _sharpest(self, rate: np.ndarray) -> str:
        """Names the variable whose chain means best predict which chains fail."""
        means = self.total.mean[: self.size]
        centred = (means - means.mean(1, keepdims=True)) / means.std(1, keepdims=True)
        association = np.nan_to_num(np.abs(centred @ (rate - rate.mean())))
        worst = (association * self._is_sampled[: self.size]).argmax()
        return f" They go most with {self.layout.name(int(worst))}." * bool(self._is_sampled[worst])

    def _mend(self, kernel: str) -> str:
        centred = (check.message for check in self.run.checks if check.kind == _CENTRED)
        return f"{next(centred, 'Tighten the priors there')}, or use {kernel}."


def centred_check(names: list[str]) -> Check:
    """No problem by itself, but the likely cause of steps that do not fit."""
    mend = f"Write {listed(names, 4)} non-centred"
    return Check(np.float32(0), np.float32(0), mend, _CENTRED)
