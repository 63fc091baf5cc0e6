"""Local linearisation: the exact step of the drift's tangent."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from langevin_jax.core.errors import validate_count
from langevin_jax.core.integrator import ScalarOrSchedule, State
from langevin_jax.core.pytree import PyTree, pytree_dataclass
from langevin_jax.core.target import FlatTarget
from langevin_jax.integrators.overdamped import FirstOrder, whitened_move
from langevin_jax.numerics.matrices import full_precision

MAX_DIMENSION = 256
MOST_COLUMN_TURNS = 24
MOST_DOUBLINGS = 24
SERIES_NORM = 1 / 8


@pytree_dataclass
class Ozaki(FirstOrder):
    def noise(self, size: int) -> PyTree:
        validate_count("The dimension, for ozaki's dense matrices,", size, 1, MAX_DIMENSION)
        return super().noise(size)

    @full_precision
    def step(self, target: FlatTarget, state: State, noise: Array) -> tuple[State, None]:
        def slope_at(offset: Array) -> tuple[Array, Array]:
            position = state.position + self.metric.color(offset)
            return (self.metric.whiten_gradient(target.gradient(position)),) * 2

        curvature, slope = jax.jacfwd(slope_at, has_aux=True)(jnp.zeros_like(state.position))
        slope, covariance = _time_averages(-self.step_size * curvature, slope)
        move = whitened_move(self, slope, _color(covariance, noise))
        return State(state.position + self.metric.color(move)), None


def _color(covariance: Array, normal: Array) -> Array:
    """The Cholesky factor times `normal`. For a small one, a call of LAPACK costs the most."""
    if len(normal) > MOST_COLUMN_TURNS:
        return jnp.linalg.cholesky(covariance) @ normal
    indices = jnp.arange(len(normal))

    def eliminate(rest: Array, index: Array) -> tuple[Array, Array]:
        column = jnp.where(indices >= index, rest[index] * lax.rsqrt(rest[index, index]), 0)
        return rest - jnp.outer(column, column), column

    return normal @ lax.scan(eliminate, covariance, indices)[1]


@jax.custom_jvp
def _time_averages(matrix: Array, vector: Array) -> tuple[Array, Array]:
    """The means of E(s) vector and of E(s) E(s)^T over 0 < s < 1, for E(s) = expm(s matrix)."""
    doublings = jnp.frexp(_norm(matrix) / SERIES_NORM)[1].clip(0, MOST_DOUBLINGS)
    return _by_doubling(matrix, vector, doublings)


@_time_averages.defjvp
@full_precision
def _in_fixed_turns(primals: PyTree, tangents: PyTree) -> PyTree:
    """Reverse mode cannot go through a loop whose length is traced."""
    return jax.jvp(functools.partial(_by_doubling, doublings=MOST_DOUBLINGS), primals, tangents)


def _norm(matrix: Array) -> Array:
    return jnp.abs(matrix).sum(1).max()


def _by_doubling(matrix: Array, vector: Array, doublings: Array | int) -> tuple[Array, Array]:
    """A series gives the means over a short time, which is then doubled.

    Unlike the exponential of a block matrix, this never forms expm(-matrix), which overflows where
    the drift is stiff.
    """
    fraction = 1 / jnp.asarray(1 << doublings, matrix.dtype)
    short = matrix * jnp.where(_norm(matrix) * fraction < SERIES_NORM, fraction, jnp.nan)
    degree = 11 if matrix.dtype == jnp.float64 else 5  # the next term is below rounding
    identity = jnp.eye(len(vector), dtype=vector.dtype)
    mean = covariance = identity
    for k in range(degree + 1, 1, -1):
        mean_slope, slope = (short, short) if k > degree else (short @ mean, short @ covariance)
        mean, covariance = identity + mean_slope / k, identity + (slope + slope.T) / k

    def double(_: Array, carry: PyTree) -> PyTree:
        change, vector, covariance = carry  # E - Id, which keeps short times accurate
        moved = covariance + change @ covariance
        covariance = (covariance + moved + moved @ change.T) / 2
        return 2 * change + change @ change, vector + change @ vector / 2, covariance

    return lax.fori_loop(0, doublings, double, (short @ mean, mean @ vector, covariance))[1:]


def ozaki(
    step_size: ScalarOrSchedule, *, temperature: ScalarOrSchedule = 1.0, metric: Any = None
) -> Ozaki:
    """Replace the drift by its tangent at x, and take that linear equation's exact step.

    One gradient and one dense Jacobian a step, and work of order d^3; d is at most 256. Bias order
    1, weak order 1, strong order 1. It is exact at any step size for a linear drift, reversible or
    not, so choose it for small, stiff and nearly Gaussian targets. The work grows as the logarithm
    of the step size times the Jacobian's norm, and a chain fails where that product passes two
    million. Arguments are as for `ula`.
    Source: Ozaki 1992; Dalalyan 2017.

    >>> import jax, langevin_jax as lj
    >>> target = lj.Potential(lambda x: x**2 / 2)
    >>> run = lj.simulate(jax.random.key(0), target, ozaki(100.0), 5.0, 1, num_chains=100_000)
    >>> round(float(run.position.var()), 1)
    1.0
    """
    return Ozaki.of(step_size, temperature, metric)
