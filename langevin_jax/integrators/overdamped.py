"""The Euler step of overdamped Langevin dynamics, unadjusted and adjusted."""

from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array

from langevin_jax.core.integrator import Info, Integrator, ScalarOrSchedule, State
from langevin_jax.core.noise import Normal, Uniform
from langevin_jax.core.pytree import PyTree, pytree_dataclass
from langevin_jax.core.target import FlatTarget
from langevin_jax.integrators.metropolis import metropolis, nan_unless_finite
from langevin_jax.integrators.moves import merge_increments


def whitened_move(scheme: Integrator, slope: Array, normal: Array) -> Array:
    """-h g + sqrt(2 h T) xi, for a gradient g in whitened coordinates."""
    spread = jnp.sqrt(2 * scheme.step_size) * jnp.sqrt(scheme.temperature)
    return spread * normal - scheme.step_size * slope


def euler_move(scheme: Integrator, position: Array, gradient: Array, normal: Array) -> Array:
    """x - h M g + sqrt(2 h T M) xi."""
    slope = scheme.metric.whiten_gradient(gradient)
    return position + scheme.metric.color(whitened_move(scheme, slope, normal))


@pytree_dataclass
class Overdamped(Integrator):
    """A scheme whose positions follow a Brownian path."""

    def diffusivity(self, target: FlatTarget, state: State, slope: Array) -> Array:
        return self.temperature * jnp.sum(self.metric.whiten_gradient(slope) ** 2)


@pytree_dataclass
class FirstOrder(Overdamped):
    """An unadjusted scheme whose only noise is the Brownian increment."""

    bias_order = weak_order = strong_order = 1
    gradients_per_step: ClassVar[int | None] = 1

    def coarsen(self, first: Array, second: Array) -> Array:
        return merge_increments(first, second)


@pytree_dataclass
class ULA(FirstOrder):
    is_euler = True

    def step(self, target: FlatTarget, state: State, noise: Array) -> tuple[State, None]:
        return State(euler_move(self, state.position, target.gradient(state.position), noise)), None


@pytree_dataclass
class MALA(Overdamped):
    is_adjusted = True
    weak_order = 1
    gradients_per_step = 1

    def noise(self, size: int) -> PyTree:
        return Normal((size,)), Uniform()

    def refresh(self, target: FlatTarget, state: State) -> State:
        return State(state.position, *target.value_and_gradient(state.position))

    def step(self, target: FlatTarget, state: State, noise: PyTree) -> tuple[State, Info]:
        normal, uniform = noise
        position = euler_move(self, state.position, state.gradient, normal)
        proposal = self.refresh(target, State(position))
        # The move back would need the noise `shift - normal`.
        gradients = self.metric.whiten_gradient(state.gradient + proposal.gradient)
        shift = jnp.sqrt(self.step_size / (2 * self.temperature)) * gradients
        correction = jnp.sum(shift * (normal - shift / 2) + nan_unless_finite(position))
        return metropolis(state, proposal, correction, self.temperature, uniform)


def ula(
    step_size: ScalarOrSchedule, *, temperature: ScalarOrSchedule = 1.0, metric: Any = None
) -> ULA:
    """The unadjusted Langevin algorithm: x' = x - h M grad U(x) + sqrt(2 h T M) xi.

    One gradient a step, and no value of U. Bias order 1, weak order 1, strong order 1.
    Choose it for drifts with no density, for runs you differentiate, and for its error bounds.
    Source: Roberts and Tweedie 1996.

    Args:
        step_size: h, a number or a schedule such as optax's.
        temperature: T, a number or a schedule. The chains aim at exp(-U/T); at 0 they descend.
        metric: M, a guess at the target's covariance in unconstrained coordinates: variances (a
            vector, or a pytree like the position) or a square matrix.

    >>> import jax, langevin_jax as lj
    >>> target = lj.Potential(lambda x: x**2 / 2)
    >>> run = lj.simulate(jax.random.key(0), target, lj.ula(0.5), 0.0, 50, num_chains=100_000)
    >>> round(float(run.position.var()), 1)  # 1 / (1 - h/2), where the target has 1
    1.3
    """
    return ULA.of(step_size, temperature, metric)


def mala(
    step_size: ScalarOrSchedule, *, temperature: ScalarOrSchedule = 1.0, metric: Any = None
) -> MALA:
    """The Metropolis-adjusted Langevin algorithm: `ula`'s move, accepted or rejected.

    One value and gradient a step, and no stationary bias. Choose it when you need exact draws from
    a step size of your own; an acceptance rate near 0.57 is best. Arguments are as for `ula`.
    Source: Roberts and Tweedie 1996.

    >>> import jax, langevin_jax as lj
    >>> target = lj.Potential(lambda x: x**2 / 2)
    >>> run = lj.simulate(jax.random.key(0), target, lj.mala(0.5), 0.0, 50, num_chains=100_000)
    >>> round(float(run.position.var()), 1)
    1.0
    """
    return MALA.of(step_size, temperature, metric)
