"""The chains at the latest warm-up iterations, as samples for a fit of the metric."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from langevin_jax.core.integrator import State
from langevin_jax.core.pytree import pytree_dataclass
from langevin_jax.engine.sharding import Devices


@pytree_dataclass
class Samples:
    """Centred positions (index 0) and gradients (index 1).

    With `x = rows[i] * column_scales[i]`, their covariance is `x.T @ x`.

    Attributes:
        rows: Two arrays (sample, d) with entries of at most 1 in magnitude, so that no product
            overflows. Excluded samples are zero.
        column_scales: The scale of each column, (2, d).
        count: The number of included samples.
        covers_target: Whether the positions cover the target, so that no fitted scale should be
            much larger than their standard deviation.
    """

    rows: tuple[Array, ...]
    column_scales: Array
    count: Array
    covers_target: Array

    @classmethod
    def create(
        cls, positions: Array, gradients: Array, is_included: Array, covers_target: Array
    ) -> "Samples":
        """Centre and scale the rows of `positions` and `gradients` where `is_included` is true."""
        count, mask = is_included.sum().astype(positions.dtype), is_included[:, None]
        is_first = (jnp.arange(len(is_included)) == jnp.argmax(is_included))[:, None]

        def centre_rows(rows: Array) -> tuple[Array, Array]:
            # Subtracting one sample first avoids cancellation when the mean is large.
            rows = jnp.where(mask, rows - jnp.where(is_first, rows, 0).sum(0), 0)
            norms = jnp.abs(rows).sum(0)
            rows = jnp.where(mask & (norms > 0), (rows - rows.sum(0) / count) * (1 / norms), 0)
            return rows, norms / jnp.sqrt(count)

        rows, column_scales = zip(*map(centre_rows, (positions, gradients)), strict=True)
        return cls(rows, jnp.stack(column_scales), count, covers_target)

    @property
    def stds(self) -> Array:
        """The standard deviation of each column, (2, d)."""
        return self.column_scales * jnp.stack([jnp.linalg.norm(x, axis=0) for x in self.rows])

    def project_rows(self, matrices: Array) -> list[Array]:
        """Return `rows[i] @ matrices[i]` for the positions and for the gradients."""
        return [rows @ matrix for rows, matrix in zip(self.rows, matrices, strict=True)]


@pytree_dataclass
class History:
    """A ring buffer with leaves (slot, chain, ...). `iterations` is -1 in an empty slot."""

    positions: Array
    gradients: Array
    potentials: Array
    iterations: Array

    @classmethod
    def create(cls, positions: Array, sample_count: int, devices: Devices) -> "History":
        """Return an empty buffer for at least `sample_count` rows like those of `positions`."""
        capacity = -(-sample_count // len(positions))
        zeros = devices.constrain_sharding(
            jnp.zeros((capacity, *positions.shape), positions.dtype), 1
        )
        return cls(zeros, zeros, zeros[..., 0], jnp.full(capacity, -1, np.int32))

    def append(self, chains: State, iteration: Array) -> "History":
        """Overwrite the oldest slot with `chains`."""
        entry = History(chains.position, chains.gradient, chains.potential, iteration)
        slot = iteration % len(self.iterations)
        return jax.tree.map(
            lambda buffer, value: lax.dynamic_update_index_in_dim(buffer, value, slot, 0),
            self,
            entry,
        )

    def get_samples(
        self, first_iteration: Array, max_potential: ArrayLike, covers_target: Array
    ) -> Samples:
        """Return the samples from `first_iteration` on with a potential up to `max_potential`."""
        is_recent = self.iterations[:, None] >= first_iteration
        is_included = is_recent & (self.potentials <= max_potential)
        # With the chain axis outermost, each row stays on its device.
        positions, gradients = (
            lax.collapse(x.swapaxes(0, 1), 0, 2) for x in (self.positions, self.gradients)
        )
        return Samples.create(positions, gradients, is_included.T.ravel(), covers_target)
