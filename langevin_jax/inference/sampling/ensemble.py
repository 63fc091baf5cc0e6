"""The chains of `sample`, held as one stack of the engine."""

import dataclasses
import math
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from langevin_jax.core.integrator import Info
from langevin_jax.core.noise import Normal, Streams, derive_key_words
from langevin_jax.core.pytree import PyTree, pytree_dataclass
from langevin_jax.core.target import FlatTarget, Target, flatten
from langevin_jax.core.tracker import ChainContext, Tracker
from langevin_jax.engine.backends.xla.batching import draw_block_noise, map_blocks, step_block
from langevin_jax.engine.sharding import Devices
from langevin_jax.engine.start import Chains, RunOptions, RunState, initialize_run
from langevin_jax.engine.step import NO_FAILURE_STEP, ChainProgram, ChainState, ExecutionPlan
from langevin_jax.inference.sampling.adaptation.kernel import ScaledState, TunableKernel
from langevin_jax.inference.sampling.adaptation.preconditioner import (
    FittedMetric,
    create_identity_metric,
)
from langevin_jax.integrators.trajectories import TrajectoryInfo

JITTER_SCALES = np.array([1, 0.3, 0.1, 1e-2, 1e-3, 1e-4, 1e-6, 0])
"""Scales of a chain's offset from a single start, tried until potential and gradient are finite."""
RELATIVE_JITTER = 1e-3
"""The offsets grow to this fraction of a large start, so that rounding does not remove them."""


@pytree_dataclass
class _LastInfo(Tracker):
    """Stores the `TrajectoryInfo` of each chain's last trajectory."""

    def init(self, chain: ChainContext) -> TrajectoryInfo:
        false, zero = jnp.zeros((), bool), jnp.zeros((), chain.state.position.dtype)
        return TrajectoryInfo(
            false, zero, false, false, false, false, false, jnp.zeros((), np.int32)
        )

    def update(self, memory: PyTree, chain: ChainContext, info: Info | None) -> PyTree:
        return info


_TRACKERS: dict[str, Tracker] = {"info": _LastInfo()}


