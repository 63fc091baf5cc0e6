"""How long the diffusion takes to leave a region."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from langevin_jax.core.target import Target
from langevin_jax.flows.faults import Fault, guarded
from langevin_jax.flows.fields import Field, at_points, evaluate, require_unconstrained, trace_field
from langevin_jax.flows.grid import Grid, sides, to_cells
from langevin_jax.flows.rates import bernoulli, jump_rates
from langevin_jax.flows.resolution import strain, strain_faults
from langevin_jax.flows.sparse import require_solvable, solve_with_sink
from langevin_jax.numerics.roots import NotConvergedError


def mean_exit_time(
    target: Target,
    grid: Grid,
    region: Callable[[Array], ArrayLike] | None = None,
    *,
    temperature: ArrayLike = 1.0,
) -> Array:
    """From each cell's centre, the mean time until the diffusion first leaves a region.

    Args:
        region: By default the grid's box. Otherwise a function of one position that is negative
            inside and crosses zero at the boundary, such as `lambda x: x @ x - 1`; the error is
            then of order 2 in the cell width. A function that is `True` inside works too, at
            order 1. Where the region reaches past the box, the box's sides reflect.

    Returns:
        Times of the grid's shape; zero outside the region.

    >>> import langevin_jax as lj
    >>> times = mean_exit_time(lj.Drift(lambda x: 0 * x), Grid(-1, 1, 101))
    >>> print(f"{times[50]:.3f}")  # (1 - x^2) / 2
    0.500
    """
    require_solvable(grid)
    level = None
    if region is not None:

        def signed(position: Array) -> Array:
            value = jnp.asarray(region(position))
            return jnp.where(value, -1.0, 1.0) if value.dtype == bool else value

        level = grid.values(at_points(signed, grid.points), "the region's function over it")
    target = trace_field(require_unconstrained(target), grid.dimension)
    return _exit_time(target, grid, level, temperature)


def _escape_rate(climb: Array, fraction: Array | float, diffusion: Array) -> Array:
    """Across a boundary that lies `fraction` of a cell away, where a whole cell rises `climb`."""
    closed = jnp.isinf(climb)
    return jnp.where(
        closed, 0, diffusion / fraction * bernoulli(fraction * jnp.where(closed, 0, climb))
    )


def _box_sink(field: Field, grid: Grid) -> Array:
    sink = jnp.zeros_like(field.roughness)
    for axis, spacing in enumerate(grid.spacing):
        slope = -field.drift[..., axis] * (spacing / field.temperature)
        for side, climb in ((0, -slope), (-1, slope)):
            edge = (slice(None),) * axis + (side,)
            sink = sink.at[edge].add(_escape_rate(climb[edge], 0.5, field.temperature / spacing**2))
    return sink


def _region_sink(field: Field, grid: Grid, level: Array) -> Array:
    sink = jnp.zeros_like(field.roughness)
    for axis, (spacing, climb) in enumerate(zip(grid.spacing, field.climbs, strict=True)):
        below, above = sides(level, axis)
        for here, there, rise, face in ((below, above, climb, 1), (above, below, -climb, 0)):
            crosses = (here < 0) & (there >= 0)
            fraction = jnp.maximum(here / jnp.where(crosses, here - there, 1), 1e-6)
            rate = _escape_rate(rise, fraction, field.temperature / spacing**2)
            sink += to_cells(jnp.where(crosses, rate, 0), axis)[face]
    return sink


@guarded()
def _exit_time(
    target: Target, grid: Grid, level: Array | None, temperature: ArrayLike
) -> tuple[Array, list[Fault]]:
    field = evaluate(target, grid, temperature, float)
    faults, inside = list(field.faults), ~field.closed()
    if level is None:
        sink = _box_sink(field, grid)
    else:
        sink, inside = _region_sink(field, grid, level), inside & (level < 0)
        faults += [
            Fault(~jnp.isfinite(level).all(), "The region's function is not finite on the grid."),
            Fault(
                ~(level < 0).any() | (level < 0).all(),
                "The region's boundary does not cross the grid. Its function must be negative, or "
                "True, in some cells and not in others.",
            ),
        ]
    climbs = [
        jnp.where(jnp.logical_and(*sides(inside, axis)), climb, jnp.inf)
        for axis, climb in enumerate(field.climbs)
    ]
    rates = jump_rates(climbs, grid, field.temperature)
    sink = jnp.where(inside, sink, 1)
    times = solve_with_sink(rates, sink, inside.astype(sink.dtype), backward=True)

    # The grid is judged on where a chain spends its life, started where the forces are weakest.
    calmest = jnp.argmin(jnp.where(inside, jnp.sum(field.drift**2, axis=-1), jnp.inf))
    start = (jnp.arange(grid.size) == calmest).reshape(grid.shape).astype(sink.dtype)
    visits = solve_with_sink(*lax.stop_gradient((rates, sink)), start)
    worst = strain(grid, field.roughness, visits / jnp.sum(visits))
    unsolved = Fault(
        ~jnp.isfinite(times).all(),
        "The solve for the exit time did not converge: from some cells the exit cannot be reached, "
        "or takes too long to resolve. Shrink the region, or raise the temperature.",
        error=NotConvergedError,
    )
    edge, coarse = strain_faults(worst)
    return times, [*faults, unsolved, coarse, *([] if level is None else [edge])]
