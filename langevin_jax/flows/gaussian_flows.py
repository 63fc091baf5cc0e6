"""Paths of Gaussians: the Bures-Wasserstein flow of KL, its discrete forms, and exact JKO."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular
from jax.typing import ArrayLike

from langevin_jax.core.errors import validate_count
from langevin_jax.core.target import Target
from langevin_jax.flows.bures import STEPS, entropy_step, require_method
from langevin_jax.flows.cubature import Rule, averager, cubature_rule, nodes
from langevin_jax.flows.faults import Fault, guarded, positive_settings
from langevin_jax.flows.fields import at_points, drift_at, require_density, trace_field
from langevin_jax.flows.rates import bernoulli
from langevin_jax.flows.stepping import march, read_steps, read_times, repeat
from langevin_jax.numerics.gaussian import Gaussian
from langevin_jax.numerics.matrices import matrix_function, matrix_inverse_sqrt, symmetrize


def _read_start(start: Gaussian, num_points: int | None = None) -> Rule:
    if not isinstance(start, Gaussian) or start.mean.ndim != 1:
        raise TypeError("start must be one lj.flows.Gaussian, such as Gaussian.of(mean, variance).")
    return cubature_rule(start.dimension, num_points, start.mean.dtype)


def _is_inside(target: Target, rule: Rule, mean: Array, factor: Array) -> Array:
    """The gradient may stay finite outside the support."""
    return jnp.isfinite(at_points(target.potential, nodes(rule, mean, factor))).all()


def _start_fault(target: Target, start: Gaussian, rule: Rule) -> Fault:
    factor = jnp.linalg.cholesky(start.covariance)
    points = nodes(rule, start.mean, factor)
    is_finite = jnp.isfinite(points).all() & jnp.isfinite(drift_at(target, points)).all()
    return Fault(
        ~(is_finite & _is_inside(target, rule, start.mean, factor)),
        "The start's covariance must be positive definite, and the potential and its gradient "
        "finite under it. For a bounded support, use gaussian_vi with constraints=.",
    )


def _support_fault(is_in_support: Array) -> Fault:
    return Fault(
        ~is_in_support,
        "The Gaussian spread beyond the support, where its KL is infinite. Use gaussian_vi with "
        "constraints=.",
    )


def gaussian_flow(
    target: Target,
    start: Gaussian,
    times: ArrayLike,
    *,
    num_points: int | None = None,
    tolerance: ArrayLike = 1e-4,
    max_steps: int = 10_000,
) -> Gaussian:
    """The flow of KL among Gaussians: dm/dt = -E grad U and dS/dt = 2 Id - Hbar S - S Hbar.

    Hbar is E Hess U. Each step solves the equations exactly with the averages frozen at its
    middle, so stiffness costs little, and a Gaussian target gives the diffusion's exact law.

    Args:
        target: Unconstrained, of a position of shape (d,). For pytrees use `gaussian_vi`.
        num_points: For the expectations, as in `gaussian_vi`.
        tolerance: On the error of one step, in standard deviations.

    Returns:
        A `Gaussian` with a leading time axis.

    >>> import langevin_jax as lj
    >>> well = lj.Potential(lambda x: x**2 / 2 + 2 * jnp.cos(x))
    >>> print(f"{gaussian_flow(well, Gaussian.of(1.0, 0.25), 100.0).covariance[0, 0]:.3f}")
    2.441
    """
    rule, budget = _read_start(start, num_points), validate_count("max_steps", max_steps)
    target = trace_field(require_density(target), start.dimension, start)
    return _flow(target, start, rule, read_times(times), tolerance, budget)


def _relax(law: Gaussian, gradient: Array, hessian: Array, time: Array) -> Gaussian:
    """The law after `time` under a quadratic potential with this gradient at the law's mean."""
    decay = matrix_function(lambda z: jnp.exp(-z), time * hessian)
    reach = time * matrix_function(lambda z: 1 / bernoulli(-z), time * hessian)
    covariance = decay @ law.covariance @ decay + reach + reach @ decay
    return Gaussian(law.mean - reach @ gradient, symmetrize(covariance))


