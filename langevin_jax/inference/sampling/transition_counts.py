"""Counts of the outcomes of trajectories."""

import jax
from jax import Array
from jax.typing import ArrayLike

from langevin_jax.core.pytree import pytree_dataclass
from langevin_jax.integrators.trajectories import TrajectoryInfo


@pytree_dataclass
class TransitionCounts:
    """Per-chain counts of the `TrajectoryInfo` flags over a round, excluding warm-up."""

    accepted: Array
    divergent: Array
    left_support: Array
    nonfinite_gradient: Array
    precision_loss: Array

    @classmethod
    def create(cls, zeros: Array) -> "TransitionCounts":
        return cls(zeros, zeros, zeros, zeros, zeros)

    def add_transition(self, info: TrajectoryInfo, is_counted: ArrayLike) -> "TransitionCounts":
        flags = TransitionCounts(
            info.accepted,
            info.divergent,
            info.left_support,
            info.has_nonfinite_gradient,
            info.unresolved,
        )
        return jax.tree.map(lambda count, flag: count + (flag & is_counted), self, flags)
