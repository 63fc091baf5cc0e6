"""The target protocol, and the flat view of a target that integrators see."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from langevin_jax.core.pytree import PyTree, pytree_dataclass, static
from langevin_jax.core.structure import Structure, as_position
from langevin_jax.core.traced_function import TracedFunction

type AxisNames = tuple[tuple[str, tuple[str | None, ...]], ...]
"""Pairs of a parameter's name and its axes' names, with None for an axis that has none."""

PRECISIONS = ("highest", "high", "default")


class Target:
    """A distribution to sample: a pytree whose leaves are its data. Positions are constrained.

    A subclass defines `potential`, or sets `has_density` false and defines `gradient`.
    """

    @property
    def has_density(self) -> bool:
        """Whether `potential` gives exact values, as a Metropolis step needs."""
        return True

    @property
    def is_time_dependent(self) -> bool:
        """Whether `at` gives another target at each step, so that cached gradients go stale."""
        return type(self).at is not Target.at

    @property
    def is_constrained(self) -> bool:
        return False

    @property
    def traced_potential(self) -> TracedFunction | None:
        """After `trace_functions`, the user's function that computes the potential, if any."""
        return None

    def potential(self, position: PyTree) -> Array:
        """U(x), for the density exp(-U(x))."""
        raise TypeError(f"{type(self).__name__} has no density; use a Potential or a LogDensity.")

    def gradient(self, position: PyTree) -> PyTree:
        """grad U(x), or minus the drift where there is no U."""
        return jax.grad(self.potential)(position)

    def value_and_gradient(self, position: PyTree) -> tuple[Array, PyTree]:
        """Both at once. A `gradient` that a subclass defines is used, and never differentiated."""
        if type(self).gradient is Target.gradient:
            return jax.value_and_grad(self.potential)(position)
        return self.potential(position), self.gradient(position)

    def drift(self, position: PyTree) -> PyTree:
        return jax.tree.map(jnp.negative, self.gradient(position))

    def is_in_support(self, position: PyTree) -> ArrayLike:
        """Whether a position is in the support. A target with no density may still have one."""
        return jnp.isfinite(self.potential(position)) if self.has_density else True

    def noise(self) -> PyTree:
        """The random numbers that `at` needs at each step, as a pytree of `NoiseSpec`."""
        return None

    def at(self, step: Array, noise: PyTree) -> "Target":
        """The target that one chain sees at one step."""
        return self

    def bind_argument(self, argument: PyTree) -> Self:
        """The target whose function takes `argument` last; the engine binds chain data with it."""
        raise TypeError(f"{type(self).__name__} takes no data for each chain.")

    def trace_functions(self, position: PyTree, arguments: tuple[PyTree, ...]) -> "Target | None":
        """This target with the user's functions traced. With None, its methods are traced instead.

        Args:
            position: Abstract values of one position.
            arguments: Abstract values of what `bind_argument` will receive, in order.
        """
        return None

    def constrain(self, unconstrained: PyTree) -> tuple[PyTree, ArrayLike]:
        """The position for unconstrained coordinates, and the map's log Jacobian determinant."""
        return unconstrained, 0.0

    def unconstrain(self, position: PyTree) -> PyTree:
        """The inverse of `constrain`. It is not finite outside the support."""
        return position

    def derived(self, position: PyTree) -> dict[str, Array]:
        """Named functions of a position that is a dict, which `sample` adds to its draws."""
        return {}

    @property
    def axis_names(self) -> AxisNames:
        """For `posterior.to_arviz()`."""
        return ()


def validate_target(target: Any) -> Target:
    if isinstance(target, Target):
        return target
    raise TypeError(
        f"target must be a Target, not {type(target).__name__}. Wrap a function to state its "
        "sign: lj.Potential(U) for the density exp(-U), lj.LogDensity(logp) for exp(logp), or "
        "lj.Drift(f) for a drift."
    )


def validate_precision(precision: Any) -> str:
    if precision not in PRECISIONS:
        raise ValueError(f"precision must be one of {PRECISIONS}, not {precision!r}.")
    return precision


