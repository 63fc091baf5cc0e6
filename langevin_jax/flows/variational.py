"""Gaussian variational inference, with steps that it picks itself."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from langevin_jax.core.errors import (
    Status,
    is_concrete,
    mask_with_nan,
    validate_count,
    validate_positive,
)
from langevin_jax.core.pytree import PyTree, pytree_dataclass
from langevin_jax.core.rounding import is_unresolved, make_precision_error
from langevin_jax.core.structure import as_position
from langevin_jax.core.target import FlatTarget, Target, flatten
from langevin_jax.core.tracing import trace_target
from langevin_jax.flows import bures
from langevin_jax.flows.cubature import Averages, Rule, averager, averages, cubature_rule, nodes
from langevin_jax.flows.fields import require_density
from langevin_jax.numerics.gaussian import Gaussian
from langevin_jax.numerics.matrices import full_precision, symmetrize
from langevin_jax.numerics.roots import NotConvergedError, as_root


@pytree_dataclass
class GaussianFit:
    """The Gaussian nearest to a target in KL, in unconstrained coordinates. NaN if it failed.

    Attributes:
        mean: Like a position, on the user's scale.
        variance: Likewise.
        gaussian: The law of the flat, unconstrained vector.
        elbo: An estimate of log Z - KL(fit, target), where Z is the integral of exp(-U).
        residual: How far the last step was from rest, in standard deviations.
        num_steps: Steps tried. Each takes one gradient at each cubature point.
    """

    mean: PyTree
    variance: PyTree
    gaussian: Gaussian
    elbo: Array
    residual: Array
    num_steps: Array
    status: Array
    factor: Array
    flat: FlatTarget

    @property
    def converged(self) -> Array:
        return self.status == Status.OK

    @full_precision
    def sample(self, key: Array, num_draws: int) -> PyTree:
        """Draws on the user's scale, each leaf of shape (draw, ...)."""
        shape = validate_count("num_draws", num_draws), self.gaussian.dimension
        noise = jax.random.normal(key, shape, self.factor.dtype)
        return jax.vmap(self.flat.position)(self.gaussian.mean + noise @ self.factor.T)

    def check(self) -> "GaussianFit":
        statuses = set(jax.device_get(self.status).flat) if is_concrete(self.status) else set()
        if Status.BAD_SETTING in statuses:
            raise ValueError("initial_scale and tolerance must be finite and positive.")
        if Status.BAD_START in statuses:
            raise ValueError(
                "The potential or its gradient is not finite at or near the start. Start inside "
                "the support, and state its limits with constraints=."
            )
        if Status.ROUNDING in statuses:
            raise make_precision_error("the fit")
        if Status.NOT_CONVERGED in statuses:
            raise NotConvergedError(
                f"Gaussian VI stopped {jnp.max(self.residual):.3g} standard deviations from rest, "
                f"after {jnp.max(self.num_steps):,} steps. Likely causes: the sign is reversed or "
                "the density has no finite mass; a constraint is missing; rounding, which needs "
                'float64 or a larger tolerance; or too low a max_steps (method="newton" needs '
                "fewest)."
            )
        return self


