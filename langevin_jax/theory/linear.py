"""Exact laws of the diffusion and of ULA for the drift f(x) = -matrix (x - mean).

The matrix may be any square one: non-reversible, singular or unstable. Everything works under
`jit` and `vmap`. Use float64 to measure small discretisation errors.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from langevin_jax.numerics import gaussian
from langevin_jax.numerics.gaussian import Gaussian
from langevin_jax.numerics.matrices import full_precision, symmetrize
from langevin_jax.theory.arithmetic import formula, provided, whole
from langevin_jax.theory.steps import StepStatistics

_BITS = 31


class _Transition(NamedTuple):
    """x -> x + change x + N(0, noise). Leaving the identity out keeps short steps accurate."""

    change: Array
    noise: Array

    def spread(self, covariance: Array) -> Array:
        half = covariance + self.change @ covariance
        return symmetrize(half + half @ self.change.T + self.noise)

    def after(self, first: "_Transition") -> "_Transition":
        change = self.change + first.change + self.change @ first.change
        return _Transition(change, self.spread(first.noise))


def diffusion_law(matrix: Any, start: Gaussian, time: Any, mean: Any = 0.0) -> Gaussian:
    """The diffusion's law at a time, or at each of a vector of times.

    >>> law = diffusion_law(0.0, Gaussian.of(1.0, 0.0), 3.0)  # Brownian motion
    >>> law.mean.tolist(), law.covariance.tolist()
    ([1.0], [[6.0]])
    """
    matrix, mean = _drift(matrix, mean, start)
    time = jnp.asarray(time, matrix.dtype)
    pieces = jnp.maximum(jnp.ceil(jax.lax.stop_gradient(jnp.linalg.norm(matrix) * time)), 1)
    conditions = {"time >= 0": time >= 0, "|matrix| time < 2^31": pieces < 2.0**_BITS}
    time = provided(conditions, time)
    return _evolve(_exact_step, matrix, mean, start, time / pieces, pieces.astype(jnp.int32))


def ula_law(
    matrix: Any, start: Gaussian, step_size: Any, num_steps: Any, mean: Any = 0.0
) -> Gaussian:
    """ULA's law after a number of steps. Either that or the step size may be a vector."""
    matrix, mean = _drift(matrix, mean, start)
    step_size = _valid_step_size(step_size, num_steps)
    counts = jnp.asarray(num_steps).astype(jnp.int32)
    return _evolve(_ula_step, matrix, mean, start, jnp.asarray(step_size, matrix.dtype), counts)


@formula
def _valid_step_size(step_size: Any, num_steps: Any) -> Any:
    conditions = {"step_size > 0": step_size > 0, "num_steps < 2^31": num_steps < 2.0**_BITS}
    return provided(conditions | whole(num_steps), step_size)


def stationary_law(matrix: Any, mean: Any = 0.0, step_size: Any = None) -> Gaussian:
    """The law that the diffusion settles to, or that ULA does if a step size is given.

    >>> print(f"{stationary_law(1.0, step_size=0.5).covariance[0, 0]:.4f}")
    1.3333
    """
    matrix, mean = _drift(matrix, mean)
    values, size = jnp.linalg.eigvals(jax.lax.stop_gradient(matrix)), jnp.linalg.norm(matrix)
    stable = values.real.min() > 4 * jnp.finfo(matrix.dtype).eps * size
    conditions = {"every eigenvalue of the matrix has a positive real part": stable}
    if step_size is None:
        covariance = _settle(_exact_step, matrix, 1 / size)
    else:
        stable = (step_size > 0) & jnp.all(step_size * abs(values) ** 2 < 2 * values.real)
        conditions["step_size is positive, and small enough for ULA to be stable"] = stable
        covariance = _settle(_ula_step, matrix, jnp.asarray(step_size, matrix.dtype))
    return provided(conditions, Gaussian(mean, covariance))


