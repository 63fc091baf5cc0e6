"""Calling a kernel from a JAX program."""

import ctypes
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.buffer_callback import buffer_callback

from langevin_jax.engine.backends.fused.cost_model import Gpu, count_local_bytes
from langevin_jax.engine.backends.fused.kernel import ENTRY_POINT, Kernel
from langevin_jax.engine.backends.fused.runtime.compilers import compile_for_gpu, compile_for_host

XLA_KERNEL_TARGET = "__gpu$xla.gpu.ptx"
"""XLA's custom call that launches a given CUDA module itself, with no Python at run time."""
HOST_STACK_BYTES = 2**18
"""A fiber's stack, besides the kernel's own arrays."""


@dataclasses.dataclass(frozen=True)
class Launch:
    """A kernel over `chain_count` chains, on `gpu` or, if that is None, on the host."""

    kernel: Kernel
    gpu: Gpu | None
    chain_count: int
    output_types: tuple[jax.ShapeDtypeStruct, ...]

    def __call__(self, *inputs: Array) -> list[Array]:
        return [x[0] for x in self._call_batched(1, [False] * len(inputs), *inputs)]

    def _call_batched(self, batch_size: int, is_batched: Sequence[bool], *inputs: Array) -> Any:
        """The outputs, and the inputs that `is_batched` marks, have a leading batch axis."""

        @jax.custom_batching.custom_vmap
        def call(*inputs: Array) -> Any:
            strides = [
                x.size // batch_size * flag for x, flag in zip(inputs, is_batched, strict=True)
            ]
            strides += [x.size for x in self.output_types]
            source = self.kernel.format_source(tuple(strides) if batch_size > 1 else ())
            types = [
                jax.ShapeDtypeStruct((batch_size, *x.shape), x.dtype) for x in self.output_types
            ]
            launch = self._launch_on_gpu if self.gpu else self._launch_on_host
            return list(launch(source, batch_size, types)(np.int32(self.chain_count), *inputs))

        @call.def_vmap
        def merge_batches(size: int, is_mapped: Sequence[bool], *inputs: Array) -> Any:
            def merge(x: Array, has_outer: bool, has_inner: bool) -> Array:
                if not (has_outer or has_inner):
                    return x
                x = jnp.expand_dims(x, [0] * (not has_outer) + [1] * (not has_inner))
                x = jnp.broadcast_to(x, (size, batch_size, *x.shape[2:]))
                return jax.lax.collapse(x, 0, 2)

            flags = [outer or inner for outer, inner in zip(is_mapped, is_batched, strict=True)]
            merged = map(merge, inputs, is_mapped, is_batched)
            outputs = self._call_batched(size * batch_size, flags, *merged)
            return [x.reshape(size, batch_size, *x.shape[1:]) for x in outputs], [True] * len(
                outputs
            )

        return call(*inputs)

    def _launch_on_gpu(self, source: str, batch_size: int, types: Any) -> Any:
        assert self.gpu
        block_chains = self.gpu.count_block_chains(self.kernel, self.chain_count)
        ptx = compile_for_gpu(source, self.gpu.architecture)
        dimensions = {
            "grid_x": batch_size * math.ceil(self.chain_count / block_chains),
            "block_x": block_chains * self.kernel.group_size,
            **dict.fromkeys(["grid_y", "grid_z", "block_y", "block_z"], 1),
            "shared_mem_bytes": block_chains * self.kernel.shared_bytes,
        }
        escaped = "\\" + ptx.encode().hex("\\")
        fields = [f'name = "{ENTRY_POINT}"', 'kernel_type = "ptx"', f'kernel_data = "{escaped}"']
        fields += [f"{name} = {value}" for name, value in dimensions.items()]
        return jax.ffi.ffi_call(
            XLA_KERNEL_TARGET,
            types,
            custom_call_api_version=2,
            legacy_backend_config=f"{{{', '.join(fields)}}}",
        )

    def _launch_on_host(self, source: str, batch_size: int, types: Any) -> Any:
        stack_bytes = HOST_STACK_BYTES + 2 * count_local_bytes(self.kernel)
        function = compile_for_host(source)
        return buffer_callback(
            functools.partial(_run_on_host, function, batch_size, stack_bytes), types
        )


def _run_on_host(
    function: Any, batch_size: int, stack_bytes: int, _: Any, outputs: Any, *inputs: Any
) -> None:
    addresses = [np.asarray(x).ctypes.data for x in (*inputs, *outputs)]
    if function((ctypes.c_void_p * len(addresses))(*addresses), batch_size, stack_bytes):
        raise MemoryError("The stacks of a chain's emulated threads do not fit in memory.")
