"""Many trajectories and draws in one launch of the fused back end."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from langevin_jax.core.pytree import PyTree, pytree_dataclass
from langevin_jax.core.target import Target
from langevin_jax.core.tracker import ChainContext, Tracker
from langevin_jax.engine.planning.step_plan import Loop, Segment
from langevin_jax.engine.step import ChainProgram, ChainState
from langevin_jax.inference.sampling.ensemble import Ensemble
from langevin_jax.inference.sampling.transition_counts import TransitionCounts


@pytree_dataclass
class DrawBatch:
    """The output of `run_draws`.

    Attributes:
        states: Each chain's state at each draw, (draw, chain, ...).
        divergence_counts: Cumulative from the start of the batch, (draw, chain).
        transition_counts: Of the whole batch, (chain,).
        gradient_count: Of the whole batch, per chain.
    """

    states: PyTree
    divergence_counts: Array
    transition_counts: TransitionCounts
    gradient_count: Array


@pytree_dataclass
class _DrawTracker(Tracker):
    """Its state is the transition counts and the gradient count."""

    def update(self, memory: PyTree, chain: ChainContext, info: PyTree) -> PyTree:
        return memory[0].add_transition(info, True), memory[1] + info.gradient_count

    def keep(self, memory: PyTree, chain: ChainContext) -> PyTree:
        return chain.state, memory[0].divergent


def prepare_draws(ensemble: Ensemble, target: Target) -> tuple[ChainProgram, ChainState]:
    """The ensemble's program and stack, with a tracker that counts from zero and keeps draws."""
    program, stack = ensemble.get_program(target), ensemble.stack
    streams = program.plan.streams
    specs = streams.treedef.unflatten(streams.specs)
    specs["trackers"]["draws"] = None
    streams = dataclasses.replace(streams, treedef=jax.tree.structure(specs))
    zeros = jnp.zeros_like(stack.failed_at)
    states = stack.tracker_states | {"draws": (TransitionCounts.create(zeros), zeros)}
    program = program.replace(
        trackers=program.trackers | {"draws": _DrawTracker()},
        plan=dataclasses.replace(program.plan, streams=streams, first_step=ensemble.step),
    )
    return program, stack.replace(tracker_states=states)


def run_draws(
    ensemble: Ensemble, target: Target, lengths: Array, is_draw: Array
) -> tuple[Ensemble, DrawBatch]:
    """Run `lengths[i]` trajectories for each i in turn, and keep a draw where `is_draw[i]`."""
    program, stack = prepare_draws(ensemble, target)
    ends = jnp.cumsum(lengths, dtype=np.int32)
    segments = Segment(ends - lengths, lengths, jnp.zeros_like(lengths), is_draw)
    (stack, kept), _ = ensemble.devices.map_shards(_run_shard, stack, program, segments)
    states, divergence_counts = jax.vmap(ensemble.join_blocks, 1)(kept)
    tracker_states = dict(stack.tracker_states)
    transition_counts, gradient_counts = ensemble.join_blocks(tracker_states.pop("draws"))
    # Warm-up detects a runaway itself, and `failed_at` refers only to the start.
    stack = stack.replace(tracker_states=tracker_states, failed_at=ensemble.stack.failed_at)
    batch = DrawBatch(states, divergence_counts, transition_counts, gradient_counts[0])
    return ensemble.replace(stack=stack, step=ensemble.step + ends[-1]), batch


def _run_shard(stack: ChainState, program: ChainProgram, segments: Segment) -> PyTree:
    block, loop = jax.tree.map(lambda x: x[0], stack), Loop(len(segments.start), 0, is_dynamic=True)
    block, output = program.plan.backend.run_segments(program, block, segments, loop)
    return jax.tree.map(lambda x: x[None], (block, output.per_chain["draws"])), None
