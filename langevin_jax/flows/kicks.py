"""Moving masses to given points, and then by a Gaussian kick onto a grid's cells."""

import functools
import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from langevin_jax.flows.grid import Grid

LEAST_CELLS_PER_KICK = 1.5
_MOST_DENSE_ENTRIES = 2**26  # that are held
_MOST_WINDOW_ENTRIES = 2**34  # that a step adds up
_NODES = {"float32": (1.8, 32), "float64": (3.6, 120)}
"""The variance of half a kick, in nodes, at which a sum over them is exact to rounding; and the
nodes that it spans, so that tails keep their digits for as long as the float can hold them."""
_BATCH_ENTRIES = 2**17  # of the windows that are held at once, so that they stay in cache

Spread = Callable[[Array], Array]


def spread_from(grid: Grid, means: Array, kick: Array) -> Spread:
    """The map from masses at `means`, of shape (n, dimension), to the cells' masses after a kick.

    `kick` is a standard deviation, of at least `LEAST_CELLS_PER_KICK` cells.
    """
    window_size = _NODES[means.dtype.name][1] ** grid.dimension
    # A matrix product handles about 16 entries in the time that a scatter takes for one.
    if len(means) <= min(16 * window_size, _MOST_DENSE_ENTRIES // sum(grid.shape)):
        return functools.partial(_to_every_cell, _kernels(grid, means, kick))
    if len(means) * window_size > _MOST_WINDOW_ENTRIES:
        raise ValueError(
            f"{grid.size:,} cells are over the limit for ULA's law in {means.dtype}. Cells of "
            "width sqrt(2hT) / 1.5 are already exact."
        )
    return functools.partial(through_nodes, grid, means, kick)


def _kernels(grid: Grid, means: Array, kick: Array) -> list[Array]:
    """For each axis, the mass that each source sends to each slab of cells."""
    return [
        jnp.exp(-(((grid.centres(axis, means.dtype)[:, None] - means[:, axis]) / kick) ** 2) / 2)
        * (spacing / (kick * math.sqrt(2 * math.pi)))
        for axis, spacing in enumerate(grid.spacing)
    ]


def _to_every_cell(kernels: list[Array], masses: Array) -> Array:
    if len(kernels) == 1:
        return kernels[0] @ masses
    if len(kernels) == 2:
        return (kernels[0] * masses) @ kernels[1].T
    return lax.map(lambda slab: _to_every_cell(kernels[1:], slab * masses), kernels[0])


def through_nodes(grid: Grid, means: Array, kick: Array, masses: Array) -> Array:
    """Two kicks of half the variance: onto a lattice of nodes, and from there to the cells.

    The nodes' spacing is in proportion to the kick, so each half spans as many on any grid.
    """
    variance, window = _NODES[means.dtype.name]
    nodes_per_kick = math.sqrt(2 * variance)
    scale = nodes_per_kick / kick
    most_scale = nodes_per_kick / (LEAST_CELLS_PER_KICK * max(grid.spacing))
    # No cell sees the outermost nodes, which collect whatever lands far outside the box.
    reaches = [
        math.ceil(most_scale * (upper - lower) / 2) + window + 1
        for lower, upper in zip(grid.lower, grid.upper, strict=True)
    ]

    def near(axis: int, coordinates: Array) -> tuple[Array, Array]:
        """The first of the nodes round each coordinate, and the weights of all of them."""
        middle, reach = (grid.lower[axis] + grid.upper[axis]) / 2, reaches[axis]
        place = jnp.clip((coordinates - middle) * scale, -reach, reach)
        below = jnp.floor(place)
        gaps = (place - below)[:, None] + (window // 2 - 1 - jnp.arange(window, dtype=place.dtype))
        return below.astype(jnp.int32) + reach, jnp.exp(gaps**2 * (-0.5 / variance))

    def deposit(nodes: Array, batch: tuple[Array, Array]) -> tuple[Array, None]:
        points, amounts = batch
        firsts, weights = zip(*map(near, range(grid.dimension), points.T), strict=True)
        for axis, weight in enumerate(weights):
            amounts = amounts[..., None] * weight.reshape(-1, *[1] * axis, window)
        axes = tuple(range(grid.dimension))
        layout = lax.ScatterDimensionNumbers(tuple(k + 1 for k in axes), (), axes)
        return lax.scatter_add(nodes, jnp.stack(firsts, -1), amounts, layout, mode="clip"), None

    nodes = jnp.zeros([2 * reach + window for reach in reaches], masses.dtype)
    size = min(len(masses), max(_BATCH_ENTRIES // window**grid.dimension, 1))
    nodes, _ = lax.scan(deposit, nodes, (_in_batches(means, size), _in_batches(masses, size)))
    nodes *= jnp.sum(masses) / jnp.sum(nodes)  # a long sum rounds its least terms away
    for axis, spacing in enumerate(grid.spacing):
        first, weights = near(axis, grid.centres(axis, masses.dtype))
        weights *= spacing * scale / math.sqrt(2 * math.pi * variance)
        nodes = jnp.moveaxis(_weighted_rows(nodes, first, weights), 0, -1)
    return nodes


def _in_batches(array: Array, size: int) -> Array:
    widths = [(0, -len(array) % size)] + [(0, 0)] * (array.ndim - 1)
    return jnp.pad(array, widths).reshape(-1, size, *array.shape[1:])


def _weighted_rows(array: Array, first: Array, weights: Array) -> Array:
    """Row i of the result is the sum over k of weights[i, k] array[first[i] + k]."""

    def row(one: tuple[Array, Array]) -> Array:
        return jnp.tensordot(one[1], lax.dynamic_slice_in_dim(array, one[0], len(one[1])), 1)

    size = max(_BATCH_ENTRIES // (weights.shape[1] * array[0].size), 1)
    return lax.map(row, (first, weights), batch_size=min(size, len(first)))
