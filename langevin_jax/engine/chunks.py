"""Advancing stacks of chains by a chunk of steps, and folding their outputs into the records."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from langevin_jax.core.branching import select
from langevin_jax.core.pooling import merge
from langevin_jax.core.pytree import PyTree, pytree_dataclass
from langevin_jax.engine.backends.xla.loop import zeros_like_result
from langevin_jax.engine.planning.step_plan import Segment, StepPlan
from langevin_jax.engine.step import ChainProgram, ChainState


@pytree_dataclass
class ChunkOutput:
    """A stack's `SegmentOutput`, merged over blocks. `kept` is (block, segment, ...)."""

    at_steps: PyTree
    at_records: PyTree
    kept: PyTree
    failed_at: Array


@pytree_dataclass
class RecordBuffers:
    """The trackers' recursions and their records so far. `kept` is (chain, record, ...)."""

    carries: dict[str, PyTree]
    records: dict[str, PyTree]
    kept: dict[str, PyTree]


def advance_stack(
    program: ChainProgram, stack: ChainState, step_plan: StepPlan, chunk: Array
) -> tuple[ChainState, ChunkOutput]:
    """Run each block through the whole chunk before the next, so that it stays in cache."""
    (stack, per_chain), (pooled, failed_at) = program.plan.layout.devices.map_shards(
        _advance_shard, stack, program, step_plan, chunk
    )
    return stack, ChunkOutput(pooled[0], pooled[1], per_chain, failed_at)


def _advance_shard(
    stack: ChainState, program: ChainProgram, step_plan: StepPlan, chunk: Array
) -> PyTree:
    # Each block has its own copy. Under `grad`, JAX would hoist what depends only on shared
    # segments out of the loop over blocks, and store it for every step.
    segments = jax.tree.map(lambda x: jnp.tile(x, (len(stack.id), 1)), step_plan.segments(chunk))

    def advance_block(inputs: tuple[ChainState, Segment]) -> PyTree:
        block, output = program.plan.backend.run_segments(program, *inputs, step_plan.loop)
        return block, (output.at_steps, output.at_records), output.per_chain

    if step_plan.loop.is_checkpointed:
        advance_block = jax.checkpoint(advance_block, prevent_cse=False)
    advance_block = jax.jit(advance_block)  # One trace serves its shapes and the loop.

    def add_block(carry: PyTree, segments: Segment) -> tuple[PyTree, PyTree]:
        stack, total, index = carry
        block = jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, index, keepdims=False), stack)
        block, pooled, per_chain = advance_block((block, segments))
        # In place, since a scan's output would be a second copy of every chain.
        stack = jax.tree.map(
            lambda x, y: lax.dynamic_update_index_in_dim(x, y, index, 0), stack, block
        )
        return (stack, merge(total, pooled), index + 1), per_chain

    empty = zeros_like_result(advance_block, jax.tree.map(lambda x: x[0], (stack, segments)))[1]
    (stack, pooled, _), per_chain = lax.scan(add_block, (stack, empty, np.uint32(0)), segments)
    devices = program.plan.layout.devices
    failed_at = devices.allreduce_min(stack.failed_at.min())
    return (stack, per_chain), (devices.allreduce_statistics(pooled), failed_at)


def fold_chunk(
    program: ChainProgram,
    buffers: RecordBuffers,
    outputs: tuple[ChunkOutput, ...],
    step_plan: StepPlan,
    chunk: Array,
) -> RecordBuffers:
    """Merge the workers' statistics, run the trackers' recursions, and write the records."""
    plan, segments = program.plan, step_plan.segments(chunk)
    at_steps, at_records = outputs[0].at_steps, outputs[0].at_records
    for other in outputs[1:]:
        at_steps, at_records = merge((at_steps, at_records), (other.at_steps, other.at_records))
    per_chain = tuple(
        jax.tree.map(lambda x: x.swapaxes(0, 1), program.drop_streamed(output.kept))
        for output in outputs
    )

    def fold_segment(carries: PyTree, segment: Segment, at_steps: PyTree) -> PyTree:
        def fold_step(index: Array, carries: PyTree) -> PyTree:
            at_step = jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, index, 0, False), at_steps)
            context = program.get_run_context(plan.first_step + segment.start + index)
            folded = {
                name: tracker.fold(carries[name], at_step[name], context)
                for name, tracker in program.trackers.items()
            }
            return select(index < segment.length, folded, carries)

        if plan.step_bytes:
            length = (
                segment.length if step_plan.loop.is_dynamic else np.int32(step_plan.loop.capacity)
            )
            carries = lax.fori_loop(np.int32(0), length, fold_step, carries)
        return carries

    def build_record(
        segment: Segment, carries: PyTree, pooled: PyTree, per_chain: PyTree
    ) -> PyTree:
        end = plan.first_step + segment.start + segment.length
        return report_trackers(program, carries, pooled, end), plan.layout.join(
            per_chain, trim=False
        )

    def write_records(
        buffers: RecordBuffers, carries: PyTree, index: Array, new: PyTree
    ) -> RecordBuffers:
        records = jax.tree.map(
            lambda x, y: x.at[index].set(y, mode="drop"), buffers.records, new[0]
        )
        kept = jax.tree.map(lambda x, y: x.at[:, index].set(y, mode="drop"), buffers.kept, new[1])
        return RecordBuffers(carries, records, plan.layout.devices.constrain_sharding(kept))

    if plan.backend.is_fused and not plan.step_bytes:
        # A loop over the segments would launch more kernels than the steps themselves do.
        build_records = jax.vmap(build_record, (0, None, 0, 0), (0, 1))
        new = build_records(segments, buffers.carries, at_records, per_chain)
        return write_records(buffers, buffers.carries, segments.record, new)

    def add_segment(buffers: RecordBuffers, inputs: PyTree) -> tuple[RecordBuffers, None]:
        segment, at_steps, at_record, per_chain = inputs
        carries = fold_segment(buffers.carries, segment, at_steps)
        new = build_record(segment, carries, at_record, per_chain)
        return write_records(buffers, carries, segment.record, new), None

    return lax.scan(add_segment, buffers, (segments, at_steps, at_records, per_chain))[0]


def report_trackers(
    program: ChainProgram, carries: PyTree, pooled: PyTree, step: Array
) -> dict[str, PyTree]:
    context, trackers = program.get_run_context(step), program.trackers.items()
    return {name: x.report(carries[name], pooled[name], context) for name, x in trackers}
