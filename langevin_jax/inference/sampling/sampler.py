"""The chains of `sample` with their adaptation state: in a call, and between calls."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from langevin_jax.core.errors import Status
from langevin_jax.core.pytree import PyTree, pytree_dataclass, static
from langevin_jax.core.target import Target
from langevin_jax.engine.planning.execution_plan import RunOptions
from langevin_jax.engine.start import Chains
from langevin_jax.engine.state import Resumable
from langevin_jax.engine.step import NO_FAILURE_STEP
from langevin_jax.inference.sampling.adaptation.kernel import TunableKernel
from langevin_jax.inference.sampling.adaptation.warmup import (
    AdaptationState,
    finalize_adaptation,
    init_adaptation,
    update_adaptation,
)
from langevin_jax.inference.sampling.ensemble import Ensemble


@pytree_dataclass
class SamplerState(Resumable):
    """Adapted chains. Pass it as the start of `sample` for more draws with no second warm-up.

    Attributes:
        position: In constrained space, with a leading chain axis.
        step: Completed trajectories.
        kernel: The adapted kernel.
        adaptation: The state of warm-up.
        thinning: Trajectories per draw.
    """

    position: PyTree
    step: Array
    kernel: TunableKernel
    adaptation: AdaptationState
    thinning: Array
    integrator_kind: str = static(default="sample")


@pytree_dataclass
class Sampler:
    """The state of a running call.

    Attributes:
        ensemble: The chains and their kernel.
        adaptation: The state of warm-up.
        thinning: Trajectories per draw.
        gradient_count: Gradient evaluations per chain in this call.
    """

    ensemble: Ensemble
    adaptation: AdaptationState
    thinning: Array
    gradient_count: Array

    @classmethod
    def create(cls, key: Array, target: Target, start: Any, options: RunOptions) -> "Sampler":
        """Initialise the chains. If `start` is a `SamplerState`, resume its adaptation."""
        is_resumed = isinstance(start, SamplerState)
        ensemble = Ensemble.create(
            key, target, Chains(start.position) if is_resumed else start, options
        )
        has_bad_start = jnp.any(ensemble.stack.failed_at != NO_FAILURE_STEP)
        status, one = (has_bad_start * Status.BAD_START).astype(np.int32), jnp.ones((), np.int32)
        if not is_resumed:
            return cls(ensemble, init_adaptation(ensemble).replace_status(status), one, one)
        ensemble = ensemble.replace(kernel=start.kernel, step=start.step)
        return cls(ensemble, start.adaptation.replace_status(status), start.thinning, one)

    def get_state(self, target: Target) -> SamplerState:
        ensemble = self.ensemble
        positions = jax.vmap(ensemble.get_flat_target(target).position)(ensemble.chains.position)
        return SamplerState(
            positions, ensemble.step, ensemble.kernel, self.adaptation, self.thinning
        )

    def replace(self, **changes: Any) -> "Sampler":
        return dataclasses.replace(self, **changes)

    def advance(self, target: Target) -> "Sampler":
        """Run one trajectory of every chain."""
        ensemble = self.ensemble.advance(target)
        gradient_count = self.gradient_count + ensemble.last_gradient_count
        return self.replace(ensemble=ensemble, gradient_count=gradient_count)

    def adapt_kernel(self) -> "Sampler":
        """Run one warm-up update."""
        adaptation, ensemble = update_adaptation(self.adaptation, self.ensemble)
        return self.replace(adaptation=adaptation, ensemble=ensemble)

    def freeze_kernel(self) -> "Sampler":
        """End warm-up, and make the kernel exact."""
        adaptation, ensemble = finalize_adaptation(self.adaptation, self.ensemble)
        return self.replace(adaptation=adaptation, ensemble=ensemble)
