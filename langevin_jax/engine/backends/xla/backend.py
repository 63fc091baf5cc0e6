"""The XLA back end: its choice of layout, and its loop over a block's segments."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from langevin_jax.core.branching import cond_or_select, select
from langevin_jax.core.cores import get_core_count
from langevin_jax.core.pytree import PyTree
from langevin_jax.engine.backends.base import Backend, SegmentOutput
from langevin_jax.engine.backends.xla.batching import generate_noise, observe_block, step_block
from langevin_jax.engine.backends.xla.loop import repeat_step, zeros_like_result
from langevin_jax.engine.planning.cost_model import GradientCost
from langevin_jax.engine.planning.layout import Layout, LayoutRequest
from langevin_jax.engine.planning.step_plan import Loop, Segment
from langevin_jax.engine.step import NO_FAILURE_STEP, ChainProgram, ChainState

VECTOR_LANES = 16
"""Floats in the widest vector register. Blocks are multiples of it."""
CACHE_BYTES = 2**18
"""The size of a block's largest array, so that the few that are live at once fit in L2 cache."""
MAX_BLOCK_SIZE = 4096
LONG_POSITION_SIZE = 8192
MIN_THREAD_WORK = 4096
"""The minimum work in one step that justifies a thread."""
LAUNCH_WORK = 2**18
"""The minimum cost of a step on an accelerator, which must launch its kernels."""
ACCELERATOR_SPEEDUP = 100
UNROLLED_STEP_PAIRS = 2


@dataclasses.dataclass(frozen=True)
class XlaBackend(Backend):
    def plan_layout(self, request: LayoutRequest, cost: GradientCost, itemsize: int) -> Layout:
        count = request.chains_per_device
        axis = (
            -1 if count >= min(VECTOR_LANES, cost.max_array_size) and not cost.has_matrices else 0
        )
        if self.platform.is_cpu:
            return _plan_cpu_layout(request, cost, itemsize, axis)
        chain_bytes = itemsize * max(cost.total_array_size, cost.max_array_size)
        fitting_count = min(self.platform.memory_bytes / 4 / chain_bytes, count)
        block_count = math.ceil(count / (request.block_size or max(1, int(fitting_count))))
        return Layout(
            request.num_chains,
            request.devices,
            workers=1,
            blocks=block_count,
            block_size=math.ceil(count / block_count),
            axis=axis,
            has_cheap_branches=False,
            work=LAUNCH_WORK + count * cost.flop_count // ACCELERATOR_SPEEDUP,
            unroll=1 if cost.has_matrices else UNROLLED_STEP_PAIRS,
        )

    def run_segments(
        self, program: ChainProgram, block: ChainState, segments: Segment, loop: Loop
    ) -> tuple[ChainState, SegmentOutput]:
        layout, streams, chain_ids = program.plan.layout, program.plan.streams, block.id

        def generate(step: Array) -> PyTree:
            return generate_noise(program, streams, step, chain_ids)

        def run_segment(carry: PyTree, segment: Segment) -> tuple[PyTree, SegmentOutput]:
            start = program.plan.first_step + segment.start

            # One evaluation of the generator serves two steps. With cheap branches a step runs it
            # when needed. Without them it runs once for every two steps, one step ahead.
            def take_step(carry: PyTree, index: Array) -> tuple[PyTree, PyTree]:
                block, (previous, latest, pair_index) = carry
                step = start + index
                is_latest = step >> 1 == pair_index
                if previous is None:
                    latest = lax.cond(is_latest, lambda: latest, lambda: generate(step))
                    generated, pair_index = latest, step >> 1
                else:
                    generated = select(is_latest, latest, previous)
                block, pooled = step_block(program, block, step, streams.select(generated, step))
                return (block, (previous, latest, pair_index)), pooled

            def prefetch_noise(carry: PyTree, index: Array) -> PyTree:
                step = start + index + 1
                latest = generate(step)
                # If both steps belong to this evaluation, the loop carries no noise.
                is_aligned = loop.has_even_starts and program.plan.starts_at_zero
                return carry[0], (latest if is_aligned else carry[1][1], latest, step >> 1)

            if branches := layout.has_cheap_branches or loop.is_dynamic:
                prefetch = None
            else:
                first = generate(start)
                carry, prefetch = (carry[0], (first, first, start >> 1)), prefetch_noise
            (block, noise), at_steps = repeat_step(
                take_step, carry, segment.length, loop, prefetch, layout.unroll
            )
            end = start + segment.length
            observe = jax.jit(lambda: observe_block(program, block, end))
            if loop.is_dynamic or loop.is_ragged or program.plan.step_bytes:
                unchecked = (block.failed_at != NO_FAILURE_STEP, *zeros_like_result(observe)[1:])
                has_failed, *outputs = cond_or_select(
                    segment.is_checked, observe, unchecked, branches
                )
            else:
                has_failed, *outputs = observe()
            carry = block.record_failure(has_failed, end), noise if branches else None
            return carry, SegmentOutput(at_steps, *outputs)

        noise = None
        if layout.has_cheap_branches or loop.is_dynamic:
            noise = None, zeros_like_result(generate, np.int32(0)), jnp.int32(-1)
        (block, _), output = lax.scan(run_segment, (block, noise), segments)
        return block, output


def _plan_cpu_layout(
    request: LayoutRequest, cost: GradientCost, itemsize: int, axis: int
) -> Layout:
    count, block_size = request.chains_per_device, request.block_size
    # A long position fills the lanes itself. Only a product with a shared matrix needs a batch.
    if cost.argument_size > LONG_POSITION_SIZE and cost.flop_count < 2 * cost.total_array_size:
        axis = 0
    threads = 1 if request.devices.mesh else request.threads
    unit = VECTOR_LANES if axis == -1 and count >= VECTOR_LANES and block_size is None else 1
    if block_size is None:
        # XLA splits a kernel among cores only when it is large.
        scale = 4 * get_core_count() if threads is None else 1
        fitting_count = scale * CACHE_BYTES // (itemsize * cost.max_array_size)
        block_size = int(np.clip(fitting_count, unit, scale * MAX_BLOCK_SIZE))
        threads = min(threads or 1, max(1, count * cost.flop_count // MIN_THREAD_WORK))
    unit_count = math.ceil(count / unit)
    workers = min(threads or 1, unit_count)
    blocks = math.ceil(unit_count / (workers * (block_size // unit)))
    size = unit * math.ceil(unit_count / (workers * blocks))
    work = blocks * size * cost.flop_count
    return Layout(request.num_chains, request.devices, workers, blocks, size, axis, True, work)
