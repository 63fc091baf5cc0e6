"""A box cut into equal cells, and integrals over it."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from langevin_jax.core.errors import is_concrete, validate_count
from langevin_jax.numerics.matrices import full_precision

MOST_VALUES = 2**30
MOST_CELLS = 2**26
LEAST_CELLS_PER_AXIS = 8


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, init=False)
class Grid:
    """The box from `lower` to `upper` in 1 to 3 dimensions, cut into `shape` equal cells.

    A density on it is an array of values at the cells' centres. The methods accept leading axes,
    such as time.

    Args:
        lower: The box's least corner. A single number serves every axis.
        upper: Its greatest corner.
        shape: The number of cells along each axis.
        walls: Whether the box's sides are real, reflecting walls. By default the box stands for
            all of space, and a density that reaches its sides is refused.

    >>> grid = Grid(lower=(-6, -6), upper=(6, 6), shape=(128, 128))
    >>> grid.points.shape, grid.spacing
    ((128, 128, 2), (0.09375, 0.09375))
    """

    lower: tuple[float, ...]
    upper: tuple[float, ...]
    shape: tuple[int, ...]
    walls: bool

    def __init__(
        self,
        lower: float | Sequence[float],
        upper: float | Sequence[float],
        shape: int | Sequence[int],
        *,
        walls: bool = False,
    ) -> None:
        if not is_concrete(lower, upper, shape):
            raise TypeError("A Grid is compiled in, so its corners and shape cannot be traced.")
        sizes = {np.shape(value) for value in (lower, upper, shape)} - {()}
        if len(sizes) > 1 or not sizes <= {(1,), (2,), (3,)}:
            raise ValueError(
                "lower, upper and shape must be numbers, or have one entry for each of 1 to 3 "
                f"axes, but they are {lower}, {upper} and {shape}."
            )
        low, high, counts = np.broadcast_arrays(np.atleast_1d(lower), upper, shape)
        if not (np.isfinite(low) & np.isfinite(high) & (low < high)).all():
            raise ValueError(f"lower must be finite and below upper, not {lower} and {upper}.")
        cells = tuple(validate_count("shape", n, LEAST_CELLS_PER_AXIS) for n in counts.tolist())
        if math.prod(cells) > MOST_CELLS:
            raise ValueError(
                f"A grid may have {MOST_CELLS:,} cells, not {math.prod(cells):,}. Use fewer cells "
                "and a higher order."
            )
        vars(self).update(
            lower=tuple(map(float, low)), upper=tuple(map(float, high)), shape=cells, walls=walls
        )

    @property
    def dimension(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def spacing(self) -> tuple[float, ...]:
        return tuple(
            (b - a) / n for a, b, n in zip(self.lower, self.upper, self.shape, strict=True)
        )

    @property
    def cell_volume(self) -> float:
        return math.prod(self.spacing)

    @property
    def cell_axes(self) -> tuple[int, ...]:
        """The axes of an array that run over cells: its last ones."""
        return tuple(range(-self.dimension, 0))

    @property
    def axes(self) -> tuple[Array, ...]:
        """The centres' coordinates along each axis."""
        return tuple(self.centres(axis) for axis in range(self.dimension))

    @property
    def points(self) -> Array:
        """The centres, of shape (*shape, dimension)."""
        return self.points_as(float)

    @functools.partial(jax.jit, static_argnames=("axis", "dtype"))
    def centres(self, axis: int, dtype: DTypeLike = float) -> Array:
        middle = (self.lower[axis] + self.upper[axis]) / 2
        offsets = jnp.arange(self.shape[axis], dtype=dtype) - (self.shape[axis] - 1) / 2
        return middle + offsets * self.spacing[axis]

    @functools.partial(jax.jit, static_argnames="dtype")
    def points_as(self, dtype: DTypeLike) -> Array:
        axes = [self.centres(axis, dtype) for axis in range(self.dimension)]
        return jnp.stack(jnp.meshgrid(*axes, indexing="ij"), axis=-1)

    def values(self, values: ArrayLike, name: str = "the density") -> Array:
        """`values` as a float array whose last axes are the grid's, or a refusal."""
        array = jnp.asarray(values)
        if self.dimension == 1 and array.shape == (*self.shape, 1):  # made from `points`
            array = array[:, 0]
        if array.shape[-self.dimension :] != self.shape:
            raise ValueError(f"The grid has shape {self.shape}, but {name} has {array.shape}.")
        if jnp.iscomplexobj(array):
            raise TypeError(f"{name.capitalize()} must be real, not {array.dtype}.")
        return array if array.dtype in (jnp.float32, jnp.float64) else array.astype(float)

    @jax.jit
    def integrate(self, values: ArrayLike) -> Array:
        """The integral over the box."""
        return jnp.sum(self.values(values, "the integrand"), self.cell_axes) * self.cell_volume

    def marginal(self, density: ArrayLike, axis: int) -> Array:
        """The density of one coordinate."""
        axis = range(self.dimension)[axis]
        others = tuple(k - self.dimension for k in range(self.dimension) if k != axis)
        return jnp.sum(self.values(density), axis=others) * (self.cell_volume / self.spacing[axis])

    @jax.jit
    @full_precision
    def mean(self, density: ArrayLike) -> Array:
        """Of shape (..., dimension)."""
        masses, points = self._masses_and_points(density)
        return masses @ points

    @jax.jit
    @full_precision
    def covariance(self, density: ArrayLike) -> Array:
        """Of shape (..., dimension, dimension)."""
        masses, points = self._masses_and_points(density)
        centred = points - (masses @ points)[..., None, :]
        return (masses[..., None] * centred).mT @ centred

    def _masses_and_points(self, density: ArrayLike) -> tuple[Array, Array]:
        values = self.values(density)
        flat = values.reshape(*values.shape[: -self.dimension], self.size)
        points = self.points_as(values.dtype).reshape(self.size, self.dimension)
        return flat / jnp.sum(flat, axis=-1, keepdims=True), points


