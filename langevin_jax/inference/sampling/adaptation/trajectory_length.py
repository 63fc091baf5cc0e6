"""Trajectory-length adaptation, from the variance along the principal whitened direction."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from langevin_jax.core.integrator import State
from langevin_jax.core.pytree import pytree_dataclass
from langevin_jax.inference.sampling.adaptation.chain_statistics import (
    compute_bessel_correction,
    compute_masked_mean,
)
from langevin_jax.inference.sampling.adaptation.config import CONFIG
from langevin_jax.inference.sampling.adaptation.phase import Phase, PhaseState
from langevin_jax.inference.sampling.adaptation.preconditioner import FittedMetric


@pytree_dataclass
class TrajectoryLengthState:
    """The state of trajectory-length adaptation.

    Attributes:
        principal_variance: A geometric moving average of the whitened variance along the
            principal direction.
    """

    principal_variance: Array


def init_trajectory_length(dtype: DTypeLike) -> TrajectoryLengthState:
    """Return the state for a whitened target that is a standard normal."""
    return TrajectoryLengthState(jnp.ones((), dtype))


def update_trajectory_length(
    state: TrajectoryLengthState,
    progress: PhaseState,
    metric: FittedMetric,
    chains: State,
    *,
    is_inlier: Array,
    principal_direction: Array,
    non_gaussianity: ArrayLike,
    step_size: Array,
    max_length: ArrayLike,
) -> tuple[TrajectoryLengthState, Array]:
    """Adapt the trajectory length to the variance across the chains.

    Args:
        state: The state before this iteration.
        progress: The phase and the iteration.
        metric: The metric that defines the whitened coordinates.
        chains: Positions and gradients, with a leading chain axis.
        is_inlier: The chains to use, (chain,).
        principal_direction: The whitened unit vector with the largest variance, (d,).
        non_gaussianity: From 0 to 1. A larger value lengthens the trajectory.
        step_size: The shared step size, which bounds the length through the leapfrog count.
        max_length: An upper bound on the length.

    Returns:
        The new state and trajectory length.
    """
    config, is_searching = CONFIG.trajectory_length, progress.phase == Phase.SEARCH
    offsets = chains.position - compute_masked_mean(chains.position, is_inlier)
    unwhitened_direction = metric.color(principal_direction)
    projections = jax.vmap(metric.whiten)(offsets) @ principal_direction
    # Overdispersed chains overestimate the variance by the virial along the same direction.
    virial = compute_masked_mean(projections * (chains.gradient @ unwhitened_direction), is_inlier)
    overdispersion = jnp.where(is_searching, jnp.maximum(virial, 1), 1)
    correction = compute_bessel_correction(is_inlier, offsets.dtype)
    estimate = correction * compute_masked_mean(projections**2, is_inlier) / overdispersion
    estimate = jnp.where(jnp.isfinite(estimate), jnp.maximum(estimate, config.min_variance), 1)
    weight = jnp.where(is_searching, config.search_smoothing, config.refinement_smoothing)
    variance = state.principal_variance ** (1 - weight) * estimate**weight

    # If the direction explains little of every coordinate's variance, it mixes as a narrower one.
    explained = variance * unwhitened_direction**2 / compute_masked_mean(offsets**2, is_inlier)
    max_explained, max_variance = jnp.fmin(explained.max(), 1), jnp.maximum(variance, 1)
    effective_std = (max_variance * (1 + max_explained * (max_variance - 1))) ** 0.25
    extension = 1 + config.non_gaussian_extension * non_gaussianity**0.5
    length = config.length_per_std * effective_std * extension

    search_count = 1 + progress.iteration // config.search_iterations_per_leapfrog
    max_count = config.max_leapfrog_count
    leapfrog_limit = jnp.minimum(jnp.where(is_searching, search_count, max_count), max_count)
    length = jnp.minimum(length, jnp.minimum(max_length, step_size * leapfrog_limit))
    return TrajectoryLengthState(variance), length
