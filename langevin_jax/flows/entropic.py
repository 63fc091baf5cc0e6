"""JKO on a grid, with the Sinkhorn divergence in place of W2."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from langevin_jax.core.errors import validate_count
from langevin_jax.core.target import Target
from langevin_jax.flows.faults import Fault, GridError, any_fault, guarded, positive_settings
from langevin_jax.flows.fields import evaluate, require_density, trace_field
from langevin_jax.flows.grid import Grid, require_grid
from langevin_jax.flows.laws import CheckedLaw, Law, masses_of, read_law, support_fault
from langevin_jax.flows.resolution import strain, strain_faults
from langevin_jax.flows.stepping import read_steps, repeat
from langevin_jax.numerics.loops import while_loop
from langevin_jax.numerics.roots import NotConvergedError

MOST_KERNEL_ENTRIES = 2**25


def jko_entropic(
    target: Target,
    grid: Grid,
    initial_density: Law,
    step_size: ArrayLike,
    num_steps: int,
    *,
    record_every: int | None = None,
    temperature: ArrayLike = 1.0,
    blur: ArrayLike | None = None,
    max_iterations: int = 1000,
) -> Array:
    """JKO steps p' = argmin h F(p) + S(p, p_k), where F(p) = E_p U + T E_p log p.

    S is entropic transport for the cost |x - y|^2 / 2, less half of each law's cost to itself.
    That correction removes the extra diffusion of plain entropic JKO: every step lowers F, the
    target is a fixed point for every h, and the error is of order h. Grids may have 256^2 cells.

    Args:
        blur: The root of the entropic weight, a length. The default is sqrt(hT/2), or one cell if
            that is more; cells may be at most 2 sqrt(hT) wide.
        max_iterations: The most scaling iterations in one step; about 40 are usual in float32.

    Returns:
        Densities of shape (record, *grid.shape), recorded as in `lj.simulate`.

    >>> import langevin_jax as lj
    >>> grid, target = Grid((-6, -6), (6, 6), 32), lj.Potential(lambda x: x @ x / 2)
    >>> density = jko_entropic(target, grid, lj.flows.Gaussian.of([1.0, 0.0]), 1.0, num_steps=1)
    >>> print(f"{grid.mean(density)[0, 0]:.3f}")  # 1 / (1 + h)
    0.500
    """
    records = read_steps(num_steps, record_every)
    if require_grid(grid, records[0]).size * sum(grid.shape) > MOST_KERNEL_ENTRIES:
        raise ValueError(
            f"Entropic JKO takes grids of up to 5,792, 256^2 or 57^3 cells, not {grid.shape}."
        )
    law, budget = read_law(initial_density, grid), validate_count("max_iterations", max_iterations)
    target = trace_field(require_density(target), grid.dimension, law)
    return _iterate(target, grid, law, step_size, temperature, blur, budget, records)


def _smooth(logs: Array, grid: Grid, weight: Array) -> Array:
    """log(K exp(logs)) for the Gaussian kernel K of variance `weight`, an axis at a time."""
    for axis in range(grid.dimension):
        x = grid.centres(axis, logs.dtype)
        exponents = -((x[:, None] - x) ** 2) / (2 * weight)
        # Summing over a leading axis vectorises best; each axis ends up last in turn.
        logs = jax.nn.logsumexp(
            logs[..., None] + jnp.expand_dims(exponents, range(1, grid.dimension)), axis=0
        )
    return logs


class _Scalings(NamedTuple):
    """Logs of scalings: p = b K(a) and p_k = a K(b) in the plan, p = d K(d) in the correction."""

    b: Array
    d: Array
    masses: Array
    change: Array
    tried: Array


@guarded("records")
def _iterate(
    target: Target,
    grid: Grid,
    law: CheckedLaw,
    step_size: ArrayLike,
    temperature: ArrayLike,
    blur: ArrayLike | None,
    max_iterations: Array,
    records: tuple[int, int],
) -> tuple[Array, list[Fault]]:
    masses, faults = masses_of(law, grid)
    dtype, cell = masses.dtype, max(grid.spacing)
    field = evaluate(target, grid, temperature, dtype)
    assert field.energy is not None
    energy = jnp.minimum(field.energy - lax.stop_gradient(jnp.min(field.energy)), 1e4)
    heat = jnp.asarray(step_size, dtype) * field.temperature
    faults += [*positive_settings(step_size=step_size), *field.faults]
    if blur is None:
        weight, longest = jnp.maximum(heat / 2, cell**2), 2 * jnp.sqrt(heat)
    else:
        faults += positive_settings(blur=blur)
        weight, longest = jnp.asarray(blur, dtype) ** 2, jnp.asarray(blur, dtype) * (1 + 1e-6)
    message = "The grid is too coarse for this step size or blur: cells may be at most {:.3g} wide."
    faults += [
        support_fault(masses, field.closed()),
        Fault(cell > longest, message, longest, GridError),
    ]
    tolerance = 1e-5 if dtype == jnp.float32 else 1e-10
    share = heat / (heat + weight)

    def step(state: tuple) -> tuple:
        previous, worst, stop = state
        log_previous = jnp.log(jnp.maximum(previous, jnp.finfo(dtype).tiny))

        def rescale(now: _Scalings) -> _Scalings:
            arriving = _smooth(log_previous - _smooth(now.b, grid, weight), grid, weight)
            b = (1 - share) * now.d - share * (energy + arriving)  # first-order condition in p
            d = (now.d + b + arriving - _smooth(now.d, grid, weight)) / 2
            masses = jnp.exp(b + arriving)
            change = lax.stop_gradient(jnp.sum(jnp.abs(masses - now.masses)))
            return _Scalings(b, d, masses, change, now.tried + 1)

        def go_on(now: _Scalings) -> Array:
            return (now.change > tolerance) & (now.tried < max_iterations) & ~stop

        zero = jnp.zeros_like(previous)
        start = _Scalings(zero, zero, zero, jnp.ones((), dtype), jnp.int32(0))
        end = while_loop(go_on, rescale, start, typical=128)
        masses = end.masses / jnp.sum(end.masses)
        worst = jnp.fmax(worst, strain(grid, field.roughness, masses))
        return masses, worst, stop | ~(end.change <= tolerance)

    start = masses, strain(grid, field.roughness, masses), any_fault(faults)
    (_, worst, stopped), (history, *_) = repeat(step, start, records)
    stalled = Fault(
        stopped,
        "A JKO step did not converge in max_iterations = {:,.0f}. Raise it, or use a blur nearer "
        "sqrt(hT), or float64.",
        max_iterations,
        NotConvergedError,
    )
    return history / grid.cell_volume, [*faults, *strain_faults(worst), stalled]
