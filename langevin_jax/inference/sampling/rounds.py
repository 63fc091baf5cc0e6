"""A round of `sample`: any remaining warm-up, then a full buffer of draws from a fixed kernel."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from langevin_jax.core.branching import update_if
from langevin_jax.core.errors import Status
from langevin_jax.core.pytree import PyTree, pytree_dataclass
from langevin_jax.core.target import Target
from langevin_jax.inference.sampling.budget import freeze_kernel_if_done
from langevin_jax.inference.sampling.convergence.stationarity import (
    Stationarity,
    measure_stationarity,
)
from langevin_jax.inference.sampling.draw_buffer import DrawBuffer
from langevin_jax.inference.sampling.sampler import Sampler, SamplerState
from langevin_jax.inference.sampling.transition_counts import TransitionCounts

SCREENED_COORDINATE_COUNT = 4
"""The number of slowest coordinates that are diagnosed before all the others."""
MIN_SCREENING_DIMENSION = 32
"""Below this dimension, diagnosing those coordinates first would save little time."""


@pytree_dataclass
class RoundResult:
    """The draws of a round, and the statistics that the convergence checks need.

    Attributes:
        draws: In constrained space, with leaves (chain, draw, ...).
        potentials: Of the draws, (chain, draw).
        divergences: Divergent trajectories since the previous draw, (chain, draw).
        acceptance_rate: Of each chain, (chain,).
        transition_counts: The outcomes of the trajectories.
        stationarity: Test statistics for each unconstrained coordinate.
        slowest_coordinates: The draws of the unconstrained coordinates with the largest variance
            between chains, or None below `MIN_SCREENING_DIMENSION`.
        trajectory_count: Trajectories per chain, excluding warm-up.
        gradient_count: Gradient evaluations per chain, excluding warm-up.
    """

    draws: PyTree
    potentials: Array
    divergences: Array
    acceptance_rate: Array
    transition_counts: TransitionCounts
    stationarity: Stationarity
    slowest_coordinates: Array | None
    trajectory_count: Array
    gradient_count: Array


@pytree_dataclass
class RoundState:
    """A round in progress, which can pause after any trajectory.

    Attributes:
        sampler: The chains, the kernel and the adaptation state.
        transition_counts: The outcomes of the trajectories, excluding warm-up.
        warmup_gradient_limit: The `sampler.gradient_count` at which warm-up ends in any phase.
        draw_count: Draws in the buffer.
        trajectories_since_draw: It reaches `sampler.thinning` at the next draw.
        trajectory_count: Trajectories per chain, excluding warm-up.
        gradient_count: Gradient evaluations per chain, excluding warm-up.
    """

    sampler: Sampler
    transition_counts: TransitionCounts
    warmup_gradient_limit: Array
    draw_count: Array
    trajectories_since_draw: Array
    trajectory_count: Array
    gradient_count: Array

    @classmethod
    def create(cls, sampler: Sampler) -> "RoundState":
        """Return the `previous` argument of `start_round` for the first round."""
        ensemble, zero = sampler.ensemble, jnp.zeros((), np.int32)
        zeros = ensemble.devices.constrain_sharding(
            jnp.zeros(ensemble.plan.layout.num_chains, np.int32)
        )
        counts = TransitionCounts.create(zeros)
        return cls(sampler, counts, zero, zero, zero, zero, zero)


def start_round(
    previous: RoundState, draw_buffer: DrawBuffer, sampler: Sampler, max_steps: Array
) -> tuple[RoundState, DrawBuffer]:
    """Start a round with `sampler`. Warm-up may use half of the remaining gradient budget.

    If the kernel is not adapted again, the round extends the `previous` one: it keeps its draws,
    thinned to the new interval.
    """
    extends_previous = (previous.draw_count > 0) & ~sampler.adaptation.is_running
    draw_buffer, draw_count = draw_buffer.thin_draws(
        sampler.thinning // previous.sampler.thinning, extends_previous
    )
    transition_counts, trajectory_count, gradient_count = jax.tree.map(
        lambda count: count * extends_previous,
        (previous.transition_counts, previous.trajectory_count, previous.gradient_count),
    )
    warmup_limit = sampler.gradient_count + (max_steps - sampler.gradient_count) // 2
    state = RoundState(
        freeze_kernel_if_done(sampler, warmup_limit, max_steps, len(draw_buffer) - draw_count),
        transition_counts,
        warmup_limit,
        draw_count,
        jnp.zeros_like(draw_count),
        trajectory_count,
        gradient_count,
    )
    return state, draw_buffer


def advance_round(
    target: Target,
    round_state: RoundState,
    draw_buffer: DrawBuffer,
    max_steps: Array,
    gradient_limit: Array | None = None,
) -> tuple[RoundState, DrawBuffer]:
    """Run until the buffer is full, or until `sampler.gradient_count` reaches `gradient_limit`.

    One loop serves warm-up and draws, so that the target is compiled once.
    """
    num_draws, warmup_limit = len(draw_buffer), round_state.warmup_gradient_limit

    def adapt_kernel(sampler: Sampler) -> Sampler:
        return freeze_kernel_if_done(sampler.adapt_kernel(), warmup_limit, max_steps, num_draws)

    def run_trajectory(state: RoundState) -> RoundState:
        sampler = update_if(state.sampler.adaptation.is_running, adapt_kernel, state.sampler)
        is_sampling = ~sampler.adaptation.is_running
        sampler = sampler.advance(target)
        ensemble = sampler.ensemble
        return dataclasses.replace(
            state,
            sampler=sampler,
            transition_counts=state.transition_counts.add_transition(ensemble.info, is_sampling),
            trajectories_since_draw=state.trajectories_since_draw + is_sampling,
            trajectory_count=state.trajectory_count + is_sampling,
            gradient_count=state.gradient_count + is_sampling * ensemble.last_gradient_count,
        )

    def is_draw_ready(state: RoundState) -> Array:
        # After a failure the buffer fills without further trajectories.
        has_failed = state.sampler.adaptation.status != Status.OK
        return (state.trajectories_since_draw >= state.sampler.thinning) | has_failed

    def is_below_limit(state: RoundState) -> Any:
        return True if gradient_limit is None else state.sampler.gradient_count < gradient_limit

    def collect_draw(
        index: Array, carry: tuple[RoundState, DrawBuffer]
    ) -> tuple[RoundState, DrawBuffer]:
        state, draw_buffer = carry
        is_missing = index >= round_state.draw_count
        state = lax.while_loop(
            lambda state: is_missing & ~is_draw_ready(state) & is_below_limit(state),
            run_trajectory,
            state,
        )
        is_draw = is_missing & is_draw_ready(state)
        draw_buffer = draw_buffer.write_draw(
            state.sampler.ensemble.chains, state.transition_counts.divergent, index, is_draw
        )
        state = dataclasses.replace(
            state,
            draw_count=state.draw_count + is_draw,
            trajectories_since_draw=state.trajectories_since_draw * ~is_draw,
        )
        return state, draw_buffer

    with jax.default_matmul_precision("highest"):
        if gradient_limit is None:
            # Under `vmap`, a loop of run-time length would copy the buffer in every iteration.
            return lax.fori_loop(0, num_draws, collect_draw, (round_state, draw_buffer))
        return lax.while_loop(
            lambda carry: (carry[0].draw_count < num_draws) & is_below_limit(carry[0]),
            lambda carry: collect_draw(carry[0].draw_count, carry),
            (round_state, draw_buffer),
        )


def finalize_round(
    target: Target, round_state: RoundState, draw_buffer: DrawBuffer
) -> tuple[RoundResult, SamplerState, PyTree]:
    """Return the result, the state, and each chain's `(invalid_proposals, failed_at)`."""
    sampler, counts = round_state.sampler, round_state.transition_counts
    ensemble, records = sampler.ensemble, draw_buffer.records
    stationarity = measure_stationarity(
        records.positions, draw_buffer.gradient_sums, ensemble.plan.backend.platform.is_cpu
    )
    slowest_coordinates = None
    if stationarity.between_chain_variance.size >= MIN_SCREENING_DIMENSION:
        _, indices = lax.top_k(stationarity.between_chain_variance, SCREENED_COORDINATE_COUNT)
        slowest_coordinates = records.positions[..., indices].swapaxes(0, 1)
    trajectory_count = jnp.maximum(round_state.trajectory_count, 1).astype(records.positions.dtype)
    result = RoundResult(
        draws=jax.vmap(jax.vmap(ensemble.get_flat_target(target).position), 1)(records.positions),
        potentials=records.potentials.T,
        divergences=jnp.diff(records.divergence_counts, axis=0, prepend=0).T,
        acceptance_rate=counts.accepted / trajectory_count,
        transition_counts=counts,
        stationarity=stationarity,
        slowest_coordinates=slowest_coordinates,
        trajectory_count=round_state.trajectory_count,
        gradient_count=round_state.gradient_count,
    )
    failures = ensemble.join_blocks((ensemble.stack.invalid_proposals, ensemble.stack.failed_at))
    result, failures = ensemble.devices.constrain_sharding((result, failures), None)
    return result, sampler.get_state(target), failures
