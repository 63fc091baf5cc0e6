"""The accept rule that every adjusted scheme shares."""

import jax.numpy as jnp
from jax import Array

from langevin_jax.core.branching import select
from langevin_jax.core.fusion import apply_fusion_barrier
from langevin_jax.core.integrator import Info, State

# Noise of this size in the log ratio moves variances by about a percent.
MAX_ROUNDING = 0.05


def metropolis(
    current: State, proposal: State, correction: Array, temperature: Array, uniform: Array
) -> tuple[State, Info]:
    """Accept with probability min(1, exp(correction - change in potential / T)).

    `correction` is the log ratio of the reverse proposal's density to the forward one's. It must
    be non-finite when the proposal's position or gradient is, which makes the step a rejection.
    """
    log_ratio = apply_fusion_barrier(
        correction - (proposal.potential - current.potential) / temperature
    )
    invalid = ~jnp.isfinite(log_ratio)
    probability = jnp.where(invalid, 0, jnp.exp(jnp.minimum(log_ratio, 0)))
    accepted = uniform <= probability
    # A chain that is still falling toward the mass has a large potential but a clear decision.
    rounding = jnp.finfo(log_ratio.dtype).eps * jnp.abs(current.potential) / temperature
    unresolved = (rounding > MAX_ROUNDING) & (jnp.abs(log_ratio) < 100 * rounding)
    state = select(accepted, proposal, current)
    return state, Info(accepted, probability, invalid, unresolved)


def nan_unless_finite(position: Array) -> Array:
    """Zeros to add to the terms of a correction, so that its one sum also checks the position."""
    return position - position
