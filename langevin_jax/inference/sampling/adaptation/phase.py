"""The phases of warm-up, and the stationarity test that ends the search."""

import dataclasses
import enum

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from langevin_jax.core.integrator import State
from langevin_jax.core.pytree import pytree_dataclass
from langevin_jax.inference.sampling.adaptation.chain_statistics import (
    compute_bessel_correction,
    compute_masked_mean,
)
from langevin_jax.inference.sampling.adaptation.config import CONFIG


class Phase(enum.IntEnum):
    """The phase of warm-up. Compiled code holds it as an int32."""

    SEARCH = 0
    """Each chain has its own step size, and the kernel is not exact. It ends at stationarity."""
    REFINEMENT = 1
    """The chains share one step size, and the metric is fitted to a longer history."""
    SAMPLING = 2
    """The kernel is fixed and exact."""


@pytree_dataclass
class PhaseState:
    """The progress of warm-up.

    Attributes:
        iteration: Completed warm-up iterations.
        is_searching: Whether the stationarity test has yet to pass.
        stationary_iteration_count: Iterations that passed that test, less those that failed it.
        refinement_start: The first iteration whose samples a fit in refinement uses.
        remaining_iterations: Iterations of refinement left. It does not decrease in the search.
        smoothed_potential: A moving average of the median potential.
    """

    iteration: Array
    is_searching: Array
    stationary_iteration_count: Array
    refinement_start: Array
    remaining_iterations: Array
    smoothed_potential: Array

    @property
    def phase(self) -> Array:
        """The current `Phase`."""
        warmup_phase = jnp.where(self.is_searching, Phase.SEARCH, Phase.REFINEMENT)
        phase = jnp.where(self.remaining_iterations > 0, warmup_phase, Phase.SAMPLING)
        return phase.astype(np.int32)


def init_phase(chain_count: int, dtype: DTypeLike) -> PhaseState:
    """Return the state at the start of the search."""
    config, zero = CONFIG.phase, jnp.zeros((), np.int32)
    minimum, maximum = config.refinement_bounds
    refinement_length = max(minimum, min(config.refinement_sample_count // chain_count, maximum))
    return PhaseState(
        iteration=zero,
        is_searching=jnp.ones((), bool),
        stationary_iteration_count=zero,
        refinement_start=zero,
        remaining_iterations=zero + refinement_length,
        smoothed_potential=jnp.full((), jnp.inf, dtype),
    )


def update_phase(
    state: PhaseState,
    chains: State,
    *,
    is_inlier: Array,
    median_potential: Array,
    boundary_hit_rate: Array,
) -> PhaseState:
    """Count one iteration, and end the search if the inliers have been stationary long enough.

    Args:
        state: The state before this iteration.
        chains: Positions, potentials and gradients, with a leading chain axis.
        is_inlier: The chains to use, (chain,).
        median_potential: The median of `chains.potential`.
        boundary_hit_rate: The recent fraction of trajectories that left the support.
    """
    config, iteration, dtype = CONFIG.phase, state.iteration, median_potential.dtype
    dimension, inlier_count = chains.position.shape[1], is_inlier.sum().astype(dtype)
    # At stationarity the standard deviation of the potential is about sqrt(d / 2) or more.
    deviation = compute_masked_mean(jnp.abs(chains.potential - median_potential), is_inlier)
    std = jnp.maximum(config.std_per_absolute_deviation * deviation, (dimension / 2) ** 0.5)
    change = median_potential - state.smoothed_potential
    tolerance = config.potential_tolerance + config.potential_standard_errors / jnp.sqrt(
        inlier_count
    )
    is_stationary = jnp.abs(change) < std * tolerance
    is_stationary &= _is_virial_stationary(chains, is_inlier, boundary_hit_rate)
    count = state.stationary_iteration_count
    count = jnp.where(is_stationary, count + 1, jnp.maximum(count - 1, 0))
    required_count = jnp.where(
        is_inlier.all(),
        config.min_stationary_iterations + iteration // config.stationary_divisor,
        config.min_stationary_iterations_with_outliers
        + iteration // config.stationary_divisor_with_outliers,
    )
    ends_search = state.is_searching & (count >= required_count)

    weight = config.initial_smoothing / (1 + iteration / config.smoothing_decay_iterations)
    weight = jnp.maximum(weight, config.min_smoothing).astype(dtype)
    is_close = jnp.abs(change) < config.reset_std_count * std
    remaining = state.remaining_iterations
    refinement_length = jnp.maximum(remaining, ends_search * iteration // config.refinement_divisor)
    return PhaseState(
        iteration=iteration + 1,
        is_searching=state.is_searching & ~ends_search,
        stationary_iteration_count=count,
        refinement_start=jnp.where(ends_search, iteration - 1, state.refinement_start),
        remaining_iterations=jnp.where(state.is_searching, refinement_length, remaining - 1),
        smoothed_potential=jnp.where(
            is_close, state.smoothed_potential + weight * change, median_potential
        ),
    )


def start_refinement(state: PhaseState, iteration_count: Array) -> PhaseState:
    """Return a state with `iteration_count` iterations of refinement left, which may be 0."""
    return dataclasses.replace(
        state,
        is_searching=jnp.zeros_like(state.is_searching),
        refinement_start=state.iteration,
        remaining_iterations=iteration_count,
    )


def compute_virial(chains: State, is_inlier: Array) -> Array:
    """Return E[(x - mean) . grad U] / d over the inliers, which is 1 at stationarity."""
    offsets = chains.position - compute_masked_mean(chains.position, is_inlier)
    virial = compute_masked_mean((offsets * chains.gradient).mean(1), is_inlier)
    return compute_bessel_correction(is_inlier, offsets.dtype) * virial


def _is_virial_stationary(chains: State, is_inlier: Array, boundary_hit_rate: Array) -> Array:
    config, virial = CONFIG.phase, compute_virial(chains, is_inlier)
    term_count = is_inlier.sum().astype(virial.dtype) * chains.position.shape[1]
    tolerance = config.virial_tolerance + config.virial_standard_errors / jnp.sqrt(term_count)
    is_bounded = boundary_hit_rate > config.bounded_hit_rate
    return (virial < 1 + tolerance) & ((virial > 1 / (1 + tolerance)) | is_bounded)
