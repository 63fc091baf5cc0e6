"""Stein's identities and the kernel Stein discrepancy: checks that need only the gradient.

Both rest on integration by parts, so they hold only where the density vanishes at its boundary.
Neither can see wrong weights between wells that are far apart.
"""

import functools
import math
from statistics import NormalDist
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from langevin_jax.core.errors import validate_positive
from langevin_jax.core.pytree import pytree_dataclass
from langevin_jax.core.target import Target, validate_target
from langevin_jax.diagnostics.scores import Scores, scores_of
from langevin_jax.numerics.matrices import full_precision

FALSE_ALARMS = 2e-3
"""The share of right runs that a check is meant to fail."""
TILE = 256


@pytree_dataclass
class SteinIdentities:
    """Averages with standard errors, in flat, unconstrained coordinates.

    Attributes:
        gradient: E grad U, which is 0 under the target.
        product: E (x - mean) grad U^T, which is T Id; or its diagonal.
        score: The largest departure of any entry, in standard errors.
        passed: Whether chance explains that score. False if anything is not finite.
    """

    gradient: Array
    gradient_error: Array
    product: Array
    product_error: Array
    score: Array
    passed: Array


@pytree_dataclass
class SteinDiscrepancy:
    """The kernel Stein discrepancy, which is 0 under the target.

    Attributes:
        squared: An unbiased estimate of its square, so it may be negative.
        error: The standard error of that.
        passed: Whether chance explains its distance from 0. False if anything is not finite.
        length_scale: As used.
    """

    squared: Array
    error: Array
    passed: Array
    length_scale: Array


def stein_identities(
    target: Target, draws: Any, *, temperature: Any = 1.0, diagonal: bool = False
) -> SteinIdentities:
    """Test E grad U = 0 and E (x - mean) grad U^T = T Id on draws from any sampler.

    For a drift f, which stands for -grad U, the product is symmetrised: that much holds in the
    stationary law of any diffusion. Errors come from the spread between chains.

    Args:
        target: What the draws should come from.
        draws: Shaped (chain, draw, ...); or a posterior; or a run, for its last positions.
        temperature: T.
        diagonal: Keep only the product's diagonal, for large dimensions.

    >>> import numpy as np, langevin_jax as lj
    >>> target = lj.Potential(lambda x: x**2 / 2)
    >>> draws = np.random.default_rng(0).normal(size=(64, 99))
    >>> [bool(stein_identities(target, scale * draws).passed) for scale in (1, 1.1)]
    [True, False]
    """
    scores = scores_of(validate_target(target), draws, temperature)
    return _identities(scores, temperature, diagonal, not target.has_density)


@functools.partial(jax.jit, static_argnames=("diagonal", "symmetric"))
@full_precision
def _identities(
    scores: Scores, temperature: Any, diagonal: bool, symmetric: bool
) -> SteinIdentities:
    from scipy import special

    groups, _, size = scores.points.shape
    dtype = scores.points.dtype
    expected = jnp.ones(size, dtype) if diagonal else jnp.eye(size, dtype=dtype)
    mean = jnp.tensordot(scores.weights, scores.gradients)

    def add_group(sums: Array, group: Scores) -> tuple[Array, None]:
        share, weighted = group.weights.sum(), group.weights[:, None] * (group.gradients - mean)
        product = jnp.sum(group.points * weighted, 0) if diagonal else group.points.T @ weighted
        product = (product + product.T) / 2 if symmetric else product
        gap = jnp.vstack([group.weights @ group.gradients, product - share * expected])
        return sums + jnp.stack([gap, gap**2, share * gap]), None

    zeros = jnp.zeros((3, 2 if diagonal else 1 + size, size), dtype)
    (gap, square, shared), _ = lax.scan(add_group, zeros, scores)
    square += gap**2 * jnp.sum(scores.weights.sum(1) ** 2) - 2 * gap * shared
    error = jnp.sqrt(jnp.maximum(square, 0) * groups / (groups - 1))
    score = jnp.max(jnp.abs(gap) / error)
    # Averages of skewed terms have heavier tails than Student's.
    limit = 1.2 * float(special.stdtrit(groups - 1, 1 - FALSE_ALARMS / (2 * gap.size)))
    gap, error = (jnp.asarray(temperature, dtype) * x for x in (gap, error))
    product = jnp.asarray(temperature, dtype) * expected + gap[1:].reshape(expected.shape)
    errors = error[1:].reshape(expected.shape)
    return SteinIdentities(gap[0], error[0], product, errors, score, score <= limit)