def require_grid(grid: Any, num_records: int = 1) -> Grid:
    if not isinstance(grid, Grid):
        raise TypeError(f"grid must be an lj.flows.Grid, not {type(grid).__name__}.")
    if num_records * grid.size > MOST_VALUES:
        raise MemoryError(
            f"{num_records:,} densities of {grid.size:,} cells would take at least "
            f"{4e-9 * num_records * grid.size:,.1f} GB. Ask for at most "
            f"{MOST_VALUES // grid.size:,} in one call."
        )
    return grid


def cell_sums(grid: Grid, *arrays: Array) -> Array:
    """Each array's sum over the cells, stacked."""
    return jnp.sum(_folded(jnp.add, grid, arrays), -1)


def cell_maxima(grid: Grid, *arrays: Array) -> Array:
    """Each array's greatest value over the cells, stacked."""
    return jnp.max(_folded(jnp.maximum, grid, arrays), -1)


def _folded(join: Callable[[Array, Array], Array], grid: Grid, arrays: Sequence[Array]) -> Array:
    # On a CPU a short reduction is not vectorised, and stores its terms. Joining slices is neither.
    count = math.gcd(grid.size, 8)
    rows = (x.reshape(*x.shape[: -grid.dimension], count, grid.size // count) for x in arrays)
    return jnp.stack([functools.reduce(join, jnp.unstack(x, axis=-2)) for x in rows])


def sides(values: Array, axis: int) -> tuple[Array, Array]:
    """The values below and above each face between two cells along `axis`."""
    return (
        jax.lax.slice_in_dim(values, 0, -1, axis=axis),
        jax.lax.slice_in_dim(values, 1, None, axis=axis),
    )


def to_cells(on_faces: Array, axis: int) -> tuple[Array, Array]:
    """For each cell, the value on its lower face and on its upper face; zero on the box's sides."""
    widths = [(1, 1) if k == axis else (0, 0) for k in range(on_faces.ndim)]
    return sides(jnp.pad(on_faces, widths), axis)
