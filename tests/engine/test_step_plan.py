import math

import jax
import numpy as np
import pytest

from langevin_jax.engine.backends.xla.backend import XlaBackend
from langevin_jax.engine.planning.cost_model import GradientCost
from langevin_jax.engine.planning.layout import Layout, LayoutRequest
from langevin_jax.engine.planning.platform import Platform
from langevin_jax.engine.planning.step_plan import CHUNK_BYTES, CHUNK_WORK, StepPlan
from langevin_jax.engine.sharding import ONE_DEVICE


def all_segments(step_plan):
    chunks = np.arange(step_plan.num_chunks, dtype=np.int32)
    listed = jax.jit(
        jax.vmap(step_plan.segments), compiler_options={"xla_backend_optimization_level": 0}
    )
    return jax.tree.map(np.asarray, listed(chunks))


@pytest.mark.parametrize(
    ("steps", "every"),
    [(0, 1), (1, 1), (10, 3), (97, 10), (1003, 1), (1003, 500), (1003, 1003), (10**9, 10**9 - 1)],
)
@pytest.mark.parametrize(
    "kind", ["traced", "traced, folding", "eager", "eager, folding", "eager accelerator"]
)
def test_segments_cover_each_step_once_and_end_at_each_record(steps, every, kind):
    step_bytes = CHUNK_BYTES // 7 if "folding" in kind and steps < 10**9 else 0
    work = max(1, CHUNK_WORK // (steps // 9 + 1)) if "eager" in kind else None
    layout = work and Layout(1, ONE_DEVICE, 1, 1, 1, 0, "accelerator" not in kind, work)
    step_plan = StepPlan.plan(steps, every, step_bytes, 64, layout)
    loop, segments = step_plan.loop, all_segments(step_plan)
    starts, lengths = segments.start.ravel(), segments.length.ravel()
    ends, taken = np.cumsum(lengths), lengths > 0
    assert ends[-1] == steps
    np.testing.assert_array_equal(starts[taken], (ends - lengths)[taken])
    is_record = segments.record.ravel() < max(1, steps // every)
    np.testing.assert_array_equal(ends[is_record], list(range(every, steps + 1, every)) or [0])
    np.testing.assert_array_equal(segments.record.ravel()[is_record], range(is_record.sum()))
    chunk_ends = ends.reshape(segments.start.shape)[:, -1]
    assert {*chunk_ends, *ends[is_record]} <= set(ends[segments.is_checked.ravel()])
    assert lengths.max() <= loop.capacity or (loop.is_dynamic and not step_bytes)
    assert loop.is_dynamic or loop.is_ragged or (lengths == loop.capacity).all()


def test_few_step_counts_need_their_own_program_to_fold():
    layout = Layout(1, ONE_DEVICE, 1, 1, 1, 0, True, 1)
    loops = {StepPlan.plan(steps, steps, 64, 64, layout).loop for steps in range(1, 2000)}
    assert sorted(loop.capacity for loop in loops) == [1, 8, 64, 512]


def test_a_gradient_holds_about_the_root_of_the_steps_for_any_record_every():
    for steps in (99, 1000, 10_007):
        for every in range(1, steps + 1, 1 + steps // 2000):
            step_plan = StepPlan.plan(steps, every, 0, 64, None)
            loop = step_plan.loop
            checkpoints = step_plan.num_chunks * (
                loop.segments * loop.pieces if loop.pieces > 1 else 1
            )
            replayed = (
                loop.capacity // loop.pieces if loop.pieces > 1 else loop.capacity * loop.segments
            )
            assert checkpoints + replayed <= 6 * math.sqrt(steps), (steps, every)


@pytest.mark.parametrize("chains", [1, 15, 17, 1009, 100_003])
def test_layouts_hold_every_chain_with_little_padding(chains):
    backend = XlaBackend(Platform("cpu", 16e9), "xla")
    for width in (1, 100, 10**6):
        for threads in (None, 1, 16):
            request = LayoutRequest(chains, threads=threads)
            layout = backend.plan_layout(request, GradientCost(width, 50 * width), 4)
            assert chains <= layout.capacity <= 2 * chains
            request = request._replace(block_size=7)
            assert backend.plan_layout(request, GradientCost(width, width), 4).block_size <= 7
