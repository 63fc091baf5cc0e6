"""JKO in one dimension, where W2 is the distance between quantile functions."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from langevin_jax.core.errors import validate_count
from langevin_jax.core.target import Target
from langevin_jax.flows.faults import Fault, guarded, positive_settings
from langevin_jax.flows.fields import at_points, require_density, trace_field
from langevin_jax.flows.grid import Grid, require_grid
from langevin_jax.flows.laws import Law, discretize
from langevin_jax.flows.resolution import cut_fault
from langevin_jax.flows.stepping import read_steps, repeat
from langevin_jax.numerics.proximal import proximal
from langevin_jax.numerics.roots import Map, NotConvergedError


def jko_quantiles(
    target: Target,
    quantiles: ArrayLike,
    step_size: ArrayLike,
    num_steps: int,
    *,
    record_every: int | None = None,
    temperature: ArrayLike = 1.0,
) -> Array:
    """JKO steps on a 1-D law held as n increasing quantiles, at the levels (i - 1/2) / n.

    A step minimises sum U(y_i) - T sum log(y_(i+1) - y_i) + sum (y_i - x_i)^2 / (2h). The minimum
    is unique if 1/h + U'' > 0. The error is of order h, plus order 1/n from the tails.

    Returns:
        Quantiles of shape (record, n), recorded as in `lj.simulate`.

    >>> import langevin_jax as lj
    >>> start = to_quantiles(lj.flows.Gaussian.of(1.0), Grid(-6, 8, 200), 100)
    >>> moved = jko_quantiles(lj.Potential(lambda x: x**2 / 2), start, step_size=1.0, num_steps=1)
    >>> print(f"{moved.mean():.3f}")  # 1 / (1 + h)
    0.500
    """
    records = read_steps(num_steps, record_every)
    quantiles = _read(quantiles, 1)
    target = trace_field(require_density(target), 1, quantiles)
    return _iterate(target, quantiles, step_size, temperature, records)


def _read(quantiles: ArrayLike, most_axes: int) -> Array:
    array = jnp.asarray(quantiles)
    if not 1 <= array.ndim <= most_axes or array.shape[-1] < 3:
        raise ValueError(f"quantiles must be a vector of 3 or more, not shape {array.shape}.")
    return array.astype(jnp.result_type(array, float))


def _order_fault(quantiles: Array) -> Fault:
    valid = jnp.isfinite(quantiles).all() & (jnp.diff(quantiles) > 0).all()
    return Fault(~valid, "quantiles must be finite and strictly increasing.")


def _solve_tridiagonal(apply: Map, right: Array) -> Array:
    """Three products reveal a tridiagonal matrix, since every third column shares no row."""
    index = jnp.arange(len(right))
    probes = jax.vmap(apply)((index % 3 == jnp.arange(3)[:, None]).astype(right.dtype))
    lower, middle, upper = (probes[(index + offset) % 3, index] for offset in (-1, 0, 1))
    return lax.linalg.tridiagonal_solve(lower, middle, upper, right[:, None])[:, 0]


@guarded("records")
def _iterate(
    target: Target,
    quantiles: Array,
    step_size: ArrayLike,
    temperature: ArrayLike,
    records: tuple[int, int],
) -> tuple[Array, list[Fault]]:
    def free_energy(y: Array) -> Array:
        entropy = jnp.asarray(temperature, y.dtype) * jnp.sum(jnp.log(jnp.diff(y)))
        return jnp.sum(at_points(target.potential, y[:, None])) - entropy

    def step(x: Array) -> Array:
        return proximal(
            jax.grad(free_energy),
            x,
            step_size,
            potential=free_energy,
            max_iterations=300,
            solve=_solve_tridiagonal,
        ).position

    last, history = repeat(step, quantiles, records)
    return history, [
        *positive_settings(step_size=step_size, temperature=temperature),
        _order_fault(quantiles),
        Fault(~jnp.isfinite(free_energy(quantiles)), "The potential is not finite at the start."),
        Fault(
            ~jnp.isfinite(free_energy(last)),
            "Newton's method did not converge in a JKO step. Lower step_size, or use fewer "
            "quantiles or float64; the potential must be smooth and bounded below.",
            error=NotConvergedError,
        ),
    ]


def _edges(grid: Grid, dtype: jnp.dtype) -> Array:
    if require_grid(grid).dimension != 1:
        raise ValueError(f"Quantiles need a 1-D grid, not one of shape {grid.shape}.")
    return jnp.linspace(grid.lower[0], grid.upper[0], grid.size + 1, dtype=dtype)


def to_quantiles(law: Law, grid: Grid, count: int) -> Array:
    """The quantiles at the levels (i - 1/2) / count of a law that is even within each cell."""
    density = discretize(law, grid)
    edges, below = _edges(grid, density.dtype), jnp.cumulative_sum(density, include_initial=True)
    levels = (jnp.arange(validate_count("count", count), dtype=density.dtype) + 0.5) / count
    return jnp.interp(levels, below / below[-1], edges)


def from_quantiles(quantiles: ArrayLike, grid: Grid) -> Array:
    """The density on `grid` of quantiles of shape (n,) or (record, n)."""
    return _from_quantiles(_read(quantiles, 2), require_grid(grid))


@guarded()
def _from_quantiles(quantiles: Array, grid: Grid) -> tuple[Array, list[Fault]]:
    edges, count = _edges(grid, quantiles.dtype), quantiles.shape[-1]
    levels = jnp.clip((jnp.arange(-1, count + 1, dtype=edges.dtype) + 0.5) / count, 0, 1)

    def masses_of_one(x: Array) -> Array:
        ends = jnp.concatenate([1.5 * x[:1] - 0.5 * x[1:2], x, 1.5 * x[-1:] - 0.5 * x[-2:-1]])
        return jnp.maximum(jnp.diff(jnp.interp(edges, ends, levels)), 0)

    masses = jnp.vectorize(masses_of_one, signature="(n)->(m)")(quantiles)
    total = jnp.sum(masses, axis=-1, keepdims=True)
    return masses / (total * grid.cell_volume), [_order_fault(quantiles), cut_fault(1 - total)]
