"""A round of `sample` on the fused back end: a launch per warm-up step, then a few for draws."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from langevin_jax.core.errors import Status
from langevin_jax.core.target import Target
from langevin_jax.engine.planning.step_plan import CHUNK_WORK, MAX_CHUNK_SEGMENTS
from langevin_jax.inference.sampling.budget import freeze_kernel_if_done
from langevin_jax.inference.sampling.draw_batches import run_draws
from langevin_jax.inference.sampling.draw_buffer import DrawBuffer
from langevin_jax.inference.sampling.rounds import RoundState

BATCH_WORK = CHUNK_WORK / 4
"""The estimated work in one launch. A round can pause only between launches."""


def advance_fused_round(
    target: Target,
    round_state: RoundState,
    draw_buffer: DrawBuffer,
    max_steps: Array,
    gradient_limit: Array | None = None,
) -> tuple[RoundState, DrawBuffer]:
    """Like `advance_round`, with the same trajectories. Both loops launch the same kernel."""
    num_draws = len(draw_buffer)

    def is_below_limit(state: RoundState) -> Any:
        return True if gradient_limit is None else state.sampler.gradient_count < gradient_limit

    def run_warmup_iteration(state: RoundState) -> RoundState:
        sampler = state.sampler.adapt_kernel()
        sampler = freeze_kernel_if_done(sampler, state.warmup_gradient_limit, max_steps, num_draws)
        length = sampler.adaptation.is_running.astype(np.int32)
        ensemble, batch = run_draws(sampler.ensemble, target, length[None], jnp.zeros(1, bool))
        gradient_count = sampler.gradient_count + batch.gradient_count
        sampler = sampler.replace(ensemble=ensemble, gradient_count=gradient_count)
        return dataclasses.replace(state, sampler=sampler)

    def should_draw(carry: tuple[RoundState, DrawBuffer]) -> Array:
        state = carry[0]
        return (
            ~state.sampler.adaptation.is_running
            & (state.draw_count < num_draws)
            & is_below_limit(state)
        )

    with jax.default_matmul_precision("highest"):
        round_state = lax.while_loop(
            lambda state: state.sampler.adaptation.is_running & is_below_limit(state),
            run_warmup_iteration,
            round_state,
        )
        return lax.while_loop(
            should_draw, lambda carry: _collect_batch(target, *carry), (round_state, draw_buffer)
        )


def _collect_batch(
    target: Target, state: RoundState, draw_buffer: DrawBuffer
) -> tuple[RoundState, DrawBuffer]:
    sampler, kernel = state.sampler, state.sampler.ensemble.kernel
    leapfrog_count = jnp.fmax(kernel.duration / kernel.step_size, 1) * sampler.thinning
    affordable = BATCH_WORK / sampler.ensemble.plan.layout.work / leapfrog_count
    count = jnp.clip(affordable, 1, len(draw_buffer) - state.draw_count).astype(np.int32)
    indices = jnp.arange(min(len(draw_buffer), MAX_CHUNK_SEGMENTS), dtype=np.int32)
    is_draw = indices < count
    lengths = sampler.thinning - (indices == 0) * state.trajectories_since_draw
    # After a failure the buffer fills without further trajectories.
    lengths = lengths * (is_draw & (sampler.adaptation.status == Status.OK))
    ensemble, batch = run_draws(sampler.ensemble, target, lengths, is_draw)
    divergence_counts = state.transition_counts.divergent + batch.divergence_counts
    draw_buffer = draw_buffer.write_draws(
        batch.states, divergence_counts, state.draw_count, is_draw
    )
    return dataclasses.replace(
        state,
        sampler=sampler.replace(
            ensemble=ensemble, gradient_count=sampler.gradient_count + batch.gradient_count
        ),
        transition_counts=jax.tree.map(jnp.add, state.transition_counts, batch.transition_counts),
        draw_count=state.draw_count + is_draw.sum(dtype=np.int32),
        trajectories_since_draw=jnp.zeros_like(state.trajectories_since_draw),
        trajectory_count=state.trajectory_count + lengths.sum(dtype=np.int32),
        gradient_count=state.gradient_count + batch.gradient_count,
    ), draw_buffer
