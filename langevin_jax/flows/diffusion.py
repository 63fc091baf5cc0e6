"""The law of the diffusion itself."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from langevin_jax.core.errors import validate_count
from langevin_jax.core.target import Target
from langevin_jax.flows.chebyshev import Propagator
from langevin_jax.flows.differences import difference_stencil
from langevin_jax.flows.faults import Fault, GridError, guarded
from langevin_jax.flows.fields import evaluate, require_unconstrained, trace_field
from langevin_jax.flows.grid import Grid, require_grid
from langevin_jax.flows.laws import CheckedLaw, Law, PointMass, masses_of, read_law, support_fault
from langevin_jax.flows.rates import jump_rates, jump_stencil
from langevin_jax.flows.resolution import strain, strain_faults
from langevin_jax.flows.stepping import march, read_times

ORDERS = (2, 4, 6, 8, 10, 12)


def fokker_planck(
    target: Target,
    grid: Grid,
    initial_density: Law,
    times: ArrayLike,
    *,
    temperature: ArrayLike = 1.0,
    order: int = 2,
    max_steps: int = 100_000,
) -> Array:
    """The density of dX = f(X) dt + sqrt(2T) dB: the solution of dp/dt = T Laplacian p - div(f p).

    For a potential this is also the Wasserstein gradient flow of KL from the target. The solver
    picks its own steps and keeps their error near rounding, so the error is the grid's.

    Args:
        target: A potential, a log density or a drift, of a position of shape (dimension,).
        grid: It must hold the density at every time, with cells across which U/T changes little.
        initial_density: Values on the grid or a function of one position (both are scaled to mass
            one), a `Gaussian` or a `PointMass`. Its dtype is the result's.
        times: Increasing times, or a single time.
        temperature: T, which must be positive.
        order: Of the error in the cell width. Order 2 keeps positivity and a potential's target
            exactly. Orders 4 to 12, for smooth problems, keep both up to their far smaller error.
        max_steps: The most steps from one time to the next; each spans many stencil applications.

    Returns:
        Densities of shape (time, *grid.shape). Under `jit` a failure gives NaN.

    Raises:
        GridError: The grid cuts off mass or is too coarse.

    >>> import langevin_jax as lj
    >>> grid, target = Grid(-6, 6, 96), lj.Potential(lambda x: jnp.sum(x**2) / 2)
    >>> density = fokker_planck(target, grid, PointMass(2.0), [0.5, 1.0], order=8)
    >>> print(f"{grid.mean(density)[-1, 0]:.4f} {2 / jnp.e:.4f}")
    0.7358 0.7358
    """
    times = read_times(times)
    require_grid(grid, times.size)
    if validate_count("order", order) not in ORDERS:
        raise ValueError(f"order must be one of {ORDERS}, not {order}.")
    if order > 2 and grid.walls:
        raise ValueError("The error at a wall is of order 2, so a grid with walls needs order=2.")
    law = read_law(initial_density, grid)
    max_steps = validate_count("max_steps", max_steps)
    target = trace_field(require_unconstrained(target), grid.dimension, law)
    return _evolve(target, grid, law, times, temperature, order, max_steps)


@guarded("order")
def _evolve(
    target: Target,
    grid: Grid,
    law: CheckedLaw,
    times: Array,
    temperature: ArrayLike,
    order: int,
    max_steps: Array,
) -> tuple[Array, list[Fault]]:
    masses, faults = masses_of(law, grid, order)
    field = evaluate(target, grid, temperature, masses.dtype)
    if order == 2:
        stencil = jump_stencil(jump_rates(field.climbs, grid, field.temperature), grid)
        support = support_fault(masses, field.closed())
    else:
        stencil = difference_stencil(field, grid, order)
        support = Fault(field.closed().any(), "A potential that is infinite needs order=2.")
    propagator = Propagator(stencil, max(grid.shape))
    worst = strain(grid, field.roughness, masses)
    needed = jnp.max(jnp.diff(jnp.atleast_1d(times), prepend=0)) / propagator.longest_step
    too_long = Fault(
        jnp.isfinite(needed) & (needed > max_steps),
        "Reaching these times takes at least {:,.0f} steps, more than max_steps. Raise it, or use "
        "stationary_density for the long run.",
        needed,
    )

    def attempt(state: tuple[Array, Array], step: Array) -> tuple[tuple, Array, Array]:
        masses, accepted, proposal = propagator.attempt(state[0], step)
        worst = jnp.maximum(state[1], strain(grid, field.roughness, masses))
        return (masses, worst), accepted, proposal

    squared_speed = jnp.sum(jnp.abs(masses)[..., None] * field.drift**2) / field.temperature
    (_, worst), records, faults = march(
        attempt,
        (masses, worst),
        propagator.first_step(squared_speed),
        times,
        max_steps,
        [*faults, *field.faults, support, *strain_faults(worst), too_long],
        record=lambda state: state[0],
    )
    if isinstance(law, PointMass) and order > 2:  # its high-order masses are not a density
        at_start = (times == 0).reshape(times.shape + (1,) * grid.dimension)
        records = jnp.where(at_start, masses_of(law, grid)[0], records)
    density, ripples = _without_negatives(records, grid)
    return density, [*faults, *strain_faults(worst), ripples]


def _without_negatives(masses: Array, grid: Grid) -> tuple[Array, Fault]:
    """Clip what truncation left below zero, without hiding empty cells from derivatives."""
    deficit = lax.stop_gradient(jnp.maximum(-masses, 0))
    negative = jnp.sum(deficit, grid.cell_axes, keepdims=True)
    fault = Fault(
        negative > 1e-4,
        "The grid is too coarse for the density, which came out negative with mass {:.2g}. Use "
        "more cells, a later first time, or order=2.",
        negative,
        GridError,
    )
    return (masses + deficit) / ((1 + negative) * grid.cell_volume), fault
