"""Means of a user's function over single chains, or of a combination over coupled pairs."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from langevin_jax.core.pooling import Covariance, Pooled
from langevin_jax.core.pytree import PyTree, pytree_dataclass, static
from langevin_jax.core.tracker import ChainContext, RunContext
from langevin_jax.numerics.norms import safe_sqrt
from langevin_jax.trackers.observable import ObservableTracker
from langevin_jax.trackers.time_average import AverageRecords, TimeAverage

COARSE_MINUS_FINE = (1.0, -1.0)


class _Combination(ObservableTracker):
    """`weights` are those of the coarse and of the fine chain, or None for a single chain."""

    weights: Any

    def flat_value(self, chain: ChainContext) -> Array:
        value = super().flat_value
        if self.weights is None:
            return value(chain)
        pair: Any = chain.state
        coarse, fine = (
            value(dataclasses.replace(chain, state=s)) for s in (pair.coarse, pair.fine)
        )
        weights = jnp.asarray(self.weights, fine.dtype)
        return weights[0] * coarse + weights[1] * fine


@pytree_dataclass
class FinalMean(_Combination):
    function: Callable[[PyTree], PyTree] | None = static(default=None)
    weights: Any = None

    def observe(self, memory: None, chain: ChainContext) -> Covariance:
        value = self.flat_value(chain)
        return Covariance(value, value)

    def finish(self, records: Pooled, kept: None, setup: RunContext) -> AverageRecords:
        error = safe_sqrt(records.covariance / (setup.num_chains - 1))
        return AverageRecords(*map(self.structure(setup).unflatten, (records.mean, error)))


@pytree_dataclass
class RunningMean(_Combination, TimeAverage):
    weights: Any = None
