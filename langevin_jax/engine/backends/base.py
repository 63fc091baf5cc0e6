"""The interface between the engine and the code that executes steps."""

import dataclasses
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from langevin_jax.core.errors import is_concrete
from langevin_jax.core.pytree import PyTree, pytree_dataclass, static
from langevin_jax.engine.planning.cost_model import GradientCost
from langevin_jax.engine.planning.layout import Layout, LayoutRequest
from langevin_jax.engine.planning.platform import Platform
from langevin_jax.engine.planning.step_plan import Loop, Segment

if TYPE_CHECKING:
    from langevin_jax.engine.step import ChainProgram, ChainState


@pytree_dataclass
class SegmentOutput:
    """The trackers' outputs for one block, with a leading segment axis.

    The entries of steps and segments that were not taken or not checked are arbitrary.

    Attributes:
        at_steps: The pooled reductions of each step, (segment, step, ...).
        at_records: The pooled reductions at the end of each segment.
        per_chain: What the trackers keep of each chain at the end of each segment.
    """

    at_steps: PyTree
    at_records: PyTree
    per_chain: PyTree


@dataclasses.dataclass(frozen=True)
class Backend:
    """Plans the layout of a run's chains, and runs their steps. It is a static argument.

    Attributes:
        platform: The kind of the run's devices.
        description: The back end's name and the reason for it, as `run.backend` shows them.
    """

    platform: Platform
    description: str

    @property
    def is_fused(self) -> bool:
        """Whether a run-time number of steps costs one kernel launch."""
        return False

    @property
    def is_vectorized_cpu(self) -> bool:
        """Whether chains run in a CPU's vector lanes, where only arithmetic costs time."""
        return self.platform.is_cpu and not self.is_fused

    def detect_fallback(self) -> Array:
        """Whether the enclosing `jit` runs on a platform where XLA replaces this back end."""
        return jnp.zeros((), bool)

    def plan_layout(self, request: LayoutRequest, cost: GradientCost, itemsize: int) -> Layout:
        raise NotImplementedError

    def run_segments(
        self, program: "ChainProgram", block: "ChainState", segments: Segment, loop: Loop
    ) -> tuple["ChainState", SegmentOutput]:
        """Advance one block through consecutive segments, and observe it at their ends."""
        raise NotImplementedError


@pytree_dataclass
class BackendReport:
    """Which back end produced a result.

    Attributes:
        is_fallback: Under a trace, whether XLA replaced the fused kernel after it was chosen.
    """

    description: str = static(default="xla")
    is_fallback: Array | None = None

    def __str__(self) -> str:
        flag: Any = self.is_fallback
        has_value = not isinstance(flag, jax.ShapeDtypeStruct) and is_concrete(flag)
        if has_value and np.any(flag):
            return "xla: the enclosing jit was differentiated, or ran on another platform"
        return self.description
