"""Read and validate the options of `sample` and `resume`."""

import contextlib
import inspect
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxmc.checks.export import Export
from jaxmc.core.arguments import optional_count, require_positive
from jaxmc.core.pytrees import PyTree, default_float, is_key, is_traced, on_host
from jaxmc.kernels.base import Kernel, Spec
from jaxmc.kernels.custom import as_kernel, require_pytree
from jaxmc.kernels.repairs import Repairs
from jaxmc.kernels.reparameterized import Blocks
from jaxmc.model.starts import Around, PerChain, Start, as_start
from jaxmc.model.target import Noisy, Target
from jaxmc.noise import Noise
from jaxmc.state.run import Settings

DEVICE_AXIS = "devices"
_MOST_ROUNDS = 4
MOST_STEPS = 2**31 - 1


@dataclass(frozen=True)
class Model:
    """The user's inputs in their original precision, so that a run can start over in float64.

    A run that has started over to weigh several modes, after so many `searches`, has `seeds`: the
    leaves of a position in each. One that `fixes_data` is never given other data. One that
    `may_whiten` has not tried Gaussian blocks yet. While it tries them, `plain_work` is what it
    would have taken without.
    """

    target: Target
    start: Start
    kernel: Kernel | None
    keep: Callable[..., PyTree] | None
    repairs: Repairs = field(default_factory=Repairs)
    fixes_data: bool = True
    rewrites: bool = True
    seeds: list[np.ndarray] | None = None
    searches: int = 0
    may_whiten: bool = False
    plain_work: float = math.inf

    def with_repairs(
        self, request: "Request", reparameterize: bool = True, rewrite: bool = True
    ) -> "Model":
        """The model with all that a new run may do to it. Maps need a warm-up to fit them."""
        funnels: Any = None if reparameterize and request.num_warmup != 0 else {}
        repairs = Repairs(funnels, summed=None) if rewrite else Repairs()
        return replace(self, repairs=repairs, rewrites=rewrite, may_whiten=repairs.funnels is None)

    def seeded(self, seeds: list[np.ndarray]) -> "Model":
        """The model with its chains starting from these, and jumping if there are several."""
        repairs = replace(self.repairs, jumps=self.repairs.jumps or seeds[0].shape[-1] > 1)
        return replace(self, repairs=repairs, seeds=seeds, searches=self.searches + 1)

    def whitened(self, blocks: Blocks, plain_work: float) -> "Model":
        """The model with these blocks, or with none for good. Its funnels are found afresh."""
        repairs = replace(self.repairs, funnels=None, blocks=blocks)
        return replace(self, repairs=repairs, may_whiten=False, plain_work=plain_work)


def read_model(
    log_density: Any, init: Any, kernel: Any, data: Any, constraints: Any, keep: Any
) -> Model:
    if not (keep is None or callable(keep) or (isinstance(keep, str) and keep == "moments")):
        raise ValueError(f'keep must be a function of the position or "moments", not {keep!r}.')
    kernel = None if kernel is None else as_kernel(kernel, "kernel")
    require_pytree(kernel)
    target = Target(log_density, data, constraints)
    if isinstance(log_density, Noisy):
        _require_signature(log_density.estimate, data is not None, ("key",))
    elif log_density is not None:
        _require_signature(log_density, data is not None)
    # No rewrite could be compared with a density that is different every time.
    keep = keep if callable(keep) else None
    return Model(target, as_start(init), kernel, keep, fixes_data=target.luck is None)


def _require_signature(log_density: Any, has_data: bool, leading: tuple[str, ...] = ()) -> None:
    names = [*leading, "position", *["data"] * has_data]
    try:
        inspect.signature(log_density, follow_wrapped=False).bind(*names)
    except ValueError:
        return  # Some compiled functions do not tell their signature.
    except TypeError as error:
        raise TypeError(
            f"log_density cannot be called as log_density({', '.join(names)}): {error}. All "
            "variables come in one argument, and it takes the data last exactly when data= is "
            "given."
        ) from None


def read_key(key: Any) -> Noise:
    is_legacy = getattr(key, "dtype", None) == np.uint32 and np.ndim(key) == 1
    if not (is_legacy or (is_key(key) and key.shape == ())):
        raise TypeError(
            f"key must be one JAX key, such as jax.random.key(0), but got {key!r}. All chains "
            "draw from that one; set their number with num_chains=."
        )
    if is_traced(key):
        return Noise.of(key)
    with jax.core.eval_context():
        return on_host(Noise.of(key))


