"""The linear algebra that fits a metric to positions and gradients.

The fit is the geometric mean of Cov(x) and Cov(grad U)^-1. It minimises the Fisher divergence of
the whitened target from a standard normal. For a Gaussian target it is exact under any distribution
of the chains, so it works before they are stationary.

Arrays with a leading axis of length 2 hold a quantity for the positions and for the gradients.
"""

import jax.numpy as jnp
from jax import Array, lax

from langevin_jax.inference.sampling.adaptation.config import CONFIG
from langevin_jax.inference.sampling.adaptation.history import Samples


def estimate_spectral_norm(matrix: Array) -> Array:
    """Estimate the largest singular value of `matrix` by power iteration."""
    frobenius_norm = jnp.linalg.norm(matrix)
    gram = (matrix / frobenius_norm).T @ (matrix / frobenius_norm)
    vector = lax.fori_loop(
        0,
        CONFIG.preconditioner.norm_iteration_count,
        lambda _, vector: gram @ (vector / jnp.linalg.norm(vector)),
        gram.diagonal(),
    )
    return frobenius_norm * jnp.sqrt(jnp.linalg.norm(vector))


def update_scale(samples: Samples, scale: Array) -> Array:
    """Return the diagonal fit, computed as a correction of the current `scale`."""
    return scale * fit_scale(rescale_pair(samples.stds, scale), samples.covers_target)


def fit_scale(stds: Array, covers_target: Array) -> Array:
    """Fit each coordinate separately, with an upper bound where the gradient hardly varies."""
    config = CONFIG.preconditioner
    max_scale = jnp.where(
        covers_target,
        config.max_scale_ratio * stds[0],
        jnp.maximum(config.max_search_scale_ratio * stds[0], 1),
    )
    return replace_nonpositive(jnp.minimum(jnp.sqrt(stds[0]) / jnp.sqrt(stds[1]), max_scale))


def replace_nonpositive(scales: Array) -> Array:
    """Replace entries that are zero, negative or NaN with 1."""
    return jnp.where(scales > 0, scales, 1)


def rescale_pair(pair: Array, scale: Array) -> Array:
    """Transform a position and a gradient quantity to the coordinates x / `scale`."""
    return jnp.stack([pair[0] / scale, pair[1] * scale])


def normalize_pair(pair: Array, scale: Array) -> Array:
    """Apply `rescale_pair`, and remove a common factor that could overflow. Fits ignore it."""
    pair = rescale_pair(pair, scale)
    return pair / pair.max()


def compute_gram_matrices(pair: list[Array]) -> Array:
    return jnp.stack([rows.T @ rows for rows in pair])


def factor_geometric_mean(covariances: Array, sample_count: Array) -> tuple[Array, Array]:
    """Return S and S^-1, where S S^T is the fit to `covariances`, (2, d, d).

    A ridge shrinks the fit toward the identity when `sample_count` is small.
    """
    config, dimension = CONFIG.preconditioner, covariances.shape[1]
    relative_ridge = config.min_ridge + config.ridge_scale * (dimension / sample_count) ** 2
    ridge = relative_ridge * jnp.trace(covariances, axis1=1, axis2=2).mean() / dimension
    position_factor, gradient_factor = jnp.linalg.cholesky(
        covariances + ridge * jnp.eye(dimension, dtype=ridge.dtype)
    )
    left, singular_values, right = jnp.linalg.svd(gradient_factor.T @ position_factor)
    # The final rotation leaves S S^T unchanged, and keeps the whitened axes near the previous ones.
    scaled_left = left / jnp.sqrt(singular_values)
    return position_factor @ right.T @ scaled_left.T, scaled_left @ left.T @ gradient_factor.T


def estimate_principal_components(samples: Samples, column_scales: Array, rank: int) -> Array:
    """Estimate `rank` principal components of `rows * column_scales` by subspace iteration.

    Returns:
        Unnormalised directions, (2, d, rank).
    """
    row_count = len(samples.rows[0])
    # A deterministic substitute for a random sketch.
    sketch = jnp.cos(jnp.arange(row_count * rank, dtype=column_scales.dtype) ** 1.5)
    sketch = sketch.reshape(-1, rank)

    def combine_rows(weights: list[Array]) -> Array:
        pairs = zip(samples.rows, weights, strict=True)
        return column_scales[..., None] * jnp.stack([(weight.T @ rows).T for rows, weight in pairs])

    def apply_covariance(_: Array, basis: Array) -> Array:
        return combine_rows(
            samples.project_rows(column_scales[..., None] * jnp.linalg.qr(basis)[0])
        )

    iteration_count = CONFIG.preconditioner.subspace_iteration_count
    return lax.fori_loop(0, iteration_count, apply_covariance, combine_rows([sketch, sketch]))
