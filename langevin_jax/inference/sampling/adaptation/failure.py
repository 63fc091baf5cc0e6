"""Detection of the failures that end warm-up: an improper target, and precision loss."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from langevin_jax.core.errors import Status
from langevin_jax.core.pytree import pytree_dataclass
from langevin_jax.inference.sampling.adaptation.chain_statistics import estimate_median
from langevin_jax.inference.sampling.adaptation.config import CONFIG
from langevin_jax.inference.sampling.adaptation.phase import PhaseState
from langevin_jax.integrators.metropolis import MAX_ROUNDING


@pytree_dataclass
class FailureState:
    """Whether warm-up has failed.

    Attributes:
        initial_potential: The median potential at iteration 0.
        stalled_iteration_count: Consecutive iterations in which rounding error hid all progress.
        status: A `Status`: `OK`, `BAD_START`, `DIVERGED` or `ROUNDING`.
    """

    initial_potential: Array
    stalled_iteration_count: Array
    status: Array


def init_failure(dtype: DTypeLike) -> FailureState:
    """Return a state whose status is `OK`."""
    zero = jnp.zeros((), np.int32)
    return FailureState(jnp.ones((), dtype), zero, zero)


def update_failure(
    state: FailureState, progress: PhaseState, positions: Array, median_potential: Array
) -> FailureState:
    """Check the chains' `positions`, (chain, d), and their `median_potential` for a failure."""
    config = CONFIG.failure
    rounding_error = jnp.finfo(median_potential.dtype).eps * jnp.abs(median_potential)
    change = jnp.abs(median_potential - progress.smoothed_potential)
    is_stalled = (rounding_error > MAX_ROUNDING) & (
        change < config.stall_rounding_multiple * rounding_error + config.stall_offset
    )
    stalled_count = jnp.where(is_stalled, state.stalled_iteration_count + 1, 0)
    has_precision_loss = stalled_count > config.max_stalled_iterations

    initial = jnp.where(progress.iteration == 0, median_potential, state.initial_potential)
    magnitude, threshold = estimate_median(jnp.abs(positions).max(1)), config.divergence_threshold
    has_diverged = (progress.iteration > 0) & (
        (magnitude > threshold) | (median_potential < -threshold)
    )
    has_diverged |= has_precision_loss & (
        median_potential < -config.divergence_potential_ratio * jnp.abs(initial)
    )
    status = jnp.where(has_diverged, Status.DIVERGED, has_precision_loss * Status.ROUNDING)
    return FailureState(initial, stalled_count, status.astype(np.int32))
