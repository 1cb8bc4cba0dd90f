"""The draws that `fit` returns, and whether they meet the limits that ArviZ holds them to.

Those limits (Vehtari et al. 2021) were set for a few long chains. Many short ones exceed them even
when they have converged, so `fit` runs fewer chains for longer, and returns some of them, thinned.
"""

from dataclasses import dataclass

import jax
import numpy as np

from jaxmc.checks.effective_draws import bulk_and_tail_ess
from jaxmc.core.pytrees import PyTree
from jaxmc.diagnostics import formulas
from jaxmc.diagnostics.batches import map_columns
from jaxmc.model.findings import Check

# ArviZ's limits are 1.01 and 100. The margin is for its other tail quantiles, and for what a
# library derives from the draws afterwards.
_MOST_RHAT, _LEAST_ESS_PER_CHAIN = 1.009, 110
# R-hat comes under its limit at about this ESS for each chain.
_USUAL_ESS_PER_CHAIN = 200
_NUM_CHAINS, _MOST_DRAWS_PER_CHAIN, _MOST_DRAWS = 16, 1000, 8000
# Returned draws whose ESS is this share of their number gain little from more steps between them.
_NEARLY_INDEPENDENT = 0.7
_MESSAGE = (
    "The returned chains are about {size:.2g} times too short for an R-hat of 1.01 and an ESS of "
    "100 in each, so ArviZ will flag them. Raise draws."
)


@dataclass(frozen=True)
class Export:
    """The chains, draws and variables that were asked for. None leaves one to the defaults."""

    num_chains: int | None = None
    num_draws: int | None = None
    names: tuple[str, ...] | None = None

    def sampled_chains(self, usual: int) -> int:
        """Every chain must be long, so there are fewer than usual, but enough for the checks."""
        return max(min(usual, max(usual // 4, _NUM_CHAINS)), self.num_chains or 0)

    def of(self, tree: PyTree, is_thinned: bool = True) -> PyTree:
        """The first chains of arrays led by (chain, draw), at evenly spaced draws."""
        chains, available = jax.tree.leaves(tree)[0].shape[:2]
        chains = self.num_chains or min(chains, _NUM_CHAINS)
        most = self.num_draws or min(_MOST_DRAWS_PER_CHAIN, max(_MOST_DRAWS // chains, 500))
        count = min(most, available) if is_thinned else available
        draws = np.arange(1, count + 1) * available // count - 1
        return jax.tree.map(lambda leaf: np.asarray(leaf)[:chains, draws], tree)

    def named(self, draws: dict[str, PyTree]) -> dict[str, PyTree]:
        return draws if self.names is None else {name: draws[name] for name in self.names}

    def judge(self, draws: PyTree, least_ess: float) -> tuple[Check, float]:
        """The check, and by what factor more steps would pass it. `least_ess` is of all chains."""
        per_chain = least_ess / len(jax.tree.leaves(draws)[0])
        if per_chain < _LEAST_ESS_PER_CHAIN / 2:  # There is no need to rank the draws.
            shortfall = _USUAL_ESS_PER_CHAIN / max(per_chain, 1)
            return _check(shortfall), shortfall
        leaves = jax.tree.leaves(self.of(self.named(draws)))
        found = [map_columns(lambda x: (bulk_and_tail_ess(x), formulas.rhat(x)), x) for x in leaves]
        ess, rhat = map(np.concatenate, zip(*found, strict=True))
        chains, count = leaves[0].shape[:2]
        per_chain = np.fmin.reduce(ess, initial=np.inf) / chains
        excess = (np.fmax.reduce(rhat, initial=1) - 1) / (_MOST_RHAT - 1)
        shortfall = max(_LEAST_ESS_PER_CHAIN / per_chain, excess)
        is_capped = count < jax.tree.leaves(draws)[0].shape[1]
        is_futile = is_capped and per_chain > _NEARLY_INDEPENDENT * count
        return _check(shortfall), 0.0 if is_futile else shortfall


def _check(shortfall: float) -> Check:
    size = np.float32(shortfall)
    return Check(size, size, _MESSAGE, kind="short_chains")
