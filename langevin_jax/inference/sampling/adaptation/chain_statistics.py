"""Statistics across chains whose communication cost does not grow with the number of chains."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from langevin_jax.inference.sampling.adaptation.config import CONFIG


def subsample_chains(values: Array) -> Array:
    """Return at most `CONFIG.subsample_size` evenly spaced rows of `values`."""
    chain_count, size = len(values), CONFIG.subsample_size
    return values if chain_count <= size else values[np.arange(size) * chain_count // size]


def estimate_median(values: Array) -> Array:
    """Return the lower median of a subsample of `values`.

    It counts ranks, because a sort is slow to compile and, on a CPU, slow to run.
    """
    subsample = subsample_chains(values)
    ranks = (subsample[None] <= subsample[:, None]).sum(1)
    return jnp.where(2 * ranks >= len(subsample), subsample, jnp.inf).min()


def compute_masked_mean(values: Array, mask: Array) -> Array:
    """Return the mean of the rows of `values` where `mask` is true, or 0 if there are none."""
    row_mask = mask.reshape(-1, *(1,) * (values.ndim - 1))
    return jnp.where(row_mask, values, 0).sum(0) / jnp.maximum(mask.sum(), 1)


def compute_bessel_correction(mask: Array, dtype: jnp.dtype) -> Array:
    """Return n / (n - 1) for the n chains where `mask` is true."""
    count = mask.sum().astype(dtype)
    return count / jnp.maximum(count - 1, 1)
