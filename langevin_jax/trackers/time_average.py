"""Averages over time and chains, with a standard error."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from langevin_jax.core.errors import validate_positive
from langevin_jax.core.integrator import Info
from langevin_jax.core.pooling import Covariance, Mean
from langevin_jax.core.pytree import PyTree, pytree_dataclass, static
from langevin_jax.core.tracker import ChainContext, RunContext
from langevin_jax.numerics.norms import safe_sqrt
from langevin_jax.trackers.observable import ObservableTracker

FEW_CHAINS = 8
BATCHES = 32


@pytree_dataclass
class AverageRecords:
    """Like the function's value, each leaf (record, ...); NaN until the burn-in has passed.

    Attributes:
        mean: Over chains, and over the steps up to that record.
        standard_error: Of `mean`, from chance alone: it shows no bias from the start or the step.
    """

    mean: PyTree
    standard_error: PyTree


@pytree_dataclass
class CompensatedSum:
    """A compensated sum: a plain float32 one stops growing after 2^24 terms."""

    total: Array
    lost: Array

    def add(self, term: Array) -> "CompensatedSum":
        total = self.total + (term + self.lost)
        return CompensatedSum(total, (term + self.lost) - (total - self.total))


@pytree_dataclass
class _Batches:
    """The running totals at the ends of batches of `length` steps, which double when all are full.

    They are copies of the compensated sums, so they are as accurate in a long float32 run.
    """

    totals: Array
    times: Array
    length: Array
    count: Array

    def add(self, total: Array, time: Array, is_counted: Array) -> "_Batches":
        is_full = self.count == BATCHES * self.length
        length = jnp.where(is_full, 2 * self.length, self.length)
        is_open = jnp.arange(BATCHES) >= self.count // length

        def halve(x: Array) -> Array:
            return jnp.where(is_full, jnp.concatenate([x[1::2], x[1::2]]), x)

        return _Batches(
            jnp.where(is_open[:, None], total, halve(self.totals)),
            jnp.where(is_open, time, halve(self.times)),
            length,
            self.count + is_counted,
        )

    def variance_of(self, average: Array) -> Array:
        """By batch means; 0 until there are two batches."""
        sums, times = (jnp.diff(x, axis=0, prepend=0) for x in (self.totals, self.times))
        used = jnp.sum(times > 0).astype(average.dtype)
        residuals = (sums - times[:, None] * average) / jnp.where(used > 0, self.times[-1], 1)
        return jnp.sum(residuals**2, 0) * jnp.where(used > 1, used / jnp.maximum(used - 1, 1), 0)


@pytree_dataclass
class TimeAverage(ObservableTracker):
    """The average of the position, or of `function` of it, over every step and every chain.

    Steps are weighted by their size, which matters only with a schedule. The standard error comes
    from the spread of the chains' own averages, so autocorrelation cannot hide from it. With fewer
    than 8 chains it is the larger of that and the error from 16 to 32 batch means, which is too
    small unless each batch is longer than the autocorrelation time.

    Attributes:
        burn_in: States up to this step count are left out.
    """

    function: Callable[[PyTree], PyTree] | None = static(default=None)
    burn_in: Any = 0

    def __post_init__(self) -> None:
        validate_positive("burn_in", self.burn_in, allow_zero=True)

    def init(self, chain: ChainContext) -> PyTree:
        value = jnp.zeros_like(self.flat_value(chain))
        time, count = jnp.zeros((), value.dtype), jnp.zeros((), jnp.int32)
        batches = _Batches(
            jnp.stack([value] * BATCHES), jnp.stack([time] * BATCHES), count + 1, count
        )
        return (
            CompensatedSum(value, value),
            CompensatedSum(time, time),
            batches if chain.num_chains < FEW_CHAINS else None,
        )

    def update(self, memory: PyTree, chain: ChainContext, info: Info | None) -> PyTree:
        integral, elapsed, batches = memory
        is_counted = chain.step > self.burn_in
        time = jnp.where(is_counted, chain.integrator.step_size, 0)
        term = jnp.where(is_counted, time * self.flat_value(chain), 0)
        integral, elapsed = integral.add(term), elapsed.add(time)
        return integral, elapsed, batches and batches.add(integral.total, elapsed.total, is_counted)

    def observe(self, memory: PyTree, chain: ChainContext) -> PyTree:
        integral, elapsed, batches = memory
        has_begun = elapsed.total > 0
        average = integral.total / jnp.where(has_begun, elapsed.total, 1)
        within = batches and Mean(batches.variance_of(average))
        has_spread = batches and Mean((batches.times[0] < elapsed.total).astype(average.dtype))
        return (
            Covariance(average, average),
            within,
            Mean(has_begun.astype(average.dtype)),
            has_spread,
        )

    def finish(self, records: PyTree, kept: None, setup: RunContext) -> AverageRecords:
        between, within, has_begun, has_spread = records
        variance = jnp.maximum(between.covariance, 0) / max(setup.num_chains - 1, 1)
        if within is not None:
            variance = jnp.maximum(variance, within.mean / setup.num_chains)
        error = safe_sqrt(variance)
        if setup.num_chains == 1:  # one value has no spread to measure
            error = jnp.where(has_spread.mean[:, None] > 0, error, jnp.nan)
        mean, error = (
            self.structure(setup).unflatten(jnp.where(has_begun.mean[:, None] > 0, x, jnp.nan))
            for x in (between.mean, error)
        )
        return AverageRecords(mean, error)
