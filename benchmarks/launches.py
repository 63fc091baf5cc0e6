"""Kernel launches and compile times for an H100, with no GPU present. Nothing is run.

python -m benchmarks.launches [PART ...] [--only TEXT ...]

"kernels" gives the resources of the fused Throughput kernels, and needs the `cuda` extra.
"throughput" and "calls" also need `jax[cuda13]`. Compile times are CPU seconds, tracing included.
"""

import argparse
import contextlib
import functools
import importlib
import itertools
import os
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

# Without a driver the CUDA plugin loads only with this set, and importing BlackJAX loads it.
os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"

import jax
from jax.experimental import topologies

from benchmarks.harness import write_report
from benchmarks.hlo import count_launches
from benchmarks.kernel_resources import (
    GPUS,
    assemble_kernel,
    assume_platform,
    create_workload,
    estimate_step_instructions,
    select_workload_kernel,
)
from benchmarks.throughput import SCHEMES, ours, peer
from benchmarks.workloads import HEADLINE
from langevin_jax.engine.backends.selection import select_backend

H100 = GPUS["H100"]
H100_SPECIFICATION = {
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "clock_rate_ghz": 1.98,
    "core_count": H100.core_count,
    "cuda_compute_capability": "{ major: 9 }",
    "device_memory_size": int(H100.memory_bytes),
    "fpus_per_core": 128,
    "l2_cache_size": 50 * 2**20,
    "memory_bandwidth": 3350 * 10**9,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "threads_per_warp": 32,
}
CHAIN_COUNTS = (4096, 65_536)
STEP_TABLES = (
    *("simulation.CASES", "simulation.NETWORKS"),
    *("parts.SCHEMES", "parts.TRACKERS", "parts.TARGETS"),
)
"""The tables in `benchmarks.calls` whose calls take `setting.steps` steps."""
ENGINE_TABLES = (*STEP_TABLES, "inference.SAMPLE", "inference.ERRORS")
"""Those whose calls select a back end."""
OTHER_TABLES = (
    *("inference.DIAGNOSTICS", "flows.SOLVERS", "flows.MEASURES"),
    *("theory.CASES", "ecosystem.CASES"),
)

type Row = dict[str, Any]
type NameFilter = Callable[[str], bool]


@functools.cache
def get_absent_device() -> Any:
    fields = " ".join(f"{name}: {value}" for name, value in H100_SPECIFICATION.items())
    config = f'platform_name: "CUDA" device_description_str: "H100" gpu_device_info {{ {fields} }}'
    topology = topologies.get_topology_desc("h100", "cuda", target_config=config, topology="1x1x1")
    return topology.devices[0]


@contextlib.contextmanager
def force_backend(name: str) -> Iterator[None]:
    """Every call selects this back end. "auto" would launch a kernel to check it."""

    def select_forced(_: Any, *arguments: Any) -> Any:
        return select_backend(name, *arguments)

    with (
        mock.patch("langevin_jax.engine.simulate.select_backend", select_forced),
        mock.patch("langevin_jax.inference.sampling.sample.select_backend", select_forced),
    ):
        yield


def measure_launches(function: Callable[..., Any], arguments: Any, step_count: int | None) -> Row:
    sharding = jax.sharding.SingleDeviceSharding(get_absent_device())
    types = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
        jax.eval_shape(lambda: arguments),
    )
    jax.clear_caches()
    start_time = time.process_time()
    with assume_platform(H100):
        compiled = jax.jit(function, out_shardings=sharding).lower(*types).compile()
    compile_seconds = time.process_time() - start_time
    count = count_launches(compiled.as_text())
    return {
        "launches": count.total,
        "per step": step_count and round(count.total / step_count, 3),
        "loops of run-time length": len(count.dynamic_loops),
        "most launches in an iteration of one": max(count.dynamic_loops, default=None),
        "compile seconds": round(compile_seconds, 1),
    }


def measure_kernels(is_selected: NameFilter) -> Iterator[Row]:
    for name, scheme, chain_count in itertools.product(HEADLINE, SCHEMES, CHAIN_COUNTS):
        if is_selected(label := f"{name.rpartition(',')[0]}, {scheme}"):
            kernel = select_workload_kernel(name, scheme, chain_count, H100)
            resources = assemble_kernel(kernel.format_source(), H100.architecture)
            yield {
                "workload": label,
                "chains": chain_count,
                "threads per chain": kernel.group_size,
                "registers": resources.register_count,
                "spilled bytes": resources.spill_bytes,
                "stack bytes": resources.stack_bytes,
                "shared bytes per chain": kernel.shared_bytes,
                "estimated instructions per thread and step": estimate_step_instructions(kernel),
            }


def measure_throughput(is_selected: NameFilter) -> Iterator[Row]:
    for name, scheme in itertools.product(HEADLINE, SCHEMES):
        if is_selected(label := f"{name.rpartition(',')[0]}, {scheme}"):
            workload = create_workload(name, CHAIN_COUNTS[0])
            integrator = SCHEMES[scheme](workload.step_size)
            functions = {"BlackJAX": peer(workload, scheme)}
            functions |= {x: ours(workload, integrator, backend=x) for x in ("xla", "fused")}
            arguments = jax.random.key(0), workload.starts
            for backend, function in functions.items():
                row = measure_launches(function, arguments, workload.num_steps)
                yield {"workload": label, "back end": backend, **row}


def measure_calls(is_selected: NameFilter) -> Iterator[Row]:
    """Calls that cannot be traced, such as `bias`, run the programs of those that can."""
    for table in (*ENGINE_TABLES, *OTHER_TABLES):
        module, attribute = table.split(".")
        try:
            cases = getattr(importlib.import_module(f"benchmarks.calls.{module}"), attribute)
        except ModuleNotFoundError as error:
            yield {"call": table, "back end": f"not compiled: {error}"}
            continue
        for name, case in cases.items():
            # A loop of calls compiles the steps of one call again.
            if not is_selected(name) or "calls in a loop" in name:
                continue
            call = case.build(setting := case.settings[0])
            step_count = setting.steps if table in STEP_TABLES else None
            for backend in ["xla", "fused"][: 1 + (table in ENGINE_TABLES)] * call.traces:
                try:
                    with force_backend(backend):
                        row = measure_launches(call.function, call.arguments, step_count)
                except (ValueError, jax.errors.JaxRuntimeError) as error:
                    row = {"launches": f"not compiled: {str(error).splitlines()[0]}"}
                yield {"call": name, "back end": backend, **row}


def print_table(rows: Iterator[Row]) -> list[Row]:
    """In Markdown, as the rows arrive."""
    printed: list[Row] = []
    for row in rows:
        if not printed:
            print(f"| {' | '.join(row)} |\n{'|---' * len(row)}|")
        cells = ("" if value is None else str(value) for value in row.values())
        print(f"| {' | '.join(cells)} |", flush=True)
        printed.append(row)
    return printed


def main() -> None:
    parts = {"kernels": measure_kernels, "throughput": measure_throughput, "calls": measure_calls}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}; by default, all")
    parser.add_argument("--only", nargs="+", default=[""], help="rows whose name has such a text")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - parts.keys():
        parser.error(f"there is no part {', '.join(unknown)}")
    for name in arguments.parts or parts:
        print(f"\n### {name.capitalize()}\n")
        rows = parts[name](lambda label: any(text in label for text in arguments.only))
        write_report(f"launches_{name}", print_table(rows))


if __name__ == "__main__":
    main()
