"""A sampling request after its inputs have been read: the model, its settings and its state."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import Mesh, PartitionSpec

from jaxmc.core.chain_map import map_chains
from jaxmc.core.pytrees import Opaque, PyTree, pytree, static
from jaxmc.kernels.base import Kernel
from jaxmc.model.starts import Start
from jaxmc.model.target import Target
from jaxmc.noise import Noise
from jaxmc.state.moments import Tally

DEVICE_AXIS = "devices"


@dataclass(frozen=True)
class Model:
    """The user's inputs in their original precision, so that a run can start over in float64."""

    target: Target
    start: Start
    kernel: Kernel | None
    keep: Callable[..., PyTree] | None


@pytree
class Job:
    """What every compiled program of a run needs."""

    target: Target
    noise: Noise
    keep: Opaque = static()
    discrete: tuple[bool, ...] = static()
    mesh: Mesh | None = static(default=None)

    def kept(self, position: PyTree) -> PyTree:
        if self.keep.value is None:
            return position
        return jax.tree.map(jax.numpy.asarray, self.target.call(self.keep.value, position))

    def map(self, fn: Callable[..., Any], *chains: PyTree) -> Any:
        """Apply a function of one chain to all of them, each on the device that holds it."""
        if self.mesh is None:
            return map_chains(fn, *chains)

        def by_chain(tree: PyTree) -> PyTree:
            return jax.tree.map(lambda x: PartitionSpec(*[None] * (x.ndim - 1), DEVICE_AXIS), tree)

        def local(*chains: PyTree) -> Any:
            return map_chains(fn, *chains)

        specs = {
            "in_specs": by_chain(chains),
            "out_specs": by_chain(jax.eval_shape(local, *chains)),
        }
        return jax.shard_map(local, mesh=self.mesh, check_vma=False, **specs)(*chains)


@dataclass(frozen=True)
class Settings:
    """What stays the same for the whole life of a run.

    `num_warmup` is the length of the first of up to `max_rounds` rounds, each twice the last.
    """

    num_chains: int
    team: int
    num_warmup: int
    max_rounds: int
    thin: int
    stores_draws: bool
    dtype: str
    has_superchains: bool


@pytree
class Watch:
    """The progress of warm-up, and what it has seen. Arrays end in the chain axis."""

    round: Any
    step: Any
    is_done: Any
    is_settled: Any
    earlier: Any
    restarts: Any
    lost_to_mode: Any


@pytree
class Run:
    """Everything that changes as a run goes on. Arrays over chains have that axis last.

    `rounding` is the noise found in the log density, `checks` the worst outcome of each check
    on the user's code, and `identity` hashes of the model, for resuming.
    """

    noise: Noise
    kernel: Kernel
    tuning: Any
    states: Any
    iteration: Any
    watch: Watch
    tally: Tally
    goal: Any
    rounding: Any
    checks: tuple[Any, ...]
    identity: dict[str, Any]
