"""Steps per second of ULA and MALA, beside BlackJAX.

python -m benchmarks.throughput [--others] [--only TEXT]
"""

import argparse
import functools
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import blackjax
import jax
import numpy as np
from jax import Array

import langevin_jax as lj
from benchmarks.harness import Timing, race, timed, write_report
from benchmarks.parallel import Measurement
from benchmarks.workloads import HEADLINE, OTHERS, Workload
from langevin_jax.core.integrator import Integrator, State
from langevin_jax.core.pytree import pytree_dataclass
from langevin_jax.core.target import FlatTarget
from langevin_jax.engine.planning.platform import find_platform

GPU_REPEATS = 7
SCHEMES = {"ula": lj.ula, "mala": lj.mala}


@pytree_dataclass
class GradientOnly(Integrator):
    """ULA's floor: our loop with no noise."""

    gradients_per_step = 1  # Without it, the engine checks the chains more often.

    def noise(self, size: int) -> None:
        return None

    def step(self, target: FlatTarget, state: State, noise: None) -> tuple[State, None]:
        return State(state.position - self.step_size * target.gradient(state.position)), None


@pytree_dataclass
class ValueAndGradient(GradientOnly):
    """MALA's floor: the same with the potential, and no accept step."""

    def refresh(self, target: FlatTarget, state: State) -> State:
        return State(state.position, *target.value_and_gradient(state.position))

    def step(self, target: FlatTarget, state: State, noise: None) -> tuple[State, None]:
        return self.refresh(target, State(state.position - self.step_size * state.gradient)), None


FLOORS = {"ula": GradientOnly, "mala": ValueAndGradient}


def peer(work: Workload, scheme: str) -> Callable[[Array, Any], Any]:
    def log_density(position: Any) -> Array:
        return -work.potential(position)

    sgld = blackjax.sgld(lambda position, _: jax.grad(log_density)(position))
    mala = blackjax.mala(log_density, work.step_size)

    def step(key: Array, state: Any) -> Any:
        if scheme == "ula":
            return sgld.step(key, state, None, work.step_size)
        return mala.step(key, state)[0]

    def step_all(states: Any, key: Array) -> tuple[Any, None]:
        return jax.vmap(step)(jax.random.split(key, work.num_chains), states), None

    def run(key: Array, starts: Any) -> Any:
        states = starts if scheme == "ula" else jax.vmap(mala.init)(starts)
        states, _ = jax.lax.scan(step_all, states, jax.random.split(key, work.num_steps))
        return states if scheme == "ula" else states.position

    return run


def ours(work: Workload, integrator: Integrator, **options: Any) -> Callable[[Array, Any], Any]:
    target = lj.Potential(work.potential)

    def run(key: Array, starts: Any) -> Any:
        done = lj.simulate(key, target, integrator, lj.Chains(starts), work.num_steps, **options)
        return done.position, done.status, done.tracked

    return run


def disagreement(work: Workload, first: Any, second: Any) -> float:
    """The gap between two ensembles' mean potentials, in standard errors."""
    values = np.stack([jax.vmap(work.potential)(positions) for positions in (first, second)])
    if work.num_chains < 30:
        return 0.0 if np.isfinite(values).all() else np.inf
    return float(abs(np.diff(values.mean(1))[0]) / np.sqrt(values.var(1).sum() / work.num_chains))


def validate_statistics(work: Workload, times: dict[str, Timing], names: Sequence[str]) -> None:
    for name in names:
        position, status, _ = times[name].result
        if status or not disagreement(work, position, times["blackjax"].result) < 5:
            raise RuntimeError(f"The {name} run's statistics differ from BlackJAX's.")


