"""What happens between the stages of warm-up: restarting strays, and deciding to go on.

It is written for NumPy and `jax.numpy` alike, so an ordinary run compiles none of it.
"""

import math
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxmc.core.pytrees import default_float, namespace, rows
from jaxmc.state.run import Settings, Watch

# Where in a round each stage ends. Strays are restarted after the first four, while tuners still
# expect chains to be searching; the fifth notes the positions to compare the last with.
_STAGES = np.array([0.2, 0.27, 0.33, 0.39, 0.6, 1.0])
NUM_STAGES = len(_STAGES)
_LEAST_CHAINS, _LEAST_STEPS = 8, 50
# A chain is a stray only if its mode cannot hold more than exp(-this) of the mass.
_NEGLIGIBLE = 8.0
# Without gradients, a lower mode is assumed to be up to 10,000 times wider in every direction.
_LOG_WIDEST = math.log(1e4)


def first_watch(settings: Settings, states: Any) -> Watch:
    zeros = np.zeros(settings.num_chains, np.int32)
    is_done = np.asarray(settings.num_warmup == 0)
    numbers = sum(math.prod(x.shape[:-1]) for x in jax.tree.leaves(_watched(states)))
    earlier = np.zeros((numbers, settings.num_chains), default_float())
    return Watch(np.int32(0), np.int32(0), is_done, np.asarray(True), earlier, zeros, zeros > 0)


def round_length(settings: Settings, watch: Watch) -> Any:
    return settings.num_warmup * 2**watch.round


def stage_ends(settings: Settings, watch: Watch) -> Any:
    """The step of this round at which each stage ends."""
    return np.floor(_STAGES * settings.num_warmup).astype(np.int32) * 2**watch.round


def _watched(states: Any) -> Any:
    return states.position, states.log_density


def end_stage(
    stage: Any, settings: Settings, watch: Watch, states: Any, restarts_strays: bool
) -> tuple[Watch, Any]:
    xp = namespace((stage, watch, states))
    is_last = stage == NUM_STAGES - 1
    now = rows(_watched(states))
    with np.errstate(all="ignore"):
        is_settled = ~_has_moved(watch.earlier, now)
        is_large = settings.num_chains >= _LEAST_CHAINS and settings.num_warmup >= _LEAST_STEPS
        if restarts_strays and is_large and states.log_density is not None:
            is_stray, is_doubtful = _strays(states, len(now) - 1, watch.earlier[-1])
            is_settled = is_settled & ~is_stray.any()
            is_stray = is_stray & (stage < NUM_STAGES - 2)
            states = _restart(states, is_stray)
            lost = watch.lost_to_mode | (is_stray & is_doubtful & (stage > 0))
            watch = replace(watch, restarts=watch.restarts + is_stray, lost_to_mode=lost)
    is_done = is_last & (is_settled | (watch.round + 1 >= settings.max_rounds))
    return replace(
        watch,
        round=watch.round + xp.asarray(is_last, np.int32),
        step=watch.step * xp.asarray(1 - is_last, np.int32),
        is_done=xp.asarray(is_done),
        is_settled=xp.where(is_last, is_settled, watch.is_settled),
        earlier=rows(_watched(states)),
    ), states


def _has_moved(earlier: Any, now: Any) -> Any:
    """Whether the cloud of chains has shifted, grown or shrunk by more than chance allows."""
    size, num_chains = now.shape
    centre = (earlier.mean(1, keepdims=True) + now.mean(1, keepdims=True)) / 2
    most_z = math.sqrt(2 * math.log(400 * size))

    def differs(before: Any, after: Any) -> Any:
        change = after - before
        is_real = abs(change.mean(1)) * num_chains**0.5 > most_z * (change**2).mean(1) ** 0.5
        return (is_real & (abs(change.mean(1)) > 0.1 * after.std(1))).any()

    return differs(earlier, now) | differs(abs(earlier - centre), abs(now - centre))


def _strays(states: Any, dimension: int, earlier: Any) -> tuple[Any, Any]:
    """The chains that are where no real mass can be, and those of them in a mode that is close."""
    xp = namespace(states)
    log_density = states.log_density + getattr(states, "log_jacobian", 0)
    leader = -1 - len(log_density) // 16
    gap = xp.sort(log_density)[leader] - log_density
    margin = _NEGLIGIBLE + 3 * dimension**0.5
    is_stray = gap > margin + _LOG_WIDEST * dimension
    if hasattr(states, "gradient"):
        # A mode's width along each axis is about one over the gradient there.
        log_mass = log_density - xp.log(abs(states.gradient)).sum(0)
        typical = xp.nanmedian(xp.where(gap < margin, log_mass, np.nan))
        is_stray = is_stray | ((gap > margin) & (typical - log_mass > margin + dimension))
    has_stalled = abs(states.log_density - earlier) < margin / 2
    return is_stray, has_stalled & (gap < 2 * margin)


def _restart(states: Any, is_stray: Any) -> Any:
    xp = namespace((states, is_stray))
    donors = xp.argsort(is_stray, stable=True)
    chains = xp.arange(len(donors))
    source = xp.where(is_stray, donors[chains % (~is_stray).sum()], chains)
    return jax.tree.map(lambda leaf: leaf[..., source], states)
