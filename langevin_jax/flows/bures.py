"""One step of three optimisers of KL over Gaussians, in the Bures-Wasserstein geometry.

A step takes the factor L of N(m, L L^T) and its `Averages`, and returns a shift u and a stretch M:
the next law has the mean m + L u and the factor L M. Working in the law's own coordinates keeps
float32 accurate on ill-conditioned targets. The stretch is NaN if the step is too long to keep the
covariance positive definite.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from langevin_jax.flows.cubature import Averages
from langevin_jax.numerics.matrices import matrix_function, matrix_sqrt, symmetrize

Step = Callable[[Array, Averages, Array], tuple[Array, Array]]


def entropy_step(covariance: Array, step_size: Array) -> Array:
    """The JKO step of the negative entropy: s -> (s + 2h + sqrt(s (s + 4h))) / 2 on eigenvalues."""

    def widen(s: Array) -> Array:
        s = jnp.maximum(s, 0)
        return (s + 2 + jnp.sqrt(s) * jnp.sqrt(s + 4)) / 2

    return step_size * matrix_function(widen, symmetrize(covariance) / step_size)


def _identity(like: Array) -> Array:
    return jnp.eye(len(like), dtype=like.dtype)


def gradient_descent(factor: Array, at: Averages, step_size: Array) -> tuple[Array, Array]:
    """m' = m - h g and S' = B S B, with B = Id - h (Hbar - S^-1)."""
    inverse = jnp.linalg.inv(factor)
    push = _identity(factor) - step_size * inverse.T @ (at.curvature - _identity(factor)) @ inverse
    positive = jnp.isfinite(jnp.linalg.cholesky(jax.lax.stop_gradient(push))).all()
    stretch = inverse @ push @ factor * jnp.where(positive, 1, jnp.nan)
    return -step_size * inverse @ (inverse.T @ at.slope), stretch


def forward_backward(factor: Array, at: Averages, step_size: Array) -> tuple[Array, Array]:
    """A gradient step on E U, with B = Id - h Hbar, and then the exact JKO step of the entropy."""
    inverse = jnp.linalg.inv(factor)
    moved = factor - step_size * inverse.T @ at.curvature
    covariance = entropy_step(moved @ moved.T, step_size)
    stretch = jnp.linalg.cholesky(inverse @ covariance @ inverse.T)
    return -step_size * inverse @ (inverse.T @ at.slope), stretch


def newton(
    factor: Array, at: Averages, step_size: Array, floor: float = 0.0
) -> tuple[Array, Array]:
    """S'^-1 = (1 - w) S^-1 + w Hbar and m' = m - w S' g, for the damping w.

    No variance grows by more than 1 / `floor`.
    """
    precision = (1 - step_size) * _identity(factor) + step_size * at.curvature
    stretch = matrix_function(lambda values: jax.lax.rsqrt(jnp.maximum(values, floor)), precision)
    return -step_size * stretch @ (stretch @ at.slope), stretch


def without_turning(step: Step) -> Step:
    """A step to the same law by a symmetric stretch, which costs an eigendecomposition."""

    def straight(factor: Array, at: Averages, step_size: Array) -> tuple[Array, Array]:
        shift, stretch = step(factor, at, step_size)
        return shift, matrix_sqrt(stretch @ stretch.T)

    return straight


STEPS: dict[str, Step] = {
    "newton": newton,
    "gradient_descent": gradient_descent,
    "forward_backward": forward_backward,
}


def require_method(method: str) -> str:
    if method not in STEPS:
        raise ValueError(f"method must be one of {', '.join(map(repr, STEPS))}, not {method!r}.")
    return method
