"""The exact flows that kinetic splitting integrators compose.

The dynamics are dX = S P dt, dP = -S^T grad U dt - friction P dt + sqrt(2 friction T) dB, where
the metric is M = S S^T.
"""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from langevin_jax.core.integrator import Integrator, State
from langevin_jax.numerics.norms import safe_sqrt

Pair = tuple[Array, Array]


def update_position(integrator: Integrator, state: State, time: Array) -> State:
    """A: move the position along the momentum."""
    return replace(state, position=state.position + time * integrator.metric.color(state.momentum))


def compute_position_step_variance(integrator: Integrator) -> Array:
    """Return the variance of a whitened coordinate's change in one step, at stationarity."""
    return integrator.temperature * integrator.step_size**2


def kick(integrator: Integrator, state: State, time: Array) -> State:
    """B: update the momentum with `state.gradient`."""
    force = integrator.metric.whiten_gradient(state.gradient)
    return replace(state, momentum=state.momentum - time * force)


def partially_refresh_momentum(
    integrator: Integrator, state: State, damping: Array, normal: Array
) -> State:
    """O: an Ornstein-Uhlenbeck step on the momentum; `damping` is friction times time."""
    std = _compute_noise_std(integrator, -jnp.expm1(-2 * damping))
    return replace(state, momentum=jnp.exp(-damping) * state.momentum + std * normal)


def apply_force_free_flow(integrator: Any, state: State, time: Array, normals: Pair) -> State:
    """U: the exact flow with no force.

    Given the initial and final momenta, the position moves along their mean, plus bridge noise.
    """
    damping = integrator.friction * time
    ratio, remainder = _compute_tanh_ratios(damping / 2)
    state = partially_refresh_momentum(
        integrator, update_position(integrator, state, time * ratio / 2), damping, normals[0]
    )
    std = time * _compute_noise_std(integrator, damping / 2 * remainder)
    whitened = time * ratio / 2 * state.momentum + std * normals[1]
    return replace(state, position=state.position + integrator.metric.color(whitened))


def _compute_noise_std(integrator: Any, variance: Array) -> Array:
    """Return sqrt(T variance), for a `variance` that vanishes with the friction.

    At friction 0 its derivative is zero in the step size, and infinite only in the friction.
    """
    root = jnp.where(integrator.friction > 0, safe_sqrt(variance), jnp.sqrt(integrator.friction))
    return root * jnp.sqrt(integrator.temperature)


def _compute_tanh_ratios(w: Array) -> Pair:
    """Return tanh(w) / w and (w - tanh w) / w^3.

    For w < 1, Lambert's continued fraction avoids cancellation.
    """
    small, large = jnp.where(w < 1, w, 0), jnp.where(w < 1, 1, w)
    tail = jnp.zeros_like(w)
    for odd in range(21, 1, -2):
        tail = 1 / (odd + small**2 * tail)
    ratio = jnp.where(w < 1, 1 / (1 + small**2 * tail), jnp.tanh(large) / large)
    return ratio, jnp.where(w < 1, tail * ratio, (1 - ratio) / large**2)


def merge_levy_areas(first: Pair, second: Pair, damping: ArrayLike = 0.0) -> Pair:
    """Return the normals of one U step that equals two steps, each with this `damping`.

    With no damping, they are a Brownian increment and its space-time Levy area.
    """
    damping = jnp.minimum(jnp.asarray(damping, first[0].dtype), 1e18)
    ratio, remainder = _compute_tanh_ratios(damping / 2)
    variance_ratio = ratio**2 / remainder * _compute_tanh_ratios(damping)[0]
    # The bridge noise: the midpoint momentum's residual given both ends, and each half's bridge.
    bridge = jnp.sqrt(variance_ratio) * merge_increments(-second[0], first[0], damping)
    bridge = (bridge + merge_increments(first[1], second[1])) / jnp.sqrt(1 + variance_ratio)
    return merge_increments(first[0], second[0], damping), bridge


def merge_increments(first: Array, second: Array, damping: ArrayLike = 0.0) -> Array:
    """Return the normal of one O step that equals two steps, each with this `damping`."""
    decay = jnp.exp(-jnp.asarray(damping, first.dtype))
    return (decay * first + second) / jnp.sqrt(1 + decay**2)
