"""Time and peak memory from 1e2 to 1e7 chains and 1 to 1e6 dimensions: python -m benchmarks.scaling

Each case has a process of its own. Memory is the rise in its peak during a second call, beside the
chain state: what the engine holds for each chain. On a CPU it also times one core beside all.
"""

import argparse
import ctypes
import functools
import gc
import multiprocessing
import os
import re
import signal
import threading
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp

import langevin_jax as lj
from benchmarks.harness import race, timed, write_report
from langevin_jax.engine.io.progress import ProgressBar

WELLS = lj.Potential(lambda x: jnp.sum((x**2 - 1) ** 2))
CASES = [(10**power, 10) for power in range(2, 8)]
CASES += [(10**7, 1), (10**5, 100), (10**4, 10**3), (10**3, 10**4), (100, 10**5), (100, 10**6)]
CASES += [(2, 10**6)]
BOOKKEEPING = 14
"""Bytes beside a chain's position: its index, when it failed, and its counts and flags."""
STATUS = Path("/proc/self/status")


def run(chains: int, size: int, steps: int, **options: Any) -> Any:
    start = jnp.full(size, 0.5)
    return lj.simulate(
        jax.random.key(0), WELLS, lj.ula(0.01), start, steps, num_chains=chains, **options
    )


def peak_rise(call: Any) -> tuple[float, int]:
    """The seconds, and the bytes by which the device's or the process's peak passes its level."""
    device = jax.devices()[0]
    if before := device.memory_stats():
        return timed(call)[0], device.memory_stats()["peak_bytes_in_use"] - before["bytes_in_use"]

    def read(field: str) -> int:
        return 1024 * int(re.findall(rf"{field}:\s+(\d+)", STATUS.read_text())[0])

    # Memory that is freed but not yet returned to the system would hide the call's own.
    gc.collect()
    time.sleep(0.1)
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    level = read("VmRSS")
    return timed(call)[0], read("VmHWM") - level


def measure(chains: int, size: int) -> dict[str, float]:
    numbers = 10**9 if jax.default_backend() == "cpu" else 10**10
    steps = min(max(100, numbers // (chains * size)), 200_000)
    call = functools.partial(run, chains, size, steps)
    jax.block_until_ready(call().status)
    seconds, rise = peak_rise(call)
    state = chains * (4 * size + BOOKKEEPING)
    nanoseconds = 1e9 * seconds / (chains * size * steps)
    return {"ns_per_number": nanoseconds, "state_mb": state / 1e6, "peak_over_state": rise / state}


def on_cores(count: int) -> float:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:count])
    return race({"": lambda: run(65_536, 10, 1000)}, 4)[""].best


def bar_share() -> float:
    """The time inside the bar's updates. Two whole runs differ by more than that from noise."""
    tick, spent = ProgressBar.after_advance, []

    def timed_tick(*arguments: Any) -> None:
        spent.append(timed(lambda: tick(*arguments))[0])

    run(4096, 100, 30_000, progress=False)
    with mock.patch.object(ProgressBar, "after_advance", timed_tick):
        seconds, _ = timed(lambda: run(4096, 100, 30_000, progress=True))
    return sum(spent) / seconds


def long_runs() -> dict[str, Any]:
    """What the bar costs, and how long Ctrl-C takes in `simulate` and in `sample`."""
    waits = []
    signal.signal(signal.SIGINT, signal.default_int_handler)
    malt = lj.malt(0.01, 1.0)
    for call in (
        lambda steps: run(4096, 100, steps),
        lambda steps: lj.simulate(
            jax.random.key(0), WELLS, malt, jnp.ones(9), steps, num_chains=999
        ),
        lambda steps: lj.sample(
            jax.random.key(0), WELLS, jnp.ones(2000), target_ess=8000, max_steps=max(steps, 800)
        ),
    ):
        with warnings.catch_warnings(action="ignore", category=lj.ConvergenceWarning):
            call(1)
        for delay in (0.3, 1.1, 1.8, 2.5):
            timer = threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT))
            timer.start()
            began = time.perf_counter()
            try:
                call(10**8)
            except lj.Interrupted:
                waits.append(time.perf_counter() - began - delay)
            timer.cancel()  # On a fast machine, `sample` may end first.
    return {"bar_cost": bar_share(), "ctrl_c_seconds": waits}


def apart(function: Any, *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = ["sizes", "cores", "long"]
    parser.add_argument("--only", nargs="*", choices=parts, default=parts)
    parser.add_argument("--every", type=int, default=1, help="take only every so many sizes")
    arguments = parser.parse_args()
    wanted, results = arguments.only, {}
    for chains, size in CASES[:: arguments.every] * ("sizes" in wanted):
        row = results[f"{chains} x {size}"] = apart(measure, chains, size)
        cells = ", ".join(f"{name} {value:.2f}" for name, value in row.items())
        print(f"{chains:>10,} chains x {size:<9,} {cells}", flush=True)
    if "cores" in wanted:
        results["two cores over one"] = apart(on_cores, 1) / apart(on_cores, 2)
        print(f"Two cores give {results['two cores over one']:.2f}x one.")
    if "long" in wanted:
        results["long runs"] = apart(long_runs)
        print(results["long runs"])
    write_report("scaling", results)


if __name__ == "__main__":
    main()
