"""Rejecting a run that cannot fit in memory, before it starts."""

import math

import jax

from langevin_jax.core.pytree import PyTree
from langevin_jax.engine.planning.platform import Platform
from langevin_jax.engine.sharding import ONE_DEVICE, Devices


def count_bytes(tree: PyTree) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def validate_memory(
    subject: str, total_bytes: int, remedy: str, platform: Platform, devices: Devices = ONE_DEVICE
) -> None:
    """Raise `MemoryError` unless `total_bytes`, sharded over `devices`, fit."""
    shares_host_memory = platform.is_cpu and isinstance(devices.mesh, jax.sharding.Mesh)
    required = total_bytes // (devices.host_count if shares_host_memory else devices.count)
    if required > platform.memory_bytes:
        raise MemoryError(
            f"{subject} would take about {required / 1e9:,.1f} GB, and the device has "
            f"{platform.memory_bytes / 1e9:,.1f} GB. {remedy}"
        )
