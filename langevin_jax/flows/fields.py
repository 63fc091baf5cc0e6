"""A target evaluated all over a grid."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from langevin_jax.core.pytree import PyTree
from langevin_jax.core.target import Target, validate_target
from langevin_jax.core.tracing import trace_target
from langevin_jax.flows.faults import Fault, positive_settings
from langevin_jax.flows.grid import Grid, cell_maxima, cell_sums, sides, to_cells

_BATCH = 2**15  # points at a time, so that a target with much data fits in memory


def require_fixed(target: Any) -> Target:
    """Refuse what is not a target, or is another target at each step."""
    if validate_target(target).is_time_dependent:
        raise TypeError(
            f"{type(target).__name__} changes from step to step, and flows need one fixed target. "
            "Pass the target that it wraps; for a Minibatch that is target.full."
        )
    return target


def require_unconstrained(target: Any) -> Target:
    if require_fixed(target).is_constrained:
        raise TypeError(
            "Samplers move a constrained target in unconstrained coordinates, so this flow would "
            "not be their law. Write the potential in those coordinates; or drop the constraints "
            "and use Grid(..., walls=True) for a diffusion that reflects."
        )
    return target


def require_density(target: Any, allow_constraints: bool = False) -> Target:
    if not (require_fixed if allow_constraints else require_unconstrained)(target).has_density:
        raise TypeError(
            f"This needs a Potential or a LogDensity, and a {type(target).__name__} has no "
            "density. For any drift use fokker_planck or particle_flow."
        )
    return target


def at_points(function: Callable[[Array], Array], points: Array) -> Array:
    """Apply a function of one position to points of shape (..., dimension).

    In one dimension, a function that fails on shape (1,) is given scalars instead.
    """
    flat = points.reshape(-1, points.shape[-1])

    def apply(function: Callable[[Array], Array]) -> Array:
        if len(flat) <= _BATCH:
            return jax.vmap(function)(flat)
        return jax.lax.map(function, flat, batch_size=_BATCH)

    try:
        values = apply(function)
    except (TypeError, ValueError) as error:
        if points.shape[-1] > 1:
            error.add_note(f"Flows call the function with a position of shape {flat.shape[1:]}.")
            raise
        try:
            values = apply(lambda x: function(x[0]))
        except (TypeError, ValueError, IndexError):
            raise error from None
    return values.reshape(points.shape[:-1] + values.shape[1:]).astype(points.dtype)


def trace_for_points[T](trace: Callable[[Any], T], dimension: int, dtype: DTypeLike) -> T:
    """Call `trace` on an abstract position, with the scalar fallback of `at_points`."""
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    try:
        return trace(jax.ShapeDtypeStruct((dimension,), dtype))
    except (TypeError, ValueError) as error:
        if dimension > 1:
            error.add_note(f"Flows call the function with a position of shape {(dimension,)}.")
            raise
        try:
            return trace(jax.ShapeDtypeStruct((), dtype))
        except (TypeError, ValueError, IndexError):
            raise error from None


def trace_field(target: Target, dimension: int, like: PyTree = 0.0) -> Target:
    """Trace a target for points in `dimension` dimensions, with the float dtype of `like`."""

    def trace(position: Any) -> Target:
        traced = trace_target(target, position)
        if dimension == 1:  # The shape of the result decides between (1,) and a scalar.
            _evaluate_target.eval_shape(traced, position)
        return traced

    return trace_for_points(trace, dimension, jnp.result_type(*jax.tree.leaves(like), float))


@jax.jit
def _evaluate_target(target: Target, position: Array) -> Array:
    return target.potential(position) if target.has_density else target.drift(position)


def drift_at(target: Target, points: Array) -> Array:
    return at_points(target.drift, points).reshape(points.shape)


class Field(NamedTuple):
    """The forces on a grid.

    Attributes:
        energy: U/T at the centres, +inf where the density is zero; `None` for a bare drift.
        drift: At the centres, of shape (*grid.shape, dimension); zero where it is not finite.
        climbs: Along each axis, the rise of U/T (or minus the work of the drift, over T) from a
            cell to the next. It is +inf where a face is closed.
        roughness: In each cell, the greatest squared change of U/T across a cell.
    """

    energy: Array | None
    drift: Array
    climbs: list[Array]
    roughness: Array
    temperature: Array
    faults: list[Fault]

    def closed(self) -> Array:
        """Whether each cell lies outside the support."""
        if self.energy is None:
            return jnp.zeros(self.roughness.shape, bool)
        return jnp.isposinf(self.energy)


def evaluate(target: Target, grid: Grid, temperature: ArrayLike, dtype: DTypeLike) -> Field:
    faults = positive_settings(temperature=temperature)
    temperature = jnp.asarray(temperature, dtype)
    points = grid.points_as(dtype)
    drift = drift_at(target, points)
    if target.has_density:
        potential = at_points(target.potential, points)
        closed = jnp.isposinf(potential)
        energy = jnp.where(closed, jnp.inf, jnp.where(closed, 0, potential) / temperature)
        climbs = climbs_of(energy)
        faults += _energy_faults(_least(energy, grid))
    else:
        energy, climbs = None, []
        for axis, spacing in enumerate(grid.spacing):
            faces = jnp.add(*sides(points, axis)) / 2
            climbs.append(-drift_at(target, faces)[..., axis] * (spacing / temperature))
        finite = jnp.array([jnp.isfinite(values).all() for values in (drift, *climbs)])
        faults.append(Fault(~finite.all(), "The drift is not finite everywhere on the grid."))
    drift = jnp.where(jnp.isfinite(drift), drift, 0)
    roughness = _roughness(drift * (jnp.array(grid.spacing, dtype) / temperature), climbs)
    return Field(energy, drift, climbs, jax.lax.stop_gradient(roughness), temperature, faults)


def climbs_of(energy: Array) -> list[Array]:
    """Differences across faces; +inf where either cell's energy is."""
    climbs = []
    for axis in range(energy.ndim):
        below, above = sides(energy, axis)
        climbs.append(jnp.where(jnp.isposinf(below) | jnp.isposinf(above), jnp.inf, above - below))
    return climbs


def _least(energy: Array, grid: Grid) -> Array:
    """NaN counts as -inf."""
    energy = jax.lax.stop_gradient(energy)
    return -cell_maxima(grid, jnp.where(jnp.isnan(energy), jnp.inf, -energy))[0]


def _energy_faults(least: Array) -> list[Fault]:
    return [
        Fault(
            ~jnp.isfinite(least),
            "The potential is NaN or -inf on the grid, or +inf all over it. Keep the grid inside "
            "the support, or return +inf outside it.",
        ),
        Fault(
            jnp.abs(least) * jnp.finfo(least.dtype).eps > 2e-3,
            "The potential is about {:.3g} times the temperature, so rounding spoils its "
            "differences. Subtract a constant from it, or use float64.",
            least,
        ),
    ]


def _roughness(slopes: Array, climbs: list[Array]) -> Array:
    # Slopes see ripples that fall between the centres; differences see a well within one cell.
    worst = functools.reduce(jnp.maximum, jnp.unstack(slopes**2, axis=-1))
    for axis, climb in enumerate(climbs):
        below, above = to_cells(jnp.where(jnp.isinf(climb), 0, climb**2), axis)
        worst = jnp.maximum(worst, (below + above) / 2)
    return jnp.minimum(worst, 1e4)


def gibbs_masses(energy: Array, grid: Grid) -> Array:
    weights = jnp.exp(_least(energy, grid) - energy)
    return weights / cell_sums(grid, weights)[0]
