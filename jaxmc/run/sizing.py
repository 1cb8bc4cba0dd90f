"""How many chains a call gets, and the budget for its draws, from the counted cost of its model."""

import math

from jaxmc.kernels.base import Spec
from jaxmc.run import policy
from jaxmc.run.config import MOST_STEPS, Request
from jaxmc.run.policy import Budget
from jaxmc.state.layout import Layout
from jaxmc.state.run import Settings
from jaxmc.storage.buffers import memory_bytes
from jaxmc.tuning.metric import MOST_DENSE

# Besides the two products with a metric, a step passes over each coordinate about this often.
_WORK_PER_COORDINATE = 30
# How many times its usual length a run of default length may grow to.
_MOST_GROWTH = 8
# The most memory that a run of default length may fill with draws.
_DEFAULT_BYTES = 1e9
# The checks of mixing need chains this long, however large or costly a draw is.
_SHORTEST = 100
# The first goal is set before tuning, as if trajectories had this many steps.
_ASSUMED_EVALUATIONS = 8
# Tuning and the checks need this many chains.
_FEWEST_CHAINS = 8
# Two threads move this many chains in about the time of half as many, since those would leave the
# vector lanes half empty. That holds for a density with less work than this, and for one whose work
# is in rows of data, which is taken to be so from this much for each coordinate.
_CHAINS_IN_LANES, _MOST_WORK_IN_LANES, _ROW_WORK_PER_COORDINATE = 32, 2e5, 300
# One step by all chains may cost this much, so that warm-up costs a fraction of compiling.
_STEP_WORK = 1.5e6
# The most chains, and that budget, where thousands of threads run at once.
_ON_ACCELERATOR = 2048, 4e9
# The estimate of an ESS from chain means is noisy, so a run aims this much above what was asked.
_ESS_MARGIN = 1.3
# Growing a buffer holds the old and the new one for a moment.
_SHARE_OF_MEMORY = 0.4


def evaluation_work(model_work: float, dimension: int) -> float:
    """What one chain's evaluation costs, with what a kernel does around it."""
    return model_work + dimension * (_WORK_PER_COORDINATE + min(dimension, MOST_DENSE) / 2)


def chains_for(
    spec: Spec,
    work: float,
    dimension: int,
    backend: str,
    draw_bytes: int = 0,
    ess: float = 0,
    is_serial: bool = True,
) -> int:
    """The default number of chains, for a density of this work and a draw of this size.

    Warm-up is a smaller share of a run that aims for a large `ess`, so that affords more chains.
    A density `is_serial` if it has a loop, a callback or a factorisation for each chain.
    """
    if spec.least_chains >= spec.num_chains:
        wanted = spec.num_chains
    else:
        most, budget = (spec.num_chains, _STEP_WORK) if backend == "cpu" else _ON_ACCELERATOR
        budget *= max(ess / policy.SUFFICIENT_ESS, 1)
        # Trajectories lengthen with the dimension, and so does warm-up.
        affordable = 2 ** round(math.log2(budget / max(work * dimension**0.5, 1)))
        is_in_rows = not is_serial and work > _ROW_WORK_PER_COORDINATE * dimension
        least = _CHAINS_IN_LANES if work < _MOST_WORK_IN_LANES or is_in_rows else 1
        wanted = max(min(max(affordable, least), most), spec.least_chains)
    fitting = 2 ** math.floor(math.log2(_DEFAULT_BYTES / (2 * _SHORTEST * max(draw_bytes, 1))))
    return int(min(wanted, max(fitting, _FEWEST_CHAINS)))


def budget_for(
    request: Request,
    spec: Spec,
    layout: Layout,
    settings: Settings,
    work: float,
    done: int | None = None,
) -> Budget:
    """`work` is one chain's evaluation. `done` counts the draws of the run that a call extends."""
    draw_bytes = layout.per_draw.bytes() * settings.num_chains
    if request.target_ess is None and request.num_draws is not None:
        total = (done or 0) + request.num_draws
        return Budget(total, total)
    if request.target_ess is None and (done is None or request.max_seconds is None):
        return _default_budget(request, spec, draw_bytes, work * settings.num_chains * request.thin)
    most = MOST_STEPS // request.thin // 2
    if request.num_draws is not None:
        most = (done or 0) + request.num_draws
    elif request.stores_draws and request.checkpoint is None:
        most = int(min(_SHARE_OF_MEMORY * memory_bytes() / draw_bytes, most))
    ess = math.inf if request.target_ess is None else _ESS_MARGIN * request.target_ess
    return Budget(done or min(spec.num_draws, most), most, ess)


def _default_budget(request: Request, spec: Spec, draw_bytes: int, work: float) -> Budget:
    most = _MOST_GROWTH * spec.num_draws
    if request.stores_draws:
        most = min(most, max(int(_DEFAULT_BYTES // draw_bytes), _SHORTEST))
    first = usual = min(spec.num_draws, most)
    if request.num_chains is None and spec.least_chains < spec.num_chains:
        affordable = int(policy.SPARE_WORK / (work * _ASSUMED_EVALUATIONS))
        first = min(max(affordable, _SHORTEST, spec.num_draws // 5), usual)
    if request.export and (least := request.export.num_draws):
        first, most = max(first, least), max(most, 2 * least)
    return Budget(first, most, policy.DEFAULT_ESS, usual, work)
