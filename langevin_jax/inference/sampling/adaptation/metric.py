"""Metric adaptation: when to fit the metric, and what the fit shows about the target."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from langevin_jax.core.branching import update_if
from langevin_jax.core.integrator import State
from langevin_jax.core.pytree import pytree_dataclass
from langevin_jax.engine.sharding import Devices
from langevin_jax.inference.sampling.adaptation.config import CONFIG
from langevin_jax.inference.sampling.adaptation.history import History, Samples
from langevin_jax.inference.sampling.adaptation.phase import Phase, PhaseState
from langevin_jax.inference.sampling.adaptation.preconditioner import FittedMetric, fit_metric


@pytree_dataclass
class MetricState:
    """The state of metric adaptation.

    Attributes:
        history: The chains at the latest iterations.
        next_fit_iteration: The iteration of the next fit.
        principal_direction: The whitened unit vector along which the positions vary most, (d,).
        non_gaussianity: The distance of the whitened target from a standard normal, from 0 to 1.
            Non-Gaussian targets mix faster with smaller steps and longer trajectories.
    """

    history: History
    next_fit_iteration: Array
    principal_direction: Array
    non_gaussianity: Array


def init_metric(positions: Array, devices: Devices) -> MetricState:
    """Return a state with an empty history, for `positions` of shape (chain, d)."""
    config, dimension, dtype = CONFIG.metric, positions.shape[1], positions.dtype
    dense_dimension = min(dimension, CONFIG.preconditioner.max_dense_dimension)
    sample_count = max(config.min_history_size, config.samples_per_dimension * dense_dimension)
    return MetricState(
        history=History.create(positions, sample_count, devices),
        next_fit_iteration=jnp.zeros((), np.int32),
        principal_direction=jnp.full(dimension, dimension**-0.5, dtype),
        non_gaussianity=jnp.zeros((), dtype),
    )


def update_metric(
    state: MetricState,
    progress: PhaseState,
    metric: FittedMetric,
    chains: State,
    *,
    outlier_threshold: ArrayLike,
    boundary_hit_rate: Array,
    gradient_cost: float,
) -> tuple[MetricState, FittedMetric]:
    """Append `chains` to the history, and fit the metric if a fit is scheduled.

    Args:
        state: The state before this iteration.
        progress: The phase and the iteration.
        metric: The current metric.
        chains: Positions, potentials and gradients, with a leading chain axis.
        outlier_threshold: The fit excludes samples with a larger potential.
        boundary_hit_rate: The recent fraction of trajectories that left the support.
        gradient_cost: Elementwise operations per coordinate in one gradient.

    Returns:
        The new state and metric.
    """
    config, iteration = CONFIG.metric, progress.iteration
    is_searching = progress.phase == Phase.SEARCH

    def run_fit(carry: tuple[MetricState, FittedMetric]) -> tuple[MetricState, FittedMetric]:
        state, metric = carry
        window_start = iteration - iteration // config.search_window_divisor
        samples = state.history.get_samples(
            jnp.where(is_searching, window_start, progress.refinement_start),
            outlier_threshold,
            covers_target=~is_searching | (boundary_hit_rate > config.bounded_hit_rate),
        )
        next_fit_iteration = iteration + 1 + _compute_fit_interval(state.history, progress)
        # A diagonal metric retries the full fit only when the iteration passes a power of two.
        passes_power_of_two = (iteration ^ next_fit_iteration) > iteration
        metric = fit_metric(metric, samples, passes_power_of_two, gradient_cost)
        direction = run_power_iteration(metric, samples, state.principal_direction)
        non_gaussianity = update_if(
            ~is_searching,
            lambda _: measure_non_gaussianity(metric, samples),
            jnp.zeros_like(state.non_gaussianity),
        )
        return MetricState(state.history, next_fit_iteration, direction, non_gaussianity), metric

    state = dataclasses.replace(state, history=state.history.append(chains, iteration))
    should_fit = (iteration >= state.next_fit_iteration) & (
        progress.remaining_iterations > config.final_iteration_count
    )
    return update_if(should_fit, run_fit, (state, metric))


def run_power_iteration(metric: FittedMetric, samples: Samples, direction: Array) -> Array:
    """Move `direction` toward the leading eigenvector of the whitened position covariance."""
    rows, column_scales = samples.rows[0], samples.column_scales[0]

    def apply_covariance(_: Array, direction: Array) -> Array:
        projections = jnp.sum(rows * (column_scales * metric.color_gradient(direction)), 1)
        projections = projections / jnp.abs(projections).max()
        product = metric.whiten(column_scales * jnp.sum(rows * projections[:, None], 0))
        product = product / jnp.linalg.norm(product)
        return jnp.where(jnp.isfinite(product).all(), product, direction)

    return lax.fori_loop(0, CONFIG.metric.power_iteration_count, apply_covariance, direction)


def measure_non_gaussianity(metric: FittedMetric, samples: Samples) -> Array:
    """Compare whitened positions and gradients, which are equal for a standard normal."""
    positions = jax.vmap(metric.whiten)(samples.rows[0] * samples.column_scales[0])
    gradients = jax.vmap(metric.whiten_gradient)(samples.rows[1] * samples.column_scales[1])
    mismatch = ((positions - gradients) ** 2).sum(0) / (positions**2 + gradients**2).sum(0)
    return jnp.fmin(mismatch.max() / CONFIG.metric.max_score_mismatch, 1)


def _compute_fit_interval(history: History, progress: PhaseState) -> Array:
    """Return the number of iterations to skip before the next fit."""
    config, iteration = CONFIG.metric, progress.iteration
    capacity, chain_count, dimension = history.positions.shape
    # The cost of a fit grows with the dimension, and so does the number of new samples it needs.
    refill_iterations = min(config.samples_per_dimension * dimension // chain_count, capacity)
    search_interval = jnp.maximum(
        iteration // config.search_interval_divisor, jnp.minimum(iteration // 2, refill_iterations)
    )
    refinement_interval = jnp.minimum(progress.remaining_iterations // 2, capacity)
    return jnp.where(progress.phase == Phase.SEARCH, search_interval, refinement_interval)
