"""Choosing the back end of a call."""

import dataclasses
import functools
import importlib.util
import math
import warnings
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from langevin_jax.core.errors import is_concrete, is_eager
from langevin_jax.core.pytree import PyTree
from langevin_jax.engine.backends.base import Backend
from langevin_jax.engine.backends.xla.backend import XlaBackend
from langevin_jax.engine.planning.platform import Platform
from langevin_jax.engine.sharding import Devices

BACKEND_NAMES = ("auto", "xla", "fused")
MIN_ARCHITECTURE = 75
PROBE_CHAIN_COUNT = 16
MAX_CACHED_SELECTIONS = 256
DIFFERENTIATED = "the run is differentiated"

_selections: dict[Hashable, Backend] = {}


@dataclasses.dataclass(frozen=True)
class Probe:
    """How to build a small instance of a call, from which its back end is chosen.

    Attributes:
        build: `build(inputs, backend, *static_arguments)` gives a program and one of its blocks.
        inputs: The call's traced arguments.
        static_arguments: Hashable.
        num_chains: Of the call itself.
        devices: Of the call itself.
    """

    build: Callable[..., Any]
    inputs: PyTree
    static_arguments: tuple[Hashable, ...]
    num_chains: int
    devices: Devices


def validate_backend_name(name: Any) -> Any:
    if not isinstance(name, Backend) and not (isinstance(name, str) and name in BACKEND_NAMES):
        raise ValueError(f"backend must be one of {BACKEND_NAMES}, not {name!r}.")
    return name


def select_backend(requested: str | Backend, platform: Platform, probe: Probe) -> Backend:
    """The back end for a name in `BACKEND_NAMES`. The result is cached by the inputs' types."""
    if isinstance(validate_backend_name(requested), Backend):
        return requested  # type: ignore[return-value]
    if requested == "xla":
        return XlaBackend(platform, "xla: as requested")
    if reason := _find_obstacle(requested, platform, probe.inputs):
        return reject_fused(requested, platform, reason)
    leaves, treedef = jax.tree.flatten(probe.inputs)
    chain_count = math.ceil(probe.num_chains / probe.devices.count)
    has_x64 = jax.dtypes.canonicalize_dtype(float) == np.float64
    types = tuple((x.shape, x.dtype) for x in map(jax.typeof, leaves))
    key = (
        requested,
        platform,
        probe.build,
        probe.static_arguments,
        chain_count,
        has_x64,
        is_concrete(probe.inputs),
        treedef,
        types,
    )
    if (backend := _selections.get(key)) is None:
        # The compiler is imported only by the calls that may use it.
        from langevin_jax.engine.backends.fused.verification import evaluate_kernel

        def evaluate() -> Any:
            with jax.enable_x64(has_x64), jax.default_device(platform.device):
                return evaluate_kernel(platform, probe, chain_count, is_forced=requested == "fused")

        # A new thread is outside the caller's trace and mesh, so it can run a kernel.
        with ThreadPoolExecutor(1) as executor:
            outcome = executor.submit(evaluate).result()
        if isinstance(outcome, Backend):
            backend = outcome
        else:
            backend = reject_fused(requested, platform, outcome.reason)
            if outcome.is_fault:
                warnings.warn(f"Using XLA: {outcome.reason}.", RuntimeWarning, stacklevel=3)
        if is_eager() and probe.devices.allreduce_max(not backend.is_fused)[0] and backend.is_fused:
            backend = reject_fused(requested, platform, "another host rejected the kernel")
        if len(_selections) >= MAX_CACHED_SELECTIONS:
            del _selections[next(iter(_selections))]
        if isinstance(outcome, Backend) or not (outcome.is_inconclusive and is_eager()):
            _selections[key] = backend
    if backend.is_fused and requested == "auto" and not is_eager():
        # A trace does not show which device the enclosing jit will run on.
        return dataclasses.replace(backend, has_fallback=True)  # type: ignore[call-arg]
    return backend


def reject_fused(requested: Any, platform: Platform, reason: str) -> Backend:
    """XLA if the choice was automatic, and otherwise an error."""
    if requested != "auto":
        raise ValueError(f'backend="fused" cannot run this call: {reason}. Pass backend="auto".')
    return XlaBackend(platform, f"xla: {reason}")


def _find_obstacle(requested: str | Backend, platform: Platform, inputs: PyTree) -> str | None:
    if platform.is_cpu and requested == "auto":
        return "the run is on a CPU"
    if platform.name not in ("cpu", "cuda"):
        return f"the platform is {platform.name}, and kernels are generated only for CUDA"
    if not platform.is_cpu and platform.architecture < MIN_ARCHITECTURE:
        return f"the GPU is sm_{platform.architecture}, and kernels need sm_{MIN_ARCHITECTURE}"
    if not platform.is_cpu and not _has_cuda_extra():
        return "the `cuda` extra is not installed"
    return DIFFERENTIATED if _is_differentiated(inputs) else None


@functools.cache
def _has_cuda_extra() -> bool:
    return all(map(importlib.util.find_spec, ("cuda", "cuda.bindings")))


def _is_differentiated(tree: PyTree) -> bool:
    """Whether the innermost transformations differentiate a leaf. An inner `jit` hides them."""
    calls = []
    identity = jax.custom_jvp(lambda leaves: leaves)

    @identity.defjvp
    def record_call(primals: Any, tangents: Any) -> Any:
        calls.append(True)
        return primals[0], tangents[0]

    if tracers := [x for x in jax.tree.leaves(tree) if isinstance(x, jax.core.Tracer)]:
        identity([x for x in tracers if jax.dtypes.issubdtype(x.dtype, np.floating)])
    return bool(calls)
