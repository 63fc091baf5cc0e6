"""Flows of a cloud of particles, in any dimension and on pytrees."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from langevin_jax.core.errors import validate_count, validate_positive
from langevin_jax.core.pytree import PyTree
from langevin_jax.core.structure import Structure, as_position, get_leading_size
from langevin_jax.core.target import FlatTarget, Target, flatten, free_structure
from langevin_jax.core.tracing import trace_observable, trace_target
from langevin_jax.flows.faults import Fault, guarded, positive_settings
from langevin_jax.flows.fields import require_fixed
from langevin_jax.flows.score import estimate_score
from langevin_jax.flows.stepping import march, read_times
from langevin_jax.numerics.proximal import ProximalSolution, proximal


def _read_particles(particles: PyTree) -> PyTree:
    particles = as_position(particles, "particles")
    get_leading_size(particles, "particles")
    return particles


def _flatten(target: Target, particles: PyTree) -> tuple[FlatTarget, Array]:
    flat, _ = flatten(target, jax.tree.map(lambda leaf: leaf[0], particles))
    return flat, jax.vmap(flat.vector)(particles)


def particle_flow(
    target: Target,
    particles: PyTree,
    times: ArrayLike,
    *,
    temperature: ArrayLike = 1.0,
    score: Callable[[Array], Array] = estimate_score,
    tolerance: ArrayLike = 1e-3,
    max_steps: int = 10_000,
) -> PyTree:
    """The gradient flow of KL on particles: dX/dt = f(X) - T grad log p(X), with no noise.

    The law follows Fokker-Planck as far as the estimate of the score allows. Constrained targets
    move in unconstrained coordinates, as in the samplers.

    Args:
        particles: Positions with a leading axis; there must be more than they have coordinates.
        score: From flat points of shape (n, d) to an estimate of their law's score at them.
        tolerance: On the error of one Runge-Kutta step, relative to the cloud's spread.

    Returns:
        Like `particles`, each leaf of shape (time, particle, ...).

    >>> import langevin_jax as lj
    >>> cloud = particle_flow(lj.Potential(lambda x: x**2 / 2), jnp.linspace(1, 2, 100), 8.0)
    >>> print(f"{cloud.var():.2f}")
    1.00
    """
    particles, budget = _read_particles(particles), validate_count("max_steps", max_steps)
    position = Structure.of(particles, batch_axes=1).abstract()
    target = trace_target(require_fixed(target), position)
    structure, count = free_structure(target, position), get_leading_size(particles, "particles")
    score = trace_observable(score, jax.ShapeDtypeStruct((count, structure.size), structure.dtype))
    return _evolve(target, particles, read_times(times), temperature, score, tolerance, budget)


@guarded()
def _evolve(
    target: Target,
    particles: PyTree,
    times: Array,
    temperature: ArrayLike,
    score: Callable[[Array], Array],
    tolerance: ArrayLike,
    max_steps: Array,
) -> tuple[PyTree, list[Fault]]:
    flat, points = _flatten(target, particles)
    faults = positive_settings(temperature=temperature, tolerance=tolerance)
    heat, allowed = jnp.asarray(temperature, points.dtype), jnp.asarray(tolerance, points.dtype)
    flat = dataclasses.replace(flat, temperature=heat)

    @jax.jit
    def velocity(x: Array) -> Array:
        return -jax.vmap(flat.gradient)(x) - heat * score(x)

    def size(change: Array, x: Array) -> Array:
        return jnp.max(jnp.sqrt(jnp.mean(change**2, axis=0) / jnp.var(x, axis=0)))

    def attempt(state: tuple[Array, Array], step: Array) -> tuple[tuple, Array, Array]:
        x, first = state  # Bogacki and Shampine's pair of orders 3 and 2
        second = velocity(x + step / 2 * first)
        third = velocity(x + 3 * step / 4 * second)
        moved = x + step / 9 * (2 * first + 3 * second + 4 * third)
        last = velocity(moved)
        gap = step / 72 * (-5 * first + 6 * second + 8 * third - 9 * last)
        error = jax.lax.stop_gradient(size(gap, x) / allowed)
        return (moved, last), error <= 1, step * jnp.maximum(0.8 * error ** (-1 / 3), 0.2)

    def has_left(x: Array) -> Array:
        """The gradient may stay finite outside the support."""
        return ~jnp.all(jax.vmap(lambda vector: target.is_in_support(flat.position(vector)))(x))

    first = velocity(points)
    faults.append(
        Fault(
            ~jnp.isfinite(first).all() | has_left(points),
            "The flow cannot start: the particles must be finite, inside the support, and spread "
            "out in every direction, which takes more of them than dimensions.",
        )
    )
    first_step = 0.05 / jax.lax.stop_gradient(size(first, points)).clip(1e-3)
    _, (history, left), faults = march(
        attempt,
        (points, first),
        first_step,
        times,
        max_steps,
        faults,
        lambda state: (jax.vmap(flat.position)(state[0]), has_left(state[0])),
    )
    return history, [
        *faults,
        Fault(left, "Particles left the support. State it with constraints=."),
    ]


def proximal_map(
    target: Target, particles: PyTree, step_size: ArrayLike, *, max_iterations: int = 100
) -> ProximalSolution:
    """Move each particle x to argmin U(y) + |y - x|^2 / (2h): the JKO step of E_p U.

    Applied to x + sqrt(2h) xi it is a step of the proximal Langevin algorithm. For a bare drift it
    solves y = x + h f(y). Constrained targets move in unconstrained coordinates.

    >>> import langevin_jax as lj
    >>> proximal_map(lj.Potential(lambda x: x**2 / 2), jnp.array([2.0, 4.0]), 1.0).position.tolist()
    [1.0, 2.0]
    """
    validate_positive("step_size", step_size)
    particles, budget = _read_particles(particles), validate_count("max_iterations", max_iterations)
    target = trace_target(require_fixed(target), Structure.of(particles, batch_axes=1).abstract())
    return _proximal_map(target, particles, step_size, budget).check()


@functools.partial(jax.jit, static_argnames="max_iterations")
def _proximal_map(
    target: Target, particles: PyTree, step_size: Array, max_iterations: int
) -> ProximalSolution:
    flat, points = _flatten(target, particles)
    potential = flat.potential if target.has_density else None
    step_size = jnp.where(step_size > 0, step_size, jnp.nan)

    def solve(point: Array) -> ProximalSolution:
        solution = proximal(
            flat.gradient, point, step_size, potential=potential, max_iterations=max_iterations
        )
        return dataclasses.replace(solution, position=flat.position(solution.position))

    return jax.vmap(solve)(points)
