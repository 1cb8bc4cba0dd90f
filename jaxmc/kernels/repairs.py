"""What `sample` puts around a kernel once it has read the model. The driver knows no more."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from jaxmc.core.pytrees import PyTree, instances
from jaxmc.kernels.base import Kernel, Spec
from jaxmc.kernels.gibbs.collapsed import CollapsedGibbs
from jaxmc.kernels.reparameterized import Reparameterized, with_funnels_undone
from jaxmc.kernels.tempering.jumping import Jumping
from jaxmc.model.target import Target


@dataclass(frozen=True)
class Repairs:
    """Which may be made.

    `funnels` has the shapes of the stand-ins to fit, by name, or is None for all that are found.
    `sums_out` is for the default kernel's labels, and `jumps` for a run that has met several modes.
    """

    funnels: Mapping[str, tuple[int, ...]] | None = field(default_factory=dict)
    sums_out: bool = False
    jumps: bool = False

    @staticmethod
    def of(kernel: Kernel) -> "Repairs":
        """Those that a run's kernel has."""
        stand_ins = [each.stand_ins for each in instances(kernel, Reparameterized)]
        funnels = {name: x.shape for each in stand_ins for name, x in each.items()}
        return Repairs(funnels, *(bool(instances(kernel, x)) for x in (CollapsedGibbs, Jumping)))

    def around(
        self, kernel: Kernel, spec: Spec, target: Target, position: PyTree, num_chains: int
    ) -> Kernel:
        if self.funnels is None:
            kernel = with_funnels_undone(kernel, spec, target, position, num_chains)
        elif self.funnels and not isinstance(kernel, Reparameterized):
            kernel = Reparameterized.unfitted(kernel, self.funnels)
        return Jumping(kernel) if self.jumps and not spec.crosses_modes else kernel
