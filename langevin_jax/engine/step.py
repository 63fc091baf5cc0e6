"""One chain's step and observation, with its trackers and failure flags."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from langevin_jax.core.errors import mask_with_nan
from langevin_jax.core.integrator import Integrator, State
from langevin_jax.core.noise import Streams
from langevin_jax.core.pytree import PyTree, pytree_dataclass, static
from langevin_jax.core.structure import Structure
from langevin_jax.core.target import Target
from langevin_jax.core.tracker import ChainContext, RunContext, Tracker
from langevin_jax.engine.backends.base import Backend
from langevin_jax.engine.chain_kernel import ChainKernel, is_in_support
from langevin_jax.engine.io.schema import register_fields
from langevin_jax.engine.planning.layout import Layout
from langevin_jax.engine.planning.step_plan import StepPlan

NO_FAILURE_STEP = np.int32(np.iinfo(np.int32).max)
"""`failed_at` of a chain that has not failed."""
DEFAULT_GRADIENTS_PER_STEP = 16
"""The assumed cost of a step of an integrator whose cost varies."""
SCHEDULE_SAMPLE_COUNT = 33
"""Checkpoints store this many values of each schedule."""


@pytree_dataclass
class ChainState:
    """All that the engine holds for one chain or, with batch axes, for a block or a stack.

    Attributes:
        id: The chain's index in the run, which selects its noise.
        is_active: False for padding.
        data: The chain's entry of `chain_data`.
        failed_at: The step at which its failure was detected, or `NO_FAILURE_STEP`.
        has_precision_loss: Whether rounding error invalidated its latest accept step.
    """

    id: Array
    is_active: Array
    data: PyTree
    state: State
    tracker_states: dict[str, PyTree]
    failed_at: Array
    invalid_proposals: Array
    has_precision_loss: Array

    def replace(self, **changes: Any) -> "ChainState":
        return dataclasses.replace(self, **changes)

    def record_failure(self, has_failed: Array, step: Array) -> "ChainState":
        """An earlier failure is kept."""
        failed_at = jnp.where(has_failed, step, NO_FAILURE_STEP)
        return self.replace(failed_at=jnp.minimum(self.failed_at, failed_at))


register_fields(
    ChainState,
    id="index",
    is_active="is_active",
    data="data",
    state="integrator",
    tracker_states="tracker_states",
    failed_at="failure_step",
    invalid_proposals="invalid_proposals",
    has_precision_loss="has_precision_loss",
)


@pytree_dataclass
class ExecutionPlan:
    """What the engine computes once for a run."""

    key: Array
    first_step: Array
    streams: Streams
    structure: Structure = static()
    free_structure: Structure = static()
    layout: Layout = static()
    backend: Backend = static()
    precision: str = static()
    streamed: tuple[str, ...] = static(default=())
    """Trackers whose per-chain records go to a Zarr store, and not to the record buffers."""
    streamed_draw: Any = static(default=None)
    """The `Structure` of their values for one chain at one record."""
    step_bytes: int = static(default=0)
    record_bytes: int = static(default=0)
    starts_at_zero: bool = static(default=False)
    """Set only without cheap branches, since a resumed run then needs a program of its own."""


@pytree_dataclass
class ChainProgram:
    target: Target
    integrator: Integrator
    trackers: dict[str, Tracker]
    plan: ExecutionPlan

    def replace(self, **changes: Any) -> "ChainProgram":
        return dataclasses.replace(self, **changes)

    @property
    def kernel(self) -> ChainKernel:
        plan = self.plan
        return ChainKernel(
            self.target,
            self.integrator,
            plan.structure,
            plan.free_structure,
            plan.precision,
            plan.layout.num_chains,
        )

    @property
    def step_work(self) -> int:
        """The estimated cost of one step of one stack."""
        gradient_count = self.integrator.gradients_per_step or DEFAULT_GRADIENTS_PER_STEP
        return self.plan.layout.work * gradient_count

    def plan_steps(
        self, num_steps: int, record_every: int, is_differentiable: bool = False
    ) -> StepPlan:
        plan = self.plan
        layout = (
            None if is_differentiable else dataclasses.replace(plan.layout, work=self.step_work)
        )
        return StepPlan.plan(num_steps, record_every, plan.step_bytes, plan.record_bytes, layout)

    def get_run_context(self, step: Array) -> RunContext:
        return self.kernel.get_run_context(step)

    def get_chain_context(
        self, chain_state: ChainState, step: Array, noise: PyTree
    ) -> ChainContext:
        return self.kernel.get_chain_context(chain_state.state, step, noise, chain_state.data)

    def sample_schedules(self, stop_step: Array) -> Integrator:
        """The integrator at evenly spaced steps of the call, along a leading axis."""
        first_step = self.plan.first_step
        last_step = jnp.maximum(stop_step - 1, first_step)
        steps = jnp.linspace(first_step, last_step, SCHEDULE_SAMPLE_COUNT).astype(np.int32)
        return jax.vmap(lambda step: self.get_run_context(step).integrator)(steps)

    def drop_streamed(self, records: dict[str, PyTree]) -> dict[str, PyTree]:
        return {name: part for name, part in records.items() if name not in self.plan.streamed}

    def step(
        self, chain_state: ChainState, step: Array, noise: PyTree
    ) -> tuple[ChainState, PyTree]:
        """Take one step, and return the trackers' reductions of the chain before it."""
        before, after, info = self.kernel.step_chain(
            chain_state.state, step, noise, chain_state.data
        )
        reductions, tracker_states = {}, {}
        for name, tracker in self.trackers.items():
            tracker_noise = noise["trackers"][name]
            reductions[name] = tracker.observe_step(
                dataclasses.replace(before, noise=tracker_noise)
            )
            tracker_states[name] = tracker.update(
                chain_state.tracker_states[name],
                dataclasses.replace(after, noise=tracker_noise),
                info,
            )
        chain_state = chain_state.replace(state=after.state, tracker_states=tracker_states)
        if info is not None:
            chain_state = chain_state.replace(
                invalid_proposals=chain_state.invalid_proposals + info.invalid,
                has_precision_loss=info.leaves_unresolved(chain_state.has_precision_loss),
            )
        return chain_state, reductions

    def observe(
        self, chain_state: ChainState, step: Array, noise: PyTree
    ) -> tuple[Array, PyTree, PyTree]:
        """Whether the chain is healthy, the trackers' reductions, and their per-chain records."""
        chain = self.kernel.refresh_chain(self.get_chain_context(chain_state, step, noise))
        is_healthy = is_in_support(chain) & (chain_state.failed_at == NO_FAILURE_STEP)
        reductions, records = {}, {}
        for name, tracker in self.trackers.items():
            context = dataclasses.replace(chain, noise=noise["trackers"][name])
            tracker_state = chain_state.tracker_states[name]
            reductions[name] = tracker.observe(tracker_state, context)
            records[name] = mask_with_nan(is_healthy, tracker.keep(tracker_state, context))
        return is_healthy, reductions, records
