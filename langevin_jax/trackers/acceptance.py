"""How often a Metropolis step accepts."""

import jax.numpy as jnp
from jax import Array

from langevin_jax.core.integrator import Info
from langevin_jax.core.pooling import Mean
from langevin_jax.core.pytree import PyTree, pytree_dataclass
from langevin_jax.core.tracker import ChainContext, RunContext, Tracker


@pytree_dataclass
class AcceptanceRecords:
    """Shares of all proposals from the tracker's start up to each record, (record,).

    Attributes:
        rate: Accepted.
        invalid_rate: Rejected for a position, value or gradient that was not finite.
    """

    rate: Array
    invalid_rate: Array


@pytree_dataclass
class Acceptance(Tracker):
    """The acceptance rate over chains and steps. An unadjusted scheme accepts every step."""

    def init(self, chain: ChainContext) -> PyTree:
        zero = jnp.zeros_like(chain.step)
        return chain.step, zero, zero

    def update(self, memory: PyTree, chain: ChainContext, info: Info | None) -> PyTree:
        since, rejected, invalid = memory
        return (
            memory if info is None else (since, rejected + ~info.accepted, invalid + info.invalid)
        )

    def observe(self, memory: PyTree, chain: ChainContext) -> PyTree:
        since, rejected, invalid = memory
        steps = jnp.maximum(chain.step - since, 1).astype(chain.state.position.dtype)
        return Mean(rejected / steps), Mean(invalid / steps)

    def finish(self, records: PyTree, kept: None, setup: RunContext) -> AcceptanceRecords:
        rejected, invalid = records
        return AcceptanceRecords(1 - rejected.mean, invalid.mean)
