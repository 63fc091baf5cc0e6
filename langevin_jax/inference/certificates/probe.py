"""The means over groups of chains that the bounds need, at about the cost of a cheap step."""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax

from langevin_jax.core.pooling import ChainBatch, Pooled, Reduction
from langevin_jax.core.pytree import pytree_dataclass
from langevin_jax.trackers.fisher import GROUPS


@pytree_dataclass
class Probe(Reduction):
    """One chain's drift f, random signs v, and product w = J^T v.

    Each group's means are, in a row: v w and w^2 for each coordinate; |f|^2; |f|^4; whether the
    squared slope mean(w^2) is above `slope_limit`^2; and that slope where it is.
    """

    drift: Array
    signs: Array
    product: Array
    slope_limit: Array

    def pool(self, members: ChainBatch) -> Pooled:
        # Without the barrier, the compiler would evaluate the drift again for each mean.
        vectors = self.signs, *lax.optimization_barrier((self.drift, self.product))
        signs, drift, product = (jnp.moveaxis(x, members.axis, -1) for x in vectors)
        square, slope = jnp.sum(drift**2, 0, keepdims=True), jnp.mean(product**2, 0, keepdims=True)
        is_steep = (slope > self.slope_limit**2).astype(slope.dtype)
        rows = signs * product, product**2, square, square**2, is_steep, is_steep * slope
        last = dataclasses.replace(members, axis=-1)
        means = jnp.concatenate([last.average(row, GROUPS) for row in rows], 1)
        return Pooled(members.count(GROUPS), means)
