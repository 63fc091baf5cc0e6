"""Whether a ladder of replicas works."""

from typing import Any

from jax import Array

from langevin_jax.core.pooling import Mean
from langevin_jax.core.pytree import PyTree, pytree_dataclass
from langevin_jax.core.tracker import ChainContext, RunContext, Tracker


@pytree_dataclass
class ExchangeRecords:
    """Means over chains.

    Attributes:
        temperatures: Coldest first, (record, replica).
        swap_rates: Of each pair of neighbours, (record, replica - 1). Below 0.2, add replicas.
        round_trips: From the coldest rung to the hottest and back, for each chain, (record,).
            Only these bring new modes down, so the modes' weights need several.
    """

    temperatures: Array
    swap_rates: Array
    round_trips: Array


@pytree_dataclass
class Exchanges(Tracker):
    """The ladder of `lj.integrators.replica_exchange`, and the traffic on it."""

    def observe(self, memory: None, chain: ChainContext) -> PyTree:
        scheme: Any = chain.integrator
        ladder = getattr(chain.state, "ladder", None)
        if ladder is None:
            raise TypeError(f"Exchanges tracks replica_exchange, not {scheme.name}.")
        trips = ladder.round_trips.astype(ladder.swap_rates.dtype)
        return Mean(scheme.temperatures(ladder)), Mean(ladder.swap_rates), Mean(trips)

    def finish(self, records: PyTree, kept: None, setup: RunContext) -> ExchangeRecords:
        return ExchangeRecords(*(pooled.mean for pooled in records))