def read_dtype(dtype: Any) -> bool | None:
    """Whether float64 is asked for, or None if the choice is left open."""
    if dtype is None:
        return None
    with contextlib.suppress(TypeError):
        if np.dtype(dtype) in (np.float32, np.float64):
            return np.dtype(dtype) == np.float64
    raise ValueError(f"dtype must be float32, float64 or None, not {dtype!r}.")


def read_devices(devices: Any) -> Mesh | None:
    if devices is None:
        return None
    if isinstance(devices, int | str):
        available = jax.devices()
        if devices != "all" and not (type(devices) is int and 0 < devices <= len(available)):
            raise ValueError(
                f'devices must be "all", a list, or from 1 to {len(available)}: {devices!r}.'
            )
        devices = available if isinstance(devices, str) else available[:devices]
    listed = list(devices) if isinstance(devices, Sequence | np.ndarray) else [devices]
    if not listed or not all(isinstance(device, jax.Device) for device in listed):
        raise TypeError(f"devices must be a list such as jax.devices(), not {devices!r}.")
    if len(set(listed)) < len(listed):
        raise ValueError(f"devices must all be different, but are {listed}.")
    return Mesh(np.array(listed), (DEVICE_AXIS,))


def on_devices(mesh: Mesh | None) -> Any:
    """A context in which the backend is that of the run's devices."""
    return jax.default_device(mesh.local_devices[0] if mesh else jax.default_device.value)


def read_chains(model: Model, num_chains: Any) -> int | None:
    count = optional_count("num_chains", num_chains, 1)
    if not isinstance(model.start, PerChain):
        return count
    if count not in (None, model.start.num_chains):
        raise ValueError(
            f"num_chains is {count}, but per_chain holds {model.start.num_chains} starts. "
            "Leave num_chains out."
        )
    return model.start.num_chains


@dataclass(frozen=True)
class Request:
    """The options of a call. None means that the caller left one to the defaults.

    A run for `fit` has an `export`, whose draws must pass ArviZ's checks too.
    """

    num_chains: int | None = None
    num_warmup: int | None = None
    num_draws: int | None = None
    thin: int = 1
    stores_draws: bool = True
    is_double: bool | None = None
    target_ess: float | None = None
    max_seconds: float | None = None
    mesh: Mesh | None = None
    progress: bool | None = None
    checkpoint: Any = None
    save_warmup: bool = False
    export: Export | None = None

    def __post_init__(self) -> None:
        require_positive("target_ess", self.target_ess)
        require_positive("max_seconds", self.max_seconds)
        if not (self.checkpoint is None or isinstance(self.checkpoint, str | os.PathLike)):
            raise TypeError(f"checkpoint must be the path of a folder, not {self.checkpoint!r}.")
        if self.checkpoint is not None and self.mesh and jax.process_count() > 1:
            raise ValueError(
                "checkpoint= works within one process. Across hosts, sample in stretches: save "
                "from process 0, and load and resume in all of them."
            )
        self.require_countable(self.num_warmup or 0)

    def require_countable(self, steps_so_far: int) -> None:
        if steps_so_far + (self.num_draws or 0) * self.thin > MOST_STEPS:
            raise ValueError("A chain can take at most 2**31 steps. Use more chains instead.")

    @property
    def num_devices(self) -> int:
        return self.mesh.size if self.mesh else 1

    def settings(self, model: Model, spec: Spec, num_chains: int) -> Settings:
        is_open = self.num_warmup is None or bool(self.export and self.num_warmup)
        settings = Settings(
            num_chains=num_chains,
            group_size=spec.group_size,
            num_warmup=spec.num_warmup if self.num_warmup is None else self.num_warmup,
            max_rounds=_MOST_ROUNDS if is_open else 1,
            thin=self.thin,
            stores_draws=self.stores_draws,
            dtype=default_float().name,
            has_superchains=isinstance(model.start, Around),
        )
        self.require_even_shares(settings)
        return settings

    def require_even_shares(self, settings: Settings) -> None:
        unit = settings.group_size * self.num_devices
        if settings.num_chains % unit:
            fitting = math.ceil(settings.num_chains / unit) * unit
            raise ValueError(
                f"{settings.num_chains} chains cannot be shared evenly among {self.num_devices} "
                f"devices. Use a multiple of {unit}, such as {fitting}."
            )
