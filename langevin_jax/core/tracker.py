"""The tracker protocol: statistics over chains and time, at fixed memory."""

import dataclasses
from typing import Self

from jax import Array

from langevin_jax.core.integrator import Info, Integrator, State
from langevin_jax.core.pytree import PyTree
from langevin_jax.core.structure import Structure
from langevin_jax.core.target import FlatTarget


@dataclasses.dataclass(frozen=True)
class RunContext:
    """The properties of a run that are visible to a tracker.

    Attributes:
        integrator: With its schedules evaluated, where there is a current step.
        structure: Of a position in constrained space.
    """

    target: FlatTarget
    integrator: Integrator
    structure: Structure
    num_chains: int


@dataclasses.dataclass(frozen=True)
class ChainContext(RunContext):
    """One chain after `step` steps, with the target as that chain sees it.

    Attributes:
        noise: The noise that the tracker declared, drawn again at each step.
    """

    state: State
    step: Array
    noise: PyTree = None

    @property
    def position(self) -> PyTree:
        """The position in constrained space."""
        return self.target.position(self.state.position)

    @property
    def coordinates(self) -> Array:
        """The constrained position, as a flat vector."""
        if self.target.target.is_constrained:
            return self.structure.flatten(self.position)
        return self.state.position

    @property
    def gradient(self) -> Array:
        """The flat gradient in unconstrained coordinates."""
        cached = self.state.gradient
        return self.target.gradient(self.state.position) if cached is None else cached


class Tracker:
    """Subclass it as a `pytree_dataclass` and override what you need; often that is two methods.

    For each chain: `init` and `update` maintain a state, `observe` returns each record's reductions
    over chains (see `core.pooling`), and `keep` returns its per-chain records. For all chains:
    `report` turns merged statistics into one record, and `finish` the records into the result.

    A recursion over time that needs every step's means over all chains uses `observe_step`, `start`
    and `fold`.
    """

    def trace_functions(self, position: PyTree) -> Self:
        """This tracker with the user's functions traced for an abstract `position`."""
        return self

    def noise(self, context: RunContext) -> PyTree:
        """The random numbers it needs for each chain and step, as a pytree of `NoiseSpec`."""
        return None

    def init(self, chain: ChainContext) -> PyTree:
        """One chain's initial tracker state."""
        return None

    def update(self, tracker_state: PyTree, chain: ChainContext, info: Info | None) -> PyTree:
        """The tracker state after the step that produced `chain`."""
        return tracker_state

    def observe_step(self, chain: ChainContext) -> PyTree:
        """Reductions over the chains, evaluated before each step."""
        return None

    def observe(self, tracker_state: PyTree, chain: ChainContext) -> PyTree:
        """Reductions over the chains, evaluated at each record."""
        return None

    def keep(self, tracker_state: PyTree, chain: ChainContext) -> PyTree:
        """Arrays to store for this chain at a record."""
        return None

    def start(self, context: RunContext) -> PyTree:
        """The value that `fold` starts from."""
        return None

    def fold(self, carry: PyTree, pooled: PyTree, context: RunContext) -> PyTree:
        """Advance the recursion by one step, given the pooled results of `observe_step`."""
        return carry

    def report(self, carry: PyTree, pooled: PyTree, context: RunContext) -> PyTree:
        """One record, given the pooled results of `observe`."""
        return pooled

    def finish(self, records: PyTree, per_chain_records: PyTree, context: RunContext) -> PyTree:
        """The result, from `report` as (record, ...) and `keep` as (chain, record, ...)."""
        return records
