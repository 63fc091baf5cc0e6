"""Statistics of a round's draws that ranks cannot give. Each chain is one observation."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from langevin_jax.core.pytree import PyTree, pytree_dataclass
from langevin_jax.core.rounding import is_unresolved
from langevin_jax.inference.sampling.draw_buffer import GradientSums

MIN_STD_SPACINGS = 8
"""The number of floating-point spacings that a coordinate's standard deviation must span."""


@pytree_dataclass
class Stationarity:
    """Test statistics, each with one entry per unconstrained coordinate.

    Attributes:
        stein_statistic: The larger |t| of the tests of E[grad U] = 0 and E[(x - mean) grad U] = 1.
        drift_statistic: The larger |t| of the changes in the mean and in the mean square from the
            first half of the draws to the second.
        square_ess: The ESS of the squared coordinate, from the variance of the chain means. Rank
            statistics miss one chain's long excursion in a tail, which biases the variance.
        between_chain_variance: The variance of the chain means of the standardised coordinate,
            plus that of its standardised square.
        has_precision_loss: Whether the standard deviation is near the floating-point spacing.
    """

    stein_statistic: Array
    drift_statistic: Array
    square_ess: Array
    between_chain_variance: Array
    has_precision_loss: Array


def measure_stationarity(positions: Array, sums: GradientSums, is_cpu: bool = True) -> Stationarity:
    """Compute the statistics of `positions`, (draw, chain, d), and of their gradient `sums`."""
    draw_count, chain_count = positions.shape[:2]
    half_count, origin = draw_count // 2, positions[0, 0]

    def compute_chain_means(terms_fn: Callable[[Array, Array], PyTree]) -> PyTree:
        """Average `terms_fn(x - origin, sign)`, where `sign` is -1 and 1 in the two halves.

        On a CPU it loops over the draws, because XLA would store every term of a reduction.
        """

        def compute_terms(index: Any) -> PyTree:
            sign = jnp.where(index < half_count, -1, index >= draw_count - half_count)
            return terms_fn(positions[index] - origin, sign.astype(origin.dtype))

        def add_terms(index: Array, totals: PyTree) -> PyTree:
            return jax.tree.map(jnp.add, totals, compute_terms(index))

        if not is_cpu:
            terms = jax.vmap(compute_terms)(jnp.arange(draw_count))
            return jax.tree.map(lambda x: x.mean(0), terms)
        # Under `vmap`, a scan would copy the draws to move their axis to the front.
        totals = lax.fori_loop(1, draw_count, add_terms, compute_terms(0))
        return jax.tree.map(lambda total: total / draw_count, totals)

    mean = compute_chain_means(lambda x, _: x).mean(0)
    std = jnp.sqrt(compute_chain_means(lambda x, _: (x - mean) ** 2).mean(0))

    def compute_moment_terms(x: Array, sign: Array) -> tuple[Array, ...]:
        z_score = (x - mean) * (1 / std)
        centred_square = z_score**2 - 1
        return z_score, centred_square, centred_square**2, sign * z_score, sign * centred_square

    z_means, square_means, square_variances, *drifts = compute_chain_means(compute_moment_terms)
    gradient_means = sums.gradient_sum / sums.count
    virials = sums.virial_sum / sums.count + (sums.origin - origin - mean) * gradient_means
    residuals = jnp.stack([gradient_means * std, virials - 1, *drifts])
    t_statistics = jnp.abs(residuals.mean(1)) * (chain_count - 1) ** 0.5 / residuals.std(1)
    square_between_variance = square_means.var(0) / square_variances.mean(0)
    return Stationarity(
        stein_statistic=t_statistics[:2].max(0),
        drift_statistic=t_statistics[2:].max(0),
        square_ess=(chain_count - 1) / square_between_variance,
        between_chain_variance=square_between_variance + z_means.var(0),
        has_precision_loss=is_unresolved(std, origin, MIN_STD_SPACINGS),
    )
