"""A limit on the trajectory length for targets whose support has a boundary."""

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from langevin_jax.core.pytree import pytree_dataclass
from langevin_jax.inference.sampling.adaptation.chain_statistics import compute_masked_mean
from langevin_jax.inference.sampling.adaptation.config import CONFIG


@pytree_dataclass
class BoundaryState:
    """How often trajectories leave the support, which a smaller step size does not prevent.

    Attributes:
        hit_rate: A moving average of the fraction of trajectories that leave the support.
        max_trajectory_length: The limit, which is infinite until that fraction is large.
    """

    hit_rate: Array
    max_trajectory_length: Array


def init_boundary(dtype: DTypeLike) -> BoundaryState:
    """Return a state with no limit on the trajectory length."""
    return BoundaryState(jnp.zeros((), dtype), jnp.full((), jnp.inf, dtype))


def update_boundary(
    state: BoundaryState, trajectory_length: Array, *, left_support: Array, is_inlier: Array
) -> BoundaryState:
    """Update the limit from the last trajectories.

    Args:
        state: The state before this iteration.
        trajectory_length: The length of the last trajectories.
        left_support: Whether each of them left the support, (chain,).
        is_inlier: The chains to use, (chain,).
    """
    config = CONFIG.boundary
    hit_rate = compute_masked_mean(left_support.astype(state.hit_rate.dtype), is_inlier)
    return BoundaryState(
        hit_rate=(1 - config.smoothing) * state.hit_rate + config.smoothing * hit_rate,
        max_trajectory_length=jnp.where(
            hit_rate > config.max_hit_rate,
            trajectory_length * (1 + config.max_hit_rate - hit_rate),
            state.max_trajectory_length * config.length_growth,
        ),
    )
