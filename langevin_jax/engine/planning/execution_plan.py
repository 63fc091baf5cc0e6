"""What the engine computes once for a run: structures, noise streams and the layout."""

import dataclasses

import jax
import numpy as np
from jax import Array

from langevin_jax.core.integrator import Integrator
from langevin_jax.core.noise import Streams
from langevin_jax.core.pytree import PyTree
from langevin_jax.core.structure import Structure
from langevin_jax.core.target import FlatTarget, Target, free_structure
from langevin_jax.core.tracker import RunContext, Tracker
from langevin_jax.engine.backends.base import Backend
from langevin_jax.engine.planning.cost_model import GradientCost
from langevin_jax.engine.planning.layout import LayoutRequest
from langevin_jax.engine.sharding import ONE_DEVICE, Devices
from langevin_jax.engine.step import ExecutionPlan


@dataclasses.dataclass(frozen=True)
class RunOptions:
    """The static arguments of a run."""

    num_chains: int
    num_records: int
    precision: str
    threads: int | None
    block_size: int | None
    backend: Backend
    devices: Devices = ONE_DEVICE
    streamed: tuple[str, ...] = ()


def plan_execution(
    words: Array,
    first_step: Array,
    target: Target,
    integrator: Integrator,
    trackers: dict[str, Tracker],
    position: PyTree,
    data: PyTree,
    options: RunOptions,
) -> ExecutionPlan:
    structure = Structure.of(position)
    free = free_structure(target, position)
    integrator.metric.validate_compatibility(free)
    flat = FlatTarget(target, free, precision=options.precision)
    setup = RunContext(flat, integrator, structure, options.num_chains)
    specs = {
        "integrator": integrator.noise(free.size),
        "target": target.noise(),
        "trackers": {name: tracker.noise(setup) for name, tracker in trackers.items()},
    }
    streams = Streams.of(words, specs, free.dtype)

    def gradient(vector: Array, data: PyTree, chain: Array) -> Array:
        noise = Streams.of(words, target.noise(), free.dtype).draw_one(first_step, chain)
        bound = target if data is None else target.bind_argument(data)
        return flat.wrapping(bound.at(first_step, noise)).gradient(vector)

    vector = jax.ShapeDtypeStruct((free.size,), free.dtype)
    gradient_cost = GradientCost.of(gradient, (vector, data, np.uint32(0)))
    request = LayoutRequest(
        options.num_chains, options.devices, options.threads, options.block_size
    )
    layout = options.backend.plan_layout(request, gradient_cost, free.dtype.itemsize)
    return ExecutionPlan(
        words,
        first_step,
        streams,
        structure,
        free,
        layout,
        options.backend,
        options.precision,
        options.streamed,
    )
