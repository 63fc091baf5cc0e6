"""W1 and W2 between Gaussians and between grid densities. Arguments are as for `kl`."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from langevin_jax.core.extras import import_extra
from langevin_jax.flows.divergences import compare
from langevin_jax.flows.faults import Fault
from langevin_jax.flows.grid import Grid
from langevin_jax.flows.host import on_host
from langevin_jax.flows.laws import Law
from langevin_jax.flows.line import Line, transport_cost
from langevin_jax.numerics import gaussian
from langevin_jax.numerics.gaussian import Gaussian
from langevin_jax.numerics.norms import safe_sqrt
from langevin_jax.numerics.roots import NotConvergedError

MOST_CELLS_FOR_W1 = 2**14


def wasserstein1(p: Law, q: Law, grid: Grid | None = None) -> Array:
    """W1(p, q), the least E |X - Y| over couplings.

    In 1-D it is exact, for densities that are even within each cell. Above, even Gaussians have no
    closed form and need a grid, of at most 128^2 or 25^3 cells; POT, from the `transport` extra,
    then solves the problem between the centres exactly.

    >>> print(f"{wasserstein1(Gaussian.of(0.0, 4.0), Gaussian.of(0.0, 1.0)):.4f}")  # E |Z|
    0.7979
    """
    return compare(p, q, grid, _gaussian_w1, _grid_w1)


def wasserstein2(p: Law, q: Law, grid: Grid | None = None) -> Array:
    """W2(p, q), the root of the least E |X - Y|^2 over couplings.

    It is exact for Gaussians, and in 1-D for densities that are even within each cell. Above,
    OTT-JAX, from the `transport` extra, gives the Sinkhorn divergence at a blur of one cell: an
    estimate of order 2 for smooth densities, which is exact for a shift, however small.

    >>> print(f"{wasserstein2(Gaussian.of([3.0, 0.0]), Gaussian.of([0.0, 4.0])):.3f}")
    5.000
    """
    return compare(p, q, grid, gaussian.wasserstein2, _grid_w2)


def _gaussian_w1(p: Gaussian, q: Gaussian) -> Array:
    if p.dimension > 1:
        raise ValueError(
            "W1 between Gaussians has no closed form above one dimension. Pass a grid, or use "
            "wasserstein2, which bounds it from above."
        )
    shift = jnp.abs(p.mean - q.mean)[0]
    spread = jnp.abs(safe_sqrt(p.covariance) - safe_sqrt(q.covariance))[0, 0]
    z = jnp.where(spread > shift / 40, shift / jnp.where(spread > 0, spread, 1), 40)
    return shift * jax.lax.erf(z / 2**0.5) + spread * math.sqrt(2 / math.pi) * jnp.exp(-(z**2) / 2)


def _each_pair(cost: Callable[[Array, Array], Array], p: Array, q: Array, grid: Grid) -> Array:
    flat = p.reshape(-1, grid.size), q.reshape(-1, grid.size)
    return jax.lax.map(lambda pair: cost(*pair), flat).reshape(p.shape[: -grid.dimension])


def _on_line(p: Array, q: Array, grid: Grid, order: int) -> Array:
    def cost(p: Array, q: Array) -> Array:
        return transport_cost(Line.of_cells(p, grid), Line.of_cells(q, grid), order)

    return _each_pair(cost, p, q, grid)


def _unsolved(distance: Array) -> list[Fault]:
    message = "The optimal transport solver did not converge. Use fewer cells, or float64."
    return [Fault(jnp.isnan(distance), message, error=NotConvergedError)]


def _grid_w1(p: Array, q: Array, grid: Grid) -> tuple[Array, list[Fault]]:
    if grid.dimension == 1:
        return _on_line(p, q, grid, 1), []
    if grid.size > MOST_CELLS_FOR_W1:
        raise ValueError(f"W1 takes grids of up to {MOST_CELLS_FOR_W1:,} cells, not {grid.size:,}.")
    pot = import_extra("ot", "transport")

    def best_test_function(excess: np.ndarray, points: np.ndarray) -> np.ndarray:
        """The 1-Lipschitz function with the largest integral against `excess`."""
        from scipy.spatial.distance import cdist

        floor = 1e-6 * np.abs(excess).mean()  # shared mass stays put, and the faintest is left out
        sources, sinks = excess > floor, excess < -floor
        if not (sources.any() and sinks.any()):
            return np.zeros(len(excess))
        supply, demand = (excess[cells] / excess[cells].sum() for cells in (sources, sinks))
        _, log = pot.emd(supply, demand, cdist(points[sources], points[sinks]), 10**8, log=True)
        parts = np.array_split(points, 32)
        values = np.concatenate([np.min(cdist(x, points[sinks]) - log["v"], axis=1) for x in parts])
        return values - values.mean() + (np.nan if log["warning"] else 0)

    def cost(p: Array, q: Array) -> Array:
        points = grid.points_as(p.dtype).reshape(grid.size, -1)
        return on_host(best_test_function, grid.size, p - q, points) @ (p - q)

    distance = _each_pair(cost, p, q, grid)
    return distance, _unsolved(distance)


def _grid_w2(p: Array, q: Array, grid: Grid) -> tuple[Array, list[Fault]]:
    if grid.dimension == 1:
        return safe_sqrt(_on_line(p, q, grid, 2)), []
    geometry = import_extra("ott.geometry.grid", "transport").Grid
    divergence = import_extra("ott.tools.sinkhorn_divergence", "transport").sinkhorn_divergence
    axes = [grid.centres(axis, p.dtype) for axis in range(grid.dimension)]
    threshold = 1e-4 if p.dtype == jnp.float32 else 1e-7

    def cost(p: Array, q: Array) -> Array:
        value, details = divergence(
            geometry,
            x=axes,
            epsilon=2 * max(grid.spacing) ** 2,
            a=p + 1e-30,  # empty cells would have infinite potentials
            b=q + 1e-30,
            share_epsilon=False,
            solve_kwargs={"threshold": threshold, "max_iterations": 20_000},
        )
        return safe_sqrt(value) * jnp.where(jnp.all(jnp.array(details.converged)), 1, jnp.nan)

    distance = _each_pair(cost, p, q, grid)
    return distance, _unsolved(distance)
