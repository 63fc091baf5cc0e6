"""Overdamped dynamics whose diffusion matrix D depends on the position.

dX = (-D grad U + T div D) dt + sqrt(2 T D) dB leaves exp(-U/T) invariant for any D (Xifara et
al. 2014). Without the divergence, chains would gather where D is small.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from langevin_jax.core.integrator import Info, ScalarOrSchedule, State
from langevin_jax.core.metric import DenseMetric, DiagonalMetric
from langevin_jax.core.noise import Normal, Uniform
from langevin_jax.core.pytree import Data, PyTree, pytree_dataclass
from langevin_jax.core.target import FlatTarget
from langevin_jax.core.traced_function import trace_function
from langevin_jax.integrators.metropolis import metropolis, nan_unless_finite
from langevin_jax.integrators.moves import merge_increments
from langevin_jax.integrators.overdamped import Overdamped, whitened_move
from langevin_jax.numerics.matrices import full_precision


@pytree_dataclass
class Geometry:
    """D at one point, by a root L (a number, a diagonal or a Cholesky factor), and L^-1 div D."""

    factor: Array
    push: Array

    @property
    def metric(self) -> DenseMetric | DiagonalMetric:
        return (DenseMetric if self.factor.ndim == 2 else DiagonalMetric)(self.factor)

    @property
    def log_diagonal(self) -> Array:
        return jnp.log(self.factor.diagonal() if self.factor.ndim == 2 else self.factor)

    def solve(self, vector: Array) -> Array:
        if self.factor.ndim < 2:
            return vector * (1 / self.factor)  # one division serves all, where D is a number
        return jax.scipy.linalg.solve_triangular(self.factor, vector, lower=True)


@pytree_dataclass
class LocalState(State):
    geometry: Any = None


@pytree_dataclass
class PositionDependent(Overdamped):
    """With a metric S S^T, the function gives D in the coordinates S^-1 x."""

    diffusion: Data

    weak_order = 1
    gradients_per_step = 1

    def trace_functions(self, position: PyTree, unconstrained: PyTree) -> Self:
        with jax.default_matmul_precision("highest"):
            diffusion = trace_function(self.diffusion.value, unconstrained)
        return self.replace(diffusion=Data.of(diffusion))

    @full_precision
    def geometry(self, target: FlatTarget, position: Array) -> Geometry:
        def evaluate(offset: Array) -> tuple[Array, Array]:
            point = target.structure.unflatten(position + self.metric.color(offset))
            return (_read_diffusion(self.diffusion.value(point), target),) * 2

        zero = jnp.zeros_like(position)
        is_scalar = jax.eval_shape(evaluate, zero)[0].ndim == 0
        slopes, value = (jax.grad if is_scalar else jax.jacfwd)(evaluate, has_aux=True)(zero)
        if value.ndim == 2:
            factor, divergence = jnp.linalg.cholesky(value), jnp.trace(slopes, axis1=1, axis2=2)
        else:
            factor, divergence = jnp.sqrt(value), slopes if is_scalar else slopes.diagonal()
        return Geometry(factor, Geometry(factor, zero).solve(divergence))

    def slope(self, geometry: Geometry, gradient: Array) -> Array:
        """Minus the drift, in the coordinates where D is the identity."""
        whitened = geometry.metric.whiten_gradient(self.metric.whiten_gradient(gradient))
        return whitened - self.temperature * geometry.push

    def offset(self, geometry: Geometry, gradient: Array, normal: Array) -> Array:
        return geometry.metric.color(whitened_move(self, self.slope(geometry, gradient), normal))

    def diffusivity(self, target: FlatTarget, state: State, slope: Array) -> Array:
        local = self.geometry(target, state.position).metric
        whitened = local.whiten_gradient(self.metric.whiten_gradient(slope))
        return self.temperature * jnp.sum(whitened**2)


@pytree_dataclass
class PositionDependentULA(PositionDependent):
    bias_order = 1
    strong_order = 0.5

    def coarsen(self, first: Array, second: Array) -> Array:
        return merge_increments(first, second)

    def step(self, target: FlatTarget, state: State, noise: Array) -> tuple[State, None]:
        x = state.position
        offset = self.offset(self.geometry(target, x), target.gradient(x), noise)
        return State(x + self.metric.color(offset)), None


@pytree_dataclass
class PositionDependentMALA(PositionDependent):
    is_adjusted = True

    def noise(self, size: int) -> PyTree:
        return Normal((size,)), Uniform()

    def refresh(self, target: FlatTarget, state: State) -> LocalState:
        potential, gradient = target.value_and_gradient(state.position)
        geometry = self.geometry(target, state.position)
        # A start where D is not positive would otherwise reject every move.
        potential += jnp.sum(nan_unless_finite(geometry.push + geometry.log_diagonal))
        return LocalState(state.position, potential, gradient, geometry=geometry)

    def step(self, target: FlatTarget, state: Any, noise: PyTree) -> tuple[State, Info]:
        (normal, uniform), here = noise, state.geometry
        offset = self.offset(here, state.gradient, normal)
        position = state.position + self.metric.color(offset)
        proposal = self.refresh(target, replace(state, position=position))
        there = proposal.geometry
        back = self.step_size * self.slope(there, proposal.gradient) - there.solve(offset)
        squares = normal**2 - back**2 / (2 * self.step_size * self.temperature)
        terms = squares / 2 + here.log_diagonal - there.log_diagonal + nan_unless_finite(position)
        return metropolis(state, proposal, jnp.sum(terms), self.temperature, uniform)


def _read_diffusion(value: PyTree, target: FlatTarget) -> Array:
    """One number, a flat diagonal or a matrix."""
    structure, size = target.structure, target.structure.size
    leaves, treedef = jax.tree.flatten(value)
    shapes = tuple(map(jnp.shape, leaves))
    if jax.tree_util.treedef_is_leaf(treedef) and shapes in (((),), ((size,),), ((size, size),)):
        return jnp.asarray(value, structure.dtype)
    if (treedef, shapes) == (structure.treedef, structure.shapes):
        return structure.flatten(jax.tree.map(jnp.asarray, value))
    raise ValueError(
        f"diffusion returned shape {jax.tree.map(jnp.shape, value)}. It must return one number, "
        f"{size} variances (flat or like the position), or a {size} x {size} matrix."
    )


def _as_data(diffusion: Callable[[PyTree], PyTree]) -> Data:
    if not callable(diffusion):
        raise TypeError(
            f"diffusion must be a function of the position, not {diffusion!r}. For a constant "
            "one, use metric=."
        )
    return Data.of(diffusion)


def position_dependent_ula(
    step_size: ScalarOrSchedule,
    diffusion: Callable[[PyTree], PyTree],
    *,
    temperature: ScalarOrSchedule = 1.0,
    metric: Any = None,
) -> PositionDependentULA:
    """x' = x + h (-D grad U + T div D) + sqrt(2 h T D) xi, with D and its divergence taken at x.

    One gradient a step. Bias order 1, weak order 1, strong order 0.5. The divergence comes from
    autodiff: one pass for a number, and d passes for a diagonal or a matrix. Choose it where the
    target's scale changes from place to place. Source: Xifara et al. 2014.

    Args:
        step_size: As for `ula`.
        diffusion: D(x), a guess at the local covariance: one number, variances (flat or like the
            position) or a symmetric positive definite matrix. Like a metric, it sees and describes
            unconstrained coordinates. The arrays of a `jax.tree_util.Partial` are traced.
        temperature: As for `ula`.
        metric: A constant M = S S^T; the diffusion is then S D(x) S^T.

    >>> import jax, langevin_jax as lj
    >>> scheme = position_dependent_ula(0.01, lambda x: 1 + x**2 / 4)
    >>> target = lj.Potential(lambda x: x**2 / 2)
    >>> run = lj.simulate(jax.random.key(0), target, scheme, 0.0, 500, num_chains=20_000)
    >>> round(float(run.position.var()), 1)
    1.0
    """
    return PositionDependentULA.of(step_size, temperature, metric, diffusion=_as_data(diffusion))


def position_dependent_mala(
    step_size: ScalarOrSchedule,
    diffusion: Callable[[PyTree], PyTree],
    *,
    temperature: ScalarOrSchedule = 1.0,
    metric: Any = None,
) -> PositionDependentMALA:
    """The move of `position_dependent_ula`, accepted or rejected. Its arguments are the same.

    One value and gradient a step, and no stationary bias. A proposal where D is not positive
    definite is rejected, so D must be so on the whole support. Source: Xifara et al. 2014.

    >>> import jax, langevin_jax as lj
    >>> scheme = position_dependent_mala(0.5, lambda x: 1 + x**2 / 4)
    >>> target = lj.Potential(lambda x: x**2 / 2)
    >>> run = lj.simulate(jax.random.key(0), target, scheme, 0.0, 100, num_chains=20_000)
    >>> round(float(run.position.var()), 1)
    1.0
    """
    return PositionDependentMALA.of(step_size, temperature, metric, diffusion=_as_data(diffusion))
