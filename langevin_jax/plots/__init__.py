"""Pictures of draws, runs, errors and densities. They need the `plots` extra.

Each function draws on the `axes` that it is given, or on a new figure, and returns them.
"""

from langevin_jax.plots.draws import marginals, pairs, traces
from langevin_jax.plots.errors import certificate, error_against_step
from langevin_jax.plots.evolution import density, tracked

__all__ = [
    "certificate",
    "density",
    "error_against_step",
    "marginals",
    "pairs",
    "traces",
    "tracked",
]
