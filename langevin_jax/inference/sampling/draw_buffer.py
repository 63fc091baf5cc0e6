"""Storage for the draws of a round, in unconstrained coordinates."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from langevin_jax.core.branching import update_if
from langevin_jax.core.integrator import State
from langevin_jax.core.pytree import pytree_dataclass
from langevin_jax.inference.sampling.ensemble import Ensemble


@pytree_dataclass
class GradientSums:
    """Sums over each chain's draws for the Stein identities, with leaves (chain, d).

    Attributes:
        count: The number of draws in the sums, a scalar.
        origin: The chain's first draw, which is subtracted to avoid cancellation.
        gradient_sum: The sum of grad U.
        virial_sum: The sum of (x - origin) * grad U.
    """

    count: Array
    origin: Array
    gradient_sum: Array
    virial_sum: Array

    @classmethod
    def empty(cls, ensemble: Ensemble) -> "GradientSums":
        zeros = ensemble.devices.constrain_sharding(jnp.zeros_like(ensemble.chains.position))
        return cls(jnp.zeros((), np.int32), zeros, zeros, zeros)

    def add_draws(self, chains: State, is_draw: Array) -> "GradientSums":
        """Add the entries of `chains`, (draw, chain, d), that `is_draw` marks, from the first."""
        origin = jnp.where(self.count == 0, chains.position[0], self.origin)
        mask = is_draw[:, None, None]
        gradients = jnp.where(mask, chains.gradient, 0)
        virials = jnp.where(mask, (chains.position - origin) * chains.gradient, 0)
        return GradientSums(
            self.count + is_draw.sum(dtype=np.int32),
            origin,
            self.gradient_sum + gradients.sum(0),
            self.virial_sum + virials.sum(0),
        )


@pytree_dataclass
class DrawRecords:
    """Leaves (draw, chain, ...). `divergence_counts` is cumulative over the round."""

    positions: Array
    potentials: Array
    divergence_counts: Array


@pytree_dataclass
class DrawBuffer:
    """A preallocated buffer of draws. Its length is its capacity."""

    records: DrawRecords
    gradient_sums: GradientSums

    @classmethod
    def empty(cls, ensemble: Ensemble, num_draws: int) -> "DrawBuffer":
        chains = ensemble.chains
        record = DrawRecords(chains.position, chains.potential, chains.potential.astype(np.int32))
        records = jax.tree.map(lambda x: jnp.zeros((num_draws, *x.shape), x.dtype), record)
        return cls(ensemble.devices.constrain_sharding(records, 1), GradientSums.empty(ensemble))

    def __len__(self) -> int:
        return len(self.records.potentials)

    def write_draw(
        self, chains: State, divergence_counts: Array, index: Array, is_draw: Array
    ) -> "DrawBuffer":
        """Write `chains` at `index` if `is_draw`."""

        def write_row(rows: Array, row: Array) -> Array:
            row = jnp.where(is_draw, row, lax.dynamic_index_in_dim(rows, index, keepdims=False))
            return lax.dynamic_update_index_in_dim(rows, row, index, 0)

        record = DrawRecords(chains.position, chains.potential, divergence_counts)
        records = jax.tree.map(write_row, self.records, record)
        batch = jax.tree.map(lambda x: x[None], (chains, is_draw))
        return DrawBuffer(records, self.gradient_sums.add_draws(*batch))

    def write_draws(
        self, chains: State, divergence_counts: Array, first_index: Array, is_draw: Array
    ) -> "DrawBuffer":
        """The same for consecutive draws along a leading axis."""
        indices = jnp.where(
            is_draw, first_index + np.arange(len(is_draw), dtype=np.int32), len(self)
        )
        batch = DrawRecords(chains.position, chains.potential, divergence_counts)
        records = jax.tree.map(lambda x, y: x.at[indices].set(y, mode="drop"), self.records, batch)
        return DrawBuffer(records, self.gradient_sums.add_draws(chains, is_draw))

    def thin_draws(self, factor: Array, keep_draws: Array) -> tuple["DrawBuffer", Array]:
        """Move every `factor`-th draw, ending with the last, to the front of a full buffer.

        Returns:
            The buffer and its number of draws, which is 0 unless `keep_draws`.
        """
        last_index = len(self) - 1
        indices = last_index % factor + factor * jnp.arange(last_index // 2 + 1, dtype=np.int32)

        def gather_records(records: DrawRecords) -> DrawRecords:
            return jax.tree.map(
                lambda x: x.at[: len(indices)].set(x.take(indices, 0, mode="clip")), records
            )

        records = update_if(keep_draws, gather_records, self.records)
        gradient_sums = jax.tree.map(lambda x: jnp.where(keep_draws, x, 0), self.gradient_sums)
        return DrawBuffer(records, gradient_sums), keep_draws * (last_index // factor + 1)
