"""The three forms of a start, and initialising chains from them."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from langevin_jax.core.errors import validate_count
from langevin_jax.core.integrator import Integrator, State
from langevin_jax.core.noise import Streams, derive_key_words
from langevin_jax.core.pytree import PyTree, pytree_dataclass
from langevin_jax.core.structure import Structure, as_position, get_leading_size
from langevin_jax.core.target import Target
from langevin_jax.core.tracker import Tracker
from langevin_jax.engine.backends.xla.batching import draw_block_noise, map_blocks, map_chains
from langevin_jax.engine.chain_kernel import is_in_support
from langevin_jax.engine.chunks import RecordBuffers
from langevin_jax.engine.planning.execution_plan import RunOptions, plan_execution
from langevin_jax.engine.records import allocate_record_buffers
from langevin_jax.engine.sharding import Devices
from langevin_jax.engine.state import Resumable, RunState, resume_integrator_state, resume_trackers
from langevin_jax.engine.step import (
    NO_FAILURE_STEP,
    ChainProgram,
    ChainState,
    ExecutionPlan,
)


class SimulationInputs(NamedTuple):
    """The traced arguments of `initialize_run`."""

    key: Array | None
    target: Target
    integrator: Integrator
    trackers: dict[str, Tracker]
    start: Any
    chain_data: PyTree

    def create_program(self, plan: ExecutionPlan) -> ChainProgram:
        return ChainProgram(self.target, self.integrator, self.trackers, plan)


@pytree_dataclass
class Chains:
    """A start for each chain: every leaf of `positions` has a leading chain axis."""

    positions: PyTree


def parse_start(start: Any, num_chains: int | None) -> tuple[Any, int | None]:
    """The start with float arrays, and the number of chains if it is known."""
    if num_chains is not None:
        num_chains = validate_count("num_chains", num_chains)
    if isinstance(getattr(start, "state", None), RunState):
        raise TypeError("To resume from a result, pass its `.state` as the start.")
    if not isinstance(start, Chains | RunState):
        return as_position(start), num_chains
    if isinstance(start, Chains):
        start = Chains(as_position(start.positions, "Chains"))
    chain_count = get_leading_size(_get_batch_positions(start), "Chains")
    if num_chains not in (None, chain_count):
        raise ValueError(f"num_chains is {num_chains}, but the start holds {chain_count} chains.")
    return start, chain_count


def _get_batch_positions(start: Chains | RunState) -> PyTree:
    return start.positions if isinstance(start, Chains) else start.position


def get_devices(mesh: Any, start: Any) -> Devices:
    if isinstance(start, Resumable):
        return Devices.of(mesh, start.position, include_replicated=True)
    return Devices.of(mesh, start.positions if isinstance(start, Chains) else None)


def get_structure(start: Any) -> Structure:
    if isinstance(start, Chains | RunState):
        return Structure.of(_get_batch_positions(start), batch_axes=1)
    return Structure.of(start)


def get_positions(start: Any, num_chains: int) -> PyTree:
    """A position for each chain."""
    if isinstance(start, Chains | RunState):
        return _get_batch_positions(start)
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (num_chains, *x.shape)), start)


def move_into_support(target: Target, positions: PyTree) -> PyTree:
    """The batch `positions`, changed where they violate the target's constraints."""

    def move_position(position: PyTree) -> PyTree:
        free = jax.tree.map(
            lambda x: jnp.where(jnp.isfinite(x), x, 0), target.unconstrain(position)
        )
        return target.constrain(free)[0]

    return jax.vmap(move_position)(positions) if target.is_constrained else positions


