"""One chain's functions, batched over a block."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax

from langevin_jax.core.fusion import tune_for_device
from langevin_jax.core.noise import Streams
from langevin_jax.core.pooling import ChainBatch, pool
from langevin_jax.core.pytree import PyTree
from langevin_jax.engine.backends.xla.vmap_last_axis import vmap_last_axis
from langevin_jax.engine.step import ChainProgram, ChainState


def generate_noise(program: ChainProgram, streams: Streams, step: Array, ids: Array) -> PyTree:
    """`streams.generate` for the chains `ids`, in the program's layout."""
    with tune_for_device(program.plan.backend.platform.is_cpu):
        return streams.generate(step, ids, program.plan.layout.axis)


def draw_block_noise(program: ChainProgram, streams: Streams, step: Array, ids: Array) -> PyTree:
    return streams.select(generate_noise(program, streams, step, ids), step)


def map_chains(
    program: ChainProgram,
    method: Callable[..., Any],
    block: ChainState,
    step: Array,
    *noises: tuple[Streams, PyTree],
) -> Any:
    """`method(chain_state, step, *noise)` for each chain, given each noise with its streams."""
    axis = program.plan.layout.axis
    in_axes = (axis, None, *(streams.axes(axis) for streams, _ in noises))
    with tune_for_device(program.plan.backend.platform.is_cpu):
        batched = (jax.vmap if axis == 0 else vmap_last_axis)(method, in_axes)
        return batched(block, step, *(noise for _, noise in noises))


def map_blocks(function: Callable[[ChainState], ChainState], stack: ChainState) -> ChainState:
    if len(stack.id) > 1:
        return lax.map(function, stack)
    block = function(jax.tree.map(lambda x: lax.squeeze(x, (0,)), stack))
    return jax.tree.map(lambda x: lax.expand_dims(x, (0,)), block)


def pool_block(program: ChainProgram, block: ChainState, reductions: PyTree) -> PyTree:
    return pool(reductions, ChainBatch(block.id, block.is_active, program.plan.layout.axis))


def step_block(program: ChainProgram, block: ChainState, step: Array, noise: PyTree) -> PyTree:
    """The block after one step, and the pooled reductions of the block before it."""
    block, reductions = map_chains(
        program, program.step, block, step, (program.plan.streams, noise)
    )
    return block, pool_block(program, block, reductions)


def reduce_block(program: ChainProgram, block: ChainState, step: Array) -> PyTree:
    """`program.observe` for each chain."""
    streams = program.plan.streams
    noise = draw_block_noise(program, streams, step, block.id)
    return map_chains(program, program.observe, block, step, (streams, noise))


def observe_block(
    program: ChainProgram, block: ChainState, step: Array
) -> tuple[Array, PyTree, PyTree]:
    """Which chains have failed, the pooled reductions, and the per-chain records."""
    is_healthy, reductions, per_chain = reduce_block(program, block, step)
    return ~is_healthy, pool_block(program, block, reductions), per_chain
