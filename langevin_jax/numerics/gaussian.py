"""Gaussian laws and the distances between them, in forms that do not cancel for close laws.

Every function works under `jit`, `vmap` and `grad`, and takes one law or one pair. The first law
of a pair may be singular (a point mass has covariance zero).
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import cho_solve, solve_triangular
from jax.typing import ArrayLike

from langevin_jax.core.errors import is_concrete, validate_count
from langevin_jax.core.pytree import pytree_dataclass
from langevin_jax.numerics.matrices import full_precision, matrix_sqrt, symmetrize


@pytree_dataclass
class Gaussian:
    """N(mean, covariance), with shapes (d,) and (d, d). A sequence of laws has a leading axis.

    `Gaussian.of` converts and checks its arguments; the plain constructor does neither.

    >>> float(kl(Gaussian.of(1.0, 1.0), Gaussian.of(0.0, 1.0)))
    0.5
    """

    mean: Array
    covariance: Array

    @classmethod
    def of(cls, mean: ArrayLike, covariance: ArrayLike = 1.0) -> "Gaussian":
        """From a number or vector, and a variance, a vector of variances or a matrix."""
        centre, spread = jnp.atleast_1d(jnp.asarray(mean)), jnp.asarray(covariance)
        dtype, size = jnp.result_type(centre, spread, float), len(centre)
        if centre.ndim != 1 or spread.shape not in ((), (size,), (size, size)):
            raise ValueError(
                "A Gaussian needs a mean of shape (d,) and a covariance of shape (), (d,) or "
                f"(d, d), not {centre.shape} and {spread.shape}."
            )
        if spread.ndim < 2:
            spread = spread * jnp.eye(size, dtype=dtype)
        law = cls(centre.astype(dtype), spread.astype(dtype))
        if is_concrete(law):
            _require_valid(np.asarray(law.mean), np.asarray(law.covariance))
        return law

    def __getitem__(self, index: int | slice | Array) -> "Gaussian":
        """One law, or some, of a sequence."""
        if self.mean.ndim < 2:
            raise TypeError("Only a sequence of Gaussians can be indexed; this is a single one.")
        return Gaussian(self.mean[index], self.covariance[index])

    def __iter__(self) -> "map[Gaussian]":
        # JAX clamps indices, so iterating by `__getitem__` would never end.
        return map(self.__getitem__, range(len(self.mean)))

    @property
    def dimension(self) -> int:
        return self.mean.shape[-1]

    @jax.jit
    @full_precision
    def log_density(self, points: ArrayLike) -> Array:
        """At points of shape (..., d)."""
        self._require_single()
        points = jnp.atleast_1d(jnp.asarray(points))
        if points.shape[-1] != self.dimension:
            raise ValueError(f"points must have shape (..., {self.dimension}), not {points.shape}.")
        whiten = _inverse_factor(self)
        squares = jnp.sum(((points - self.mean) @ whiten.T) ** 2, axis=-1)
        log_volume = -jnp.sum(jnp.log(whiten.diagonal()))
        return -squares / 2 - log_volume - self.dimension * math.log(2 * math.pi) / 2

    def density(self, points: ArrayLike) -> Array:
        """At points of shape (..., d)."""
        return jnp.exp(self.log_density(points))

    @full_precision
    def sample(self, key: Array, num_draws: int) -> Array:
        """Draws of shape (num_draws, d)."""
        self._require_single()
        shape = validate_count("num_draws", num_draws), self.dimension
        return self.mean + jax.random.normal(key, shape, self.mean.dtype) @ matrix_sqrt(
            self.covariance
        )

    def _require_single(self) -> None:
        if self.mean.ndim > 1:
            raise TypeError("This is a sequence of Gaussians; index it first, as in laws[-1].")


def _require_valid(mean: np.ndarray, covariance: np.ndarray) -> None:
    if not (np.isfinite(mean).all() and np.isfinite(covariance).all()):
        raise ValueError("A Gaussian's mean and covariance must be finite.")
    slack = 100 * len(mean) * np.finfo(covariance.dtype).eps * np.abs(covariance).max()
    if np.abs(covariance - covariance.T).max() > slack:
        raise ValueError("A Gaussian's covariance must be symmetric.")
    if (least := np.linalg.eigvalsh(covariance)[0]) < -slack:
        raise ValueError(f"A covariance cannot have the negative eigenvalue {least:.3g}.")


def excess_over_log1p(x: Array) -> Array:
    """x - log(1 + x), to full relative precision near 0."""
    small = jnp.abs(x) < 0.5
    return jnp.where(small, small_excess(jnp.where(small, x, 0), 1.0), x - jnp.log1p(x))


def small_excess(change: Array, base: ArrayLike) -> Array:
    """change - base log(1 + change / base), by a series, for |change| up to half of the base."""
    # For this s, the logarithm is 2 (s + s^3/3 + s^5/5 + ...), and change - 2 base s = s change.
    s = change / (2 * base + change)
    tail = jnp.zeros_like(s)
    for k in range(16 if s.dtype == jnp.float64 else 7, 0, -1):
        tail = (tail + 1 / (2 * k + 1)) * s**2
    return s * (change - 2 * base * tail)


def _whitened_difference(p: Gaussian, q: Gaussian) -> tuple[Array, Array]:
    """p's mean and covariance minus q's, in coordinates where q is standard."""
    factor = jnp.linalg.cholesky(q.covariance)
    half = solve_triangular(factor, p.covariance - q.covariance, lower=True)
    return (
        solve_triangular(factor, p.mean - q.mean, lower=True),
        symmetrize(solve_triangular(factor, half.T, lower=True)),
    )


@full_precision
def kl(p: Gaussian, q: Gaussian) -> Array:
    """KL(p, q) = E_p log(p/q), in nats."""
    shift, excess = _whitened_difference(p, q)
    values = jnp.linalg.eigvalsh(excess)
    # Where p is far narrower than q, 1 + values has lost its digits, but determinants have not.
    log_ratio = jnp.linalg.slogdet(p.covariance)[1] - jnp.linalg.slogdet(q.covariance)[1]
    near = jnp.sum(excess_over_log1p(jnp.maximum(values, -0.95)))
    return (jnp.where(values[0] > -0.9, near, jnp.sum(values) - log_ratio) + shift @ shift) / 2


@full_precision
def chi_square(p: Gaussian, q: Gaussian) -> Array:
    """Var_q(p/q). It is infinite unless p's covariance is below twice q's."""
    shift, excess = _whitened_difference(p, q)
    values = jnp.linalg.eigvalsh(excess)
    room = jnp.eye(p.dimension, dtype=excess.dtype) - excess
    exponent = shift @ jnp.linalg.solve(room, shift) - jnp.sum(jnp.log1p(-(values**2))) / 2
    return jnp.where(jnp.max(jnp.abs(values)) >= 1, jnp.inf, jnp.expm1(exponent))


@full_precision
def total_variation(p: Gaussian, q: Gaussian) -> Array:
    """Half the L1 distance, to about five digits (three in its derivative). Neither is singular.

    With M(s) the integral of p^s q^(1-s), which has a closed form, it is the integral over t > 0
    of (1 - Re M(1/2 + it)) / (pi (1/4 + t^2)).
    """
    shift, excess = _whitened_difference(p, q)
    values, vectors = jnp.linalg.eigh(jax.lax.stop_gradient(excess))
    # Zero, but it carries the derivative, which that of `eigh` loses at repeated eigenvalues.
    change = vectors.T @ (excess - jax.lax.stop_gradient(excess)) @ vectors
    shift = vectors.T @ shift
    size = jax.lax.stop_gradient(jnp.sqrt(shift @ shift + values @ values)).clip(1e-12, 1)
    logs, width = jnp.linspace(-16, 16, 2**14, dtype=values.dtype), 32 / (2**14 - 1)
    t = jnp.exp(logs - jnp.log(size) * jax.nn.sigmoid(logs))
    dt = t * (1 - jnp.log(size) * jax.nn.sigmoid(logs) * jax.nn.sigmoid(-logs)) * width
    s = 0.5 + 1j * t  # the power of q
    solved = shift / (1 + s[:, None] * values)
    pulled = shift - s[:, None] * (solved @ change)
    quadratic = jnp.sum(pulled * solved, axis=1)
    values = values + change.diagonal()
    volume = s * jnp.sum(jnp.log1p(values)) - jnp.sum(jnp.log1p(s[:, None] * values), axis=1)
    log_overlap = (volume - (0.25 + t**2) * quadratic) / 2
    return jnp.sum(-jnp.expm1(log_overlap).real * (dt / (0.25 + t**2))) / math.pi


@full_precision
def wasserstein2_squared(p: Gaussian, q: Gaussian) -> Array:
    """W2(p, q)^2. Either law may be singular. Only first derivatives are exact."""
    first, second = matrix_sqrt(p.covariance), matrix_sqrt(q.covariance)
    # The Bures distance is the least |first - second R| over rotations R: a sum of squares.
    left, _, right = jnp.linalg.svd(jax.lax.stop_gradient(second @ first))
    return jnp.sum((p.mean - q.mean) ** 2) + jnp.sum((first - second @ left @ right) ** 2)


def wasserstein2(p: Gaussian, q: Gaussian) -> Array:
    """W2(p, q)."""
    return jnp.sqrt(wasserstein2_squared(p, q))


def _inverse_factor(p: Gaussian) -> Array:
    """The inverse of the Cholesky factor; NaN if the covariance is singular."""
    identity = jnp.eye(p.dimension, dtype=p.covariance.dtype)
    return solve_triangular(jnp.linalg.cholesky(p.covariance), identity, lower=True)


def _infinite_if_singular(value: Array, p: Gaussian) -> Array:
    singular = jnp.isnan(_inverse_factor(p)).any() & jnp.isfinite(p.covariance).all()
    return jnp.where(singular, jnp.inf, value)


def fisher_information(p: Gaussian) -> Array:
    """E_p |grad log p|^2, the trace of the precision. It is infinite for a singular law."""
    return _infinite_if_singular(jnp.sum(_inverse_factor(p) ** 2), p)


@full_precision
def relative_fisher(p: Gaussian, q: Gaussian) -> Array:
    """E_p |grad log(p/q)|^2."""
    factor = jnp.linalg.cholesky(q.covariance), True
    shift = cho_solve(factor, p.mean - q.mean)
    spread = cho_solve(factor, p.covariance - q.covariance) @ _inverse_factor(p).T
    return _infinite_if_singular(shift @ shift + jnp.sum(spread**2), p)


def second_moment(p: Gaussian) -> Array:
    """E |X|^2."""
    return jnp.sum(p.mean**2) + jnp.trace(p.covariance)


@full_precision
def fourth_moment(p: Gaussian) -> Array:
    """E |X|^4."""
    return second_moment(p) ** 2 + 2 * jnp.sum(p.covariance**2) + 4 * p.mean @ p.covariance @ p.mean
