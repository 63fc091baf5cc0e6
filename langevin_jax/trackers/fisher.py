"""The Fisher information I = E |grad log p|^2 of the chains' law, from below and from above.

Both sides need only the product w = J^T v of the drift's Jacobian with random signs v.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from langevin_jax.core.metric import DiagonalMetric, Metric
from langevin_jax.core.noise import Signs
from langevin_jax.core.pooling import Covariance, Mean, Pooled
from langevin_jax.core.pytree import PyTree, pytree_dataclass
from langevin_jax.core.tracker import ChainContext, RunContext, Tracker
from langevin_jax.numerics.fisher import next_weights
from langevin_jax.numerics.norms import safe_sqrt

GROUPS = 16
"""Chains are split into this many groups, for cross-fitting and for standard errors."""
RIDGE = 1e-3
"""For a Gaussian the features of the lower bound are collinear."""


@pytree_dataclass
class FisherRecords:
    """Each field is (record,). The bounds hold up to their Monte Carlo standard errors."""

    lower: Array
    upper: Array
    lower_error: Array
    upper_error: Array


@pytree_dataclass
class FisherInformation(Tracker):
    """A lower and an upper bound on the Fisher information of the chains' law at each record.

    `lower` fits a score, coordinate by coordinate, from the position and the drift, and scores the
    fit on chains that it was not fitted on. It is tight at stationarity and for axis-aligned
    Gaussians. With fewer than 32 chains it is the trivial bound, 0.

    `upper` follows a recursion on the means of each step. It exists for `ula` with no metric or a
    diagonal one, on a target with no noise of its own, and is infinite otherwise.

    Both need a continuous drift: autodiff does not see a jump, such as that of U = |x|. With
    constraints, the law is that of the unconstrained coordinates. With data for each chain, they
    bound the mean over chains of each one's own Fisher information.

    Attributes:
        start_variance: For a Gaussian start with independent coordinates, their variances (a number
            or a flat vector); in general 1 / E (d log p / d x_i)^2. The default, 0, is right for a
            point and safe for any start.
    """

    start_variance: Any = 0.0

    def noise(self, setup: RunContext) -> PyTree:
        return Signs((setup.target.structure.size,))

    def start(self, setup: RunContext) -> Array:
        free = setup.target.structure
        variance = jnp.asarray(self.start_variance, free.dtype)
        if variance.shape not in ((), (free.size,)):
            raise ValueError(
                f"start_variance must have shape () or ({free.size},), not {variance.shape}."
            )
        return jnp.broadcast_to(
            jnp.where(variance >= 0, variance, jnp.nan), (1 + GROUPS, free.size)
        )

    def observe_step(self, chain: ChainContext) -> PyTree:
        if not _has_upper_bound(chain):
            return None
        _, product = probe_jacobian(chain, chain.integrator.metric)
        return Mean(chain.noise * product, GROUPS), Mean(product * product, GROUPS)

    def fold(self, carry: Array, pooled: PyTree, setup: RunContext) -> Array:
        """`carry` holds u, with I <= sum(1 / u), for all chains and with each group left out."""
        if pooled is None:
            return jnp.zeros_like(carry)
        diagonal, square = (all_and_leave_one_out(part).mean for part in pooled)
        variance = jnp.maximum(square - diagonal**2, 0)
        scheme, h = setup.integrator, setup.integrator.step_size
        diffusivity = scheme.temperature * scheme.metric.color(jnp.ones_like(carry[0])) ** 2
        is_noisy = diffusivity > 0
        weights = next_weights(carry, h, diagonal, variance, jnp.where(is_noisy, diffusivity, 1))
        return jnp.where(is_noisy, weights, 0)

    def observe(self, memory: None, chain: ChainContext) -> PyTree:
        x = chain.state.position
        drift, product = probe_jacobian(chain, Metric())
        pairs = (x, x), (x, drift), (drift, drift)
        return *(Covariance(a, b, GROUPS) for a, b in pairs), Mean(chain.noise * product, GROUPS)

    def report(self, carry: Array, pooled: PyTree, setup: RunContext) -> FisherRecords:
        uppers = (
            jnp.sum(1 / carry, -1)
            if _has_upper_bound(setup)
            else jnp.full_like(carry[:, 0], jnp.inf)
        )
        upper_error = jnp.where(jnp.isinf(uppers[0]), 0, jackknife_error(uppers[1:]))
        if setup.num_chains < 2 * GROUPS:
            zero = jnp.zeros_like(upper_error)
            return FisherRecords(zero, uppers[0], zero, upper_error)
        scores = _held_out_scores(*pooled)
        lower_error = safe_sqrt(jnp.var(scores, ddof=1) / GROUPS)
        return FisherRecords(jnp.maximum(scores.mean(), 0), uppers[0], lower_error, upper_error)


def _has_upper_bound(setup: RunContext) -> bool:
    is_diagonal = type(setup.integrator.metric) in (Metric, DiagonalMetric)
    return setup.integrator.is_euler and is_diagonal and setup.target.target.noise() is None


def probe_jacobian(chain: ChainContext, metric: Metric) -> tuple[Array, Array]:
    """The drift, and J^T v for its Jacobian in whitened coordinates and the chain's signs v."""
    gradient, pull_back = jax.vjp(chain.target.gradient, chain.state.position)
    return -gradient, -metric.whiten_gradient(pull_back(metric.color(chain.noise))[0])


def all_and_leave_one_out(grouped: Pooled) -> Pooled:
    """Pool every group in row 0, and all but group g in row 1 + g."""
    return grouped.pool_groups(1 - jnp.eye(1 + GROUPS, GROUPS, -1, dtype=grouped.count.dtype))


def jackknife_error(left_out: Array) -> Array:
    return safe_sqrt(jnp.var(left_out, axis=0) * (len(left_out) - 1))


def _held_out_scores(xx: Pooled, xf: Pooled, ff: Pooled, slope: Pooled) -> Array:
    """E[-2 div s - |s|^2] on each group, for s_i = a x_i + b f_i + c fitted on the others."""
    fit_xx, fit_xf, fit_ff, fit_slope = (
        jax.tree.map(lambda x: x[1:], all_and_leave_one_out(part)) for part in (xx, xf, ff, slope)
    )
    x_unit, f_unit = (
        jnp.where(
            fit.covariance > 0, jax.lax.rsqrt(jnp.where(fit.covariance > 0, fit.covariance, 1)), 0
        )
        for fit in (fit_xx, fit_ff)
    )
    correlation = jnp.clip(fit_xf.covariance * x_unit * f_unit, -1, 1)
    x_slope, f_slope = x_unit, fit_slope.mean * f_unit
    determinant = (1 + RIDGE) ** 2 - correlation**2
    a = -x_unit * ((1 + RIDGE) * x_slope - correlation * f_slope) / determinant
    b = -f_unit * ((1 + RIDGE) * f_slope - correlation * x_slope) / determinant
    offset = a * (xx.mean - fit_xx.mean) + b * (ff.mean - fit_ff.mean)
    square = a * a * xx.covariance + 2 * a * b * xf.covariance + b * b * ff.covariance + offset**2
    return jnp.sum(-2 * (a + b * slope.mean) - square, -1)
