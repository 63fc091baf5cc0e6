"""Statistics over chains, and the one rule that merges them across blocks, threads and devices.

A tracker describes one chain with `Mean`, `Covariance` and `Frequency`, and gets back a `Pooled`
for each. Means and centred products are merged (Chan, Golub and LeVeque 1979), never
raw sums, so a large offset causes no cancellation.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from langevin_jax.core.pytree import PyTree, pytree_dataclass, static


@pytree_dataclass
class Pooled:
    """A statistic of `count` chains. With groups, every field has a leading group axis."""

    count: Array
    mean: Array
    other_mean: Any = None
    covariance: Any = None

    def merge(self, other: "Pooled") -> "Pooled":
        count = self.count + other.count
        weight = _expand_trailing_axes(other.count / jnp.maximum(count, 1), self.mean)
        delta = other.mean - self.mean
        mean = self.mean + weight * delta
        if self.covariance is None:
            return Pooled(count, mean)
        other_delta = other.other_mean - self.other_mean
        covariance = (1 - weight) * (self.covariance + weight * delta * other_delta)
        covariance += weight * other.covariance
        return Pooled(count, mean, self.other_mean + weight * other_delta, covariance)

    def pool_groups(self, weights: Array) -> "Pooled":
        """Pool the groups along the leading axis, once for each row of 0/1 `weights`."""
        counts = weights * self.count
        fractions = (counts / jnp.maximum(counts.sum(-1, keepdims=True), 1)).astype(self.mean.dtype)
        return self._combine(
            counts.sum(-1),
            lambda x: jnp.tensordot(fractions, x, 1, precision="highest"),
            lambda x: x[0],
        )

    def allreduce(self, axes: tuple[str, ...]) -> "Pooled":
        """Pool over these axes of a mesh."""
        count = jax.lax.psum(self.count, axes)
        weight = _expand_trailing_axes(self.count / jnp.maximum(count, 1), self.mean)

        def average(x: Array) -> Array:
            return jax.lax.psum(weight * x, axes)

        return self._combine(count, average, average)

    def _combine(self, count: Array, average: Any, get_origin: Any) -> "Pooled":
        """Subtracting an origin close to every part's mean avoids cancellation."""
        origin = get_origin(self.mean)
        delta = self.mean - origin
        if self.covariance is None:
            return Pooled(count, origin + average(delta))
        other_origin = get_origin(self.other_mean)
        other_delta = self.other_mean - other_origin
        shift, other_shift = average(delta), average(other_delta)
        covariance = average(self.covariance + delta * other_delta) - shift * other_shift
        return Pooled(count, origin + shift, other_origin + other_shift, covariance)


def _expand_trailing_axes(weight: Array, like: Array) -> Array:
    return weight.astype(like.dtype).reshape(weight.shape + (1,) * (like.ndim - weight.ndim))


