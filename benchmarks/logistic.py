"""Logistic regression one row at a time, and a reference for its posterior from all rows."""

import jax
import numpy as np
from jax import Array
from scipy import special


def log_likelihood(weights: Array, row: tuple[Array, Array]) -> Array:
    logit = row[0] @ weights
    return row[1] * logit - jax.nn.softplus(logit)


def log_prior(weights: Array) -> Array:
    return -weights @ weights / 2


def laplace(data: tuple[Array, Array]) -> tuple[np.ndarray, np.ndarray]:
    """The mode and inverse Hessian from all rows, in float64. Their error is of order 1/sqrt(N)."""
    features, labels = (np.asarray(x, float) for x in data)
    mode = np.zeros(features.shape[1])
    for _ in range(8):
        chance = special.expit(features @ mode)
        hessian = np.eye(len(mode)) + (features.T * (chance * (1 - chance))) @ features
        mode -= np.linalg.solve(hessian, mode + (chance - labels) @ features)
    return mode, np.linalg.inv(hessian)
