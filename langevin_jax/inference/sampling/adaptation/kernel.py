"""The transition kernel that warm-up adapts."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from langevin_jax.core.integrator import Info, State
from langevin_jax.core.pytree import PyTree, pytree_dataclass
from langevin_jax.core.target import FlatTarget
from langevin_jax.inference.sampling.adaptation.config import CONFIG
from langevin_jax.integrators.trajectories import MALT


@pytree_dataclass
class ScaledState(State):
    """A chain's state, with its own factor on the kernel's step size."""

    step_size_scale: Any = None


@pytree_dataclass
class TunableKernel(MALT):
    """MALT with per-chain step sizes, and with a tolerant accept step while `is_searching`.

    It is exact when every `step_size_scale` is 1 and `is_searching` is false. It has no friction,
    because noise at every leapfrog step would cost more than an inexpensive gradient.
    """

    is_searching: Any

    def init(self, target: FlatTarget, position: Array, noise: PyTree = None) -> State:
        scale = jnp.ones((), position.dtype)
        return self.refresh(target, ScaledState(position, step_size_scale=scale))

    def step(self, target: FlatTarget, state: Any, noise: PyTree) -> tuple[State, Info]:
        def compute_energy_tolerance(final_potential: Array) -> Array:
            # Far from the typical set, rounding error alone would reject every proposal, and a
            # large decrease in potential is progress whatever its energy error.
            config, epsilon = CONFIG.step_size, jnp.finfo(final_potential.dtype).eps
            rounding_error = config.search_rounding_epsilons * epsilon * jnp.abs(state.potential)
            excess_decrease = (
                state.potential
                - final_potential
                - config.search_tolerance_offset
                - config.search_tolerance_scale * state.position.size**0.5
            )
            return jnp.where(self.is_searching, rounding_error + jnp.fmax(excess_decrease, 0), 0)

        return self.run_trajectory(
            target, state, noise, state.step_size_scale, compute_energy_tolerance
        )

    def update_momentum(
        self,
        state: State,
        injected_energy: Array,
        force: Array,
        step_size: Array,
        draw_normal: Callable[[], Array],
    ) -> tuple[State, Array]:
        """Apply one full kick: without friction, the two half kicks merge."""
        momentum = state.momentum - step_size * force
        return dataclasses.replace(state, momentum=momentum), injected_energy

    def to_malt(self) -> MALT:
        """Return the exact kernel with the same settings."""
        # Without the branch, the metric also works in a run that is differentiated.
        metric = dataclasses.replace(self.metric, branches=False)  # type: ignore[call-arg]
        return MALT(self.step_size, self.temperature, metric, self.friction, self.duration)
