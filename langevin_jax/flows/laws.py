"""The ways to state a law, and their masses on a grid's cells."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from langevin_jax.core.pytree import is_numeric, pytree_dataclass
from langevin_jax.flows.faults import Fault, GridError, guarded
from langevin_jax.flows.fields import at_points
from langevin_jax.flows.grid import Grid, cell_sums, require_grid
from langevin_jax.numerics.gaussian import Gaussian


@pytree_dataclass
class PointMass:
    """All of the mass at one position, which need not be a cell's centre."""

    position: Any


type Law = ArrayLike | Gaussian | PointMass | Callable[[Array], Array]
type CheckedLaw = Array | Gaussian | PointMass


def read_law(law: Law, grid: Grid, name: str = "the initial density") -> CheckedLaw:
    """Check a law's type and shape. A function becomes its values on the grid."""
    if isinstance(law, Gaussian):
        if law.mean.shape != (grid.dimension,):
            raise ValueError(
                f"The grid has {grid.dimension} axes, but the mean of {name} has shape "
                f"{law.mean.shape}."
            )
        return law
    if isinstance(law, PointMass):
        position = jnp.atleast_1d(jnp.asarray(law.position))
        if position.shape != (grid.dimension,):
            raise ValueError(
                f"The grid has {grid.dimension} axes, but the point has shape {position.shape}."
            )
        return PointMass(position.astype(jnp.result_type(position, float)))
    if callable(law):
        law = at_points(law, grid.points)
    if not (is_numeric(law) or isinstance(law, list)):
        raise TypeError(
            f"{name.capitalize()} must be an array, a function of one position, a Gaussian or a "
            f"PointMass, not {type(law).__name__}. For a target's law use stationary_density."
        )
    values = grid.values(law, name)
    if values.shape != grid.shape:
        raise ValueError(f"The grid has shape {grid.shape}, but {name} has {values.shape}.")
    return values


def masses_of(
    law: CheckedLaw, grid: Grid, order: int = 2, name: str = "The initial density"
) -> tuple[Array, list[Fault]]:
    """Cell masses that sum to one. A point's are exact for polynomials of degree below `order`."""
    if isinstance(law, PointMass):
        return _point_masses(law.position, grid, order)
    if isinstance(law, Gaussian):
        masses = law.density(grid.points_as(law.mean.dtype)) * grid.cell_volume
        total = jnp.sum(masses)
        return masses / total, _gaussian_faults(law, total, grid)
    (total,) = cell_sums(grid, jnp.where(law < 0, -jnp.inf, law))  # one pass serves the checks too
    faults = [
        Fault(~(total < jnp.inf), f"{name} is not finite everywhere."),
        Fault(total < 0, f"{name} is negative, down to {{:.3g}}.", jnp.min(law)),
        Fault(total == 0, f"{name} is zero all over the grid."),
    ]
    return law / jnp.expand_dims(total, grid.cell_axes), faults


def _gaussian_faults(law: Gaussian, total: Array, grid: Grid) -> list[Fault]:
    widths = jnp.diag(jnp.linalg.inv(law.covariance)) ** -0.5 / jnp.array(grid.spacing)
    return [
        Fault(
            ~(jnp.min(widths) >= 0.7),
            "The grid is too coarse for the Gaussian, whose standard deviation spans {:.2g} cells. "
            "Use more cells, or a PointMass.",
            jnp.nan_to_num(jnp.min(widths)),
            GridError,
        ),
        Fault(
            ~(total > (0 if grid.walls else 1 - 1e-3)),
            "The grid cuts off {:.2g} of the Gaussian's mass. Enlarge the box.",
            1 - total,
            GridError,
        ),
    ]


def _point_masses(position: Array, grid: Grid, order: int) -> tuple[Array, list[Fault]]:
    """The weights of Lagrange interpolation at the point; above order 2 some are negative."""
    factors = []
    for x, lower, spacing, n in zip(position, grid.lower, grid.spacing, grid.shape, strict=True):
        nodes = np.arange(min(order, n))
        index = jnp.clip((x - lower) / spacing - 0.5, 0, n - 1)
        first = jnp.clip(jnp.floor(index).astype(int) - (len(nodes) // 2 - 1), 0, n - len(nodes))
        same = nodes[:, None] == nodes
        gaps = jnp.asarray(nodes[:, None] - nodes + same, x.dtype)
        weights = jnp.prod(jnp.where(same, 1, (index - (first + nodes)) / gaps), axis=1)
        factors.append(jnp.zeros(n, x.dtype).at[first + nodes].set(weights.astype(x.dtype)))
    masses = functools.reduce(lambda a, b: a[..., None] * b, factors)
    return masses, [outside_fault(position, grid)]


def outside_fault(position: Array, grid: Grid) -> Fault:
    inside = (position >= jnp.array(grid.lower)) & (position <= jnp.array(grid.upper))
    return Fault(~inside.all(), "The point is not finite, or lies outside the grid.", 0, GridError)


def support_fault(masses: Array, closed: Array) -> Fault:
    outside = jnp.sum(jnp.where(closed, jnp.abs(masses), 0))
    return Fault(
        outside > 1e-6, "The start has {:.2g} of its mass where the target has none.", outside
    )


def discretize(law: Law, grid: Grid) -> Array:
    """The density on `grid`, with mass one, of an array, a function, a Gaussian or a PointMass.

    >>> grid = Grid(-6, 6, 64)
    >>> print(f"{grid.mean(discretize(Gaussian.of(1.0, 0.25), grid))[0]:.4f}")
    1.0000
    """
    return _discretize(read_law(law, require_grid(grid), "the density"), grid)


@guarded()
def _discretize(law: CheckedLaw, grid: Grid) -> tuple[Array, list[Fault]]:
    masses, faults = masses_of(law, grid, name="The density")
    return masses / grid.cell_volume, faults