@pytree_dataclass
class FlatTarget:
    """A target as a function of one flat, unconstrained vector.

    Attributes:
        structure: Of the unconstrained position.
        temperature: Of the dynamics. The Jacobian is weighted by it, so that the chains have the
            density exp(-U/T) in constrained space.
        precision: Of matrix products. By default accelerators round them too coarsely for an
            accept step.
    """

    target: Target
    structure: Structure = static()
    temperature: ArrayLike = 1.0
    precision: str = static(default="highest")

    def position(self, vector: Array) -> PyTree:
        """The constrained position for a flat vector."""
        with jax.default_matmul_precision(self.precision):
            return self.target.constrain(self.structure.unflatten(vector))[0]

    def vector(self, position: PyTree) -> Array:
        """The flat vector for a constrained position."""
        with jax.default_matmul_precision(self.precision):
            return self.structure.flatten(self.target.unconstrain(position))

    def potential(self, vector: Array) -> Array:
        with jax.default_matmul_precision(self.precision):
            position, log_jacobian = self.target.constrain(self.structure.unflatten(vector))
            return self._add_log_jacobian(self.target.potential(position), log_jacobian)

    def energy(self, vector: Array) -> Array:
        """U at the constrained position, with no Jacobian."""
        return dataclasses.replace(self, temperature=0.0).potential(vector)

    def value_and_gradient(self, vector: Array) -> tuple[Array, Array]:
        with jax.default_matmul_precision(self.precision):
            position, log_jacobian, pull_back = self._linearize_constraint(vector)
            value, gradient = self.target.value_and_gradient(position)
            return self._add_log_jacobian(value, log_jacobian), pull_back(gradient)

    def gradient(self, vector: Array) -> Array:
        with jax.default_matmul_precision(self.precision):
            position, _, pull_back = self._linearize_constraint(vector)
            return pull_back(self.target.gradient(position))

    def wrapping(self, target: Target) -> "FlatTarget":
        return dataclasses.replace(self, target=target)

    def _add_log_jacobian(self, value: Array, log_jacobian: ArrayLike) -> Array:
        if self.target.is_constrained:
            value = value - self.temperature * jnp.asarray(log_jacobian)
        return jnp.asarray(value, self.structure.dtype)

    def _linearize_constraint(
        self, vector: Array
    ) -> tuple[PyTree, ArrayLike, Callable[[PyTree], Array]]:
        """The position, the log Jacobian, and the map from grad U to the flat gradient."""
        unconstrained = self.structure.unflatten(vector)
        if not self.target.is_constrained:
            return unconstrained, 0.0, self.structure.flatten
        (position, log_jacobian), pull_back = jax.vjp(self.target.constrain, unconstrained)
        weight = jnp.full_like(log_jacobian, -jnp.asarray(self.temperature))
        return position, log_jacobian, lambda g: self.structure.flatten(pull_back((g, weight))[0])


def free_structure(target: Target, position: PyTree) -> Structure:
    """The structure of a position's unconstrained coordinates."""
    unconstrained = jax.eval_shape(target.unconstrain, position)
    if target.is_constrained:
        round_trip = jax.eval_shape(target.constrain, unconstrained)[0]
        actual, expected = (
            jax.tree.map(lambda x: x.shape, tree) for tree in (round_trip, position)
        )
        if actual != expected:
            raise ValueError(
                f"The constraints give a position of shape {actual}, but the start has shape "
                f"{expected}. Bounds must broadcast to their parameter's shape."
            )
    return Structure.of(unconstrained)


def flatten(
    target: Target, position: PyTree, precision: str = "highest", *, temperature: ArrayLike = 1.0
) -> tuple[FlatTarget, Array]:
    """The flat view of a target that integrators step on, and `position` as its vector.

    With constraints, `temperature` must be the integrator's.
    """
    position = as_position(position, "position")
    structure = free_structure(validate_target(target), position)
    flat = FlatTarget(target, structure, temperature, validate_precision(precision))
    return flat, flat.vector(position)
