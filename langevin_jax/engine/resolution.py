"""Whether a run's steps are large enough to be represented in its float type."""

import jax
import jax.numpy as jnp
from jax import Array

from langevin_jax.core.integrator import Integrator, State
from langevin_jax.core.rounding import is_unresolved

MIN_MOVE_SPACINGS = 2
"""In floating-point spacings of a coordinate. Rounding adds at most 2% to the noise variance."""


def is_noise_below_spacing(settings: Integrator, chains: State) -> Array:
    """Whether, in a coordinate far from 0, every step's noise is below the floating-point spacing.

    `settings` has a leading axis over steps. It is false for a run with no noise.
    """
    variance = jax.vmap(lambda integrator: integrator.move_variance())(settings).max()
    move = jnp.sqrt(variance) * jax.tree.map(lambda x: x[0], settings.metric).spread()
    low, high = chains.position.min(0), chains.position.max(0)
    # Diverging chains are large too, but far apart.
    is_offset = high - low < 0.01 * jnp.abs(low)
    return (variance > 0) & jnp.any(is_offset & is_unresolved(move, low, MIN_MOVE_SPACINGS))
