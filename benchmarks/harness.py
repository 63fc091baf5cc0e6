"""Timing beside a peer, and reports that say what they were measured on."""

import importlib.metadata
import importlib.util
import json
import os
import platform
import re
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import jax

RESULTS = Path(__file__).parent / "results"
PACKAGES = {"jax", "jaxlib", "blackjax", "numpyro", "diffrax", "arviz", "scipy", "py-pde"}


class Timing(NamedTuple):
    first: float
    """Seconds for the first call, which compiles."""
    best: float
    result: Any


def if_installed(name: str) -> Any:
    return importlib.import_module(name) if importlib.util.find_spec(name) else None


def timed(call: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = jax.block_until_ready(call())
    return time.perf_counter() - start, result


def race(calls: Mapping[str, Callable[[], Any]], repeats: int = 5) -> dict[str, Timing]:
    """Time the calls in turn, so that a change in the machine's load touches all alike."""
    first = {name: timed(call) for name, call in calls.items()}
    rounds = [{name: timed(call)[0] for name, call in calls.items()} for _ in range(repeats)]
    return {
        name: Timing(seconds, min(times[name] for times in rounds), result)
        for name, (seconds, result) in first.items()
    }


def hardware() -> dict[str, Any]:
    cpu_info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpu_info.read_text()) if cpu_info.exists() else None
    return {
        "processor": model[1] if model else platform.processor(),
        "cores": os.cpu_count(),
        "device": jax.devices()[0].device_kind,
    }


def write_report(name: str, results: Any) -> Path:
    """Save results as JSON, with the versions and the hardware."""
    installed = {package.name: package.version for package in importlib.metadata.distributions()}
    versions = {package: installed[package] for package in sorted(PACKAGES & installed.keys())}
    report = {"hardware": hardware(), "versions": versions, "results": results}
    RESULTS.mkdir(exist_ok=True)
    path = RESULTS / f"{name}.json"
    path.write_text(json.dumps(report, indent=1, default=float))
    return path


def reference_posteriors() -> ModuleType | None:
    """The loader of the reference posteriors, which are not part of the project, if present."""
    default = Path(__file__).parents[2] / "shared" / "posteriors"
    path = Path(os.environ.get("LANGEVIN_JAX_POSTERIORS", default)) / "models.py"
    spec = importlib.util.spec_from_file_location("reference_posteriors", path)
    if not path.exists() or spec is None or spec.loader is None:
        return None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
