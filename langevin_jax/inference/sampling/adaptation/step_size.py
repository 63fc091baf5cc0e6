"""Step-size adaptation.

A chain's step size is the shared `step_size` times its own scale. In the search each chain adapts
its scale, and the shared value follows their median. In refinement the shared value follows the
mean rejection rate, and a scale is 1 unless its chain is stuck.
"""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from langevin_jax.core.branching import select
from langevin_jax.core.pytree import pytree_dataclass
from langevin_jax.inference.sampling.adaptation.chain_statistics import (
    compute_masked_mean,
    estimate_median,
)
from langevin_jax.inference.sampling.adaptation.config import CONFIG
from langevin_jax.inference.sampling.adaptation.phase import Phase, PhaseState
from langevin_jax.integrators.trajectories import TrajectoryInfo


@pytree_dataclass
class StepSizeState:
    """The state of step-size adaptation.

    Attributes:
        acceptance_rates: A moving average of each chain's acceptance probability, (chain,).
        target_rejection_rate: The mean rejection probability to reach on a Gaussian target.
    """

    acceptance_rates: Array
    target_rejection_rate: Array


def init_step_size(chain_count: int, dtype: DTypeLike) -> StepSizeState:
    """Return a state in which every chain is at the target acceptance rate."""
    rate = CONFIG.step_size.target_rejection_rate
    return StepSizeState(jnp.full(chain_count, 1 - rate, dtype), jnp.full((), rate, dtype))


def update_step_size(
    state: StepSizeState,
    progress: PhaseState,
    step_size: Array,
    scales: Array,
    info: TrajectoryInfo,
    *,
    is_inlier: Array,
    non_gaussianity: ArrayLike,
    max_step_size: ArrayLike,
) -> tuple[StepSizeState, Array, Array]:
    """Adapt the step sizes to the outcome of the last trajectories.

    Args:
        state: The state before this iteration.
        progress: The phase and the iteration.
        step_size: The shared step size.
        scales: Each chain's factor on `step_size`, (chain,).
        info: The outcome of each chain's last trajectory.
        is_inlier: The chains that determine the shared step size in refinement, (chain,).
        non_gaussianity: From 0 to 1. A larger value lowers the target rejection rate.
        max_step_size: An upper bound on the shared step size.

    Returns:
        The new state, shared step size and scales.
    """
    config = CONFIG.step_size
    # A trajectory that leaves the support is rejected at any step size, so it is not counted.
    weight, previous_rates = config.acceptance_smoothing, state.acceptance_rates
    acceptance_rates = jnp.where(
        info.left_support, previous_rates, (1 - weight) * previous_rates + weight * info.probability
    )
    is_stuck = acceptance_rates < config.stuck_acceptance_rate
    log_change, scales = select(
        progress.phase == Phase.SEARCH,
        _compute_search_update(progress, step_size, scales, info, is_inlier),
        (
            _compute_refinement_log_change(state, progress, info, is_inlier, non_gaussianity),
            jnp.where(is_stuck, scales * config.stuck_scale_factor, 1),
        ),
    )
    step_size = jnp.minimum(step_size * jnp.exp(log_change), max_step_size)
    state = StepSizeState(acceptance_rates, state.target_rejection_rate)
    return state, jnp.clip(step_size, *config.step_size_bounds), scales


def _compute_search_update(
    progress: PhaseState, step_size: Array, scales: Array, info: TrajectoryInfo, is_inlier: Array
) -> tuple[Array, Array]:
    """Return the change in the shared log step size, and the scales relative to the new value."""
    config = CONFIG.step_size
    log_changes = jnp.where(
        info.probability > config.min_acceptance_probability,
        config.search_gain * (info.probability - config.search_acceptance_rate),
        config.rejection_log_change,
    )
    log_changes = jnp.where(info.left_support, config.boundary_log_change, log_changes)
    # At iteration 0 there has been no trajectory, and `info` is a placeholder.
    log_scales = jnp.log(scales) + jnp.where(progress.iteration > 0, log_changes, 0)
    shared_log_change = jnp.minimum(
        estimate_median(log_scales), jnp.log(config.max_search_step_size / step_size)
    )
    max_log_scales = jnp.where(is_inlier, config.max_inlier_log_scale, config.max_outlier_log_scale)
    log_scales = jnp.clip(log_scales - shared_log_change, config.min_log_scale, max_log_scales)
    return shared_log_change, jnp.exp(log_scales)


def _compute_refinement_log_change(
    state: StepSizeState,
    progress: PhaseState,
    info: TrajectoryInfo,
    is_inlier: Array,
    non_gaussianity: ArrayLike,
) -> Array:
    """Return a stochastic approximation step on the shared log step size."""
    config, base_rate = CONFIG.step_size, state.target_rejection_rate
    rejections = 1 - info.probability + config.divergence_penalty * info.divergent
    rate = compute_masked_mean(rejections, is_inlier & ~info.left_support)
    target_rate = base_rate * (1 - config.non_gaussian_rejection_reduction * non_gaussianity)
    relative_error = (target_rate - rate) / (target_rate + config.error_damping * rate)
    relative_count = base_rate * len(is_inlier) / config.reference_rejection_count
    gain = jnp.clip(config.refinement_gain * jnp.sqrt(relative_count), *config.gain_bounds)
    is_final = progress.remaining_iterations <= config.final_iteration_count
    return gain * jnp.where(is_final, config.final_gain_factor, 1) * relative_error
