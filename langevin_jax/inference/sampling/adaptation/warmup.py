"""One warm-up iteration: the adaptation components, applied in order to an ensemble."""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from langevin_jax.core.errors import Status
from langevin_jax.core.pytree import pytree_dataclass
from langevin_jax.inference.sampling.adaptation.boundary import (
    BoundaryState,
    init_boundary,
    update_boundary,
)
from langevin_jax.inference.sampling.adaptation.chain_statistics import estimate_median
from langevin_jax.inference.sampling.adaptation.config import CONFIG
from langevin_jax.inference.sampling.adaptation.failure import (
    FailureState,
    init_failure,
    update_failure,
)
from langevin_jax.inference.sampling.adaptation.metric import (
    MetricState,
    init_metric,
    update_metric,
)
from langevin_jax.inference.sampling.adaptation.outliers import (
    compute_outlier_threshold,
    restart_outliers,
)
from langevin_jax.inference.sampling.adaptation.phase import (
    Phase,
    PhaseState,
    init_phase,
    start_refinement,
    update_phase,
)
from langevin_jax.inference.sampling.adaptation.step_size import (
    StepSizeState,
    init_step_size,
    update_step_size,
)
from langevin_jax.inference.sampling.adaptation.trajectory_length import (
    TrajectoryLengthState,
    init_trajectory_length,
    update_trajectory_length,
)
from langevin_jax.inference.sampling.ensemble import Ensemble


@pytree_dataclass
class AdaptationState:
    """The states of the adaptation components. The adapted values are in the ensemble's kernel."""

    progress: PhaseState
    step_size: StepSizeState
    metric: MetricState
    trajectory_length: TrajectoryLengthState
    boundary: BoundaryState
    failure: FailureState

    @property
    def status(self) -> Array:
        return self.failure.status

    @property
    def is_running(self) -> Array:
        """Whether warm-up has iterations left and has not failed."""
        return (self.progress.phase != Phase.SAMPLING) & (self.status == Status.OK)

    def replace_status(self, status: Array) -> "AdaptationState":
        return replace(self, failure=replace(self.failure, status=status))


def init_adaptation(ensemble: Ensemble) -> AdaptationState:
    """Return the state at the start of the search."""
    positions = ensemble.chains.position
    chain_count, dtype = len(positions), positions.dtype
    return AdaptationState(
        progress=init_phase(chain_count, dtype),
        step_size=init_step_size(chain_count, dtype),
        metric=init_metric(positions, ensemble.devices),
        trajectory_length=init_trajectory_length(dtype),
        boundary=init_boundary(dtype),
        failure=init_failure(dtype),
    )


def update_adaptation(
    state: AdaptationState, ensemble: Ensemble
) -> tuple[AdaptationState, Ensemble]:
    """Adapt the kernel to the chains' states and to the outcome of their last trajectories."""
    chains, kernel, info, progress = ensemble.chains, ensemble.kernel, ensemble.info, state.progress
    median_potential = estimate_median(chains.potential)
    outlier_threshold = compute_outlier_threshold(median_potential, chains.position.shape[1])
    is_inlier = chains.potential <= outlier_threshold

    boundary = update_boundary(
        state.boundary, kernel.duration, left_support=info.left_support, is_inlier=is_inlier
    )
    step_size_state, step_size, scales = update_step_size(
        state.step_size,
        progress,
        kernel.step_size,
        chains.step_size_scale,
        info,
        is_inlier=is_inlier,
        non_gaussianity=state.metric.non_gaussianity,
        max_step_size=boundary.max_trajectory_length,
    )
    metric_state, metric = update_metric(
        state.metric,
        progress,
        ensemble.metric,
        chains,
        outlier_threshold=outlier_threshold,
        boundary_hit_rate=boundary.hit_rate,
        gradient_cost=ensemble.gradient_cost,
    )
    length_state, length = update_trajectory_length(
        state.trajectory_length,
        progress,
        metric,
        chains,
        is_inlier=is_inlier,
        principal_direction=metric_state.principal_direction,
        non_gaussianity=metric_state.non_gaussianity,
        step_size=step_size,
        max_length=boundary.max_trajectory_length,
    )
    failure = update_failure(state.failure, progress, chains.position, median_potential)
    next_progress = update_phase(
        progress,
        chains,
        is_inlier=is_inlier,
        median_potential=median_potential,
        boundary_hit_rate=boundary.hit_rate,
    )

    ends_search = progress.is_searching & ~next_progress.is_searching
    fit_delay = next_progress.remaining_iterations // CONFIG.metric.first_refinement_fit_divisor
    next_fit = jnp.where(
        ends_search, progress.iteration + fit_delay, metric_state.next_fit_iteration
    )
    metric_state = replace(metric_state, next_fit_iteration=next_fit)
    ends_interval = next_progress.iteration % CONFIG.phase.restart_interval == 0
    chains = restart_outliers(
        replace(chains, step_size_scale=scales),
        is_inlier,
        ends_search | (progress.is_searching & ends_interval),
        ensemble.devices,
    )
    kernel = kernel.replace(
        step_size=step_size, metric=metric, duration=length, is_searching=progress.is_searching
    )
    state = AdaptationState(
        next_progress, step_size_state, metric_state, length_state, boundary, failure
    )
    return state, ensemble.replace_chains(chains).replace(kernel=kernel)


def finalize_adaptation(
    state: AdaptationState, ensemble: Ensemble
) -> tuple[AdaptationState, Ensemble]:
    """End warm-up in any phase, and make the kernel exact."""
    remaining = jnp.zeros_like(state.progress.remaining_iterations)
    state = replace(state, progress=replace(state.progress, remaining_iterations=remaining))
    chains = ensemble.chains
    chains = replace(chains, step_size_scale=jnp.ones_like(chains.step_size_scale))
    kernel = ensemble.kernel.replace(is_searching=jnp.zeros((), bool))
    return state, ensemble.replace_chains(chains).replace(kernel=kernel)


def restart_adaptation(
    state: AdaptationState, should_adapt: Array, is_unstable: Array
) -> AdaptationState:
    """Return the state for the round after one that failed its convergence checks.

    Args:
        state: The state after that round.
        should_adapt: Whether to run another refinement phase.
        is_unstable: Whether to lower the target rejection rate, and with it the step size.
    """
    config, iteration = CONFIG.restart, state.progress.iteration
    iteration_count = jnp.where(should_adapt, jnp.maximum(iteration, config.min_iterations), 0)
    factor = jnp.where(is_unstable, config.unstable_rejection_factor, 1)
    rate = jnp.maximum(state.step_size.target_rejection_rate * factor, config.min_rejection_rate)
    return replace(
        state,
        progress=start_refinement(state.progress, iteration_count),
        step_size=replace(state.step_size, target_rejection_rate=rate),
        metric=replace(state.metric, next_fit_iteration=iteration + config.first_fit_delay),
    )