def prepare_gpu_race(name: str, scheme: str, chain_count: int) -> Measurement:
    """A job for `benchmarks.accelerator`: a headline workload with `chain_count` chains."""
    work, key = HEADLINE[name](), jax.random.key(0)
    work = work._replace(starts=work.starts[np.arange(chain_count) % work.num_chains])
    integrator = SCHEMES[scheme](work.step_size)
    # Tracing generates the kernel and runs NVRTC, and the driver assembles it at the first run.
    trace_seconds, traced = timed(
        lambda: jax.jit(ours(work, integrator, backend="fused")).trace(key, work.starts)
    )
    compiled = traced.lower().compile()
    kernel_seconds = trace_seconds + timed(lambda: compiled(key, work.starts))[0]
    runs = {
        "blackjax": jax.jit(peer(work, scheme)),
        "eager": ours(work, integrator),
        "jit": jax.jit(ours(work, integrator)),
        "xla": jax.jit(ours(work, integrator, backend="xla")),
    }
    calls = {name: functools.partial(run, key, work.starts) for name, run in runs.items()}
    first_seconds = {name: timed(call)[0] for name, call in calls.items()}
    target, starts = lj.Potential(work.potential), lj.Chains(work.starts)
    backend = lj.simulate(key, target, integrator, starts, work.num_steps).backend

    def measure_race(lock: Any) -> dict[str, Any]:
        with lock:
            times = race(calls, GPU_REPEATS)
            validate_statistics(work, times, ("eager", "jit", "xla"))
        return {
            "backend": backend,
            "kernel_seconds": kernel_seconds,
            "first_call_seconds": first_seconds,
            "microseconds_per_step": {
                x: 1e6 * time.best / work.num_steps for x, time in times.items()
            },
            "speedup": {x: times["blackjax"].best / time.best for x, time in times.items()},
        }

    return measure_race


def measure(work: Workload, scheme: str, repeats: int) -> dict[str, Any]:
    integrator = SCHEMES[scheme](work.step_size)
    runs = {
        "blackjax": jax.jit(peer(work, scheme)),
        "blackjax_wide": jax.jit(
            peer(work, scheme), compiler_options=find_platform().compiler_options
        ),
        "eager": ours(work, integrator),
        "jit": jax.jit(ours(work, integrator)),
        "jit_wide": jax.jit(
            ours(work, integrator), compiler_options=find_platform().compiler_options
        ),
        "floor": ours(work, FLOORS[scheme].of(work.step_size)),
    }
    key = jax.random.key(0)
    times = race(
        {name: lambda run=run: run(key, work.starts) for name, run in runs.items()}, repeats
    )
    validate_statistics(work, times, ("eager", "jit", "jit_wide"))
    steps = work.num_chains * work.num_steps
    return {
        "nanoseconds_per_step": {name: 1e9 * time.best / steps for name, time in times.items()},
        "compile_seconds": {name: time.first - time.best for name, time in times.items()},
        "speedup": {name: times["blackjax"].best / time.best for name, time in times.items()},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--others", action="store_true", help="targets that set no headline")
    parser.add_argument("--only", default="", help="cases whose name holds this text")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    results = {}
    columns = "".join(f"{name:>7}" for name in ("wide", "eager", "jit", "wide", "floor"))
    print(f"{'':42}{'BlackJAX':>10}{columns}  over floor  compile: peer, ours")
    for name, build in (OTHERS if arguments.others else HEADLINE).items():
        for scheme in SCHEMES:
            if arguments.only in (case := f"{scheme}, {name}"):
                row = results[case] = measure(build(), scheme, arguments.repeats)
                ratios = "".join(f"{x:6.1f}x" for x in list(row["speedup"].values())[1:])
                first = row["compile_seconds"]
                print(
                    f"{case:42}{row['nanoseconds_per_step']['blackjax']:7.0f} ns{ratios}"
                    f"{row['speedup']['floor'] / row['speedup']['eager']:11.2f}x"
                    f"  {first['blackjax']:.1f} s, {first['eager']:.1f} s",
                    flush=True,
                )
    for name in ("blackjax_wide", "eager", "jit", "jit_wide"):
        speedups = [row["speedup"][name] for row in results.values()]
        mean = statistics.geometric_mean(speedups)
        print(f"{name}: geometric mean {mean:.2f}x, least {min(speedups):.2f}x")
    write_report("throughput_others" if arguments.others else "throughput", results)


if __name__ == "__main__":
    main()
