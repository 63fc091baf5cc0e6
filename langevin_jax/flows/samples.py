"""Samples against other samples, and against a density on a grid."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import gammaincc
from jax.typing import ArrayLike

from langevin_jax.core.errors import validate_count
from langevin_jax.flows.differences import second_difference
from langevin_jax.flows.faults import Fault, GridError, guarded
from langevin_jax.flows.grid import Grid, require_grid
from langevin_jax.flows.laws import Law, discretize
from langevin_jax.flows.line import Line, transport_cost
from langevin_jax.flows.resolution import cut_fault
from langevin_jax.numerics.norms import safe_sqrt
from langevin_jax.numerics.sorting import sort

LEAST_EXPECTED_COUNT = 10
_BATCH_VALUES = 2**16  # projections that are sorted at once


def _read(samples: ArrayLike, dimension: int | None = None) -> Array:
    array = jnp.asarray(samples)
    shaped = array[:, None] if array.ndim == 1 else array
    if shaped.ndim != 2 or not shaped.size or dimension not in (None, shaped.shape[1]):
        raise ValueError(f"Samples must have shape (n, {dimension or 'd'}), not {array.shape}.")
    return shaped.astype(jnp.promote_types(jnp.result_type(shaped, float), jnp.float32))


def _finite(samples: Array) -> Fault:
    bad = jnp.sum(~jnp.isfinite(samples))
    return Fault(bad > 0, "The samples hold {:,.0f} values that are not finite.", bad)


def _read_pair(
    samples: ArrayLike, other: Law, grid: Grid | None, order: int
) -> tuple[Array, Array]:
    if order not in (1, 2):
        raise ValueError(f"order must be 1 or 2, not {order!r}.")
    if grid is not None:
        return _read(samples, require_grid(grid).dimension), discretize(other, grid)
    first = _read(samples)
    return first, _read(other, first.shape[1])  # type: ignore[arg-type]


def wasserstein_1d(
    samples: ArrayLike, other: Law, grid: Grid | None = None, *, order: int = 2
) -> Array:
    """The exact W1 or W2 from 1-D samples to other samples or, given a grid, to a density on it.

    >>> float(wasserstein_1d(jnp.array([0.0, 1.0]), jnp.array([3.0, 2.0])))
    2.0
    """
    first, second = _read_pair(samples, other, grid, order)
    if first.shape[1] != 1:
        raise ValueError(f"Samples of shape {first.shape} are not 1-D; use sliced_wasserstein.")
    return _sliced(first, second, grid, jnp.ones((1, 1), first.dtype), order)


def sliced_wasserstein(
    key: Array,
    samples: ArrayLike,
    other: Law,
    grid: Grid | None = None,
    *,
    order: int = 2,
    num_directions: int = 128,
) -> Array:
    """The mean of W^order over random directions, to the power 1 / order.

    `samples` has shape (n, d). `other` holds any number of samples or, given a grid, is a density
    on it; above one dimension each cell's mass then sits at its centre. For laws that differ by a
    shift u, sliced W2 is |u| / sqrt(d). Two sets of draws from one law are about n^(-1/2) apart.
    """
    first, second = _read_pair(samples, other, grid, order)
    dimension = first.shape[1]
    count = 1 if dimension == 1 else validate_count("num_directions", num_directions)
    # Whole orthogonal frames have less variance than independent directions.
    width = min(dimension, count)
    noise = jax.random.normal(key, (-(-count // width), dimension, width), first.dtype)
    directions = jnp.linalg.qr(noise)[0].mT.reshape(-1, dimension)[:count]
    return _sliced(first, second, grid, directions, order)


@guarded("order")
def _sliced(
    samples: Array, other: Array, grid: Grid | None, directions: Array, order: int
) -> tuple[Array, list[Fault]]:
    def cost(direction: Array) -> Array:
        if grid is None and len(other) == len(samples):
            gaps = sort(samples @ direction) - sort(other @ direction)
            return jnp.mean(jnp.abs(gaps) ** order)
        if grid is None:
            second = Line.of_samples(other @ direction)
        elif grid.dimension == 1:
            direction, second = jnp.ones_like(direction), Line.of_cells(other, grid)
        else:
            positions = grid.points_as(other.dtype) @ direction
            second = Line.of_atoms(positions.reshape(-1), other.reshape(-1))
        return transport_cost(Line.of_samples(samples @ direction), second, order)

    count = len(samples) + (len(other) if grid is None else grid.size)
    # A remainder would be compiled on its own.
    size = math.gcd(len(directions), 1 << (_BATCH_VALUES // count).bit_length())
    mean = jnp.mean(jax.lax.map(cost, directions, batch_size=size))
    return mean if order == 1 else safe_sqrt(mean), [_finite(samples), _finite(other)]


def _counts(samples: Array, grid: Grid) -> Array:
    lower, spacing = jnp.array(grid.lower, samples.dtype), jnp.array(grid.spacing, samples.dtype)
    cells = jnp.floor((samples - lower) / spacing).clip(-1, max(grid.shape)).astype(jnp.int32)
    cells = jnp.where(cells < 0, max(grid.shape), cells)  # negative indices would wrap around
    return jnp.zeros(grid.shape, jnp.int32).at[tuple(cells.T)].add(1, mode="drop")


def histogram(samples: ArrayLike, grid: Grid) -> Array:
    """The density on `grid` of samples of shape (n, dimension), for any of the grid distances."""
    return _histogram(_read(samples, require_grid(grid).dimension), grid)


@guarded()
def _histogram(samples: Array, grid: Grid) -> tuple[Array, list[Fault]]:
    counts = _counts(samples, grid)
    inside = jnp.sum(counts)
    density = counts.astype(samples.dtype) / (inside.astype(samples.dtype) * grid.cell_volume)
    return density, [_finite(samples), cut_fault((len(samples) - inside) / len(samples))]


class GoodnessOfFit(NamedTuple):
    """Pearson's test. A tiny `p_value` says that the samples do not come from the density.

    Attributes:
        chi_square: An unbiased estimate of chi2(the samples' law, the density) over the cells.
    """

    statistic: Array
    degrees_of_freedom: Array
    p_value: Array
    chi_square: Array


def goodness_of_fit(samples: ArrayLike, density: Law, grid: Grid) -> GoodnessOfFit:
    """Test whether independent samples, such as one from each chain, come from a smooth density.

    Cells that expect fewer than 10 samples are pooled with everything outside the box.

    >>> import langevin_jax as lj
    >>> draws = 1.1 * jax.random.normal(jax.random.key(0), (10_000,))
    >>> bool(goodness_of_fit(draws, lj.flows.Gaussian.of(0.0), Grid(-6, 6, 48)).p_value < 1e-6)
    True
    """
    samples = _read(samples, require_grid(grid).dimension)
    return _goodness_of_fit(samples, discretize(density, grid), grid)


@guarded()
def _goodness_of_fit(
    samples: Array, density: Array, grid: Grid
) -> tuple[GoodnessOfFit, list[Fault]]:
    # A million samples can tell a cell's mass from its centre's density times its volume.
    for axis in range(grid.dimension):
        curvature = second_difference(density, axis, 4)
        density += curvature / 24 + second_difference(curvature, axis, 2) / 1920
    total = len(samples)
    counts, expected = _counts(samples, grid), density * (total * grid.cell_volume)
    alone = expected >= LEAST_EXPECTED_COUNT
    pool = jnp.sum(jnp.where(alone, 0, expected))
    pool_excess = total - jnp.sum(jnp.where(alone, counts, 0)) - pool
    statistic = jnp.sum(jnp.where(alone, (counts - expected) ** 2 / expected.clip(1), 0))
    statistic += pool_excess**2 / pool.clip(LEAST_EXPECTED_COUNT)
    degrees = jnp.sum(alone) - 1 + (pool / LEAST_EXPECTED_COUNT).clip(0, 1)
    sparse = Fault(
        (pool > total / 2) | (degrees < 1),
        f"Most of the mass lies in cells that expect fewer than {LEAST_EXPECTED_COUNT} samples, so "
        "the test would be blind. Use more samples or fewer cells.",
        error=GridError,
    )
    p_value = gammaincc(degrees / 2, statistic / 2)
    result = GoodnessOfFit(statistic, degrees, p_value, (statistic - degrees) / total)
    return result, [_finite(samples), sparse]
