"""Whether a grid is large enough and fine enough for the densities that it carries."""

import jax
import jax.numpy as jnp
from jax import Array

from langevin_jax.flows.faults import Fault, GridError
from langevin_jax.flows.grid import Grid, cell_sums

EDGE_LIMIT = 1e-3  # a Gaussian reaches it 3.5 standard deviations out
COARSENESS_LIMIT = 1.0  # a Gaussian target reaches it when cells are one standard deviation wide


def edge_density(grid: Grid, masses: Array) -> Array:
    """The greatest marginal density on a side of the box, in units of that marginal's spread.

    It is a few times the mass that the box cuts off, and does not depend on the number of cells.
    """
    worst = jnp.zeros((), masses.dtype)
    for axis in range(0 if grid.walls else grid.dimension):
        # As products, these sums are several times faster on a CPU.
        others = [k for k in range(grid.dimension) if k != axis]
        ones = jnp.ones([grid.shape[k] for k in others], masses.dtype)
        layout = others, list(range(len(others)))
        marginal = jnp.abs(jnp.tensordot(jax.lax.stop_gradient(masses), ones, layout))
        index = jnp.arange(len(marginal), dtype=masses.dtype)
        variance = marginal @ (index - marginal @ index) ** 2
        worst = jnp.maximum(worst, jnp.maximum(marginal[0], marginal[-1]) * jnp.sqrt(1 + variance))
    return worst


def strain(grid: Grid, roughness: Array, masses: Array) -> Array:
    """The edge density, and the root mean square change of U/T across a cell."""
    (coarseness,) = jnp.sqrt(cell_sums(grid, jnp.abs(jax.lax.stop_gradient(masses)) * roughness))
    return jnp.stack([edge_density(grid, masses), coarseness])


def edge_fault(edge: Array) -> Fault:
    return Fault(
        edge > EDGE_LIMIT,
        "The grid cuts off mass: on a side of the box the density is {:.2g} per standard "
        f"deviation, and the limit is {EDGE_LIMIT}. Enlarge the box, check the potential's sign, "
        "or use Grid(..., walls=True) if the sides are real walls.",
        edge,
        GridError,
    )


def strain_faults(worst: Array) -> list[Fault]:
    edge, coarseness = worst
    coarse = Fault(
        coarseness > COARSENESS_LIMIT,
        "The grid is too coarse for the target: where the mass lies, U/T changes by {:.3g} across "
        f"a cell (root mean square), and the limit is {COARSENESS_LIMIT:g}. Use more cells or a "
        "smaller box.",
        coarseness,
        GridError,
    )
    return [edge_fault(edge), coarse]


def cut_fault(outside: Array) -> Fault:
    message = "The grid cuts off {:.2g} of the mass. Enlarge the box."
    return Fault(~(outside <= EDGE_LIMIT), message, outside, GridError)
