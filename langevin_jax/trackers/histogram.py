"""Marginal histograms across chains."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from langevin_jax.core.errors import validate_count
from langevin_jax.core.pooling import Frequency, Pooled
from langevin_jax.core.pytree import PyTree, pytree_dataclass, static
from langevin_jax.core.tracker import ChainContext, RunContext
from langevin_jax.trackers.observable import ObservableTracker


@pytree_dataclass
class HistogramRecords:
    """Marginal histograms. That of an entry is NaN if the entry is NaN in any chain.

    Attributes:
        edges: (bins + 1,).
        density: Like the tracked value, each leaf (record, ..., bins). It integrates to the share
            of chains within the edges.
        below: The share of chains below the first edge, each leaf (record, ...).
        above: The share at or above the last.
    """

    edges: Array
    density: PyTree
    below: PyTree
    above: PyTree


@pytree_dataclass
class Histogram(ObservableTracker):
    """A histogram across chains for each entry of the position, or of `function` of it."""

    lower: float = static()
    upper: float = static()
    bins: int = static(default=50)
    function: Callable[[PyTree], PyTree] | None = static(default=None)

    def __post_init__(self) -> None:
        object.__setattr__(self, "bins", validate_count("bins", self.bins))
        for end in ("lower", "upper"):
            object.__setattr__(self, end, float(getattr(self, end)))
        if not 0 < self.upper - self.lower < float("inf"):
            raise ValueError(
                f"Histogram needs finite lower < upper, not {self.lower}, {self.upper}."
            )

    def observe(self, memory: None, chain: ChainContext) -> Frequency:
        value = self.flat_value(chain)
        place = jnp.floor((value - self.lower) * (self.bins / (self.upper - self.lower)))
        # After the bins come a slot for values above them, and one for NaN.
        index = jnp.where(jnp.isnan(place), self.bins + 2, jnp.clip(place, -1, self.bins) + 1)
        return Frequency(index.astype(jnp.int32), self.bins + 3, value.dtype)

    def finish(self, records: Pooled, kept: None, setup: RunContext) -> HistogramRecords:
        counted = jnp.where(records.mean[..., -1:] > 0, jnp.nan, records.mean[..., :-1])
        shares = jax.vmap(self.structure(setup).unflatten, -1, -1)(counted)
        width = (self.upper - self.lower) / self.bins

        def part(take: Callable[[Array], Array]) -> Any:
            return jax.tree.map(take, shares)

        return HistogramRecords(
            jnp.linspace(self.lower, self.upper, self.bins + 1, dtype=records.mean.dtype),
            part(lambda x: x[..., 1:-1] / width),
            part(lambda x: x[..., 0]),
            part(lambda x: x[..., -1]),
        )