def gaussian_vi(
    target: Target,
    start: PyTree,
    *,
    method: str = "newton",
    num_points: int | None = None,
    initial_scale: ArrayLike = 0.1,
    tolerance: ArrayLike | None = None,
    max_steps: int | None = None,
) -> GaussianFit:
    """Fit a Gaussian with a full covariance by minimising KL(Gaussian, target).

    Expectations use one fixed set of points, so there is no key and no learning rate, and the
    search ends at rest: E grad U = 0 and E Hess U = S^-1. Only first derivatives of U are taken.
    The fit is differentiable in the target's data. On a multimodal target it is a local optimum.

    Args:
        target: A potential or a log density, with any constraints.
        start: One position, on the user's scale.
        method: "newton" is the natural gradient, whose speed does not depend on the scales or the
            correlations. "gradient_descent" and "forward_backward" follow the Wasserstein
            gradient, and slow down as the condition number grows.
        num_points: For the expectations. Up to 3 dimensions they are Gauss-Hermite nodes (32, 256
            and 512 by default), and above that max(256, 4d) mirrored draws. They are exact for a
            Gaussian target; raise the number to see how much they matter for yours.
        initial_scale: The first standard deviation, in unconstrained coordinates.
        tolerance: On the distance from rest, in standard deviations; by default 1e-3 in float32
            and 1e-6 in float64. A kink in U, as from a Laplace prior, can forbid that: by default
            "newton" then ends within 0.05 where no step helps, and the fit's derivatives are NaN.
        max_steps: By default 1,000 for "newton" and 20,000 for the others.

    >>> import langevin_jax as lj
    >>> target = lj.Potential(lambda x: (x["a"] - 3) ** 2 / 8 + jnp.sum(x["b"] ** 2))
    >>> fit = gaussian_vi(target, {"a": 0.0, "b": jnp.zeros(2)})
    >>> print(f"{fit.mean['a']:.2f} {fit.variance['a']:.2f}")
    3.00 4.00
    """
    require_density(target, allow_constraints=True)
    validate_positive("initial_scale", initial_scale)
    if tolerance is not None:
        validate_positive("tolerance", tolerance)
    if num_points is not None:
        num_points = validate_count("num_points", num_points)
    if max_steps is None:
        max_steps = 1000 if method == "newton" else 20_000
    settings = initial_scale, tolerance, validate_count("max_steps", max_steps)
    start = as_position(start)
    target = trace_target(target, start)
    return _fit(target, start, settings, bures.require_method(method), num_points).check()


class _Search(NamedTuple):
    mean: Array
    factor: Array
    at: Averages
    energy: Array
    step_size: Array
    tried: Array
    stalls: Array


def _unrest(at: Averages) -> Array:
    """The whitened gradient of KL in the shift and the stretch."""
    return jnp.append(at.slope, at.curvature - jnp.eye(len(at.slope), dtype=at.slope.dtype))


def _search(
    flat: FlatTarget,
    rule: Rule,
    start: _Search,
    method: str,
    finished: Callable[[_Search], Array],
    max_steps: Array,
) -> _Search:
    is_newton = method == "newton"
    newton = functools.partial(bures.newton, floor=1 / 16)
    step = newton if is_newton else bures.without_turning(bures.STEPS[method])
    identity = jnp.eye(len(start.mean), dtype=start.mean.dtype)

    def iterate(now: _Search) -> _Search:
        begun = jnp.isfinite(now.energy)
        shift, stretch = step(now.factor, now.at, now.step_size)
        # Until some Gaussian has a finite energy, narrow it. So the target is traced only once.
        shift, stretch = jnp.where(begun, shift, 0), jnp.where(begun, stretch, identity / 4)
        mean, factor = now.mean + now.factor @ shift, now.factor @ stretch
        values, gradients = jax.vmap(flat.value_and_gradient)(nodes(rule, mean, factor))
        at, energy = averages(rule, factor, gradients), rule.weights @ values
        fall = now.energy - energy + jnp.sum(jnp.log(jnp.linalg.cholesky(stretch).diagonal())) * 2
        noise = 16 * jnp.finfo(energy.dtype).eps * (rule.weights @ jnp.abs(values) + len(mean))
        # What is left of the slope along the step: 0 at the best length, -1 at twice that.
        move = jnp.append(shift, stretch - identity)
        left = (_unrest(at) @ move) / (_unrest(now.at) @ move)
        finite = jnp.isfinite(energy) & jnp.isfinite(_unrest(at)).all()
        accept = finite & (~begun | (fall > noise) | ((fall > -noise) & (left > -1)))
        growth = jnp.where(accept, 1 / jnp.clip(1 - jnp.nan_to_num(left), 0.25, 2), 0.3)
        step_size = jnp.where(begun, now.step_size * growth, now.step_size)
        mean, at, energy = jax.tree.map(
            lambda new, old: jnp.where(accept, new, old),
            (mean, at, energy),
            (now.mean, now.at, now.energy),
        )
        return _Search(
            mean,
            jnp.where(accept | ~begun, factor, now.factor),
            at,
            energy,
            jnp.minimum(step_size, 1) if is_newton else step_size,
            now.tried + 1,
            jnp.where(accept, 0, now.stalls + 1),
        )

    def go_on(now: _Search) -> Array:
        return ~finished(now) & (now.tried < max_steps) & (now.stalls < 40)

    return lax.while_loop(go_on, iterate, start)