def stein_discrepancy(
    target: Target, draws: Any, *, temperature: Any = 1.0, length_scale: Any = None
) -> SteinDiscrepancy:
    """The kernel Stein discrepancy of draws from the target, with an inverse multiquadric kernel.

    The kernel is (1 + |x - y|^2 / length_scale^2)^(-1/2), after Gorham and Mackey 2017. Only pairs
    from different chains count, so autocorrelation adds no bias. Time grows as the square of the
    number of draws, but memory only with the draws themselves.

    Args:
        target: What the draws should come from. It needs a density.
        draws: As for `stein_identities`.
        temperature: T.
        length_scale: By default the draws' root-mean-square distance from their mean. Fix it to
            compare two sets of draws.

    >>> import numpy as np, langevin_jax as lj
    >>> target = lj.Potential(lambda x: x**2 / 2)
    >>> draws = np.random.default_rng(0).normal(size=(64, 32))
    >>> [bool(stein_discrepancy(target, draws + shift).passed) for shift in (0, 0.2)]
    [True, False]
    """
    if not validate_target(target).has_density:
        raise ValueError(
            f"The discrepancy needs the gradient of a log density, which a {type(target).__name__} "
            "may not give. For a drift, use stein_identities."
        )
    if length_scale is not None:
        validate_positive("length_scale", length_scale)
    return _discrepancy(scores_of(target, draws, temperature), length_scale)


@jax.jit
@full_precision
def _discrepancy(scores: Scores, length_scale: Any) -> SteinDiscrepancy:
    groups, members = scores.weights.shape
    if length_scale is None:
        length_scale = jnp.sqrt(jnp.tensordot(scores.weights, scores.points**2).sum())
    scale = jnp.asarray(length_scale, scores.points.dtype)
    parts = math.ceil(members / TILE)

    def cut(x: Array) -> Array:
        padded = jnp.pad(x, [(0, 0), (0, -members % parts)] + [(0, 0)] * (x.ndim - 2))
        return padded.reshape(groups * parts, -1, *x.shape[2:])

    weights = scores.weights / scores.weights.sum(1, keepdims=True)
    tiles = jax.tree.map(cut, Scores(scores.points / scale, scores.gradients * scale, weights))
    sums = lax.map(lambda one: lax.map(functools.partial(_tile_sum, one), tiles), tiles)
    means = sums.reshape(groups, parts, groups, parts).sum((1, 3)) / scale**2

    # The variance of a U-statistic over groups, from its terms of first and of second order.
    apart = ~jnp.eye(groups, dtype=bool)
    squared, second = jnp.mean(means, where=apart), jnp.var(means, where=apart)
    first = jnp.maximum(jnp.mean(means, 1, where=apart).var(ddof=1) - second / (groups - 1), 0)
    chance = 2 * second / (groups * (groups - 1))
    error = jnp.sqrt(4 * (groups - 2) / (groups * (groups - 1)) * first + chance)
    # Under the target it is a sum of centred chi-squares, whose tail is at worst that of one.
    limit = (NormalDist().inv_cdf(FALSE_ALARMS / 2) ** 2 - 1) / math.sqrt(2)
    return SteinDiscrepancy(squared, error, squared <= limit * jnp.sqrt(chance), scale)


def _tile_sum(left: Scores, right: Scores) -> Array:
    """The weighted sum of the Stein kernel over all pairs, for a length scale of 1."""
    (x, f), (y, g) = (left.points, left.gradients), (right.points, right.gradients)
    square = jnp.maximum(jnp.sum(x * x, 1)[:, None] + jnp.sum(y * y, 1) - 2 * x @ y.T, 0)
    cross = jnp.sum(x * f, 1)[:, None] + jnp.sum(y * g, 1) - x @ g.T - f @ y.T
    base = lax.rsqrt(1 + square)
    kernel = base * (f @ g.T + base**2 * (x.shape[1] - cross - 3 * square * base**2))
    return left.weights @ kernel @ right.weights
