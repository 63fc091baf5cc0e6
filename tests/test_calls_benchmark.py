"""The benchmark of every public call must keep up with the public names."""

import inspect
import re

import langevin_jax as lj
from benchmarks.calls.__main__ import GROUPS
from langevin_jax.core.tracker import Tracker

MODULES = (
    "checkpoints diagnostics flows inference integrators interop plots schedules targets theory"
)


def test_each_public_function_and_tracker_has_a_case():
    timed = set(re.findall(r"\w+", " ".join(name for cases in GROUPS.values() for name in cases)))
    modules = [lj, lj.trackers, *(getattr(lj, name) for name in MODULES.split())]
    public = {name: getattr(module, name) for module in modules for name in module.__all__}
    calls = {
        name
        for name, value in public.items()
        if inspect.isfunction(value) or (inspect.isclass(value) and issubclass(value, Tracker))
    }
    assert len(calls) > 100
    assert calls <= timed
