"""The kernel that a call would launch on a given GPU, and its resources. No GPU is needed."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp

from benchmarks.throughput import SCHEMES, ours
from benchmarks.workloads import HEADLINE, Workload
from langevin_jax.engine.backends.fused.cost_model import count_instructions
from langevin_jax.engine.backends.fused.kernel import Kernel
from langevin_jax.engine.backends.fused.runtime.compilers import run_nvrtc
from langevin_jax.engine.backends.fused.runtime.launch import Launch
from langevin_jax.engine.backends.fused.statements import Compound
from langevin_jax.engine.planning.platform import Platform

GPUS = {
    "H100": Platform("cuda", 80e9, architecture=90, core_count=132),
    "T4": Platform("cuda", 16e9, architecture=75, core_count=40),
}


class KernelResources(NamedTuple):
    """What the assembler reports for one thread."""

    register_count: int
    spill_bytes: int
    stack_bytes: int


@contextlib.contextmanager
def assume_platform(platform: Platform) -> Iterator[None]:
    """Plan every call as if its devices were of this kind."""
    with mock.patch(
        "langevin_jax.engine.planning.platform._describe_device", return_value=platform
    ):
        yield


class _LaunchReached(BaseException):
    """Ends a trace at its first launch. Its argument is the kernel."""


def select_kernel(call: Callable[..., Any], platform: Platform, *arguments: Any) -> Kernel:
    """The first kernel that `call`, which passes `backend="fused"`, would launch."""

    def stop_tracing(launch: Launch, *_: Any) -> None:
        raise _LaunchReached(launch.kernel)

    try:
        with assume_platform(platform), mock.patch.object(Launch, "__call__", stop_tracing):
            jax.eval_shape(call, *arguments)
    except _LaunchReached as reached:
        return reached.args[0]
    raise RuntimeError("The call traced no kernel launch.")


def create_workload(name: str, chain_count: int) -> Workload:
    """A Throughput workload whose starts are only a shape and a dtype."""
    workload = HEADLINE[name]()
    shape = chain_count, *workload.starts.shape[1:]
    return workload._replace(starts=jax.ShapeDtypeStruct(shape, jnp.float32))


def select_workload_kernel(name: str, scheme: str, chain_count: int, platform: Platform) -> Kernel:
    workload = create_workload(name, chain_count)
    call = ours(workload, SCHEMES[scheme](workload.step_size), backend="fused")
    return select_kernel(call, platform, jax.random.key(0), workload.starts)


@functools.cache
def assemble_kernel(source: str, architecture: int) -> KernelResources:
    _, log = run_nvrtc(source, f"--gpu-architecture=sm_{architecture}", "--ptxas-options=-v")
    counts = [
        list(map(int, re.findall(pattern, log)))
        for pattern in (r"Used (\d+) registers", r"(\d+) bytes spill", r"(\d+) bytes stack frame")
    ]
    if not all(counts):
        raise RuntimeError(f"The assembler's log has no resource counts:\n{log}")
    return KernelResources(*map(sum, counts))


def estimate_step_instructions(kernel: Kernel) -> int:
    """The cost model's count for one thread in the loop over steps, inside that over segments."""
    statements = kernel.statements
    for _ in ("segments", "steps"):
        loops = [
            x.body for x in statements if isinstance(x, Compound) and x.header.startswith("while")
        ]
        statements = max(loops, key=count_instructions)
    return round(count_instructions(statements)[0])
