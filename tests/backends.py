"""Back ends and platforms that tests pass as `backend=`, to reach paths that "auto" would not."""

import jax

from langevin_jax.engine.backends.fused.backend import FusedBackend
from langevin_jax.engine.backends.fused.runtime.compilers import compile_for_gpu, compile_for_host
from langevin_jax.engine.backends.xla.backend import XlaBackend
from langevin_jax.engine.planning.platform import Platform, find_platform


def create_accelerator_backend(memory_bytes=16e9):
    """XLA with an accelerator's layout and loops. It runs on any device."""
    return XlaBackend(Platform("cuda", memory_bytes), "xla: an accelerator's layout")


def create_fused_backend(group_size):
    """A kernel with `group_size` threads per chain, on the default device."""
    return FusedBackend(find_platform(), f"fused: {group_size} threads per chain", group_size)


def count_kernel_builds():
    """The number of calls to NVRTC or to the C++ compiler in this process so far."""
    return compile_for_gpu.cache_info().misses + compile_for_host.cache_info().misses


def has_kernel_launch(function, *arguments):
    text = str(jax.make_jaxpr(function)(*arguments))
    return "buffer_callback" in text or "xla.gpu.ptx" in text
