"""The long run: the stationary law, and the rate at which it is reached."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from langevin_jax.core.target import Target
from langevin_jax.flows.faults import Fault, guarded
from langevin_jax.flows.fields import (
    Field,
    climbs_of,
    evaluate,
    gibbs_masses,
    require_fixed,
    require_unconstrained,
    trace_field,
)
from langevin_jax.flows.grid import Grid, require_grid, sides
from langevin_jax.flows.rates import jump_rates
from langevin_jax.flows.resolution import edge_density, edge_fault, strain, strain_faults
from langevin_jax.flows.sparse import require_solvable, slowest_mode, solve_with_sink
from langevin_jax.numerics.norms import safe_sqrt
from langevin_jax.numerics.roots import NotConvergedError


def stationary_density(target: Target, grid: Grid, *, temperature: ArrayLike = 1.0) -> Array:
    """The density that the diffusion settles to.

    For a potential it is exp(-U/T), normalised, on the user's scale. For a bare drift it is solved
    for, with an error of order 2 in the cell width.

    >>> import langevin_jax as lj
    >>> grid = Grid((-5, -5), (5, 5), 64)
    >>> swirl = lj.Drift(lambda x: jnp.array([[-1.0, -2.0], [2.0, -2.0]]) @ x)
    >>> print(f"{grid.covariance(stationary_density(swirl, grid))[0, 0]:.1f}")  # 7/9
    0.8
    """
    (require_grid if require_fixed(target).has_density else require_solvable)(grid)
    return _stationary_density(trace_field(target, grid.dimension), grid, temperature)


@guarded()
def _stationary_density(
    target: Target, grid: Grid, temperature: ArrayLike
) -> tuple[Array, list[Fault]]:
    masses, faults = stationary_masses(evaluate(target, grid, temperature, float), grid)
    return masses / grid.cell_volume, faults


def stationary_masses(field: Field, grid: Grid) -> tuple[Array, list[Fault]]:
    energy = field.energy
    masses = _null_vector(field, grid) if energy is None else gibbs_masses(energy, grid)
    unsolved = Fault(
        energy is None and ~jnp.isfinite(masses).all(),
        "The solve for the stationary law did not converge: the drift has wells that almost never "
        "exchange mass. Raise the temperature, or put a grid on each well.",
        error=NotConvergedError,
    )
    return masses, [*field.faults, unsolved, *strain_faults(strain(grid, field.roughness, masses))]


def _null_vector(field: Field, grid: Grid) -> Array:
    """Mass put into one cell and drained from it spreads in proportion to the stationary law."""
    rates = jump_rates(field.climbs, grid, field.temperature)
    ones = jnp.ones(grid.shape, field.drift.dtype)
    fast = lax.stop_gradient(field.temperature) / min(grid.spacing) ** 2
    # The system is well conditioned only if that cell is often visited; a long run finds one.
    visits = solve_with_sink(lax.stop_gradient(rates), ones * fast / max(grid.shape) ** 2, ones)
    drain = fast * (jnp.arange(grid.size) == jnp.argmax(visits)).reshape(grid.shape)
    masses = jnp.maximum(solve_with_sink(rates, drain, drain), 0)
    return masses / jnp.sum(masses)


def spectral_gap(target: Target, grid: Grid, *, temperature: ArrayLike = 1.0) -> Array:
    """The best lambda in lambda Var(g) <= T E |grad g|^2 under the stationary law.

    At T = 1 it is the Poincare constant. For any drift, chi-square from the stationary law falls
    at least as fast as exp(-2 lambda t); for a potential, lambda is the generator's spectral gap
    and that rate is sharp. The error is of order 2 in the cell width.

    >>> import langevin_jax as lj
    >>> print(f"{spectral_gap(lj.Potential(lambda x: x**2), Grid(-5, 5, 1000)):.3f}")
    2.000
    """
    target = trace_field(require_unconstrained(target), require_solvable(grid).dimension)
    return _spectral_gap(target, grid, temperature)


@guarded()
def _spectral_gap(target: Target, grid: Grid, temperature: ArrayLike) -> tuple[Array, list[Fault]]:
    field = evaluate(target, grid, temperature, float)
    masses, faults = stationary_masses(field, grid)
    climbs = field.climbs
    if field.energy is None:  # far out, the solved law is noise
        known = masses > 1e-9 * jnp.max(masses)
        climbs = climbs_of(jnp.where(known, -jnp.log(jnp.where(known, masses, 1)), jnp.inf))
    rates = jump_rates(climbs, grid, field.temperature)
    gap, mode = slowest_mode(rates, masses)
    # The mode minimises this Dirichlet form, so the form's derivative is the gap's.
    form = jnp.zeros_like(gap)
    for axis, (up, down) in enumerate(rates):
        below, above = sides(mode, axis)
        form += jnp.sum((safe_sqrt(up) * below - safe_sqrt(down) * above) ** 2)
    unresolved = Fault(
        jnp.isnan(gap),
        "The eigenvalue solve did not converge, or the gap is too small to tell from zero: the "
        "target has wells that almost never exchange mass.",
        error=NotConvergedError,
    )
    faults += [unresolved, edge_fault(edge_density(grid, mode**2))]
    return gap + (form - lax.stop_gradient(form)), faults