@pytree_dataclass
class Ensemble:
    """The chains and the kernel that they share.

    Attributes:
        plan: The engine's layout and noise streams.
        stack: The chains' states, in the blocks of that layout.
        kernel: The current kernel.
        step: Completed trajectories, which index the noise streams.
    """

    plan: ExecutionPlan
    stack: ChainState
    kernel: TunableKernel
    step: Array

    @classmethod
    def create(cls, key: Array, target: Target, start: Any, options: RunOptions) -> "Ensemble":
        """Initialise the chains. `stack.failed_at` marks those that have no finite start."""
        is_single_start = not isinstance(start, Chains | RunState)
        if isinstance(start, RunState):
            start = Chains(start.position)
        position = start if is_single_start else jax.tree.map(lambda x: x[0], start.positions)
        flat_target, centre = flatten(target, position, options.precision)
        one, chain_count = jnp.ones((), centre.dtype), options.num_chains
        metric = create_identity_metric(
            centre.size, chain_count, centre.dtype, options.backend.is_vectorized_cpu
        )
        kernel = TunableKernel(one, one, metric, 0 * one, one, jnp.ones((), bool))

        @jax.jit  # One trace serves both `eval_shape` and the loop.
        def initialize_chains(chains: Chains) -> Ensemble:
            plan, (stack,), _ = initialize_run(
                key, target, kernel, _TRACKERS, chains, None, options
            )
            return cls(plan, stack, kernel, plan.first_step)

        if not is_single_start:
            return initialize_chains(start)
        # The key "spread" is hashed into the noise stream, so renaming it changes every draw.
        streams = Streams.of(derive_key_words(key), {"spread": Normal(centre.shape)}, centre.dtype)
        noise = streams.draw(jnp.zeros((), np.int32), jnp.arange(chain_count, dtype=np.uint32), 0)
        offsets = noise["spread"] * jnp.maximum(1, RELATIVE_JITTER * jnp.abs(centre))

        def jitter_start(scale_indices: Array) -> Chains:
            scales = jnp.asarray(JITTER_SCALES, centre.dtype)[scale_indices, None]
            return Chains(jax.vmap(flat_target.position)(centre + scales * offsets))

        def has_failed(ensemble: Ensemble) -> Array:
            return ensemble.join_blocks(ensemble.stack.failed_at) != NO_FAILURE_STEP

        def retry_failed_chains(carry: tuple[Array, Ensemble]) -> tuple[Array, Ensemble]:
            scale_indices = carry[0] + has_failed(carry[1])
            return scale_indices, initialize_chains(jitter_start(scale_indices))

        def should_retry(carry: tuple[Array, Ensemble]) -> Array:
            return jnp.any(has_failed(carry[1]) & (carry[0] < len(JITTER_SCALES) - 1))

        # In the placeholder every chain has failed at step 0, so the loop tries index 0 first.
        scale_indices = jnp.full(chain_count, -1, np.int32)
        shapes = jax.eval_shape(initialize_chains, jitter_start(scale_indices))
        placeholder = jax.tree.map(jnp.zeros_like, shapes)
        return lax.while_loop(should_retry, retry_failed_chains, (scale_indices, placeholder))[1]

    def replace(self, **changes: Any) -> "Ensemble":
        return dataclasses.replace(self, **changes)

    def replace_chains(self, chains: ScaledState) -> "Ensemble":
        """Return the ensemble with the states `chains`, whose leaves are (chain, ...)."""
        return self.replace(stack=self.stack.replace(state=self.plan.layout.split(chains)[0]))

    def get_program(self, target: Target) -> ChainProgram:
        return ChainProgram(target, self.kernel, _TRACKERS, self.plan)

    def get_flat_target(self, target: Target) -> FlatTarget:
        return self.get_program(target).get_run_context(self.step).target

    def advance(self, target: Target) -> "Ensemble":
        """Run one trajectory of every chain."""
        stack, _ = self.devices.map_shards(
            _step_stack, self.stack, self.get_program(target), self.step
        )
        return self.replace(stack=stack, step=self.step + 1)

    def join_blocks(self, blocks: PyTree) -> PyTree:
        """Convert a subtree of `stack` to leaves of shape (chain, ...)."""
        return self.plan.layout.join((blocks,))

    @property
    def devices(self) -> Devices:
        return self.plan.layout.devices

    @property
    def metric(self) -> FittedMetric:
        return cast(FittedMetric, self.kernel.metric)

    @property
    def last_gradient_count(self) -> Array:
        """Gradient evaluations in the last trajectory, which are equal for all chains."""
        return self.stack.tracker_states["info"].gradient_count.max()

    @property
    def gradient_cost(self) -> float:
        """Elementwise operations per coordinate in one gradient.

        It is infinite on an accelerator, where kernel launches dominate the cost of any gradient.
        """
        layout = self.plan.layout
        element_count = layout.blocks * layout.block_size * self.plan.free_structure.size
        return layout.work / element_count if self.plan.backend.is_vectorized_cpu else math.inf

    @property
    def info(self) -> TrajectoryInfo:
        """The outcome of each chain's last trajectory."""
        return self.join_blocks(self.stack.tracker_states["info"])

    @property
    def chains(self) -> ScaledState:
        """The chains' states, with leaves (chain, ...)."""
        return self.join_blocks(self.stack.state)


def _step_stack(stack: ChainState, program: ChainProgram, step: Array) -> tuple[ChainState, None]:
    def advance_block(block: ChainState) -> ChainState:
        noise = draw_block_noise(program, program.plan.streams, step, block.id)
        return step_block(program, block, step, noise)[0]

    return map_blocks(advance_block, stack), None
