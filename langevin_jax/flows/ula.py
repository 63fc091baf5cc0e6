"""The exact law of ULA's chain, by quadrature of its Gaussian kernel."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from langevin_jax.core.target import Target
from langevin_jax.flows.faults import Fault, GridError, any_fault, guarded, positive_settings
from langevin_jax.flows.fields import drift_at, evaluate, require_unconstrained, trace_field
from langevin_jax.flows.grid import Grid, cell_sums, require_grid
from langevin_jax.flows.kicks import LEAST_CELLS_PER_KICK, spread_from
from langevin_jax.flows.laws import CheckedLaw, Law, PointMass, masses_of, read_law, support_fault
from langevin_jax.flows.resolution import strain, strain_faults
from langevin_jax.flows.stepping import read_steps, repeat


def ula_law(
    target: Target,
    grid: Grid,
    initial_density: Law,
    step_size: ArrayLike,
    num_steps: int,
    *,
    record_every: int | None = None,
    temperature: ArrayLike = 1.0,
) -> Array:
    """The density of X' = X + h f(X) + sqrt(2hT) xi after each record, as in `lj.simulate`.

    For a smooth drift the error is rounding and the mass beyond the box. Cells must be at most
    sqrt(2hT) / 1.5 wide. That width is already exact, and finer cells only cost
    time. The other arguments are as for `fokker_planck`.

    Returns:
        Densities of shape (record, *grid.shape); by default one record, after the last step.

    >>> import langevin_jax as lj
    >>> grid, target = Grid(-8, 8, 64), lj.Potential(lambda x: jnp.sum(x**2) / 2)
    >>> density = ula_law(target, grid, PointMass(0.0), step_size=0.5, num_steps=30)
    >>> print(f"{grid.covariance(density)[-1, 0, 0]:.4f}")  # 1 / (1 - h/2)
    1.3333
    """
    records = read_steps(num_steps, record_every)
    if require_grid(grid, records[0]).walls:
        raise ValueError("ULA does not reflect, so its law needs a grid without walls.")
    law = read_law(initial_density, grid)
    target = trace_field(require_unconstrained(target), grid.dimension, law)
    return _iterate(target, grid, law, step_size, temperature, records)


@guarded("records")
def _iterate(
    target: Target,
    grid: Grid,
    law: CheckedLaw,
    step_size: ArrayLike,
    temperature: ArrayLike,
    records: tuple[int, int],
) -> tuple[Array, list[Fault]]:
    masses, faults = masses_of(law, grid)
    field = evaluate(target, grid, temperature, masses.dtype)
    faults += [*positive_settings(step_size=step_size), *field.faults]
    step_size = jnp.asarray(step_size, masses.dtype)
    kick = jnp.sqrt(2 * step_size * field.temperature)
    faults += [
        support_fault(masses, field.closed()),
        Fault(
            kick < LEAST_CELLS_PER_KICK * max(grid.spacing) * (1 - 1e-6),
            "The grid is too coarse for this step size: cells must be at most sqrt(2hT) / 1.5 = "
            f"{{:.3g}} wide, not {max(grid.spacing):.3g}.",
            kick / LEAST_CELLS_PER_KICK,
            GridError,
        ),
    ]
    means = grid.points_as(masses.dtype) + step_size * field.drift
    spread = spread_from(grid, means.reshape(grid.size, grid.dimension), kick)
    first = None
    if isinstance(law, PointMass):  # its first step needs no quadrature
        point = law.position[None]
        arrival = spread_from(grid, point + step_size * drift_at(target, point), kick)
        first = arrival(jnp.ones(1, masses.dtype))
    skip = any_fault(faults)

    def step(state: tuple) -> tuple:
        masses, worst, escaped, at_start = state
        moved = lax.cond(skip, lambda: masses, lambda: spread(masses.reshape(-1)))
        if first is not None:
            moved = jnp.where(at_start, first, moved)
        total, outside = cell_sums(grid, moved, jnp.where(field.closed(), moved, 0))
        lost = jnp.maximum(1 - total - 8 * jnp.finfo(total.dtype).eps, 0) + outside
        worst = jnp.fmax(worst, strain(grid, field.roughness, moved))
        return moved / total, worst, jnp.fmax(escaped, escaped + lost), jnp.array(False)

    worst = strain(grid, field.roughness, masses)
    start = masses, worst, jnp.zeros((), masses.dtype), jnp.array(True)
    (_, worst, escaped, _), (history, *_) = repeat(step, start, records)
    leak = Fault(
        escaped > 1e-3,
        "The grid cuts off mass: {:.1%} of it jumped out of the box or the support. Enlarge the "
        "box; or the step size is too large, and ULA diverges.",
        jnp.minimum(escaped, 1),
        GridError,
    )
    return history / grid.cell_volume, [*faults, leak, *strain_faults(worst)]
