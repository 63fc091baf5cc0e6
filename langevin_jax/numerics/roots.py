"""Linear solves for Newton steps, and derivatives of a root by the implicit function theorem."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from langevin_jax.numerics.loops import without_closure

Map = Callable[[Array], Array]
LinearSolver = Callable[[Map, Array], Array]

DENSE_SIZE = 8


class NotConvergedError(RuntimeError):
    """An inner solve used up its budget."""


def solve_linear(apply: Map, right: Array, tolerance: float) -> Array:
    """Approximately solve `apply(x) = right` for a vector: directly if small, else by Krylov."""
    from jax.scipy.sparse.linalg import gmres

    size = len(right)
    if size == 1:
        return right / apply(jnp.ones_like(right))
    if size <= DENSE_SIZE:
        matrix = jax.vmap(apply, out_axes=1)(jnp.eye(size, dtype=right.dtype))
        return jnp.linalg.solve(matrix, right)
    # JAX's GMRES treats a short right-hand side as zero.
    scale = jnp.maximum(jnp.max(jnp.abs(right)), jnp.finfo(right.dtype).tiny)
    restart = min(size, 40)
    options: dict[str, Any] = {"restart": restart, "maxiter": 25, "solve_method": "incremental"}
    return scale * gmres(apply, right / scale, tol=tolerance, **options)[0]


def solve_downhill(apply: Map, right: Array, tolerance: float) -> Array:
    """Conjugate gradients for a symmetric `apply`, leaving along any negative curvature it meets.

    An exact solve would lead Newton's method to saddles; this one always points downhill.
    """
    if len(right) == 1:
        return right / jnp.abs(apply(jnp.ones_like(right)))
    scale = jnp.maximum(jnp.max(jnp.abs(right)), jnp.finfo(right.dtype).tiny)
    right = right / scale

    def iterate(state: tuple) -> tuple:
        solution, rest, direction, count = state
        image = apply(direction)
        curvature = direction @ image
        length = rest @ rest / jnp.abs(curvature)
        new_rest = jnp.where(curvature > 0, rest - length * image, 0)
        new_direction = new_rest + (new_rest @ new_rest) / (rest @ rest) * direction
        return solution + length * direction, new_rest, new_direction, count + 1

    def go_on(state: tuple) -> Array:
        unsolved = state[1] @ state[1] > tolerance**2 * (right @ right)
        return unsolved & (state[3] < 10 * len(right))

    start = jnp.zeros_like(right), right, right, jnp.int32(0)
    return scale * lax.while_loop(go_on, iterate, start)[0]


def _solve_or_nan(apply: Map, right: Array) -> Array:
    epsilon = float(jnp.finfo(right.dtype).eps)
    solution = solve_linear(apply, right, epsilon ** (3 / 4))
    error = jnp.linalg.norm(apply(solution) - right)
    return jnp.where(error <= epsilon ** (1 / 3) * jnp.linalg.norm(right), solution, jnp.nan)


def as_root(residual: Map, root: Array, solve: LinearSolver | None = None) -> Array:
    """`root`, with the derivative that `residual(root) = 0` implies in what `residual` closes over.

    Unlike `lax.custom_root`, it traces the linear solve only when a derivative is asked for.
    `solve(apply, right)` must serve for the Jacobian and its transpose, and close over no tracer.

    >>> float(jax.grad(lambda a: as_root(lambda x: x**2 - a, jnp.array([2.0]))[0])(4.0))
    0.25
    """
    root = lax.stop_gradient(root)
    pure, constants = without_closure(residual, root)
    return _root(pure, solve or _solve_or_nan, constants, root)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _root(residual: Any, solve: LinearSolver, constants: list[Array], root: Array) -> Array:
    return root


@_root.defjvp
def _root_tangent(residual: Any, solve: LinearSolver, primals: Any, tangents: Any) -> Any:
    constants = primals[0]
    root = _root(residual, solve, *primals)
    _, push = jax.jvp(lambda c: residual(c, root), (constants,), (tangents[0],))
    _, jacobian = jax.linearize(lambda x: residual(constants, x), root)
    return root, -lax.custom_linear_solve(jacobian, push, solve, solve)
