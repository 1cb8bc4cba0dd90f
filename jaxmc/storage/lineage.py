"""Whether one state of a run grew out of another, so that replacing that one loses nothing."""

import jax
import numpy as np

from jaxmc.core.pytrees import PyTree
from jaxmc.storage.archive import Saved, windows


def _same(one: PyTree, other: PyTree) -> bool:
    ours, theirs = jax.tree.leaves(one), jax.tree.leaves(other)
    return len(ours) == len(theirs) and all(
        np.array_equal(a, b, equal_nan=True) for a, b in zip(ours, theirs, strict=True)
    )


def objection(old: Saved, old_draws: PyTree, new: Saved, new_draws: PyTree) -> str | None:
    """What `old` is, unless it is an earlier or equal state of `new`."""
    before, after = old.run, new.run
    if old.settings != new.settings or not _same(before.noise.words, after.noise.words):
        return "a run with another key or other settings"
    # A result from jit has no hashes, and no hash sees into an external density, so what the
    # chains did is compared too.
    hashed = before.identity.keys() & after.identity.keys()
    if not all(_same(before.identity[part], after.identity[part]) for part in hashed):
        return "a run with another model, data, kernel or init, or from other versions"
    if before.iteration > after.iteration:
        return "a run that has gone further"
    is_level = before.iteration == after.iteration
    if is_level and not _same(before.states.position, after.states.position):
        return "a run whose chains went elsewhere"
    old_warmup, new_warmup = (
        x.iteration - x.moments.count * new.settings.thin for x in (before, after)
    )
    # Otherwise the old draws, if there are any, have since been counted as warm-up.
    if new_warmup < before.iteration:
        if new_warmup != old_warmup:
            return "a run with another length of warm-up"
        if old_draws is not None:
            pairs = windows((old_draws, new_draws), old)
            return None if all(_same(*pair) for _, pair in pairs) else "a run with other draws"
        if not _same(before.kernel, after.kernel):
            return "a run that was tuned differently"
    return None if hashed or is_level else "a run that cannot be shown to be the same"
