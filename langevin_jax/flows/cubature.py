"""Expectations under a Gaussian, from gradients at a fixed set of points."""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from langevin_jax.core.errors import validate_count
from langevin_jax.numerics.matrices import symmetrize

MOST_DIMENSIONS = 2048


class Rule(NamedTuple):
    """Points of shape (n, d) and weights that are exact for N(0, Id) to degree 3 at least."""

    points: Array
    weights: Array


def cubature_rule(dimension: int, num_points: int | None, dtype: DTypeLike) -> Rule:
    """Gauss-Hermite up to 3 dimensions; above, mirrored normal draws with an exact covariance."""
    if dimension > MOST_DIMENSIONS:
        raise ValueError(
            f"A full covariance costs d^3 a step, so d may be at most {MOST_DIMENSIONS:,}, not "
            f"{dimension:,}. Use lj.sample."
        )
    if num_points is None:
        num_points = {1: 32, 2: 256, 3: 512}.get(dimension, max(256, 4 * dimension))
    least = 2**dimension if dimension <= 3 else 2 * dimension
    return _rule(dimension, validate_count("num_points", num_points, least, 2**20), np.dtype(dtype))


@functools.lru_cache(maxsize=8)
def _rule(dimension: int, num_points: int, dtype: np.dtype) -> Rule:
    if dimension <= 3:
        per_axis = min(int(num_points ** (1 / dimension) + 1e-6), 100)
        nodes, weights = np.polynomial.hermite_e.hermegauss(per_axis)
        points = np.array(list(itertools.product(nodes, repeat=dimension)))
        weights = np.prod(list(itertools.product(weights, repeat=dimension)), axis=1)
    else:
        half = np.random.default_rng(0).normal(size=(num_points // 2, dimension))
        left, _, right = np.linalg.svd(half, full_matrices=False)
        half = np.sqrt(len(half)) * left @ right
        points, weights = np.concatenate([half, -half]), np.ones(2 * len(half))
    return Rule(points.astype(dtype), (weights / weights.sum()).astype(dtype))  # type: ignore[arg-type]


class Averages(NamedTuple):
    """Under N(m, L L^T), in the coordinates that make it standard.

    Attributes:
        slope: L^T E grad U, which is zero at rest.
        curvature: L^T E[Hess U] L, which is the identity at rest.
    """

    slope: Array
    curvature: Array


def nodes(rule: Rule, mean: Array, factor: Array) -> Array:
    return mean + rule.points @ factor.T


def averages(rule: Rule, factor: Array, gradients: Array) -> Averages:
    """From grad U at the `nodes`. By Stein's identity the curvature needs no second derivative."""
    weighted = rule.weights[:, None] * (gradients @ factor)
    return Averages(jnp.sum(weighted, axis=0), symmetrize(weighted.T @ rule.points))


def averager(rule: Rule, gradient: Callable[[Array], Array]) -> Callable[[Array, Array], Averages]:
    """From a mean and a factor to the averages, for a `gradient` of many points at once."""
    return lambda mean, factor: averages(rule, factor, gradient(nodes(rule, mean, factor)))
