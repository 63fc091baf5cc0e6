"""Benchmark jobs that compile in parallel processes, and are then timed one at a time."""

import contextlib
import multiprocessing
import os
import queue
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

type Measurement = Callable[[Any], Any]
"""Takes a lock, which it must hold while it uses the device, and returns a picklable result."""
type Job = Callable[[], Measurement]
"""Compiles. It must be picklable."""


def run_jobs(jobs: Mapping[str, Job], timeout: float) -> Iterator[tuple[str, Any]]:
    """Yield each job's name and result. A failure or a timeout is yielded as an exception."""
    context, deadline = multiprocessing.get_context("spawn"), time.monotonic() + timeout
    worker_count = min(len(jobs), os.cpu_count() or 1)
    if not jobs:
        return
    pending, results = context.Queue(), context.Queue()
    for item in (*jobs.items(), *[None] * worker_count):
        pending.put(item)
    arguments = pending, results, context.Barrier(worker_count), context.Lock()
    workers = [context.Process(target=_run_worker, args=arguments) for _ in range(worker_count)]
    for worker in workers:
        worker.start()
    remaining = set(jobs)
    try:
        with contextlib.suppress(queue.Empty):
            while remaining:
                name, result = results.get(timeout=max(deadline - time.monotonic(), 0))
                remaining.remove(name)
                yield name, result
    finally:
        for worker in workers:
            worker.kill()
    for name in sorted(remaining):
        yield name, TimeoutError(f"It did not finish within {timeout:.0f} s.")


def _run_worker(pending: Any, results: Any, barrier: Any, lock: Any) -> None:
    @contextlib.contextmanager
    def report_failure(name: str) -> Iterator[None]:
        try:
            yield
        except Exception:
            results.put((name, RuntimeError(traceback.format_exc())))

    measurements = {}
    for name, job in iter(pending.get, None):
        with report_failure(name):
            measurements[name] = job()
    barrier.wait()
    for name, measure in measurements.items():
        with report_failure(name):
            results.put((name, measure(lock)))