def initialize_run(
    key: Array | None,
    target: Target,
    integrator: Integrator,
    trackers: dict[str, Tracker],
    start: Any,
    chain_data: PyTree,
    options: RunOptions,
) -> tuple[ExecutionPlan, tuple[ChainState, ...], RecordBuffers]:
    """Lay the chains out, initialise them, and check that they start inside the support."""
    previous = start if isinstance(start, RunState) else None
    chain_count = options.num_chains
    positions = get_positions(start, chain_count)
    position, data = jax.tree.map(lambda x: x[0], (positions, chain_data))
    key_words = start.key if key is None else derive_key_words(key)
    first_step = previous.step if previous else jnp.zeros((), np.int32)
    plan = plan_execution(
        key_words, first_step, target, integrator, trackers, position, data, options
    )
    starts_at_zero = previous is None and not plan.layout.has_cheap_branches
    plan = dataclasses.replace(plan, starts_at_zero=starts_at_zero)
    program = ChainProgram(target, integrator, trackers, plan)
    context, layout = program.get_run_context(first_step), plan.layout

    state, is_resumed = State(jax.vmap(context.target.vector)(positions)), False
    if previous:
        state, is_resumed = resume_integrator_state(previous, context, state)
    chain_states = ChainState(
        id=jnp.arange(chain_count, dtype=np.uint32),
        is_active=jnp.ones(chain_count, bool),
        data=chain_data,
        state=state,
        tracker_states={},
        failed_at=previous.failed_at if previous else jnp.full(chain_count, NO_FAILURE_STEP),
        invalid_proposals=jnp.zeros(chain_count, np.int32),
        has_precision_loss=jnp.zeros(chain_count, bool),
    )
    specs = {"initial": integrator.initial_noise(plan.free_structure.size)}
    initial_streams = Streams.of(key_words, specs, plan.free_structure.dtype)

    single_stack_layout = dataclasses.replace(
        layout, workers=1, blocks=layout.workers * layout.blocks
    )
    initialize_stack = functools.partial(_initialize_stack, is_resumed=is_resumed)
    stack, _ = layout.devices.map_shards(
        initialize_stack, single_stack_layout.split(chain_states)[0], program, initial_streams
    )
    carries = {name: tracker.start(context) for name, tracker in trackers.items()}
    tracker_states = stack.tracker_states
    if previous:
        tracker_states, carries = resume_trackers(
            previous, trackers, single_stack_layout, tracker_states, carries
        )
    stack = stack.replace(
        is_active=single_stack_layout.get_active_masks()[0], tracker_states=tracker_states
    )
    length = len(stack.id) // layout.workers
    stacks = tuple(
        jax.tree.map(lambda x, i=i: x[i : i + length], stack)
        for i in range(0, len(stack.id), length)
    )
    plan, buffers = allocate_record_buffers(program, stack, carries, options.num_records)
    return plan, stacks, buffers


def _initialize_stack(
    stack: ChainState, program: ChainProgram, initial_streams: Streams, is_resumed: bool
) -> PyTree:
    plan = program.plan

    def initialize_chain(
        chain_state: ChainState, step: Array, noise: PyTree, initial_noise: PyTree
    ) -> ChainState:
        chain = program.get_chain_context(chain_state, step, noise)
        if is_resumed:
            state = chain.integrator.refresh(chain.target, chain_state.state)
        else:
            state = chain.integrator.init(
                chain.target, chain_state.state.position, initial_noise["initial"]
            )
        chain = dataclasses.replace(chain, state=state)
        is_healthy = is_in_support(chain) & jnp.isfinite(lax.stop_gradient(chain.gradient)).all()
        tracker_states = {name: tracker.init(chain) for name, tracker in program.trackers.items()}
        chain_state = chain_state.replace(state=state, tracker_states=tracker_states)
        return chain_state.record_failure(~is_healthy, step)

    def initialize_block(block: ChainState) -> ChainState:
        noises = (
            (streams, draw_block_noise(program, streams, plan.first_step, block.id))
            for streams in (plan.streams, initial_streams)
        )
        return map_chains(program, initialize_chain, block, plan.first_step, *noises)

    return map_blocks(initialize_block, stack), None