@guarded()
def _flow(
    target: Target, start: Gaussian, rule: Rule, times: Array, tolerance: Array, max_steps: Array
) -> tuple[Gaussian, list[Fault]]:
    average = averager(rule, lambda points: -drift_at(target, points))
    identity = jnp.eye(start.dimension, dtype=start.mean.dtype)

    def forces(law: Gaussian) -> tuple[Array, Array, Array]:
        factor = jnp.linalg.cholesky(law.covariance)
        at, whiten = average(law.mean, factor), solve_triangular(factor, identity, lower=True)
        return whiten.T @ at.slope, whiten.T @ at.curvature @ whiten, whiten

    def attempt(law: Gaussian, step: Array) -> tuple[Gaussian, Array, Array]:
        gradient, hessian, _ = forces(law)
        halfway, rough = jax.vmap(_relax, (None, None, None, 0))(
            law, gradient, hessian, jnp.stack([step / 2, step])
        )
        gradient, hessian, whiten = forces(halfway)
        moved = _relax(law, gradient + hessian @ (law.mean - halfway.mean), hessian, step)
        spread = whiten @ (moved.covariance - rough.covariance) @ whiten.T
        gaps = jnp.append(whiten @ (moved.mean - rough.mean), spread / 2)
        error = jax.lax.stop_gradient(jnp.max(jnp.abs(gaps)) / tolerance).astype(step.dtype)
        return moved, error <= 1, step * jnp.maximum(0.8 * error**-0.5, 0.2)

    faults = [*positive_settings(tolerance=tolerance), _start_fault(target, start, rule)]
    first_step = 0.01 * jnp.min(start.covariance.diagonal())

    def record(law: Gaussian) -> tuple[Gaussian, Array]:
        return law, _is_inside(target, rule, law.mean, jnp.linalg.cholesky(law.covariance))

    _, (laws, is_in_support), faults = march(
        attempt, start, first_step, times, max_steps, faults, record
    )
    return laws, [*faults, _support_fault(is_in_support)]


def gaussian_steps(
    target: Target,
    start: Gaussian,
    step_size: ArrayLike,
    num_steps: int,
    *,
    method: str = "gradient_descent",
    record_every: int | None = None,
    num_points: int | None = None,
) -> Gaussian:
    """Steps of a fixed size by one of `gaussian_vi`'s methods, recorded as in `lj.simulate`.

    With smoothness L, take h <= 1/(2L) for "gradient_descent" and h <= 1/L for
    "forward_backward". For "newton", `step_size` is the damping, at most 1.

    >>> import langevin_jax as lj
    >>> target = lj.Potential(lambda x: (x - 3) ** 2 / 8)
    >>> law = gaussian_steps(target, Gaussian.of(0.0), 1.0, num_steps=1, method="newton")[0]
    >>> print(f"{law.mean[0]:.3f} {law.covariance[0, 0]:.3f}")
    3.000 4.000
    """
    rule, records = _read_start(start, num_points), read_steps(num_steps, record_every)
    target = trace_field(require_density(target), start.dimension, start)
    return _steps(target, start, rule, step_size, require_method(method), records)


