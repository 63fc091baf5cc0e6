"""exp(t A) u by Chebyshev series, in about sqrt(t |A|) applications of a stencil A.

With B = Id + 2 A / |A| and z = t |A| / 2, exp(t A) = sum_k c_k T_k(B), where the c_k are the
Bessel values I_k(z), doubled for k > 0 and scaled to sum to one. So every partial sum, divided by
its weights, keeps what A keeps: mass and the stationary law. Drift makes the T_k(B) u grow, so the
series is summed until its tail times that growth is negligible, and a step is shortened if the
growth would magnify rounding.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from langevin_jax.numerics.loops import while_loop

_TERMS_PER_ROUND = 8  # between two looks at the growth; even, so that two buffers alternate


class Stencil(NamedTuple):
    """A linear operator A on flat vectors that carry `halo` zeros at each end.

    Attributes:
        scaled: From a vector with its halo, 4 A u / `norm`, without one.
        norm: |A|: the spectrum's real part lies within [-norm, 0].
    """

    scaled: Callable[[Array], Array]
    norm: Array
    halo: int


class _Series(NamedTuple):
    degree: Array
    previous: Array
    current: Array
    total: Array
    growth: Array
    magnification: Array


class Propagator:
    """Applies exp(step A) to cell masses, with an L1 error near `tolerance` for each step."""

    def __init__(self, stencil: Stencil, width: int) -> None:
        self.stencil = stencil
        single = stencil.norm.dtype == jnp.float32
        self.tolerance, self.most_magnification = (2e-7, 30.0) if single else (1e-14, 300.0)
        # A longer series than this would carry mass across the whole grid several times.
        self.num_rounds = min(max(width // 2, 16), 128)
        degree = self.num_rounds * _TERMS_PER_ROUND
        self.longest_step = degree**2 / (1.5 * (8 - math.log(self.tolerance)) * stencil.norm)

    def first_step(self, squared_speed: Array) -> Array:
        """A step that suits a mean of |drift|^2 / T."""
        return jnp.minimum(self.longest_step, 2 / squared_speed)

    def attempt(self, masses: Array, step: Array) -> tuple[Array, Array, Array]:
        """The masses one step later, whether they are accurate, and the step to try next."""
        weights = self._weights(step * self.stencil.norm / 2)
        tails = lax.stop_gradient(jnp.append(lax.cumsum(weights, reverse=True)[1:], 0))
        halo, size = self.stencil.halo, masses.size

        def inner(vector: Array) -> Array:
            return vector[halo : halo + size]

        def next_term(previous: Array, current: Array) -> Array:
            term = self.stencil.scaled(current) + (2 * inner(current) - inner(previous))
            return lax.dynamic_update_slice(previous, term, (halo,))

        def add_pair(sums: tuple[Array, Array, Array], pair: Array) -> tuple[tuple, None]:
            previous = next_term(sums[0], sums[1])
            current = next_term(sums[1], previous)
            total = sums[2] + (pair[0] * inner(previous) + pair[1] * inner(current))
            return (previous, current, total), None

        def add_round(now: _Series) -> _Series:
            these = lax.dynamic_slice(weights, (now.degree + 1,), (_TERMS_PER_ROUND,))
            (previous, current, total), _ = lax.scan(add_pair, now[1:4], these.reshape(-1, 2))
            growth = lax.stop_gradient(jnp.sum(jnp.abs(current)) / size_at_start)
            magnification = now.magnification + lax.stop_gradient(jnp.sum(these)) * growth
            return _Series(
                now.degree + _TERMS_PER_ROUND, previous, current, total, growth, magnification
            )

        def unfinished(now: _Series) -> Array:
            return (now.degree == 0) | ~(tails[now.degree] * now.growth <= self.tolerance)

        def go_on(now: _Series) -> Array:
            room = now.degree < self.num_rounds * _TERMS_PER_ROUND
            return unfinished(now) & room & (now.magnification <= self.most_magnification)

        flat = masses.reshape(-1)
        size_at_start = lax.stop_gradient(jnp.sum(jnp.abs(flat)))
        current = jnp.pad(flat, halo)
        previous = jnp.pad(flat + self.stencil.scaled(current) / 2, halo)  # T_-1 = T_1
        one = jnp.ones((), flat.dtype)
        lead = lax.stop_gradient(weights[0])
        start = _Series(jnp.int32(0), previous, current, weights[0] * flat, one, lead)
        end = while_loop(go_on, add_round, start, typical=self.num_rounds)

        accepted = ~unfinished(end)
        # The logarithm of the magnification grows about in proportion to the step.
        factor = 0.6 * math.log(self.most_magnification) / jnp.log(end.magnification.clip(1.01))
        short = end.degree <= _TERMS_PER_ROUND  # too short to say anything about longer steps
        proposal = jnp.where(short, jnp.inf, step * jnp.maximum(factor, 0.5))
        proposal = jnp.minimum(jnp.where(accepted, proposal, step / 3), self.longest_step)
        return (end.total / jnp.sum(end.total)).reshape(masses.shape), accepted, proposal

    def _weights(self, z: Array) -> Array:
        """The c_k, by Miller's backward recurrence for the ratios I_k / I_(k-1)."""

        def lower(ratio: Array, k: Array) -> tuple[Array, Array]:
            ratio = z / (2 * k + z * ratio)
            return ratio, ratio

        degrees = jnp.arange(1, (self.num_rounds + 2) * _TERMS_PER_ROUND, dtype=z.dtype)
        _, ratios = lax.scan(lower, jnp.zeros_like(z), degrees, reverse=True)
        _, doubled = lax.scan(lambda value, r: (value * r,) * 2, jnp.full_like(z, 2), ratios)
        weights = jnp.append(jnp.ones_like(z), doubled)
        return weights / jnp.sum(weights)
