"""Thinned draws."""

from collections.abc import Callable

from langevin_jax.core.pytree import PyTree, pytree_dataclass, static
from langevin_jax.core.tracker import ChainContext, RunContext
from langevin_jax.trackers.observable import ObservableTracker


@pytree_dataclass
class Draws(ObservableTracker):
    """Each chain's position, or `function` of it, at each record: leaves (chain, record, ...)."""

    function: Callable[[PyTree], PyTree] | None = static(default=None)

    def keep(self, memory: None, chain: ChainContext) -> PyTree:
        return self.evaluate(chain.position, chain)

    def finish(self, records: None, kept: PyTree, setup: RunContext) -> PyTree:
        return kept
