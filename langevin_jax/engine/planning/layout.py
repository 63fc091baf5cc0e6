"""How chains are cut into blocks and spread over threads and devices. No choice changes a path."""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from langevin_jax.core.pytree import PyTree
from langevin_jax.engine.sharding import ONE_DEVICE, Devices

CHUNK_BYTES = 2**23


class LayoutRequest(NamedTuple):
    """What the caller fixes of a layout. `threads` is None under a trace."""

    num_chains: int
    devices: Devices = ONE_DEVICE
    threads: int | None = None
    block_size: int | None = None

    @property
    def chains_per_device(self) -> int:
        return math.ceil(self.num_chains / self.devices.count)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Layout:
    """On each device, `workers` stacks of `blocks` blocks of `block_size` chains.

    A device's last chain fills its gaps. With several devices there is one stack, whose leading
    axis holds the blocks of them all.

    Attributes:
        axis: Of the chains within a block. Last, vector lanes run across chains.
        has_cheap_branches: In XLA on an accelerator, a branch waits for the host.
        work: Of one step of one stack on one device.
        unroll: Pairs of steps that XLA sees at once, and may fuse into one kernel.
        chunk_bytes: The maximum size of the trackers' outputs before they are folded.
    """

    num_chains: int
    devices: Devices
    workers: int
    blocks: int
    block_size: int
    axis: int
    has_cheap_branches: bool
    work: int
    unroll: int = 1
    chunk_bytes: int = CHUNK_BYTES

    @property
    def per_device(self) -> int:
        return math.ceil(self.num_chains / self.devices.count)

    @property
    def capacity(self) -> int:
        """The chains that one device has room for."""
        return self.workers * self.blocks * self.block_size

    def fill(self, leaf: Array) -> Array:
        """Lengthen the chain axis until the devices divide it."""
        return _pad_with_last(leaf, self.devices.count * self.per_device, 0)

    def get_active_masks(self) -> tuple[Array, ...]:
        """For each stack, which of its entries are not padding."""
        device, index = jnp.divmod(jnp.arange(self.devices.count * self.capacity), self.capacity)
        is_active = (index < self.per_device) & (device * self.per_device + index < self.num_chains)
        return tuple(
            map(
                self.devices.constrain_sharding,
                is_active.reshape(self.workers, -1, self.block_size),
            )
        )

    def split(self, tree: PyTree) -> tuple[PyTree, ...]:
        """From leaves (chain, ...) to a stack for each worker, with leaves (block, ...)."""
        devices, length = self.devices, self.blocks * self.block_size

        def arrange(worker: int, leaf: Array) -> Array:
            shape = leaf.shape[1:]
            leaf = devices.constrain_sharding(self.fill(leaf)).reshape(
                devices.count, self.per_device, *shape
            )
            first = min(worker * length, self.per_device - 1)
            leaf = _pad_with_last(leaf[:, first : first + length], length, 1)
            leaf = leaf.reshape(devices.count * self.blocks, self.block_size, *shape)
            return devices.constrain_sharding(leaf if self.axis == 0 else jnp.moveaxis(leaf, 1, -1))

        return tuple(jax.tree.map(functools.partial(arrange, i), tree) for i in range(self.workers))

    def join(self, stacks: tuple[PyTree, ...], trim: bool = True) -> PyTree:
        """The inverse of `split`; without `trim`, of all but its `fill`, and no chain moves."""
        count = self.devices.count

        def gather(*leaves: Array) -> Array:
            leaf = jnp.concatenate(leaves)
            leaf = leaf if self.axis == 0 else jnp.moveaxis(leaf, -1, 1)
            shape = leaf.shape[2:]
            leaf = leaf.reshape(count, self.capacity, *shape)[:, : self.per_device]
            leaf = leaf.reshape(count * self.per_device, *shape)
            return self.devices.constrain_sharding(leaf[: self.num_chains] if trim else leaf)

        return jax.tree.map(gather, *stacks)


def _pad_with_last(leaf: Array, length: int, axis: int) -> Array:
    if leaf.shape[axis] == length:
        return leaf
    last = jax.lax.index_in_dim(leaf, -1, axis)
    return jnp.concatenate([leaf, jnp.repeat(last, length - leaf.shape[axis], axis)], axis)
