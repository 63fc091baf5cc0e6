"""Bytes that devices exchange, read from the compiled programs: python -m benchmarks.traffic"""

import math
import re
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

import langevin_jax as lj
from benchmarks.harness import write_report
from langevin_jax.engine.backends.xla.backend import XlaBackend
from langevin_jax.engine.chunks import advance_stack, fold_chunk
from langevin_jax.engine.planning.execution_plan import RunOptions
from langevin_jax.engine.planning.platform import find_platform
from langevin_jax.engine.planning.step_plan import StepPlan
from langevin_jax.engine.sharding import Devices
from langevin_jax.engine.start import initialize_run
from langevin_jax.engine.step import ChainProgram
from langevin_jax.inference.sampling.driver import SamplingInputs, initialize_rounds
from langevin_jax.inference.sampling.rounds import advance_round

COLLECTIVE = re.compile(
    r"= (.*?) (?:all-reduce|all-gather|all-to-all|reduce-scatter|collective-\w+)(?:-start)?\("
)
ARRAY = re.compile(r"(?:pred|[a-z](\d+))\[([\d,]*)\]")
WELLS = lj.Potential(lambda x: jnp.sum((x**2 - 1) ** 2))


class Traffic(NamedTuple):
    """The collectives in a program's text and their results, each counted once."""

    collectives: int
    bytes: int


def measure_traffic(function: Any, *arguments: Any) -> Traffic:
    unoptimised = jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})
    results = COLLECTIVE.findall(unoptimised.lower(*arguments).compile().as_text())
    sizes = [
        int(bits or 8) // 8 * math.prod(map(int, filter(None, shape.split(","))))
        for result in results
        for bits, shape in ARRAY.findall(result)
    ]
    return Traffic(len(results), sum(sizes))


def of_record(mesh: Mesh, chains: int, size: int, trackers: dict[str, Any]) -> Traffic:
    """A chunk of one step and one record."""
    options = RunOptions(
        chains, 1, "highest", None, None, XlaBackend(find_platform(mesh), "xla"), Devices.of(mesh)
    )
    parts = WELLS, lj.ula(0.01), trackers
    inputs = jax.random.key(0), *parts, jnp.zeros(size), None
    plan, (stack,), buffers = _get_output_shapes(
        lambda inputs: initialize_run(*inputs, options), inputs
    )
    step_plan = StepPlan.plan(1, 1, plan.step_bytes, plan.record_bytes, plan.layout)

    def run_chunk(program: ChainProgram, stack: Any, buffers: Any) -> Any:
        stack, emitted = advance_stack(program, stack, step_plan, jnp.int32(0))
        buffers = fold_chunk(program, buffers, (emitted,), step_plan, jnp.int32(0))
        return stack, buffers, emitted.failed_at

    return measure_traffic(run_chunk, ChainProgram(*parts, plan), stack, buffers)


def of_tuning(mesh: Mesh, chains: int, size: int) -> Traffic:
    """An iteration of `sample`'s warm-up that refits the metric."""
    options = RunOptions(
        chains,
        1,
        "highest",
        None,
        chains // mesh.size,
        XlaBackend(find_platform(mesh), "xla"),
        Devices.of(mesh),
    )
    inputs = SamplingInputs(jax.random.key(0), WELLS, 2000.0, np.int32(1000), jnp.zeros(size))
    shapes = _get_output_shapes(lambda inputs: initialize_rounds(inputs, options, 8), inputs)
    return measure_traffic(advance_round, WELLS, *shapes, np.int32(1000), np.int32(1000))


def _get_output_shapes(function: Any, inputs: Any) -> Any:
    """Return the shapes of the result, with the shardings that the compiler gives them."""
    unoptimised = jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})
    lowered = unoptimised.lower(inputs)
    return jax.tree.map(
        lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
        lowered.out_info,
        lowered.compile().output_shardings,
    )


def main() -> None:
    jax.config.update("jax_num_cpu_devices", 8)
    mesh, chains, results = Mesh(jax.devices("cpu"), "chains"), 8192, {}
    trackers = {
        "no tracker": {},
        "Draws": {"x": lj.Draws()},
        "Moments": {"x": lj.Moments()},
        "Moments with covariance": {"x": lj.Moments(covariance=True)},
        "FisherInformation": {"x": lj.FisherInformation()},
    }
    for size in (10, 100):
        for name, tracker in trackers.items():
            results[f"{name}, d = {size}"] = of_record(mesh, chains, size, tracker)
    for size in (10, 100, 1000):
        results[f"tuning, d = {size}"] = of_tuning(mesh, chains, size)
    for name, traffic in results.items():
        print(f"{name:40} {traffic.collectives:4} collectives {traffic.bytes:12,} bytes")
    write_report("traffic", {name: traffic._asdict() for name, traffic in results.items()})


if __name__ == "__main__":
    main()
