"""From a Lyapunov function to a rate of chi-square decay."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from langevin_jax.core.errors import Status, is_concrete
from langevin_jax.core.pytree import pytree_dataclass
from langevin_jax.core.target import Target
from langevin_jax.core.traced_function import TracedFunction
from langevin_jax.core.tracing import trace_observable
from langevin_jax.flows.faults import any_fault, positive_settings
from langevin_jax.flows.fields import (
    at_points,
    drift_at,
    require_density,
    trace_field,
    trace_for_points,
)
from langevin_jax.flows.grid import Grid
from langevin_jax.numerics.matrices import full_precision

CONDITIONS = (
    "V >= growth |x|^2",
    "<grad V, grad U> >= rate V - offset",
    "Laplacian V <= laplacian_bound",
)


@pytree_dataclass
class LyapunovCheck:
    """The outcome of `check_lyapunov`. Printing it says what was shown and what was not.

    Attributes:
        refuted: Whether a condition fails at some point. If not, they are still not proved.
        margins: For each of the three conditions, the least slack; negative where it fails.
        witnesses: For each, the point with that slack.
        radius: Of the ball outside which the conditions pull mass inward.
        oscillation: max U - min U on that ball: as given, or else the most that a search found.
        poincare: The Poincare constant that the conditions imply; NaN if they are refuted.
        chi_square_rate: Twice that: chi2(q_t, target) <= exp(-rate t) chi2(q_0, target).
    """

    refuted: Array
    margins: Array
    witnesses: Array
    radius: Array
    oscillation: Array
    poincare: Array
    chi_square_rate: Array
    status: Array

    def check(self) -> "LyapunovCheck":
        """Raise if the check could not be made. A refutation is a result, not a failure."""
        if is_concrete(self.status) and jnp.any(self.status != Status.OK):
            raise ValueError(
                "The Lyapunov check could not be made: a constant is out of range, or the "
                "function, the potential or a derivative is not finite at some point."
            )
        return self

    def __str__(self) -> str:
        if not is_concrete(self) or self.refuted.ndim or self.status != Status.OK:
            return repr(self)
        if self.refuted:
            worst = int(jnp.argmin(self.margins))
            return (
                f"Refuted: {CONDITIONS[worst]} fails by {-self.margins[worst]:.3g} at "
                f"x = {self.witnesses[worst]}."
            )
        return (
            "Not refuted, and not proved: the conditions hold at the points checked. If they hold "
            f"everywhere, and U varies by at most {self.oscillation:.4g} within {self.radius:.4g} "
            f"of the origin, chi-square decays at a rate of at least {self.chi_square_rate:.4g}."
        )


def check_lyapunov(
    target: Target,
    function: Callable[[Array], Array],
    points: Grid | ArrayLike,
    *,
    growth: ArrayLike,
    rate: ArrayLike,
    offset: ArrayLike,
    laplacian_bound: ArrayLike,
    oscillation: ArrayLike | None = None,
) -> LyapunovCheck:
    """Test a Lyapunov function V at `points`, and give the decay rate that it would imply.

    The conditions are V >= a |x|^2, <grad V, grad U> >= c V - e and Laplacian V <= K, for a =
    `growth`, c = `rate`, e = `offset` and K = `laplacian_bound`. With B = c + e + K and r^2 =
    (2B/c - 1)/a they give the Poincare constant (c/2) / (1 + 4 B r^2 exp(osc) / pi^2), where osc
    is the `oscillation` of U on the ball of radius r. It is crude; compare `spectral_gap`.

    Args:
        points: A grid, or an array of shape (n, d). They should reach well beyond r.
        oscillation: An upper bound, if you have one. A search can only underestimate it.

    >>> import langevin_jax as lj
    >>> result = check_lyapunov(lj.Potential(lambda x: x @ x / 2), lambda x: x @ x, Grid(-9, 9, 99),
    ...                         growth=1, rate=2, offset=0, laplacian_bound=2)
    >>> print(bool(result.refuted), f"{result.poincare:.5f}")
    False 0.04387
    """
    cloud = points.points.reshape(points.size, -1) if isinstance(points, Grid) else points
    cloud = jnp.asarray(cloud, jnp.result_type(jnp.asarray(cloud), float))
    if cloud.ndim not in (1, 2) or not cloud.size:
        raise ValueError(f"points must be a Grid or have shape (n, d), not {cloud.shape}.")
    positive_settings(growth=growth, rate=rate)
    constants = growth, rate, offset, laplacian_bound
    cloud = cloud.reshape(len(cloud), -1)
    target = trace_field(require_density(target), cloud.shape[1], cloud)

    def trace(position: Any) -> TracedFunction:
        traced = trace_observable(function, position)
        jax.eval_shape(jax.grad(traced), position)  # raises unless the result is a scalar
        return traced

    traced = trace_for_points(trace, cloud.shape[1], cloud.dtype)
    return _check(target, traced, cloud, constants, oscillation).check()


@jax.jit
@full_precision
def _check(
    target: Target,
    function: Callable[[Array], Array],
    points: Array,
    constants: tuple[Array, ...],
    oscillation: Array | None,
) -> LyapunovCheck:
    growth, rate, offset, laplacian_bound = constants

    def derivatives(x: Array) -> Array:
        value, slope = jax.value_and_grad(function)(x)
        laplacian = jnp.trace(jax.hessian(function)(x).reshape(x.size, x.size))
        return jnp.concatenate([jnp.stack([value, laplacian]), slope.reshape(-1)])

    table = at_points(derivatives, points)
    values, laplacians, slopes = table[:, 0], table[:, 1], table[:, 2:]
    pull = -jnp.sum(slopes * drift_at(target, points), axis=1)
    larger = jnp.stack([values, pull + offset, jnp.full_like(values, laplacian_bound)])
    smaller = jnp.stack([growth * jnp.sum(points**2, axis=1), rate * values, laplacians])
    slack = larger - smaller
    rounding = 32 * jnp.finfo(points.dtype).eps * (jnp.abs(larger) + jnp.abs(smaller) + abs(offset))
    refuted = jnp.any(slack < -rounding)

    total = rate + offset + laplacian_bound
    squared_radius = (2 * total / rate - 1) / growth
    radius = jnp.sqrt(jnp.maximum(squared_radius, 0))
    found = _oscillation(target, points, radius)
    oscillation = found if oscillation is None else jnp.maximum(oscillation, found)
    poincare = rate / 2 / (1 + 4 * total * squared_radius * jnp.exp(oscillation) / math.pi**2)
    # At V's minimum the conditions force offset >= 0 and laplacian_bound >= 0.
    invalid = any_fault(positive_settings(growth=growth, rate=rate))
    invalid |= ~(offset >= 0) | ~(laplacian_bound >= 0) | ~jnp.isfinite(slack).all()
    invalid |= jnp.isnan(oscillation)
    poincare *= jnp.where(refuted | invalid, jnp.nan, 1)
    return LyapunovCheck(
        refuted,
        jnp.min(slack, axis=1),
        points[jnp.argmin(slack, axis=1)],
        radius,
        oscillation,
        poincare,
        2 * poincare,
        jnp.where(invalid, Status.BAD_SETTING, Status.OK),
    )


def _oscillation(target: Target, points: Array, radius: Array) -> Array:
    """max U - min U on a ball, by projected gradient steps from the most extreme points."""

    def project(x: Array, radius: Array) -> Array:
        return x * (radius / jnp.maximum(jnp.linalg.norm(x, axis=-1, keepdims=True), radius))

    fixed = lax.stop_gradient(radius)
    inside = project(points, fixed)
    values = at_points(target.potential, inside)
    count = min(16, len(points))
    chosen = jnp.concatenate([lax.top_k(values, count)[1], lax.top_k(-values, count)[1]])
    sign = jnp.repeat(jnp.array([1, -1], points.dtype), count)

    def climb(state: tuple, _: None) -> tuple[tuple, None]:
        x, height, step = state
        trial = project(x - (sign * step)[:, None] * drift_at(target, x), fixed)
        reached = sign * at_points(target.potential, trial)
        better = reached > height
        x = jnp.where(better[:, None], trial, x)
        return (x, jnp.fmax(reached, height), step * jnp.where(better, 1.5, 0.4)), None

    start = inside[chosen], sign * values[chosen], jnp.full_like(sign, 0.1)
    (best, _, _), _ = lax.stop_gradient(lax.scan(climb, start, length=100))
    extremes = at_points(target.potential, best * (radius / fixed))
    return jnp.max(extremes) - jnp.min(extremes)