def _at_rest(
    flat: FlatTarget, rule: Rule, mean: Array, factor: Array, smooth: Array
) -> tuple[Array, Array]:
    """The same mean and factor, with the derivatives that staying at rest implies."""
    size = len(mean)
    average = averager(rule, jax.vmap(flat.gradient))

    def moved(change: Array) -> tuple[Array, Array, Array]:
        stretch = change[size:].reshape(size, size)
        even = symmetrize(stretch)
        return mean + factor @ change[:size], factor + factor @ even, stretch - even

    def residual(change: Array) -> Array:
        mean, factor, odd = moved(change)
        at = average(mean, factor)
        unrest = _unrest(Averages(at.slope, at.curvature + odd))  # pins `odd` to 0
        return mask_with_nan(smooth, unrest)

    return moved(as_root(residual, jnp.zeros(size + size**2, mean.dtype)))[:2]


@functools.partial(jax.jit, static_argnames=("method", "num_points"))
@full_precision
def _fit(
    target: Target, position: PyTree, settings: tuple, method: str, num_points: int | None
) -> GaussianFit:
    flat, mean = flatten(target, position)
    size, dtype = len(mean), mean.dtype
    rule = cubature_rule(size, num_points, dtype)
    scale, tolerance, max_steps = settings
    at_kink = 0.05 if tolerance is None and method == "newton" else 0.0
    if tolerance is None:
        tolerance = 1e-3 if dtype == jnp.float32 else 1e-6
    scale, identity = jnp.asarray(scale, dtype), jnp.eye(size, dtype=dtype)
    start = _Search(
        mean,
        4 * scale * identity,
        Averages(jnp.full(size, jnp.inf, dtype), identity),
        jnp.array(jnp.inf, dtype),
        jnp.ones((), dtype) if method == "newton" else scale**2 / 2,
        jnp.int32(0),
        jnp.int32(0),
    )

    def finished(now: _Search) -> Array:
        allowed = jnp.where(now.step_size < 1e-4, jnp.maximum(at_kink, tolerance), tolerance)
        return jnp.max(jnp.abs(_unrest(now.at))) <= allowed

    end = lax.stop_gradient(_search(flat, rule, start, method, finished, max_steps))
    residual = jnp.max(jnp.abs(_unrest(end.at)))
    status = jnp.where(finished(end), Status.OK, Status.NOT_CONVERGED)
    is_blurred = is_unresolved(jnp.linalg.norm(end.factor, axis=1), end.mean, 10).any()
    status = jnp.where(is_blurred & finished(end), Status.ROUNDING, status)
    status = jnp.where(jnp.isfinite(end.energy), status, Status.BAD_START)
    status = jnp.where((scale > 0) & (tolerance > 0), status, Status.BAD_SETTING)

    rest = _at_rest(flat, rule, end.mean, end.factor, smooth=residual <= tolerance)
    mean, factor = mask_with_nan(status == Status.OK, rest)
    points = nodes(rule, mean, factor)
    entropy = jnp.linalg.slogdet(factor)[1] + size * math.log(2 * math.pi * math.e) / 2
    elbo = entropy - rule.weights @ jax.vmap(flat.potential)(points)
    positions = jax.vmap(flat.position)(points)
    centre = jax.tree.map(lambda x: jnp.tensordot(rule.weights.astype(x.dtype), x, 1), positions)
    variance = jax.tree.map(
        lambda x, c: jnp.tensordot(rule.weights.astype(x.dtype), (x - c) ** 2, 1), positions, centre
    )
    law = Gaussian(mean, factor @ factor.T)
    return GaussianFit(centre, variance, law, elbo, residual, end.tried, status, factor, flat)
