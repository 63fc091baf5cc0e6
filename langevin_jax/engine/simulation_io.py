"""What an eager `simulate` gives to a checkpoint and to a Zarr store."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from langevin_jax.core.pytree import PyTree
from langevin_jax.engine.chunks import RecordBuffers
from langevin_jax.engine.eager_simulation import EagerSimulation, Stacks
from langevin_jax.engine.io.call_identity import describe_call
from langevin_jax.engine.io.checkpointer import Snapshot
from langevin_jax.engine.io.schema import name_leaves
from langevin_jax.engine.io.zarr_writer import DrawBatch
from langevin_jax.engine.planning.step_plan import StepPlan
from langevin_jax.engine.run import build_run_state
from langevin_jax.engine.state import RunState
from langevin_jax.engine.step import ChainProgram


@dataclasses.dataclass
class SimulationSnapshots:
    """Implements `SnapshotSource`."""

    simulation: EagerSimulation

    def describe_call(self) -> dict[str, Any]:
        inputs, options = self.simulation.inputs, self.simulation.options
        key_words = self.simulation.program.plan.key
        return describe_call(
            inputs.target,
            {"integrator": inputs.integrator, "trackers": inputs.trackers},
            {"key": key_words, "start": inputs.start, "chain_data": inputs.chain_data},
            num_steps=self.simulation.total_steps,
            record_every=int(self.simulation.step_plan.record_every),
            num_chains=options.num_chains,
            stream_to=list(options.streamed),
            precision=options.precision,
        )

    def create_snapshot(self) -> Snapshot:
        simulation = self.simulation
        return _create_snapshot(
            simulation.program,
            simulation.stacks,
            simulation.buffers,
            simulation.step_plan,
            np.int32(simulation.step),
        )

    def restore_snapshot(self, state: RunState, call: dict[str, PyTree]) -> None:
        simulation, layout = self.simulation, self.simulation.program.plan.layout
        simulation.stacks, simulation.buffers = _restore_arrays(
            simulation.program,
            simulation.stacks,
            *layout.devices.put_on_devices((state, call), layout.num_chains),
        )
        simulation.step = int(call["completed_steps"])
        simulation.is_finished = 0 < simulation.step == simulation.total_steps


@dataclasses.dataclass
class SimulationDraws:
    """Implements `DrawSource` for the records of `Draws` trackers."""

    simulation: EagerSimulation

    def get_draw_template(self) -> PyTree:
        program = self.simulation.program
        return _select_streamed(program, program.plan.streamed_draw.abstract())

    def get_draw_coordinate(self) -> np.ndarray:
        steps = self.simulation.step_plan.record_steps(self.simulation.options.num_records)
        return int(self.simulation.program.plan.first_step) + np.asarray(steps)

    def collect_new_draws(self) -> Iterator[DrawBatch]:
        simulation = self.simulation
        if simulation.latest_slice is None:
            return
        (outputs, window, chunk), simulation.latest_slice = simulation.latest_slice, None
        records = tuple(output.kept for output in outputs)
        indices, draws = _gather_draws(simulation.program, records, window, chunk)
        indices = np.asarray(indices)
        if (rows := np.flatnonzero(indices < simulation.options.num_records)).size:
            yield DrawBatch(int(indices[rows[0]]), rows, draws)

    def get_store_attributes(self) -> dict[str, Any]:
        return {}


@jax.jit
def _create_snapshot(
    program: ChainProgram,
    stacks: Stacks,
    buffers: RecordBuffers,
    step_plan: StepPlan,
    completed_steps: Array,
) -> Snapshot:
    plan = program.plan
    chain_states, step = plan.layout.join(stacks), plan.first_step + completed_steps
    first_chain = jax.tree.map(lambda x: x[0], chain_states)
    chain = program.get_chain_context(
        first_chain, step, plan.streams.draw_one(step, first_chain.id)
    )
    settings = program.sample_schedules(plan.first_step + step_plan.num_steps)
    fingerprints = {
        name: values
        for name, values in name_leaves(settings, "schedules").items()
        if values.ndim == 1
    } | {"gradient": chain.target.gradient(chain.state.position)}
    call = {
        "completed_steps": jnp.asarray(completed_steps),
        "records": buffers.records,
        "per_chain_records": jax.tree.map(lambda x: x[: plan.layout.num_chains], buffers.kept),
        "invalid_proposals": chain_states.invalid_proposals,
        "has_precision_loss": chain_states.has_precision_loss,
    }
    state = build_run_state(program, chain_states, buffers, step)
    return Snapshot(state, call, plan.layout.devices.constrain_sharding(fingerprints, None))


@jax.jit
def _restore_arrays(
    program: ChainProgram, stacks: Stacks, state: RunState, call: dict[str, PyTree]
) -> tuple[Stacks, RecordBuffers]:
    layout = program.plan.layout
    fields = {
        "state": state.chains,
        "tracker_states": state.tracker_states,
        "invalid_proposals": call["invalid_proposals"],
        "has_precision_loss": call["has_precision_loss"],
    }
    pairs = zip(stacks, layout.split(fields), strict=True)
    per_chain_records = layout.devices.constrain_sharding(
        jax.tree.map(layout.fill, call["per_chain_records"])
    )
    return (
        tuple(stack.replace(**changes) for stack, changes in pairs),
        RecordBuffers(state.carries, call["records"], per_chain_records),
    )


@jax.jit
def _gather_draws(
    program: ChainProgram, records: tuple[PyTree, ...], window: StepPlan, chunk: Any
) -> tuple[Array, PyTree]:
    """Each segment's record index, and the draws as (chain, segment, ...)."""
    layout = program.plan.layout
    join_each_segment = jax.vmap(lambda stacks: layout.join(stacks, trim=False), 1, 1)
    draws = join_each_segment(tuple(_select_streamed(program, part) for part in records))
    return layout.devices.constrain_sharding(
        window.segments(chunk).record, None
    ), layout.devices.constrain_sharding(draws)


def _select_streamed(program: ChainProgram, records: dict[str, PyTree]) -> PyTree:
    """With several streamed trackers, each variable's name starts with its tracker's."""
    names = program.plan.streamed
    return records[names[0]] if len(names) == 1 else {name: records[name] for name in names}
