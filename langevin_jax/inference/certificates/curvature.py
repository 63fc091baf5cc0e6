"""The steepest slope and the sharpest bend of a drift that can be found at given points.

Both are lower bounds on the constants L and M. They can refute a constant, and never prove one.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from langevin_jax.core.pytree import PyTree
from langevin_jax.core.target import FlatTarget

BLOCK_NUMBERS = 2**16
"""Coordinates of the points that are probed together."""


@functools.partial(jax.jit, static_argnames="iterations")
def largest_curvature(
    key: Array, target: FlatTarget, positions: PyTree, iterations: int
) -> tuple[Array, Array]:
    """The largest L and M seen at positions whose leaves are (chain, time, ...)."""
    points = jax.vmap(jax.vmap(target.vector))(positions)
    partners = jnp.roll(points, 1, 0)
    gaps = jnp.linalg.norm(points - partners, axis=-1)
    # Lengthening each secant a little keeps rounding between close points from counting as slope.
    rounding = 100 * jnp.finfo(points.dtype).eps * jnp.linalg.norm(points, axis=-1)
    gaps += 0.01 * gaps.mean(0) + rounding
    directions = jax.random.normal(key, points.shape, points.dtype)

    def probe(inputs: tuple[Array, ...]) -> tuple[Array, Array]:
        point, partner, gap, direction = inputs

        def slope(at: Array, along: Array) -> Array:
            return jax.jvp(target.gradient, (at,), (along,))[1]

        def bend(along: Array) -> Array:
            return jax.jvp(lambda at: slope(at, along), (point,), (along,))[1]

        steepest, direction = _ascend(functools.partial(slope, point), direction, iterations)
        sharpest, _ = _ascend(bend, inputs[-1], iterations)
        # Secants see the jumps and kinks that derivatives miss.
        here, there = (jax.jvp(target.gradient, (at,), (direction,)) for at in (point, partner))
        jump, kink = (jnp.linalg.norm(a - b) / gap for a, b in zip(here, there, strict=True))
        return jnp.fmax(steepest, jump), jnp.fmax(sharpest, kink)

    inputs = jax.tree.map(
        lambda x: x.reshape(gaps.size, *x.shape[2:]), (points, partners, gaps, directions)
    )
    # A power of two that divides the count, so that no second program is compiled for a remainder.
    fits = 2 ** max(0, (BLOCK_NUMBERS // points.shape[-1]).bit_length() - 1)
    slopes, bends = lax.map(probe, inputs, batch_size=min(fits, gaps.size & -gaps.size))
    return slopes.max(), bends.max()


def _ascend(
    function: Callable[[Array], Array], direction: Array, iterations: int
) -> tuple[Array, Array]:
    """Power iteration for the largest |function(u)| over unit u, and where it ends."""

    def iterate(_: int, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        value, pull_back = jax.vjp(function, carry[1])
        return jnp.maximum(carry[0], jnp.linalg.norm(value)), _unit(pull_back(_unit(value))[0])

    return lax.fori_loop(0, iterations, iterate, (jnp.zeros((), direction.dtype), _unit(direction)))


def _unit(vector: Array) -> Array:
    length = jnp.linalg.norm(vector)
    return jnp.where(length > 1e-15, vector / length, 0)
