"""Preconditioners. A metric M = S S^T approximates the target's covariance."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from langevin_jax.core.errors import is_concrete
from langevin_jax.core.pytree import pytree_dataclass, static
from langevin_jax.core.structure import Structure, as_position


@pytree_dataclass
class Metric:
    """The identity, and the interface of the others. Integrators work in the coordinates S^-1 x."""

    def color(self, whitened: Array) -> Array:
        """S z: a whitened displacement as a change of position."""
        return whitened

    def whiten_gradient(self, gradient: Array) -> Array:
        """S^T g: the gradient in whitened coordinates."""
        return gradient

    def spread(self) -> ArrayLike:
        """The standard deviation of each coordinate of S z, for standard normal z."""
        return 1.0

    def validate_compatibility(self, structure: Structure) -> None:
        """Raise `ValueError` if this metric does not match the position's `structure`."""

    def is_valid(self) -> Array:
        """Whether it is positive definite, as a traced value."""
        return jnp.ones((), bool)


@pytree_dataclass
class DiagonalMetric(Metric):
    scale: Array
    structure: Structure | None = static(default=None)

    def color(self, whitened: Array) -> Array:
        return self.scale * whitened

    def whiten_gradient(self, gradient: Array) -> Array:
        return self.scale * gradient

    def spread(self) -> Array:
        return self.scale

    def is_valid(self) -> Array:
        return jnp.all(self.scale > 0)

    def validate_compatibility(self, structure: Structure) -> None:
        expected = self.structure
        if expected and (expected.treedef, expected.shapes) != (
            structure.treedef,
            structure.shapes,
        ):
            raise ValueError(
                f"The metric has shapes {expected.treedef.unflatten(expected.shapes)}, but the "
                f"unconstrained position has {structure.treedef.unflatten(structure.shapes)}."
            )
        if self.scale.ndim:
            _validate_size(self.scale.size, structure)


@pytree_dataclass
class DenseMetric(Metric):
    factor: Array

    def color(self, whitened: Array) -> Array:
        return jnp.matmul(self.factor, whitened, precision="highest")

    def whiten_gradient(self, gradient: Array) -> Array:
        return jnp.matmul(self.factor.T, gradient, precision="highest")

    def spread(self) -> Array:
        return jnp.linalg.norm(self.factor, axis=1)

    def validate_compatibility(self, structure: Structure) -> None:
        _validate_size(len(self.factor), structure)


def _validate_size(size: int, structure: Structure) -> None:
    if size != structure.size:
        raise ValueError(
            f"The metric is for {size} coordinates, but the unconstrained position has "
            f"{structure.size}. Give variances, flat or in a pytree like the position, or a "
            f"{structure.size} x {structure.size} matrix; a bare square array counts as a matrix."
        )


def as_metric(metric: Any) -> Metric:
    """Parse `metric=`: None, variances (flat or like the position), or a covariance matrix."""
    if metric is None or isinstance(metric, Metric):
        return metric or Metric()
    metric = as_position(metric, "metric")
    structure = Structure.of(metric)
    is_single_array = jax.tree_util.treedef_is_leaf(structure.treedef)
    if is_single_array and metric.ndim == 2 and metric.shape[0] == metric.shape[1]:
        factor = jnp.linalg.cholesky(metric)
        if is_concrete(factor):
            matrix = np.asarray(metric)
            tolerance = 1e-3 * np.sqrt(np.abs(np.outer(matrix.diagonal(), matrix.diagonal())))
            if not np.isfinite(factor).all() or (np.abs(matrix - matrix.T) > tolerance).any():
                raise ValueError("A dense metric must be symmetric and positive definite.")
        return DenseMetric(factor)
    is_flat = is_single_array and metric.ndim <= 1
    variances = metric if is_flat else structure.flatten(metric)
    if is_concrete(variances) and not np.all(np.isfinite(variances) & (np.asarray(variances) > 0)):
        raise ValueError("A diagonal metric holds variances, which must be finite and positive.")
    return DiagonalMetric(jnp.sqrt(variances), None if is_flat else structure)
