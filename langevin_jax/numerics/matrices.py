"""Functions of symmetric matrices, with derivatives that survive repeated eigenvalues."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

P = ParamSpec("P")
R = TypeVar("R")


def full_precision[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Keep accelerators from rounding the function's matrix products to 10 or 7 bits."""

    @functools.wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> R:
        with jax.default_matmul_precision("highest"):
            return function(*args, **kwargs)

    return wrapped


def symmetrize(matrix: Array) -> Array:
    return (matrix + matrix.mT) / 2


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
@full_precision
def matrix_function(function: Callable[[Array], Array], matrix: Array) -> Array:
    """Apply an elementwise `function` to the eigenvalues of a symmetric matrix.

    `function` must not close over traced values. Leading axes are batch axes.

    >>> matrix_function(jnp.sqrt, jnp.diag(jnp.array([4.0, 9.0]))).diagonal().tolist()
    [2.0, 3.0]
    """
    values, vectors = jnp.linalg.eigh(matrix)
    return (vectors * function(values)[..., None, :]) @ vectors.mT


@matrix_function.defjvp
@full_precision
def _divided_differences(
    function: Callable[[Array], Array], primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    # The derivative of `eigh` divides by gaps between eigenvalues, so it is NaN at the identity.
    values, vectors = jnp.linalg.eigh(primals[0])
    mapped, slopes = jax.jvp(function, (values,), (jnp.ones_like(values),))
    row, column = values[..., :, None], values[..., None, :]
    close = jnp.abs(row - column) <= jnp.finfo(values.dtype).eps ** (1 / 3) * jnp.abs(row + column)
    differences = jnp.where(
        close,
        (slopes[..., :, None] + slopes[..., None, :]) / 2,
        (mapped[..., :, None] - mapped[..., None, :]) / jnp.where(close, 1, row - column),
    )
    rotated = vectors.mT @ symmetrize(tangents[0]) @ vectors
    return (
        (vectors * mapped[..., None, :]) @ vectors.mT,
        vectors @ (differences * rotated) @ vectors.mT,
    )


def matrix_sqrt(matrix: Array) -> Array:
    """The symmetric root of a positive semidefinite matrix."""
    return matrix_function(lambda values: jnp.sqrt(jnp.maximum(values, 0)), matrix)


def matrix_inverse_sqrt(matrix: Array) -> Array:
    """The symmetric root of the inverse of a positive definite matrix."""
    return matrix_function(jax.lax.rsqrt, matrix)
