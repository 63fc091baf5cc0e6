"""Metropolis-adjusted Langevin trajectories: the kernel of `sample`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from langevin_jax.core.fusion import run_counted_loop
from langevin_jax.core.integrator import Info, Integrator, ScalarOrSchedule, State, parse_setting
from langevin_jax.core.noise import NormalSequence, Uniform
from langevin_jax.core.pytree import PyTree, pytree_dataclass
from langevin_jax.core.target import FlatTarget
from langevin_jax.integrators.metropolis import metropolis, nan_unless_finite
from langevin_jax.integrators.moves import (
    compute_position_step_variance,
    partially_refresh_momentum,
    update_position,
)

DIVERGENT_ENERGY_ERROR = 1000.0
"""A trajectory fails if its energy error exceeds this multiple of the temperature."""
MAX_LEAPFROG_COUNT = 2**20


@pytree_dataclass
class TrajectoryInfo(Info):
    """The outcome of a trajectory, with the cause of a failure and the cost.

    Attributes:
        divergent: The integration was unstable: the energy error and the momentum both diverged.
        left_support: The final potential is huge or not finite, but the momentum did not diverge.
        has_nonfinite_gradient: It was rejected only because its final gradient is not finite.
        gradient_count: Gradient evaluations, one per leapfrog step.
    """

    divergent: Array
    left_support: Array
    has_nonfinite_gradient: Array
    gradient_count: Array


@pytree_dataclass
class MALT(Integrator):
    friction: Any
    duration: Any

    is_adjusted = True

    def is_valid(self) -> Array:
        return super().is_valid() & (self.friction >= 0) & (self.duration >= 0)

    def noise(self, size: int) -> PyTree:
        # The length jitter is shared, so that all chains take the same number of leapfrog steps.
        return NormalSequence((size,)), Uniform(), Uniform(), Uniform(shared=True)

    def move_variance(self) -> Array:
        # A rounded position update is still reversible, so the kernel is valid until most updates
        # fall below the floating-point spacing.
        return 16 * compute_position_step_variance(self)

    def refresh(self, target: FlatTarget, state: State) -> State:
        potential, gradient = target.value_and_gradient(state.position)
        return replace(state, potential=potential, gradient=gradient)

    def step(self, target: FlatTarget, state: State, noise: PyTree) -> tuple[State, Info]:
        return self.run_trajectory(target, state, noise)

    def compute_force(self, gradient: Array) -> Array:
        """Whiten `gradient`, with zero for NaN.

        The kernel stays exact, and only a divergence can then make the momentum non-finite.
        """
        return self.metric.whiten_gradient(jnp.where(jnp.isnan(gradient), 0, gradient))

    def update_momentum(
        self,
        state: State,
        injected_energy: Array,
        force: Array,
        step_size: Array,
        draw_normal: Callable[[], Array],
    ) -> tuple[State, Array]:
        """Apply a half kick, a partial refreshment and a half kick between two position updates.

        `injected_energy` accumulates twice the kinetic energy that noise has added, per coordinate.
        """
        kicked = replace(state, momentum=state.momentum - step_size / 2 * force)
        damping = self.friction * step_size
        momentum = partially_refresh_momentum(self, kicked, damping, draw_normal()).momentum
        return (
            replace(state, momentum=momentum - step_size / 2 * force),
            injected_energy + momentum**2 - kicked.momentum**2,
        )

    def run_trajectory(
        self,
        target: FlatTarget,
        start: State,
        noise: PyTree,
        step_size_scale: ArrayLike = 1.0,
        energy_tolerance_fn: Callable[[Array], ArrayLike] = lambda potential: 0.0,
    ) -> tuple[State, TrajectoryInfo]:
        """Integrate one trajectory from `start`, and accept or reject its end.

        Args:
            target: The flat target.
            start: The chain's state, with its potential and gradient.
            noise: As `noise` declares.
            step_size_scale: This chain's factor on the step size. It leaves the step count alone.
            energy_tolerance_fn: Maps the final potential to an energy error that the accept step
                ignores. The kernel is exact only if it returns 0.
        """
        normals, uniform, step_jitter, length_jitter = noise
        step_count = jnp.round(self.duration * (2 + 2 * length_jitter) / (3 * self.step_size))
        # A schedule may pass through a step size of zero.
        step_count = jnp.where(jnp.isfinite(step_count), step_count, 1)
        step_count = jnp.clip(step_count, 1, MAX_LEAPFROG_COUNT).astype(jnp.int32)
        # An occasional small step lets a chain leave a region where the usual step is unstable.
        step_size = self.step_size * step_size_scale * (1 - 0.9 * step_jitter**12)

        def run_leapfrog_step(index: Array, carry: tuple[State, Array]) -> tuple[State, Array]:
            state = update_position(self, carry[0], step_size)
            force = self.compute_force(target.gradient(state.position))
            return self.update_momentum(state, carry[1], force, step_size, lambda: normals[index])

        # XLA would rerun the PRNG for each use of a product, but it stores a quotient.
        momentum = normals[0] / self.temperature**-0.5
        force = self.compute_force(start.gradient)
        state = replace(start, momentum=momentum - step_size / 2 * force)
        state, injected_energy = run_counted_loop(
            jnp.int32(1), step_count, run_leapfrog_step, (state, momentum**2)
        )
        state = self.refresh(target, update_position(self, state, step_size))
        final_momentum = state.momentum - step_size / 2 * self.compute_force(state.gradient)
        kinetic_terms = final_momentum**2 - injected_energy
        kinetic_change = jnp.sum(kinetic_terms + nan_unless_finite(state.position)) / 2
        is_gradient_finite = jnp.isfinite(state.gradient).all()
        tolerance = energy_tolerance_fn(state.potential)
        energy_error = kinetic_change + (state.potential - start.potential)
        state, info = metropolis(
            start,
            replace(state, momentum=None),
            jnp.where(is_gradient_finite, tolerance - kinetic_change, jnp.nan) / self.temperature,
            self.temperature,
            uniform,
        )
        max_energy_error = DIVERGENT_ENERGY_ERROR * self.temperature
        has_failed = info.invalid | (energy_error - tolerance > max_energy_error)
        is_momentum_divergent = ~jnp.all(kinetic_terms <= max_energy_error / 10)
        is_acceptable = energy_error < -self.temperature * jnp.log(uniform)
        return state, TrajectoryInfo(
            **vars(info),
            divergent=has_failed & is_momentum_divergent,
            left_support=has_failed & ~is_momentum_divergent,
            has_nonfinite_gradient=~is_gradient_finite & is_acceptable,
            gradient_count=step_count,
        )


def malt(
    step_size: ScalarOrSchedule,
    duration: ScalarOrSchedule,
    friction: ScalarOrSchedule = 0.25,
    *,
    temperature: ScalarOrSchedule = 1.0,
    metric: Any = None,
) -> MALT:
    """Metropolis-adjusted Langevin trajectories. `sample` tunes this kernel for you.

    A step draws a fresh momentum, follows kinetic Langevin dynamics by leapfrog steps with partial
    refreshment between them, and accepts the end by the energy error of the leapfrog steps alone.
    It costs about `duration / step_size` gradients and has no stationary bias. The duration varies
    by a third at random to avoid resonance, and occasionally a chain takes smaller steps.
    Source: Riou-Durand and Vogrinc 2022.

    Args:
        step_size: Of a leapfrog step; an acceptance rate near 0.8 is best.
        duration: Of a trajectory; about 1.7 times the widest whitened standard deviation.
        friction: The rate of refreshment. At 0 this is Hamiltonian Monte Carlo.
        temperature: As for `ula`.
        metric: As for `ula`.

    >>> import jax, langevin_jax as lj
    >>> target = lj.Potential(lambda x: x**2 / 2)
    >>> run = lj.simulate(jax.random.key(0), target, lj.malt(0.8, 1.7), 0.0, 20, num_chains=100_000)
    >>> round(float(run.position.var()), 1)
    1.0
    """
    return MALT.of(
        step_size,
        temperature,
        metric,
        friction=parse_setting("friction", friction, allow_zero=True),
        duration=parse_setting("duration", duration),
    )
