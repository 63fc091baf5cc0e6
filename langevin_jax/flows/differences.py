"""Central differences of any even order, and the high-order Fokker-Planck operator."""

import math

import jax.numpy as jnp
from jax import Array, lax

from langevin_jax.flows.chebyshev import Stencil
from langevin_jax.flows.fields import Field
from langevin_jax.flows.grid import Grid

# A density that falls faster than exp(-4) a cell is not resolved, and would only shorten the steps.
STEEPEST_CLIMB = 4.0


def _weights(order: int) -> list[tuple[int, float]]:
    """Offsets k with w_k, where g' = sum w_k (g_k - g_-k) and g'' = sum (2 w_k / k) delta_k^2 g."""
    m = order // 2
    return [
        (k, (-1) ** (k + 1) * math.comb(2 * m, m + k) / (k * math.comb(2 * m, m)))
        for k in range(1, m + 1)
    ]


def _neighbours(values: Array, axis: int, reach: int, sign: int) -> dict[int, Array]:
    """`values` shifted by each offset, mirrored in the box's sides and there times `sign`."""
    n = values.shape[axis]
    low = sign * jnp.flip(lax.slice_in_dim(values, 0, reach, axis=axis), axis)
    high = sign * jnp.flip(lax.slice_in_dim(values, n - reach, n, axis=axis), axis)
    padded = lax.optimization_barrier(jnp.concatenate([low, values, high], axis))
    return {
        k: lax.slice_in_dim(padded, reach + k, reach + k + n, axis=axis)
        for k in range(-reach, reach + 1)
    }


def first_difference(values: Array, axis: int, order: int, sign: int = 1) -> Array:
    """The derivative times the spacing."""
    at = _neighbours(values, axis, order // 2, sign)
    return sum((w * (at[k] - at[-k]) for k, w in _weights(order)), jnp.zeros_like(values))


def second_difference(values: Array, axis: int, order: int) -> Array:
    """The second derivative times the squared spacing."""
    at = _neighbours(values, axis, order // 2, 1)
    terms = (2 * w / k * ((at[k] - values) + (at[-k] - values)) for k, w in _weights(order))
    return sum(terms, jnp.zeros_like(values))


def difference_stencil(field: Field, grid: Grid, order: int) -> Stencil:
    """T Laplacian(p) - div(f p). The flux is mirrored with a change of sign, so no mass leaves."""
    diffusions = [field.temperature / spacing**2 for spacing in grid.spacing]
    speeds = [
        jnp.clip(field.drift[..., axis] / spacing, -STEEPEST_CLIMB * rate, STEEPEST_CLIMB * rate)
        for axis, (spacing, rate) in enumerate(zip(grid.spacing, diffusions, strict=True))
    ]
    shortest_wave = sum(8 * w / k for k, w in _weights(order) if k % 2)
    bounds = [
        shortest_wave * rate + jnp.max(jnp.abs(speed))
        for rate, speed in zip(diffusions, speeds, strict=True)
    ]
    norm = lax.stop_gradient(sum(bounds[1:], bounds[0]))

    def scaled(flat: Array) -> Array:
        masses = flat.reshape(grid.shape)
        gains = [
            rate * second_difference(masses, axis, order)
            - first_difference(speed * masses, axis, order, sign=-1)
            for axis, (rate, speed) in enumerate(zip(diffusions, speeds, strict=True))
        ]
        return (4 / norm) * sum(gains[1:], gains[0]).reshape(-1)

    return Stencil(scaled, norm, 0)
