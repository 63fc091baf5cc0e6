"""Timing one call, and its row in a table."""

import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from benchmarks.calls.inputs import Call
from benchmarks.harness import timed

SECONDS = 0.3
"""Spent on the repeats of one row, if two rounds take no longer."""
TURN_SECONDS = 0.01
"""A short call is repeated for so long. Timed once, it would pay for waking the threads."""
HEADER = (
    "| Call | Setting | Eager | In `jit` | Plain JAX | Plain over `jit` | Compiling, s |"
    " Memory, MB |\n|---|---|---|---|---|---|---|---|"
)


def measure(call: Call) -> dict[str, dict[str, float]]:
    """For each way of calling: the best time, that of compiling, and the bytes that XLA plans."""
    runs: dict[str, Callable[[], Any]] = {"eager": lambda: call.function(*call.arguments)}
    first, result = timed(runs["eager"])
    if not all(np.isfinite(x).any() for x in jax.tree.leaves(result)[:1]):
        raise RuntimeError("The call gave nothing finite, so its time would mean nothing.")
    compiling, memory = {}, {}
    traced = {"jit": call.function if call.traces else None, "plain": call.plain}
    for name, function in traced.items():
        if function is not None:
            jitted = jax.jit(function)
            runs[name] = lambda jitted=jitted: jitted(*call.arguments)
            compiling[name] = timed(runs[name])[0]
            plan = jitted.lower(*call.arguments).compile().memory_analysis()
            memory[name] = plan.temp_size_in_bytes + plan.output_size_in_bytes
    best, end, rounds = dict.fromkeys(runs, math.inf), time.perf_counter() + SECONDS, 0
    while rounds < 2 or time.perf_counter() < end:
        best = {name: min(best[name], _turn(run)) for name, run in runs.items()}
        rounds += 1
    compiling = {name: max(x - best[name], 0) for name, x in ({"eager": first} | compiling).items()}
    return {"seconds": best, "compile_seconds": compiling, "bytes": memory}


def _turn(run: Callable[[], Any]) -> float:
    seconds: list[float] = []
    while sum(seconds) < TURN_SECONDS:
        seconds.append(timed(run)[0])
    return statistics.median(seconds)


def row(name: str, label: str, found: dict[str, dict[str, float]]) -> str:
    seconds = found["seconds"]
    cells = [
        name,
        label,
        *(_duration(seconds[way]) if way in seconds else "" for way in ("eager", "jit", "plain")),
        f"{seconds['plain'] / seconds['jit']:.2f}" if "plain" in seconds else "",
        ", ".join(f"{x:.1f}" for x in found["compile_seconds"].values()),
        ", ".join(f"{x / 1e6:.2f}" for x in found["bytes"].values()),
    ]
    return f"| {' | '.join(cells)} |"


def _duration(seconds: float) -> str:
    for unit, size in (("us", 1e-6), ("ms", 1e-3)):
        if seconds < 999.5 * size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds:.3g} s"
