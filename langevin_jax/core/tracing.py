"""Replacing users' functions by their traced programs, at the start of each public call.

Python functions compare by identity, so as static arguments of `jit` they give stale results when
a global changes, and a compilation for each new lambda. After tracing, the static part is a jaxpr
that compares by structure, and the arrays and tracers that a function closes over are leaves.
Tracing an object again returns an equivalent one at no cost.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial

from langevin_jax.core.half_precision import validate_potential_dtype
from langevin_jax.core.integrator import Integrator, is_schedule
from langevin_jax.core.pytree import PyTree
from langevin_jax.core.structure import Structure
from langevin_jax.core.target import Target
from langevin_jax.core.traced_function import TracedFunction, to_abstract, trace_function
from langevin_jax.core.traced_target import ABSTRACT_STEP, TracedTarget
from langevin_jax.core.tracker import Tracker

__all__ = [
    "ABSTRACT_STEP",
    "trace_observable",
    "trace_schedule",
    "trace_simulation",
    "trace_target",
]


def trace_simulation(
    target: Target,
    integrator: Integrator,
    trackers: dict[str, Tracker],
    structure: Structure,
    chain_data: PyTree = None,
    precision: str = "highest",
) -> tuple[Target, Integrator, dict[str, Tracker]]:
    """Trace every user's function in a run.

    Args:
        structure: Of one position, in constrained space.
        chain_data: Arrays with a leading chain axis.
    """
    position = structure.abstract()
    row = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), chain_data)
    arguments = () if chain_data is None else (row,)
    target = trace_target(target, position, *arguments, precision=precision)
    if integrator.has_accept_step:
        validate_potential_dtype(target)
    with jax.default_matmul_precision(precision):
        trackers = {name: tracker.trace_functions(position) for name, tracker in trackers.items()}
    return target, trace_integrator(integrator, target, position), trackers


def trace_target(
    target: Target, position: PyTree, *arguments: PyTree, precision: str | None = "highest"
) -> Target:
    """Trace a target's functions for positions with the shapes and dtypes of `position`.

    Args:
        arguments: Values, possibly abstract, of what `bind_argument` will receive, in order.
        precision: Of matrix products, which tracing fixes. None keeps that of the context.
    """
    position = to_abstract(position)
    with jax.default_matmul_precision(precision) if precision else contextlib.nullcontext():
        traced = target.trace_functions(position, arguments)
        return TracedTarget.of(target, position, arguments) if traced is None else traced


def trace_integrator(integrator: Integrator, target: Target, position: PyTree) -> Integrator:
    """Trace the schedules and other functions of an integrator, and of those that it wraps."""

    def trace_node(node: Any) -> Any:
        if is_schedule(node):
            return trace_schedule(node)
        if not isinstance(node, Integrator):
            return node
        result = jax.tree.map(
            trace_node,
            node,
            is_leaf=lambda x: x is not node and isinstance(x, Integrator | Partial),
        )
        if type(node).trace_functions is Integrator.trace_functions:
            return result
        return result.trace_functions(position, jax.eval_shape(target.unconstrain, position))

    return trace_node(integrator)


def trace_schedule(schedule: Any) -> Partial:
    """Trace a function of the step count. All arguments bound by the `Partial` stay leaves."""
    if schedule.func is _call_schedule:
        return schedule
    schedule = jax.tree.map(lambda x: np.int32(x) if type(x) is int else x, schedule)
    return Partial(_call_schedule, trace_function(schedule, ABSTRACT_STEP))


def trace_observable(
    function: Callable[[PyTree], PyTree], position: PyTree, precision: str = "highest"
) -> TracedFunction:
    """Trace a function of one position."""
    with jax.default_matmul_precision(precision):
        return trace_function(function, to_abstract(position))


def _call_schedule(schedule: TracedFunction, step: Any) -> PyTree:
    return schedule(np.int32(step) if isinstance(step, int) else step)