@pytree_dataclass
class ChainBatch:
    """The chains of a block: their indices, the mask that excludes padding, and the chain axis."""

    ids: Array
    is_active: Array
    axis: int = static()

    def count(self, groups: int | None = None) -> Array:
        """The number of active chains, in total or in each group."""
        ones = self.is_active.astype(jnp.int32)
        return ones.sum(dtype=jnp.int32) if groups is None else self._sum_by_group(ones, groups)

    def get_weights(self, dtype: Any) -> Array:
        return self.is_active.astype(dtype) / jnp.maximum(self.count(), 1).astype(dtype)

    def average(self, values: Array, groups: int | None = None) -> Array:
        values = jnp.moveaxis(values, self.axis, -1)
        if groups is None:  # XLA does not vectorise a matrix-vector product
            return jnp.sum(self.get_weights(values.dtype) * values, -1)
        sums = self._sum_by_group(jnp.where(self.is_active, values, 0), groups)
        return jnp.moveaxis(sums / jnp.maximum(self.count(groups), 1).astype(sums.dtype), -1, 0)

    def _sum_by_group(self, values: Array, groups: int) -> Array:
        """Sums along the last axis. A block's chains are consecutive, so their groups cycle."""
        values = jnp.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, -values.shape[-1] % groups)])
        # On a CPU, adding slices is several times as fast as a reduction or a matmul.
        while (parts := math.gcd(values.shape[-1] // groups, 8)) > 1:
            first, *others = jnp.split(values, parts, -1)
            values = jax.lax.optimization_barrier(sum(others, first))
        sums = values.reshape(*values.shape[:-1], -1, groups).sum(-2, dtype=values.dtype)
        column = (jnp.arange(groups, dtype=self.ids.dtype) + groups - self.ids[0] % groups) % groups
        return sums[..., column]

    def get_first(self, values: Array, keepdims: bool = False) -> Array:
        return jax.lax.index_in_dim(values, 0, self.axis % values.ndim, keepdims)


class Reduction:
    """One chain's contribution to a statistic. With `groups=G`, chain i counts in group i mod G."""

    def pool(self, batch: ChainBatch) -> Pooled:
        raise NotImplementedError


@pytree_dataclass
class Mean(Reduction):
    """The mean of a float array over chains."""

    value: Array
    groups: int | None = static(default=None)

    def pool(self, batch: ChainBatch) -> Pooled:
        return Pooled(batch.count(self.groups), batch.average(self.value, self.groups))


@pytree_dataclass
class Covariance(Reduction):
    """Means and covariance, entry by entry, of two float arrays of equal rank that broadcast.

    `Covariance(x, x)` gives variances, and `Covariance(x[:, None], x[None, :])` the matrix. The
    divisor is the number of chains.
    """

    value: Array
    other: Array
    groups: int | None = static(default=None)

    def pool(self, batch: ChainBatch) -> Pooled:
        # Subtracting the first chain's value avoids cancellation without a second pass.
        left, right = (x - batch.get_first(x, keepdims=True) for x in (self.value, self.other))
        left_mean, right_mean = (batch.average(x, self.groups) for x in (left, right))
        if left.shape == right.shape or self.groups is not None:
            product = batch.average(left * right, self.groups)
        else:
            left, right = (jnp.moveaxis(x, batch.axis, -1) for x in (left, right))
            product = jnp.einsum(
                "...c,...c->...", left * batch.get_weights(left.dtype), right, precision="highest"
            )
        return Pooled(
            batch.count(self.groups),
            batch.get_first(self.value) + left_mean,
            batch.get_first(self.other) + right_mean,
            product - left_mean * right_mean,
        )


@pytree_dataclass
class Frequency(Reduction):
    """For each entry of an integer vector, the fraction of chains with each value below `size`."""

    index: Array
    size: int = static()
    dtype: Any = static()

    def pool(self, batch: ChainBatch) -> Pooled:
        count = batch.count()
        active_counts = batch.is_active.astype(jnp.int32)
        counts = jax.vmap(lambda index: jnp.bincount(index, active_counts, length=self.size))(
            jnp.moveaxis(self.index, batch.axis, -1)
        )
        return Pooled(count, counts.astype(self.dtype) / jnp.maximum(count, 1).astype(self.dtype))


def pool(reductions: PyTree, batch: ChainBatch) -> PyTree:
    """Evaluate a pytree of reductions that is batched over a block's chains."""
    return jax.tree.map(
        lambda reduction: reduction.pool(batch),
        reductions,
        is_leaf=lambda x: isinstance(x, Reduction),
    )


def merge(left: PyTree, right: PyTree) -> PyTree:
    """Merge two pytrees of `Pooled`, for disjoint sets of chains."""
    return jax.tree.map(Pooled.merge, left, right, is_leaf=lambda x: isinstance(x, Pooled))


def merge_across(pooled: PyTree, axes: tuple[str, ...]) -> PyTree:
    """Merge a pytree of `Pooled` across the devices along these mesh `axes`."""
    return jax.tree.map(
        lambda x: x.allreduce(axes), pooled, is_leaf=lambda x: isinstance(x, Pooled)
    )
