"""What kind of device a run is on. No other module asks JAX."""

import dataclasses
import functools
from typing import Any

import jax
from jax.sharding import Mesh

from langevin_jax.core.pytree import PyTree
from langevin_jax.engine.planning.host_memory import get_host_memory_bytes


@dataclasses.dataclass(frozen=True)
class Platform:
    """A device's kind and size.

    Attributes:
        name: "cpu", "cuda", or that of another accelerator.
        memory_bytes: Infinity where the system does not say.
        architecture: The compute capability of an NVIDIA GPU, such as 90.
        core_count: Its streaming multiprocessors.
        device: A local device of this kind, or None for a description of an absent one.
    """

    name: str
    memory_bytes: float
    architecture: int = 0
    core_count: int = 0
    device: Any = dataclasses.field(default=None, compare=False)

    @property
    def is_cpu(self) -> bool:
        return self.name == "cpu"

    @property
    def compiler_options(self) -> dict[str, Any]:
        """For an outermost `jit`. A nested one may not set any."""
        return {"xla_cpu_prefer_vector_width": 512} if self.is_cpu else {}


def find_platform(mesh: Any = None, arguments: PyTree = None) -> Platform:
    """That of the mesh, or else of a committed argument, or else of the default device."""
    if isinstance(mesh, Mesh):
        return _describe_device(mesh.local_devices[0])
    for leaf in jax.tree.leaves(arguments):
        if isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer) and leaf.committed:
            return _describe_device(next(iter(leaf.sharding.addressable_devices)))
    default = jax.default_device.value
    is_name = default is None or isinstance(default, str)
    return _describe_device(jax.local_devices(backend=default)[0] if is_name else default)


@functools.cache
def _describe_device(device: Any) -> Platform:
    memory_bytes = (device.memory_stats() or {}).get("bytes_limit") or get_host_memory_bytes()
    if device.platform == "gpu" and "cuda" in device.client.platform_version:
        architecture = int(device.compute_capability.replace(".", ""))
        return Platform("cuda", memory_bytes, architecture, device.core_count, device)
    return Platform(device.platform, memory_bytes, device=device)
