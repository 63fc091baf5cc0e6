"""Time to answer on a GPU, as jobs for `benchmarks.accelerator`.

Each peer runs at several chain counts and scores its best. All make at least as many draws as
`sample` does by default, so that warm-up weighs no more on them.
"""

import functools
import statistics
from typing import Any

import jax
import numpy as np

import langevin_jax as lj
from benchmarks import peers
from benchmarks.harness import timed
from benchmarks.parallel import Job, Measurement
from benchmarks.problems import NEEDS_FLOAT64, published
from benchmarks.time_to_answer import score_draws

TOTAL_DRAWS = 2**16
PEER_CHAIN_COUNTS = {"chees": (512, 4096), "meads": (2048,), "nuts": (512,)}
TOO_SLOW_FOR_NUTS = ("garch11", "item_response_theory")
"""Vectorised NUTS waits for its deepest tree, and on these gradients would exceed the timeout."""
MIN_DRAWS_PER_CHAIN = 32
MEADS_THINNING = 8
"""MEADS takes one gradient per step, so it keeps only every so many."""
SEED_COUNT = 5
MAX_PEER_SECONDS = 0.6
"""A sampler takes no further seed once its runs have taken this long."""


def list_jobs() -> dict[str, Job]:
    samplers = [("ours", 0), *((x, n) for x, counts in PEER_CHAIN_COUNTS.items() for n in counts)]
    return {
        f"{name}: {sampler} {count or ''}".strip(): functools.partial(
            prepare_runs, name, sampler, count
        )
        for sampler, count in samplers
        for name in published()
        if name not in NEEDS_FLOAT64 and not (sampler == "nuts" and name in TOO_SLOW_FOR_NUTS)
    }


def prepare_runs(name: str, sampler: str, chain_count: int) -> Measurement:
    problem, posteriors = published()[name](), []
    if sampler == "ours":
        target = lj.Potential(problem.potential)

        def run(key: jax.Array) -> Any:
            posteriors.append(lj.sample(key, target, np.zeros(problem.size)))
            return posteriors[-1].draws

        compile_seconds = timed(lambda: run(jax.random.key(0)))[0]
    else:
        draw_count = max(TOTAL_DRAWS // chain_count, MIN_DRAWS_PER_CHAIN)
        build = {
            "chees": peers.chees,
            "meads": functools.partial(peers.meads, thinning=MEADS_THINNING),
            "nuts": functools.partial(peers.nuts, dense=problem.size <= peers.DENSE_SIZE),
        }[sampler]
        compile_seconds, run = timed(lambda: build(problem, draw_count, chain_count=chain_count))

    def measure(lock: Any) -> dict[str, Any]:
        runs: list[tuple[float, Any]] = []
        posteriors.clear()
        with lock:
            while len(runs) < SEED_COUNT and sum(x for x, _ in runs) < MAX_PEER_SECONDS:
                key = jax.block_until_ready(jax.random.key(1 + len(runs)))
                seconds, draws = timed(functools.partial(run, key))
                runs.append((seconds, np.asarray(draws)))
        with jax.default_device(jax.devices("cpu")[0]):
            on_host = published()[name]()
            scores = [score_draws(on_host, draws, seconds) for seconds, draws in runs]
        return {
            "compile_seconds": compile_seconds,
            "runs": scores,
            # A peer's first run also loads its kernels, so a peer scores its best run.
            "rate": (statistics.median if posteriors else max)(x["rate"] for x in scores),
            "converged": [bool(x.converged) for x in posteriors],
            "backend": posteriors[0].backend if posteriors else None,
        }

    return measure


def summarize(results: dict[str, Any]) -> list[str]:
    lines, ratios = [], []
    for name in published():
        rows = {key.partition(": ")[2]: x for key, x in results.items() if key.startswith(name)}
        if ours := rows.pop("ours", None):
            runs = ours["runs"]
            milliseconds = 1e3 * statistics.median(x["seconds"] for x in runs)
            right_count = sum(x["right"] for x in runs)
            lines.append(
                f"{name}: {ours['rate']:,.0f} ESS/s in {milliseconds:.1f} ms ({ours['backend']}; "
                f"first call {ours['compile_seconds']:.0f} s; of {len(runs)} runs {right_count} "
                f"right, {sum(ours['converged'])} converged)"
            )
            cells = (
                f"{key} {x['rate']:,.0f} ({x['runs'][-1]['seconds']:.2f} s)"
                for key, x in rows.items()
            )
            lines.append(f"  {', '.join(cells)}")
            if best := max((x["rate"] for x in rows.values()), default=0):
                ratios.append(ours["rate"] / best)
                lines.append(f"  {ratios[-1]:.1f}x the best peer")
    if ratios:
        mean = np.prod(ratios) ** (1 / len(ratios))
        lines.append(f"Geometric mean of {len(ratios)}: {mean:.1f}x, least {min(ratios):.1f}x")
    return lines
