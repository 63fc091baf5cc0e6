"""The second-order scheme: mass jumps between neighbouring cells at Scharfetter-Gummel rates.

The rates are positive and in detailed balance with exp(-U/T), so the scheme is a Markov chain that
keeps mass, positivity and the target exactly, and lowers every f-divergence from it.
"""

import math

import jax.numpy as jnp
from jax import Array, lax

from langevin_jax.flows.chebyshev import Stencil
from langevin_jax.flows.grid import Grid, to_cells

# The grid checks leave next to no mass on steeper slopes, so they need not set the time step.
STEEPEST_CLIMB = 10.0

Rates = list[tuple[Array, Array]]
"""For each axis, the rates up and down across each face between two cells."""


def bernoulli(z: Array) -> Array:
    """z / (exp(z) - 1)."""
    small = jnp.abs(z) < 0.05
    near, far = jnp.where(small, z, 0), jnp.where(small, 1, z)
    series = 1 - near / 2 + near**2 * (1 / 12 - near**2 * (1 / 720 - near**2 / 30240))
    size = jnp.abs(far)
    return jnp.where(small, series, size / -jnp.expm1(-size) * jnp.exp(-jnp.maximum(far, 0)))


def jump_rates(climbs: list[Array], grid: Grid, temperature: Array) -> Rates:
    rates = []
    for climb, spacing in zip(climbs, grid.spacing, strict=True):
        closed = jnp.isinf(climb)
        climb = jnp.where(closed, 0, climb)
        slowing = STEEPEST_CLIMB / jnp.maximum(jnp.abs(climb), STEEPEST_CLIMB)
        scale = jnp.where(closed, 0, slowing * temperature / spacing**2)
        rates.append((scale * bernoulli(climb), scale * bernoulli(-climb)))
    return rates


def leaving_rate(rates: Rates) -> Array:
    """The total rate of jumps out of each cell."""
    each = [to_cells(up, k)[1] + to_cells(down, k)[0] for k, (up, down) in enumerate(rates)]
    return sum(each[1:], each[0])


def jump_stencil(rates: Rates, grid: Grid) -> Stencil:
    """The generator on flat vectors, where each neighbour is a fixed offset away.

    Written as differences of fluxes, it conserves mass however the rates were rounded.
    """
    norm = 2 * lax.stop_gradient(jnp.max(leaving_rate(rates)))
    strides = [math.prod(grid.shape[axis + 1 :]) for axis in range(grid.dimension)]
    halo = strides[0]
    flat_rates = [
        [jnp.pad(to_cells(rate * (4 / norm), axis)[1].reshape(-1), halo) for rate in pair]
        for axis, pair in enumerate(rates)
    ]

    def at(vector: Array, offset: int) -> Array:
        return vector[halo + offset : halo + offset + grid.size]

    def scaled(masses: Array) -> Array:
        gains = [
            (at(up, -stride) * at(masses, -stride) - at(down, -stride) * at(masses, 0))
            - (at(up, 0) * at(masses, 0) - at(down, 0) * at(masses, stride))
            for stride, (up, down) in zip(strides, flat_rates, strict=True)
        ]
        return sum(gains[1:], gains[0])

    return Stencil(scaled, norm, halo)
