"""Running Python functions on all of the cores that this process may use."""

import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any


def get_core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def _get_pool(process_id: int) -> ThreadPoolExecutor:
    """A forked child inherits no threads, so each process has its own pool."""
    return ThreadPoolExecutor(get_core_count(), "langevin_jax")


def map_in_threads(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    """Map `function` over `items`: the first in the calling thread, the rest in the pool."""
    futures = [_get_pool(os.getpid()).submit(function, item) for item in items[1:]]
    return [function(items[0]), *(future.result() for future in futures)]