@guarded("method", "records")
def _steps(
    target: Target,
    start: Gaussian,
    rule: Rule,
    step_size: ArrayLike,
    method: str,
    records: tuple[int, int],
) -> tuple[Gaussian, list[Fault]]:
    faults = [*positive_settings(step_size=step_size), _start_fault(target, start, rule)]
    average = averager(rule, lambda points: -drift_at(target, points))

    def step(state: tuple[Array, Array]) -> tuple[Array, Array]:
        mean, factor = state
        size = jnp.asarray(step_size, mean.dtype)
        shift, stretch = STEPS[method](factor, average(mean, factor), size)
        return mean + factor @ shift, factor @ stretch

    _, (means, factors) = repeat(step, (start.mean, jnp.linalg.cholesky(start.covariance)), records)
    laws = Gaussian(means, factors @ factors.mT)
    too_long = Fault(
        ~(jnp.isfinite(means).all() & jnp.isfinite(laws.covariance).all()),
        "A step lost positive definiteness or blew up. Lower step_size, or use gaussian_vi.",
    )
    is_in_support = jax.lax.map(lambda law: _is_inside(target, rule, *law), (means, factors))
    return laws, [*faults, too_long, _support_fault(is_in_support)]


def jko_gaussian(
    target: Target | Gaussian,
    start: Gaussian,
    step_size: ArrayLike,
    num_steps: int,
    *,
    record_every: int | None = None,
) -> Gaussian:
    """Exact JKO steps towards a Gaussian target, recorded as in `lj.simulate`.

    The target is a `Gaussian` or a quadratic potential; another potential is refused. The start
    may be singular.

    >>> law = jko_gaussian(Gaussian.of(0.0), Gaussian.of(1.0), step_size=1.0, num_steps=1)[0]
    >>> print(f"{law.mean[0]:.3f} {law.covariance[0, 0]:.3f}")
    0.500 1.000
    """
    rule, records = _read_start(start), read_steps(num_steps, record_every)
    if not isinstance(target, Gaussian):
        target = trace_field(require_density(target), start.dimension, start)
    elif target.mean.shape != start.mean.shape:
        raise ValueError(f"The means have shapes {target.mean.shape} and {start.mean.shape}.")
    return _jko(target, start, rule, step_size, records)


def _quadratic(target: Target, start: Gaussian, rule: Rule) -> tuple[Array, Array, Fault]:
    """The gradient at the start's mean and the Hessian, tested on the rule's points around it."""

    def gradient(x: Array) -> Array:
        return -drift_at(target, x)

    slope, hessian = gradient(start.mean), jax.jacfwd(gradient)(start.mean)
    widths = jnp.sqrt(start.covariance.diagonal() + 1 / jnp.abs(hessian.diagonal()).clip(1e-6))
    offsets = rule.points * widths
    predicted = slope + offsets @ hessian
    misfit = jnp.max(jnp.abs(gradient(start.mean + offsets) - predicted))
    message = (
        "jko_gaussian is exact only for a quadratic potential, and this one is not. Use "
        'jko_quantiles, jko_entropic, or gaussian_steps with method="forward_backward".'
    )
    return slope, hessian, Fault(~(misfit <= 1e-4 * jnp.max(jnp.abs(predicted))), message)


@guarded("records")
def _jko(
    target: Target | Gaussian,
    start: Gaussian,
    rule: Rule,
    step_size: ArrayLike,
    records: tuple[int, int],
) -> tuple[Gaussian, list[Fault]]:
    faults = positive_settings(step_size=step_size)
    if isinstance(target, Gaussian):
        hessian = jnp.linalg.inv(target.covariance).astype(start.mean.dtype)
        slope = hessian @ (start.mean - target.mean.astype(start.mean.dtype))
    else:
        slope, hessian, not_quadratic = _quadratic(target, start, rule)
        faults.append(not_quadratic)
    size = jnp.asarray(step_size, slope.dtype)
    shrink = matrix_inverse_sqrt(jnp.eye(start.dimension, dtype=slope.dtype) + size * hessian)
    faults.append(Fault(~jnp.isfinite(shrink).all(), "Id + h Hess U must be positive definite."))

    def step(law: Gaussian) -> Gaussian:
        gradient = slope + hessian @ (law.mean - start.mean)
        covariance = shrink @ entropy_step(shrink @ law.covariance @ shrink, size) @ shrink
        return Gaussian(law.mean - size * shrink @ (shrink @ gradient), covariance)

    return repeat(step, start, records)[1], faults
