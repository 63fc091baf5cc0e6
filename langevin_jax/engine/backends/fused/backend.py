"""The fused back end: a chunk of steps as one kernel launch."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from langevin_jax.core.pytree import PyTree
from langevin_jax.engine.backends.base import Backend, SegmentOutput
from langevin_jax.engine.backends.fused.compiler import ChainGraph
from langevin_jax.engine.backends.fused.cost_model import Gpu
from langevin_jax.engine.backends.fused.kernel import Kernel
from langevin_jax.engine.backends.fused.recorder import Recorder
from langevin_jax.engine.backends.xla.backend import XlaBackend
from langevin_jax.engine.backends.xla.batching import pool_block
from langevin_jax.engine.backends.xla.loop import zeros_like_result
from langevin_jax.engine.planning.cost_model import GradientCost
from langevin_jax.engine.planning.layout import Layout, LayoutRequest
from langevin_jax.engine.planning.step_plan import MAX_CHUNK_SEGMENTS, Loop, Segment
from langevin_jax.engine.step import ChainProgram, ChainState

GPU_SPEEDUP = 1000
"""Of a whole GPU over one CPU core, whose operations are the unit of `Layout.work`."""
THREAD_SLOWDOWN = 20
"""Of one GPU thread against that core."""
HOST_SLOWDOWN = 8
"""Of the host build, which uses no vector instructions."""
GPU_CHUNK_BYTES = 2**28


@dataclasses.dataclass(frozen=True)
class FusedBackend(Backend):
    """`group_size` threads run each chain. `has_fallback` lets XLA run on another platform."""

    group_size: int = 1
    has_fallback: bool = False

    @property
    def is_fused(self) -> bool:
        return True

    @property
    def gpu(self) -> Gpu | None:
        platform = self.platform
        return None if platform.is_cpu else Gpu(platform.architecture, platform.core_count)

    def detect_fallback(self) -> Array:
        return lax.platform_dependent(cuda=lambda: False, default=lambda: self.has_fallback)

    def plan_layout(self, request: LayoutRequest, cost: GradientCost, itemsize: int) -> Layout:
        count = request.chains_per_device
        work = count * cost.flop_count * HOST_SLOWDOWN
        if self.gpu:
            latency = THREAD_SLOWDOWN * cost.flop_count // self.group_size
            work = count * cost.flop_count // GPU_SPEEDUP + latency + 1
        layout = Layout(request.num_chains, request.devices, 1, 1, count, 0, True, work)
        return dataclasses.replace(layout, chunk_bytes=GPU_CHUNK_BYTES) if self.gpu else layout

    def run_segments(
        self, program: ChainProgram, block: ChainState, segments: Segment, loop: Loop
    ) -> tuple[ChainState, SegmentOutput]:
        def launch(block: ChainState) -> tuple[ChainState, SegmentOutput]:
            graph = lower_segments(program, block, segments)
            counts = {"steps": loop.segments * loop.capacity, "records": loop.segments}
            block, rows = graph.run(Kernel.generate(graph.block, self.group_size), self.gpu, counts)
            pool_rows = jax.vmap(functools.partial(pool_block, program, block))
            at_steps, (at_records, per_chain) = rows["steps"], rows["records"]
            if jax.tree.leaves(at_steps):
                by_step = pool_rows(at_steps)
                # The kernel numbers the steps of a chunk consecutively.
                indices = (segments.start - segments.start[0])[:, None] + np.arange(loop.capacity)
                at_steps = jax.tree.map(lambda x: x.take(indices, 0, mode="clip"), by_step)
            at_records = pool_rows(at_records) if jax.tree.leaves(at_records) else at_records
            return block, SegmentOutput(at_steps, at_records, per_chain)

        if not self.has_fallback:
            return launch(block)
        fallback = XlaBackend(self.platform, "xla")
        return lax.platform_dependent(
            block, cuda=launch, default=lambda x: fallback.run_segments(program, x, segments, loop)
        )


def lower_segments(program: ChainProgram, block: ChainState, segments: Segment) -> ChainGraph:
    """The graph of one chain's segments. It does not depend on their number or lengths."""
    streams, first_step = program.plan.streams, program.plan.first_step
    table = jnp.stack([first_step + segments.start, segments.length, segments.is_checked], 1)
    is_used = (segments.length > 0) | segments.is_checked
    segment_count = jnp.max(is_used * jnp.arange(1, len(table) + 1, dtype=np.int32))
    table = jnp.pad(table, ((0, MAX_CHUNK_SEGMENTS - len(table)), (0, 0))).ravel()

    def read_segment(index: Array | int) -> list[Array]:
        return list(lax.dynamic_slice_in_dim(table, 3 * index, 3))

    def run_chain(chain_state: ChainState, recorder: Recorder) -> tuple[ChainState, Recorder]:
        chain_id, chunk_start = chain_state.id, read_segment(0)[0]

        def generate_noise(step: Array) -> PyTree:
            return streams.generate(step, chain_id[None], 0)

        def take_step(step: Array, carry: PyTree) -> PyTree:
            chain_state, recorder, generated, pair_index = carry
            # One evaluation of the generator serves two steps.
            generated = lax.cond(
                step >> 1 == pair_index, lambda: generated, lambda: generate_noise(step)
            )
            noise = streams.drop_chain_axis(streams.select(generated, step))
            chain_state, reductions = program.step(chain_state, step, noise)
            return (
                chain_state,
                recorder.write("steps", step - chunk_start, reductions),
                generated,
                step >> 1,
            )

        def run_segment(index: Array, carry: PyTree) -> PyTree:
            start, length, is_checked = read_segment(index)
            end = start + length
            state, recorder, *noise = lax.fori_loop(start, end, take_step, carry)

            def observe() -> PyTree:
                is_healthy, *outputs = program.observe(state, end, streams.draw_one(end, chain_id))
                failed_at = state.record_failure(~is_healthy, end).failed_at
                return failed_at, recorder.write("records", index, outputs)

            failed_at, recorder = lax.cond(is_checked, observe, lambda: (state.failed_at, recorder))
            return state.replace(failed_at=failed_at), recorder, *noise

        carry = chain_state, recorder, zeros_like_result(generate_noise, np.int32(0)), np.int32(-1)
        return lax.fori_loop(np.int32(0), segment_count, run_segment, carry)[:2]

    return ChainGraph.lower(run_chain, block)
