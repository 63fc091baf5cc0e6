"""Examples with a linear drift, and so a Gaussian law."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from langevin_jax.core.constants import Constants, compute_linear_dissipativity
from langevin_jax.core.errors import validate_count
from langevin_jax.targets.examples.example import Example, as_parameter
from langevin_jax.targets.functions import Drift, Potential


def _diagonal_potential(x: Array, data: tuple[Array, Array]) -> Array:
    mean, precision = data
    return jnp.sum(precision * (x - mean) ** 2) / 2


def _dense_potential(x: Array, data: tuple[Array, Array]) -> Array:
    mean, precision = data
    return jnp.sum((x - mean) * (precision @ (x - mean))) / 2


def _linear_drift(x: Array, data: tuple[Array, Array]) -> Array:
    mean, matrix = data
    return matrix @ (mean - x)


def gaussian(
    dimension: int | None = None, *, mean: Any = 0.0, variance: Any = None, covariance: Any = None
) -> Example:
    """N(mean, covariance), by default the standard normal.

    Args:
        dimension: Needed only if no other argument shows it.
        mean: A number or a vector.
        variance: A number or a vector, for independent coordinates.
        covariance: A positive definite matrix, in place of `variance`.

    >>> gaussian(variance=[0.25, 4.0]).constants.smoothness
    4.0
    """
    mean = as_parameter("mean", mean, (0, 1))
    if covariance is None:
        variance = as_parameter("variance", 1.0 if variance is None else variance, (0, 1))
        mean, variance = _vectors(dimension, mean, variance)
        spectrum = variance
    elif variance is not None:
        raise TypeError("Give variance or covariance, not both.")
    else:
        covariance = _square("covariance", covariance)
        if np.abs(covariance - covariance.T).max() > 1e-6 * np.abs(covariance).max():
            raise ValueError("covariance must be symmetric.")
        covariance = (covariance + covariance.T) / 2
        mean, variance = _vectors(dimension, mean, np.diag(covariance))
        spectrum = np.linalg.eigvalsh(covariance)
    if spectrum.min() <= 0:
        raise ValueError(f"The variance must be positive in every direction, not {spectrum.min()}.")

    if covariance is None:
        function, precision, pull = _diagonal_potential, 1 / variance, mean / variance
    else:
        function, precision = _dense_potential, np.linalg.inv(covariance)
        pull = precision @ mean
    constants = Constants(
        mean.size,
        smoothness=float(1 / spectrum.min()),
        hessian_lipschitz=0.0,
        drift_at_origin=float(np.linalg.norm(pull)),
        strong_convexity=float(1 / spectrum.max()),
    )
    target = Potential(function, (jnp.asarray(mean), jnp.asarray(precision)))
    log_normaliser = float(np.log(2 * np.pi * spectrum).sum() / 2)
    return Example(
        target, jnp.asarray(mean), constants.completed(), mean, variance, covariance, log_normaliser
    )


def linear_drift(matrix: Any = ((1.0, 2.0), (-2.0, 2.0)), mean: Any = 0.0) -> Example:
    """The drift -matrix (x - mean), which is no gradient unless the matrix is symmetric.

    The moments are those of the stationary law, which exists if every eigenvalue of the matrix
    has a positive real part.

    >>> (18 * linear_drift().covariance).round().tolist()
    [[14.0, 2.0], [2.0, 11.0]]
    """
    from scipy.linalg import solve_continuous_lyapunov

    matrix = _square("matrix", matrix)
    mean, _ = _vectors(None, as_parameter("mean", mean, (0, 1)), matrix[0])
    smoothness, pull = float(np.linalg.norm(matrix, 2)), float(np.linalg.norm(matrix @ mean))
    known: dict[str, Any] = {}
    moments = {}
    if (contraction := float(np.linalg.eigvalsh(matrix + matrix.T)[0] / 2)) > 0:
        known |= compute_linear_dissipativity(contraction, pull)
    if np.linalg.eigvals(matrix).real.min() > 1e-12 * smoothness:
        covariance = solve_continuous_lyapunov(matrix, 2 * np.eye(mean.size))
        known["log_sobolev"] = float(1 / np.linalg.eigvalsh(covariance)[-1])
        moments = {"mean": mean, "variance": np.diag(covariance), "covariance": covariance}
    constants = Constants(
        mean.size,
        smoothness=smoothness,
        hessian_lipschitz=0.0,
        drift_at_origin=pull,
        is_gradient=np.array_equal(matrix, matrix.T),
        **known,
    )
    target = Drift(_linear_drift, (jnp.asarray(mean), jnp.asarray(matrix)))
    return Example(target, jnp.asarray(mean), constants.completed(), **moments)


def _square(name: str, value: Any) -> np.ndarray:
    matrix = as_parameter(name, value, (2,))
    if matrix.shape[0] != matrix.shape[1]:
        raise ValueError(f"{name} must be square, but has shape {matrix.shape}.")
    return matrix


def _vectors(dimension: int | None, *values: np.ndarray) -> list[np.ndarray]:
    """Numbers and vectors, all as vectors of the one length that they or `dimension` show."""
    sizes = {value.size for value in values if value.ndim}
    if dimension is not None:
        sizes.add(validate_count("dimension", dimension))
    if len(sizes) > 1:
        raise ValueError(f"The arguments disagree on the dimension: {sorted(sizes)}.")
    return [np.full(max(sizes, default=1), value) for value in values]
