"""The state and the `advance` function that an eager `simulate` gives to the host loop."""

import functools
import threading
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from langevin_jax.engine.backends.xla.threads import Parallel
from langevin_jax.engine.chunks import (
    ChunkOutput,
    RecordBuffers,
    advance_stack,
    fold_chunk,
)
from langevin_jax.engine.host_loop import HostState
from langevin_jax.engine.io.progress import choose_first_slice_steps
from langevin_jax.engine.planning.execution_plan import RunOptions
from langevin_jax.engine.planning.layout import Layout
from langevin_jax.engine.planning.memory import count_bytes
from langevin_jax.engine.planning.step_plan import StepPlan
from langevin_jax.engine.run import Run, finalize_run
from langevin_jax.engine.start import SimulationInputs, initialize_run
from langevin_jax.engine.step import NO_FAILURE_STEP, ChainProgram, ChainState

DONATION_THRESHOLD_BYTES = 2**24
"""Larger states are overwritten in place, so no copy remains from which to replay a failure."""
DEFAULT_COST_SAFETY_FACTOR = 64
"""The factor by which `step_work` may be too low for an integrator whose cost varies."""

type Stacks = tuple[ChainState, ...]

_warning_filters_lock = threading.Lock()
"""Overlapping `catch_warnings` blocks in two threads restore each other's filters."""

_fold_chunk = jax.jit(fold_chunk, donate_argnames="buffers")
_join_stacks = jax.jit(Layout.join)
_finalize_in_place = jax.jit(finalize_run, static_argnames="num_records", donate_argnames="buffers")


class EagerSimulation(HostState):
    """A call of `simulate`. `step` counts the steps of this call.

    Attributes:
        stacks: The chains, in one stack for each worker thread.
        latest_slice: The outputs, step plan and chunk index of the latest slice, if it is streamed.
    """

    def __init__(
        self, inputs: SimulationInputs, options: RunOptions, num_steps: int, record_every: int
    ) -> None:
        plan, self.stacks, self.buffers, failed_at = _initialize_run(inputs, options)
        self.inputs, self.options, self.program = inputs, options, inputs.create_program(plan)
        self.step_plan = self.program.plan_steps(num_steps, record_every)
        has_fixed_cost = self.program.integrator.gradients_per_step
        self.first_slice_steps = choose_first_slice_steps(
            self.program.step_work, 1 if has_fixed_cost else DEFAULT_COST_SAFETY_FACTOR
        )
        self.total_steps: int = num_steps
        self.has_failed = int(failed_at) != NO_FAILURE_STEP
        self.latest_slice: tuple[tuple[ChunkOutput, ...], StepPlan, Any] | None = None
        self._is_donated = count_bytes(self.stacks) > DONATION_THRESHOLD_BYTES
        self._advance_stacks = Parallel(
            advance_stack, options.backend.platform, (1,) if self._is_donated else ()
        )
        self._replay_start: tuple[Stacks, int] | None = None

    def advance(self, stop_step: int) -> None:
        """Run to the end of the current chunk, or to `stop_step` if the loop can pause there."""
        step_plan, chunk = self.step_plan, self.step_plan.chunk_of(self.step)
        if self.is_resumable and not self._is_donated:
            self._replay_start = self.stacks, self.step
        end_step = chunk_end = step_plan.end_of(chunk)
        if step_plan.loop.is_dynamic:
            end_step = min(chunk_end, self.step + 1 if self.is_interrupted else stop_step)
        # An interrupted call returns its state, so its chains are checked before the chunk ends.
        window = step_plan.between(self.step, end_step, checks=self.is_interrupted)
        self.stacks, outputs, failed_at = self._run_window(self.stacks, window, chunk)
        if self.program.trackers:
            self.buffers = _fold_chunk(self.program, self.buffers, outputs, window, chunk)
        if self.options.streamed:
            self.latest_slice = outputs, window, chunk
        self.step, self.has_failed = end_step, failed_at != NO_FAILURE_STEP
        self.is_finished = self.has_failed or end_step == self.total_steps
        self.is_resumable = not self.has_failed and (self.is_interrupted or end_step == chunk_end)
        if self.has_failed and self._replay_start:
            self._bisect_failure_step(*self._replay_start, failed_at)

    def build_result(self) -> Run:
        """The run so far. A large state is consumed."""
        self._replay_start = None
        arguments = self.step_plan, self.options.num_records, np.int32(self.step)
        if not self._is_donated and count_bytes(self.buffers.kept) <= DONATION_THRESHOLD_BYTES:
            return _join_and_finalize(self.program, self.stacks, self.buffers, *arguments)
        chain_states = _join_stacks(self.program.plan.layout, self.stacks)
        jax.block_until_ready(chain_states.id)  # The stacks are freed before more is allocated.
        self.stacks = ()
        # A result need not have the shapes of its records.
        with _warning_filters_lock, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Some donated buffers")
            return _finalize_in_place(self.program, chain_states, self.buffers, *arguments)

    def _run_window(
        self, stacks: Stacks, window: StepPlan, chunk: Any
    ) -> tuple[Stacks, tuple[ChunkOutput, ...], int]:
        """The new stacks, their outputs, and the earliest step at which a failure was detected."""
        results = self._advance_stacks([(self.program, stack, window, chunk) for stack in stacks])
        stacks, outputs = zip(*results, strict=True)
        return stacks, outputs, min(int(output.failed_at) for output in outputs)

    def _bisect_failure_step(self, stacks: Stacks, start_step: int, detected_at: int) -> None:
        """Replay the chunk from `stacks` to find the first failure, at no cost to healthy runs."""
        offset, chunk = int(self.program.plan.first_step), self.step_plan.chunk_of(start_step)
        healthy_step, failing_step = start_step, detected_at - offset
        while failing_step - healthy_step > 1:
            middle_step = (healthy_step + failing_step) // 2
            window = self.step_plan.between(start_step, middle_step, checks=True)
            replayed, _, failed_at = self._run_window(stacks, window, chunk)
            if failed_at == NO_FAILURE_STEP:
                healthy_step = middle_step
            else:
                failing_step = failed_at - offset
                self.stacks = tuple(map(_merge_failure_steps, self.stacks, replayed))


@functools.partial(jax.jit, static_argnames="options")
def _initialize_run(inputs: SimulationInputs, options: RunOptions) -> Any:
    plan, stacks, buffers = initialize_run(*inputs, options)
    return plan, stacks, buffers, jnp.stack([stack.failed_at.min() for stack in stacks]).min()


@functools.partial(jax.jit, static_argnames="num_records")
def _join_and_finalize(
    program: ChainProgram,
    stacks: Stacks,
    buffers: RecordBuffers,
    step_plan: StepPlan,
    num_records: int,
    completed_steps: Any,
) -> Run:
    chain_states = program.plan.layout.join(stacks)
    return finalize_run(program, chain_states, buffers, step_plan, num_records, completed_steps)


def _merge_failure_steps(stack: ChainState, replayed: ChainState) -> ChainState:
    return stack.replace(failed_at=jnp.minimum(stack.failed_at, replayed.failed_at))
