"""Chains whose potential is far above the median, and their restart from other chains."""

import jax
import jax.numpy as jnp
from jax import Array

from langevin_jax.core.pytree import PyTree
from langevin_jax.engine.sharding import Devices
from langevin_jax.inference.sampling.adaptation.chain_statistics import subsample_chains
from langevin_jax.inference.sampling.adaptation.config import CONFIG


def compute_outlier_threshold(median_potential: Array, dimension: int) -> Array:
    """Return the potential above which a chain is stuck, or in a mode of negligible mass."""
    config = CONFIG.phase
    return (
        median_potential + config.outlier_offset + config.outlier_offset_per_dimension * dimension
    )


def restart_outliers(
    chains: PyTree, is_inlier: Array, should_restart: Array, devices: Devices
) -> PyTree:
    """If `should_restart`, replace the state of each outlier in `chains` with an inlier's.

    The sources come from the subsample that gave the median, so at least half of it are inliers.
    """
    subsample, is_source = devices.constrain_sharding(
        jax.tree.map(subsample_chains, (chains, is_inlier)), None
    )
    inlier_indices = jnp.flatnonzero(is_source, size=len(is_source))
    source_indices = devices.constrain_sharding(
        inlier_indices[jnp.arange(len(is_inlier)) % jnp.maximum(is_source.sum(), 1)]
    )
    is_replaced = ~is_inlier & should_restart

    def replace_rows(rows: Array, source_rows: Array) -> Array:
        mask = is_replaced.reshape(-1, *(1,) * (rows.ndim - 1))
        return jnp.where(mask, source_rows[source_indices], rows)

    return jax.tree.map(replace_rows, chains, subsample)