def linear_statistics(matrix: Any, law: Gaussian, mean: Any = 0.0) -> StepStatistics:
    """The exact statistics that the per-step bounds take, for a law or a sequence of laws."""
    return _statistics(*_drift(matrix, mean, law), law)


@jax.jit
@full_precision
def _statistics(matrix: Array, mean: Array, law: Gaussian) -> StepStatistics:
    if law.mean.ndim > 1:
        return jax.vmap(lambda one: _statistics(matrix, mean, one))(law)
    drift = Gaussian(matrix @ (mean - law.mean), matrix @ law.covariance @ matrix.T)
    moments = gaussian.second_moment(drift), gaussian.fourth_moment(drift)
    return StepStatistics(gaussian.fisher_information(law), *moments, -jnp.trace(matrix))


def _drift(matrix: Any, mean: Any, law: Gaussian | None = None) -> tuple[Array, Array]:
    """The matrix and the mean at full size. A number stands for a multiple of the identity."""
    if not isinstance(law, Gaussian | None):
        raise TypeError("The law must be a Gaussian; a point x is Gaussian.of(x, 0.0).")
    matrix, mean = jnp.asarray(matrix), jnp.asarray(mean)
    size = law.dimension if law is not None else (*matrix.shape, *mean.shape, 1)[0]
    if matrix.shape not in ((), (size, size)) or mean.shape not in ((), (size,)):
        raise ValueError(
            f"In dimension {size}, matrix must have shape () or {size, size} and mean shape () or "
            f"({size},), not {matrix.shape} and {mean.shape}."
        )
    dtype = jnp.result_type(matrix, mean, float, *jax.tree.leaves(law))
    matrix = matrix if matrix.ndim else matrix * jnp.eye(size, dtype=dtype)
    return matrix.astype(dtype), jnp.broadcast_to(mean, (size,)).astype(dtype)


def _ula_step(matrix: Array, step_size: Array) -> _Transition:
    return _Transition(
        -step_size * matrix, 2 * step_size * jnp.eye(len(matrix), dtype=matrix.dtype)
    )


def _exact_step(matrix: Array, time: Array) -> _Transition:
    """The Taylor series of both moments' equations, exact to rounding for |matrix| time <= 1."""
    euler = _ula_step(matrix, time)

    def horner(inner: _Transition, order: Array) -> tuple[_Transition, None]:
        change, moved = euler.change @ inner.change, euler.change @ inner.noise
        terms = _Transition(euler.change + change, euler.noise + moved + moved.T)
        return jax.tree.map(lambda term: term / order, terms), None

    zero = jax.tree.map(jnp.zeros_like, euler)
    return jax.lax.scan(horner, zero, jnp.arange(24, 0, -1, dtype=matrix.dtype))[0]


@functools.partial(jax.jit, static_argnums=0)
@full_precision
def _evolve(
    step: Any, matrix: Array, mean: Array, start: Gaussian, duration: Array, count: Array
) -> Gaussian:
    """`count` steps by repeated squaring."""
    if duration.ndim or count.ndim:
        batched = jax.vmap(functools.partial(_evolve, step, matrix, mean, start))
        return batched(*jnp.broadcast_arrays(duration, count))

    def take_bit(total: _Transition, bit: Array) -> tuple[_Transition, None]:
        chosen = jax.tree.map(lambda part: part * ((count >> bit) & 1), single)
        return chosen.after(total.after(total)), None

    single = step(matrix, duration)
    bits = jnp.arange(_BITS - 1, -1, -1, dtype=jnp.int32)
    total = jax.lax.scan(take_bit, jax.tree.map(jnp.zeros_like, single), bits)[0]
    return Gaussian(start.mean + total.change @ (start.mean - mean), total.spread(start.covariance))


@functools.partial(jax.jit, static_argnums=0)
@full_precision
def _settle(step: Any, matrix: Array, duration: Array) -> Array:
    """The covariance after 2^100 steps."""
    return jax.lax.fori_loop(0, 100, lambda _, t: t.after(t), step(matrix, duration)).noise
