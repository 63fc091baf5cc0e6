"""The score of a law, estimated from its draws."""

import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular

from langevin_jax.core.errors import validate_count, validate_positive
from langevin_jax.numerics.matrices import full_precision


@full_precision
def estimate_score(
    points: Array, *, num_centres: int = 64, bandwidth: float = 0.7, ridge: float = 1e-3
) -> Array:
    """grad log p at n draws of p, of shape (n, d), by score matching.

    The fit is an affine function, unpenalised, plus Gaussian bumps on `num_centres` of the points.
    So, unlike a kernel density estimate, it moves the cloud's mean and covariance as the true
    score would. `bandwidth` is the bumps' width over sqrt(d), after whitening.
    """
    points = jnp.asarray(points)
    if points.ndim != 2 or points.shape[0] <= points.shape[1]:
        raise ValueError(
            "A score needs points of shape (n, d), with more of them than dimensions, not "
            f"{points.shape}."
        )
    validate_count("num_centres", num_centres)
    validate_positive("bandwidth", bandwidth)
    validate_positive("ridge", ridge, allow_zero=True)
    count, dimension = points.shape
    centred = points - jnp.mean(points, axis=0)
    factor = jnp.linalg.cholesky(centred.T @ centred / count)
    z = solve_triangular(factor, centred.T, lower=True).T
    centres, squared_width = z[:: -(-count // num_centres)], bandwidth**2 * dimension
    distances = jnp.sum(z**2, 1)[:, None] - 2 * z @ centres.T + jnp.sum(centres**2, 1)
    bumps = jnp.exp(-distances / (2 * squared_width))
    level, tilt = jnp.mean(bumps, axis=0), bumps.T @ z / count
    features = bumps - level - z @ tilt.T  # what an affine function leaves
    mean_slopes = (level[:, None] * centres - tilt) / squared_width - tilt
    gram = features.T @ features / count
    penalty = ridge * jnp.trace(gram) + jnp.finfo(z.dtype).eps
    weights = jnp.linalg.solve(gram + penalty * jnp.eye(len(gram), dtype=z.dtype), -mean_slopes)
    return solve_triangular(factor.T, (features @ weights - z).T, lower=False).T
