"""Norms and square roots that neither overflow nor have an infinite slope at zero."""

import jax.numpy as jnp
from jax import Array, lax


def norm(vector: Array) -> Array:
    """The Euclidean norm, finite wherever the entries are, with a derivative of zero at zero.

    >>> f"{norm(jnp.array([3e30, 4e30])):.1e}"
    '5.0e+30'
    """
    largest = lax.stop_gradient(jnp.max(jnp.abs(vector)))
    is_zero = largest == 0
    squares = jnp.sum((vector / jnp.where(is_zero, 1, largest)) ** 2)
    return largest * jnp.sqrt(jnp.where(is_zero, 1, squares))


def safe_sqrt(values: Array) -> Array:
    """The elementwise root, taken as zero, with a zero derivative, at and below zero."""
    return jnp.where(values <= 0, 0, jnp.sqrt(jnp.where(values <= 0, 1, values)))
