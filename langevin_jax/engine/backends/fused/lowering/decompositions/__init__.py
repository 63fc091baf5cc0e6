"""Primitives that are lowered by way of a JAX function of simpler primitives."""

from langevin_jax.engine.backends.fused.lowering.decompositions import (  # noqa: F401
    cumulative,
    linear_algebra,
    sorting,
)
