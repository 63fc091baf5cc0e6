"""Wasserstein gradients of functionals of a grid density, and the flows of KL and chi-square."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from langevin_jax.core.errors import validate_count
from langevin_jax.core.target import Target
from langevin_jax.flows.diffusion import fokker_planck
from langevin_jax.flows.faults import Fault, guarded
from langevin_jax.flows.fields import evaluate, require_density, trace_field
from langevin_jax.flows.grid import Grid, require_grid, sides, to_cells
from langevin_jax.flows.laws import CheckedLaw, Law, discretize, masses_of, read_law, support_fault
from langevin_jax.flows.resolution import strain, strain_faults
from langevin_jax.flows.stationary import stationary_masses
from langevin_jax.flows.stepping import march, read_times


def wasserstein_gradient(functional: Callable[[Array], Array], grid: Grid, density: Law) -> Array:
    """grad (dF/dp) at each centre: minus the velocity of mass under the gradient flow of F.

    The first variation is exact, by autodiff, and its gradient has an error of order 2. As with
    `jax.grad`, an eager call traces `functional` again, so put repeated calls under `jit`.

    Args:
        functional: F, from a density on the grid to a number; use `grid.integrate` in it.

    Returns:
        Vectors of shape (*grid.shape, dimension).

    >>> grid = Grid(-4, 4, 9)
    >>> energy = lambda p: grid.integrate(p * grid.axes[0] ** 2 / 2)
    >>> slope = wasserstein_gradient(energy, grid, jnp.ones(9))
    >>> bool(jnp.allclose(slope, grid.points, atol=1e-5))
    True
    """
    return _slope(jax.grad(functional)(discretize(density, grid)), grid)


@guarded()
def _slope(by_value: Array, grid: Grid) -> tuple[Array, list[Fault]]:
    slopes = []
    for axis, spacing in enumerate(grid.spacing):
        rises = jnp.diff(jnp.moveaxis(by_value, axis, 0), axis=0) / (spacing * grid.cell_volume)
        beyond = [2 * rises[:1] - rises[1:2], rises, 2 * rises[-1:] - rises[-2:-1]]
        slopes.append(jnp.moveaxis(sum(sides(jnp.concatenate(beyond), 0)) / 2, 0, axis))
    undefined = Fault(
        ~jnp.isfinite(by_value).all(),
        "The functional's derivative is not finite in {:,.0f} cells. If it takes a logarithm of "
        "the density, add a tiny number first, since far cells round to zero.",
        jnp.sum(~jnp.isfinite(by_value)),
    )
    return jnp.stack(slopes, axis=-1), [undefined]


def kl_flow(
    target: Target, grid: Grid, initial_density: Law, times: ArrayLike, *, order: int = 2
) -> Array:
    """The Wasserstein gradient flow of KL(p, target), which is `fokker_planck` for a potential."""
    return fokker_planck(require_density(target), grid, initial_density, times, order=order)


def chi_square_flow(
    target: Target,
    grid: Grid,
    initial_density: Law,
    times: ArrayLike,
    *,
    max_steps: int = 1_000_000,
) -> Array:
    """The Wasserstein gradient flow of chi2(p, pi): dp/dt = 2 div(p grad(p/pi)).

    It keeps mass and positivity, lowers chi-square, and has an error of order 2 where p is smooth
    and positive. Its explicit steps are about dx^2 / (8 d max(p/pi)) long, so it is far slower than
    `kl_flow`. Arguments and result are as for `fokker_planck`.

    >>> import langevin_jax as lj
    >>> grid, target = Grid(-6, 6, 48), lj.Potential(lambda x: x**2 / 2)
    >>> density = chi_square_flow(target, grid, lj.flows.Gaussian.of(1.0, 0.25), 5.0)
    >>> print(f"{grid.covariance(density)[0, 0]:.2f}")
    1.00
    """
    times = read_times(times)
    law = read_law(initial_density, require_grid(grid, times.size))
    target = trace_field(require_density(target), grid.dimension, law)
    return _evolve(target, grid, law, times, validate_count("max_steps", max_steps))


@guarded()
def _evolve(
    target: Target, grid: Grid, law: CheckedLaw, times: Array, max_steps: Array
) -> tuple[Array, list[Fault]]:
    masses, faults = masses_of(law, grid)
    field = evaluate(target, grid, 1.0, masses.dtype)
    goal, goal_faults = stationary_masses(field, grid)
    usable = goal > jnp.finfo(goal.dtype).tiny ** 0.5
    log_goal = jnp.log(jnp.where(usable, goal, 1))
    inverse = jnp.where(usable, jnp.exp(-log_goal), 0)

    def velocity(masses: Array) -> tuple[Array, Array]:
        """dp/dt, and a step that keeps p positive and lowers chi-square."""
        change = stiffness = jnp.zeros_like(masses)
        for axis, spacing in enumerate(grid.spacing):
            mobility = jnp.logical_and(*sides(usable, axis)) * (2 / spacing**2)
            speed = -mobility * jnp.diff(masses * inverse, axis=axis)
            below, above = sides(masses, axis)
            # The mean is second order; capping it by the upwind cell keeps that cell positive.
            carried = jnp.minimum((below + above) / 2, 2 * jnp.where(speed > 0, below, above))
            inward, outward = to_cells(carried * speed, axis)
            change += inward - outward
            stiffness += sum(to_cells(mobility * carried, axis)) * inverse
            stiffness += 2 * to_cells(jnp.maximum(speed, 0), axis)[1]
            stiffness += 2 * to_cells(jnp.maximum(-speed, 0), axis)[0]
        return change, 0.5 / jnp.max(stiffness)

    def attempt(state: tuple[Array, Array], step: Array) -> tuple[tuple, Array, Array]:
        moved = state[0] + step * state[1]
        change, longest = velocity(moved)
        return (moved, change), jnp.array(True), longest

    change, first_step = velocity(masses)
    worst = strain(grid, field.roughness, masses)
    # Mass moves from the start to the target, so the grid is judged on those two.
    faults += [*goal_faults, support_fault(masses, ~usable), *strain_faults(worst)]
    _, history, faults = march(
        attempt, (masses, change), first_step, times, max_steps, faults, lambda state: state[0]
    )
    total = jnp.sum(history, grid.cell_axes, keepdims=True)
    return history / (total * grid.cell_volume), faults
