"""The proximal map: one backward Euler step of the drift, in any dimension."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from langevin_jax.core.errors import Status, is_concrete
from langevin_jax.core.pytree import PyTree, pytree_dataclass
from langevin_jax.numerics.matrices import full_precision
from langevin_jax.numerics.roots import (
    LinearSolver,
    Map,
    NotConvergedError,
    as_root,
    solve_downhill,
    solve_linear,
)


@pytree_dataclass
class ProximalSolution:
    """Where a proximal solve ended.

    Attributes:
        position: NaN unless the solve converged.
        num_iterations: Newton steps tried.
    """

    position: PyTree
    converged: Array
    num_iterations: Array

    @property
    def status(self) -> Array:
        return jnp.where(jnp.all(self.converged), Status.OK, Status.NOT_CONVERGED)

    def check(self) -> "ProximalSolution":
        if is_concrete(self.converged) and (failed := int(jnp.sum(~self.converged))):
            raise NotConvergedError(
                f"The proximal solve did not converge at {failed:,} of {self.converged.size:,} "
                "points. Lower the step size or raise max_iterations, and check that the gradient "
                "is finite and continuous and that the potential is bounded below."
            )
        return self


class _Newton(NamedTuple):
    position: Array
    merit: Array
    damping: Array
    tried: Array
    converged: Array


@full_precision
def proximal(
    gradient: Map,
    point: Array,
    step_size: ArrayLike,
    *,
    potential: Map | None = None,
    guess: Array | None = None,
    max_iterations: int = 100,
    solve: LinearSolver | None = None,
) -> ProximalSolution:
    """Solve y + h gradient(y) = point for a flat vector y, by damped Newton steps.

    It works under `jit` and `vmap`, is differentiated implicitly, and never raises: read
    `converged`, or call `check()`. Above 8 dimensions no matrix is formed.

    Args:
        gradient: grad U, or minus any drift.
        point: Of shape (d,).
        step_size: h.
        potential: U. With it every step lowers U(y) + |y - point|^2 / (2h), so the solve reaches
            a local minimum even where that is not convex. Without it steps lower the residual.
        guess: Where to begin; by default `point`. The gradient must be finite there.
        max_iterations: The most Newton steps, those that are cut back included.
        solve: `solve(apply, right)` for the Jacobian and its transpose, if they have structure.

    >>> proximal(lambda y: y**3, jnp.array([10.0]), 1.0).position.round(4).tolist()
    [2.0]
    """
    step_size = jnp.asarray(step_size, point.dtype)
    epsilon = float(jnp.finfo(point.dtype).eps)
    relative = epsilon ** (2 / 3)  # of the last Newton step; the error left is far smaller

    def residual(y: Array) -> Array:
        return y - point + step_size * gradient(y)

    def merit(y: Array) -> Array:
        if potential is None:
            return jnp.sum(residual(y) ** 2)
        return step_size * potential(y) + jnp.sum((y - point) ** 2) / 2

    def roughly(apply: Map, right: Array) -> Array:
        return (solve_linear if potential is None else solve_downhill)(apply, right, 1e-3)

    def iterate(now: _Newton) -> _Newton:
        error, jacobian = jax.linearize(residual, now.position)
        newton = (solve or roughly)(jacobian, -error)
        solved = jnp.linalg.norm(jacobian(newton) + error) <= jnp.linalg.norm(error) / 2
        direction = newton
        if potential is not None:  # with negative curvature, an exact `solve` may point uphill
            direction = jnp.where(newton @ error < 0, newton, -error)
        trial = now.position + now.damping * direction
        value = merit(trial)
        scale = jnp.max(jnp.abs(now.position) + jnp.abs(point))
        # A y near zero is judged on the scale of `point`, once the residual is small too.
        nearly = jnp.max(jnp.abs(error)) <= 8 * epsilon * scale
        size = jnp.where(nearly, scale, jnp.max(jnp.abs(now.position)))
        converged = solved & (jnp.max(jnp.abs(newton)) <= relative * size)
        better = jnp.isfinite(value) & (value <= now.merit + 8 * epsilon * jnp.abs(now.merit))
        if potential is not None:  # near the end, rounding in U hides the progress
            close = jnp.max(jnp.abs(newton)) <= epsilon ** (1 / 4) * scale
            shrunk = jnp.linalg.norm(residual(trial)) < jnp.linalg.norm(error) / 2
            better |= close & shrunk & jnp.isfinite(value)
        return _Newton(
            jnp.where(converged, now.position + newton, jnp.where(better, trial, now.position)),
            jnp.where(better, value, now.merit),
            jnp.where(better, jnp.minimum(2 * now.damping, 1), now.damping / 4),
            now.tried + 1,
            converged | ~jnp.any(error != 0),
        )

    def go_on(now: _Newton) -> Array:
        return ~now.converged & (now.tried < max_iterations) & jnp.isfinite(now.merit)

    first = point if guess is None else guess
    start = _Newton(first, merit(first), jnp.ones_like(step_size), jnp.int32(0), jnp.array(False))
    end = lax.stop_gradient(lax.while_loop(go_on, iterate, start))
    converged = end.converged & jnp.isfinite(end.position).all()
    position = as_root(residual, end.position, solve) * jnp.where(converged, 1, jnp.nan)
    return ProximalSolution(position, converged, end.tried)
