"""The end of warm-up, and the thinning and trajectory length that the gradient budget allows."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from langevin_jax.core.branching import select
from langevin_jax.inference.sampling.sampler import Sampler

MIN_DRAW_COST = 700
"""Elementwise operations per coordinate that the diagnostics spend on one draw. If a trajectory
costs less, more trajectories per draw increase the ESS at little cost in time."""
MAX_COST_THINNING = 3
"""Upper bound on the thinning that `MIN_DRAW_COST` implies."""


def freeze_kernel_if_done(
    sampler: Sampler, warmup_gradient_limit: Array, max_steps: Array, num_draws: ArrayLike
) -> Sampler:
    """Prepare to draw, unless warm-up is running and within `warmup_gradient_limit`.

    Args:
        sampler: The current state.
        warmup_gradient_limit: The gradient count at which warm-up ends in any phase.
        max_steps: The gradient budget of the call, per chain.
        num_draws: The number of draws that the rest of the budget must cover.
    """
    is_warming_up = sampler.adaptation.is_running & (sampler.gradient_count < warmup_gradient_limit)
    frozen = _thin_inexpensive_trajectories(sampler.freeze_kernel())
    return select(is_warming_up, sampler, _limit_to_budget(frozen, max_steps, num_draws))


def _thin_inexpensive_trajectories(sampler: Sampler) -> Sampler:
    kernel, metric = sampler.ensemble.kernel, sampler.ensemble.metric
    leapfrog_cost = sampler.ensemble.gradient_cost + metric.is_corrected * metric.correction_cost
    trajectory_cost = leapfrog_cost * jnp.maximum(kernel.duration / kernel.step_size, 1)
    min_thinning = jnp.minimum(MIN_DRAW_COST / trajectory_cost, MAX_COST_THINNING).astype(np.int32)
    return sampler.replace(thinning=jnp.maximum(sampler.thinning, min_thinning))


def _limit_to_budget(sampler: Sampler, max_steps: Array, num_draws: ArrayLike) -> Sampler:
    """Reduce the thinning and the trajectory length until `num_draws` draws fit in `max_steps`."""
    kernel = sampler.ensemble.kernel
    draw_budget = jnp.maximum((max_steps - sampler.gradient_count) // num_draws, 1)
    # MALT's jitter lengthens a trajectory by a factor of at most 4/3.
    max_duration = 0.75 * draw_budget.astype(kernel.duration.dtype) * kernel.step_size
    duration = jnp.minimum(kernel.duration, max_duration)
    max_leapfrog_count = jnp.maximum(jnp.round(4 * duration / (3 * kernel.step_size)), 1)
    return sampler.replace(
        ensemble=sampler.ensemble.replace(kernel=kernel.replace(duration=duration)),
        thinning=jnp.clip(draw_budget // max_leapfrog_count.astype(np.int32), 1, sampler.thinning),
    )
