"""What to sample: wrappers for users' functions and for other targets, and constraints."""

from langevin_jax.targets.functions import Drift, LogDensity, Potential
from langevin_jax.targets.minibatch import Minibatch
from langevin_jax.targets.wrappers import annealed, clipped, moreau_yosida

__all__ = [
    "Drift",
    "LogDensity",
    "Minibatch",
    "Potential",
    "annealed",
    "clipped",
    "moreau_yosida",
]
