"""The metrics that `sample` fits: dense, or diagonal with a low-rank correction."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from langevin_jax.core.branching import select, update_if
from langevin_jax.core.metric import DenseMetric, DiagonalMetric
from langevin_jax.core.pytree import pytree_dataclass, static
from langevin_jax.inference.sampling.adaptation.config import CONFIG
from langevin_jax.inference.sampling.adaptation.fitting import (
    compute_gram_matrices,
    estimate_principal_components,
    estimate_spectral_norm,
    factor_geometric_mean,
    fit_scale,
    normalize_pair,
    replace_nonpositive,
    rescale_pair,
    update_scale,
)
from langevin_jax.inference.sampling.adaptation.history import Samples

RANK = CONFIG.preconditioner.rank


@pytree_dataclass
class FittedDense(DenseMetric):
    """A dense factor with its inverse.

    With `branches`, it tests at run time whether it is diagonal, and then skips matrix products.
    """

    inverse: Array
    branches: bool = static(default=False)

    @property
    def correction_cost(self) -> int:
        """Elementwise operations per coordinate that the products add to a leapfrog step."""
        return len(self.factor)

    @property
    def is_corrected(self) -> Any:
        """Whether the matrix products run."""
        return not self.branches or self.factor[-1, 0] != 0

    def _apply_matrix(
        self, product_fn: Callable[[Array], Array], matrix: Array, vector: Array
    ) -> Array:
        diagonal_product = matrix.diagonal() * vector
        return _apply_if(self.is_corrected, lambda _: product_fn(vector), diagonal_product)

    def color(self, whitened: Array) -> Array:
        return self._apply_matrix(super().color, self.factor, whitened)

    def whiten_gradient(self, gradient: Array) -> Array:
        return self._apply_matrix(super().whiten_gradient, self.factor, gradient)

    def whiten(self, position: Array) -> Array:
        return self._apply_matrix(lambda x: self.inverse @ x, self.inverse, position)

    def color_gradient(self, whitened: Array) -> Array:
        return self._apply_matrix(lambda x: x @ self.inverse, self.inverse, whitened)

    def fit_diagonal(self, samples: Samples) -> "FittedDense":
        scale = update_scale(samples, jnp.abs(self.factor).max(1))
        return replace(self, factor=jnp.diag(scale), inverse=jnp.diag(1 / scale))

    def fit_full(self, samples: Samples) -> "FittedDense":
        """Fit in the current whitened coordinates.

        Successive corrections reach condition numbers that one float32 factorisation cannot.
        """
        transforms = samples.column_scales[..., None] * jnp.stack([self.inverse.T, self.factor])
        norms = jnp.abs(transforms).max(1)
        covariances = compute_gram_matrices(
            samples.project_rows(transforms / replace_nonpositive(norms)[:, None])
        )
        scale = fit_scale(norms * jnp.sqrt(covariances.diagonal(0, 1, 2)), samples.covers_target)
        norms = normalize_pair(norms, scale)
        position_covariance, gradient_covariance = covariances * norms[:, None] * norms[..., None]
        # Where a scale reached its upper bound, add the curvature that the gradients lack.
        deficit = position_covariance.diagonal() - gradient_covariance.diagonal()
        gradient_covariance += jnp.diag(jnp.maximum(deficit, 0))
        factor, inverse = factor_geometric_mean(
            jnp.stack([position_covariance, gradient_covariance]), samples.count
        )
        factor, inverse = (self.factor * scale) @ factor, inverse @ (self.inverse / scale[:, None])
        return replace(self, factor=factor, inverse=inverse)

    def estimate_speedup(self, diagonal: "FittedDense") -> Array:
        """Estimate the ratio of leapfrog steps per trajectory with `diagonal` and with `self`."""
        max_ratio = estimate_spectral_norm(diagonal.inverse @ self.factor)
        return max_ratio * estimate_spectral_norm(self.inverse @ diagonal.factor)


@pytree_dataclass
class FittedLowRank(DiagonalMetric):
    """S = diag(scale) (Id + basis core basis^T), with orthonormal columns in `basis`."""

    basis: Array = None  # type: ignore[assignment]
    core: Array = None  # type: ignore[assignment]
    inverse_core: Array = None  # type: ignore[assignment]
    branches: bool = static(default=False)

    correction_cost = 4 * RANK

    @property
    def is_corrected(self) -> Any:
        """Whether the low-rank products run."""
        return not self.branches or self.core[0, 0] != 0

    def _apply_correction(self, core: Array, vector: Array) -> Array:
        def add_correction(vector: Array) -> Array:
            with jax.default_matmul_precision("highest"):
                return vector + self.basis @ (core @ (self.basis.T @ vector))

        return _apply_if(self.is_corrected, add_correction, vector)

    def color(self, whitened: Array) -> Array:
        return self.scale * self._apply_correction(self.core, whitened)

    def whiten_gradient(self, gradient: Array) -> Array:
        return self._apply_correction(self.core.T, self.scale * gradient)

    def whiten(self, position: Array) -> Array:
        return self._apply_correction(self.inverse_core, position / self.scale)

    def color_gradient(self, whitened: Array) -> Array:
        return self._apply_correction(self.inverse_core.T, whitened) / self.scale

    def fit_diagonal(self, samples: Samples) -> "FittedLowRank":
        scale, zeros = update_scale(samples, self.scale), jnp.zeros_like(self.core)
        return replace(self, scale=scale, core=zeros, inverse_core=zeros)

    def fit_full(self, samples: Samples) -> "FittedLowRank":
        """Fit the diagonal, and a dense correction in the span of the principal components."""

        def orthonormalize_directions(directions: Array) -> Array:
            return jnp.linalg.qr(jnp.concatenate(list(directions), 1))[0]

        scale = update_scale(samples, self.scale)
        column_scales = normalize_pair(samples.column_scales, scale)
        max_column_scales = replace_nonpositive(column_scales.max(1, keepdims=True))
        components = estimate_principal_components(samples, column_scales / max_column_scales, RANK)
        # Dominant directions distort every coordinate's variance, so refit the diagonal to the
        # residuals outside their span.
        basis = orthonormalize_directions(components)
        projections = samples.project_rows(column_scales[..., None] * basis)
        residual_stds = jnp.stack(
            [
                jnp.linalg.norm(rows * scales - projected @ basis.T, axis=0)
                for rows, scales, projected in zip(
                    samples.rows, column_scales, projections, strict=True
                )
            ]
        )
        residual_weights = jnp.clip(1 - 2 * (basis**2).sum(1), 0, 1)
        common_factor = rescale_pair(samples.column_scales, scale).max()
        residual_scale = fit_scale(common_factor * residual_stds, samples.covers_target)
        residual_scale = residual_scale**residual_weights
        basis = orthonormalize_directions(rescale_pair(components.mT, residual_scale).mT)
        positions, gradients = samples.project_rows(
            normalize_pair(column_scales, residual_scale)[..., None] * basis
        )

        def refine_fit(_: Array, fit: tuple[Array, Array]) -> tuple[Array, Array]:
            covariances = compute_gram_matrices([positions @ fit[1].T, gradients @ fit[0]])
            factor, inverse = factor_geometric_mean(covariances, samples.count)
            return fit[0] @ factor, inverse @ fit[1]

        identity = jnp.eye(2 * RANK, dtype=basis.dtype)
        stage_count = CONFIG.preconditioner.low_rank_stage_count
        factor, inverse = lax.fori_loop(0, stage_count, refine_fit, (identity, identity))
        cores = factor - identity, inverse - identity
        return FittedLowRank(scale * residual_scale, None, basis, *cores, self.branches)

    def estimate_speedup(self, diagonal: "FittedLowRank") -> Array:
        """Estimate the ratio of leapfrog steps per trajectory with `diagonal` and with `self`."""
        stds = jnp.linalg.svdvals(self.core + jnp.eye(2 * RANK, dtype=self.core.dtype))
        # If even the weakest directions are corrected, similar ones probably remain uncorrected.
        residual_condition = jnp.maximum(stds[RANK - 2], 1) / jnp.minimum(stds[RANK + 1], 1)
        max_condition = CONFIG.preconditioner.max_residual_condition
        return stds[0] / stds[-1] / jnp.minimum(residual_condition, max_condition)


FittedMetric = FittedDense | FittedLowRank


def create_identity_metric(
    dimension: int, num_chains: int, dtype: DTypeLike, has_cheap_branches: bool
) -> FittedMetric:
    """Return the identity, in the structure that `num_chains` chains can fit.

    With `has_cheap_branches`, a metric that is diagonal skips its matrix products at run time.
    """
    config = CONFIG.preconditioner
    branches = has_cheap_branches and dimension >= config.min_branch_dimension
    supported_dimension = min(
        num_chains // config.chains_per_dense_dimension, config.max_dense_dimension_with_many_chains
    )
    if dimension <= max(config.max_dense_dimension, supported_dimension):
        return FittedDense(
            jnp.eye(dimension, dtype=dtype), jnp.eye(dimension, dtype=dtype), branches
        )
    basis, core = jnp.zeros((dimension, 2 * RANK), dtype), jnp.zeros((2 * RANK, 2 * RANK), dtype)
    return FittedLowRank(jnp.ones(dimension, dtype), None, basis, core, core, branches)


def fit_metric(
    metric: Any, samples: Samples, retry_full_fit: Array, gradient_cost: float
) -> FittedMetric:
    """Return the full fit if it saves more operations than it adds, or else the diagonal fit.

    Args:
        metric: The current `FittedMetric`. It is returned if the fit is not finite.
        samples: The positions and gradients to fit.
        retry_full_fit: Whether to compute the expensive full fit even if `metric` is diagonal.
        gradient_cost: Elementwise operations per coordinate in one gradient.
    """

    def select_faster_fit(diagonal: FittedMetric) -> FittedMetric:
        full = metric.fit_full(samples)
        is_slower = full.estimate_speedup(diagonal) < 1 + metric.correction_cost / gradient_cost
        return select(is_slower, diagonal, full)

    if metric.branches:
        needs_full_fit = metric.is_corrected | retry_full_fit
        fitted = update_if(needs_full_fit, select_faster_fit, metric.fit_diagonal(samples))
    else:
        fitted = metric.fit_full(samples)
    is_finite = jnp.isfinite(sum(leaf.sum() for leaf in jax.tree.leaves(fitted)))
    return select(is_finite, fitted, metric)


def _apply_if(condition: Any, update: Callable[[Array], Array], value: Array) -> Array:
    """Like `update_if`, but with no branch if `condition` is statically true."""
    return update(value) if condition is True else update_if(condition, update, value)
