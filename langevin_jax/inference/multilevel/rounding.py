"""Refusing chains that their float type cannot resolve."""

import math

import numpy as np

from langevin_jax.core.integrator import Integrator
from langevin_jax.core.rounding import is_unresolved, make_precision_error
from langevin_jax.engine.run import Run
from langevin_jax.engine.sharding import to_host

MOST_ROUNDING = 0.01
"""The share of a coordinate's variance that rounding may add over the steps that it remembers."""


def require_resolved(run: Run, scheme: Integrator, num_steps: int) -> None:
    """Rounding acts as noise that grows as the step shrinks, so it would pass for a bias."""
    vectors = to_host(run.state.chains.position)
    centres = vectors.mean(0, np.float64).astype(vectors.dtype)
    # Each step's rounding is uniform over one spacing.
    spacings = math.sqrt(num_steps / 12 / MOST_ROUNDING)
    if (
        scheme.temperature > 0
        and is_unresolved(vectors.std(0, np.float64), centres, spacings).any()
    ):
        raise make_precision_error("the steps")
