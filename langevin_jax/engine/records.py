"""Allocating the buffers for the trackers' records."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from langevin_jax.core.pytree import PyTree
from langevin_jax.core.structure import Structure
from langevin_jax.engine.backends.xla.batching import map_chains, pool_block, reduce_block
from langevin_jax.engine.chunks import RecordBuffers, report_trackers
from langevin_jax.engine.planning.memory import count_bytes, validate_memory
from langevin_jax.engine.step import ChainProgram, ChainState, ExecutionPlan


def allocate_record_buffers(
    program: ChainProgram, stack: ChainState, carries: PyTree, num_records: int
) -> tuple[ExecutionPlan, RecordBuffers]:
    """The plan with the sizes of the trackers' outputs, and buffers filled with NaN or 0."""
    plan = program.plan
    if not program.trackers:
        return plan, RecordBuffers({}, {}, {})

    def compute_outputs(block: ChainState, step: Array) -> PyTree:
        noise = plan.streams.draw(step, block.id, plan.layout.axis)
        _, reductions, per_chain = reduce_block(program, block, step)
        per_chain = jax.tree.map(lambda x: jnp.take(x, 0, plan.layout.axis), per_chain)
        step_reductions = map_chains(program, program.step, block, step, (plan.streams, noise))[1]
        at_step, pooled = pool_block(program, block, (step_reductions, reductions))
        record = report_trackers(program, carries, pooled, step)
        if plan.backend.is_fused:  # A kernel stores each chain's terms, and XLA pools them.
            at_step, pooled = (at_step, step_reductions), (pooled, reductions)
        return at_step, pooled, record, per_chain

    block = jax.tree.map(lambda x: x[0], stack)
    at_step, pooled, record, per_chain = jax.eval_shape(compute_outputs, block, plan.first_step)
    num_chains = plan.layout.num_chains
    record_bytes = count_bytes((pooled, record)) + num_chains * count_bytes(per_chain)
    streamed = Structure.of({name: per_chain[name] for name in plan.streamed})
    per_chain = program.drop_streamed(per_chain)
    stored_bytes = count_bytes(record) + num_chains * count_bytes(per_chain)
    validate_memory(
        f"{num_records:,} records of {num_chains:,} chains",
        num_records * stored_bytes * 5 // 4,
        "Raise record_every, record less per chain, or send draws to disk with stream_to=.",
        plan.backend.platform,
        plan.layout.devices,
    )

    def allocate(tree: PyTree, *leading: int) -> PyTree:
        def fill_leaf(x: Any) -> Array:
            value = jnp.nan if jnp.issubdtype(x.dtype, jnp.floating) else 0
            return jnp.full((*leading, *x.shape), value, x.dtype)

        return jax.tree.map(fill_leaf, tree)

    plan = dataclasses.replace(
        plan, streamed_draw=streamed, step_bytes=count_bytes(at_step), record_bytes=record_bytes
    )
    devices = plan.layout.devices
    per_chain = devices.constrain_sharding(
        allocate(per_chain, devices.count * plan.layout.per_device, num_records)
    )
    carries, records = devices.constrain_sharding((carries, allocate(record, num_records)), None)
    return plan, RecordBuffers(carries, records, per_chain)
