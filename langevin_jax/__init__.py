"""Fast Langevin samplers for JAX that tell you their error."""

from langevin_jax import (
    diagnostics,
    flows,
    inference,
    integrators,
    interop,
    plots,
    schedules,
    targets,
    theory,
    trackers,
)
from langevin_jax.core.errors import (
    CheckpointError,
    ConvergenceWarning,
    DivergenceError,
    Interrupted,
    Status,
)
from langevin_jax.core.noise import draw_noise
from langevin_jax.core.target import flatten
from langevin_jax.engine import checkpoints
from langevin_jax.engine.io.checkpointer import Checkpoint
from langevin_jax.engine.run import Run
from langevin_jax.engine.simulate import simulate
from langevin_jax.engine.start import Chains
from langevin_jax.inference.certificates.certify import certify
from langevin_jax.inference.multilevel.bias import bias
from langevin_jax.inference.multilevel.estimate import estimate
from langevin_jax.inference.sampling.posterior import Posterior
from langevin_jax.inference.sampling.sample import sample
from langevin_jax.integrators.kinetic import baoab
from langevin_jax.integrators.overdamped import mala, ula
from langevin_jax.integrators.trajectories import malt
from langevin_jax.interop.numpyro_model import from_numpyro
from langevin_jax.targets import examples
from langevin_jax.targets.constraints import Bijection, interval, ordered, positive, simplex
from langevin_jax.targets.functions import Drift, LogDensity, Potential
from langevin_jax.targets.minibatch import Minibatch
from langevin_jax.trackers.acceptance import Acceptance
from langevin_jax.trackers.draws import Draws
from langevin_jax.trackers.fisher import FisherInformation
from langevin_jax.trackers.histogram import Histogram
from langevin_jax.trackers.moments import GradientMoments, Moments
from langevin_jax.trackers.time_average import TimeAverage

__all__ = [
    "Acceptance",
    "Bijection",
    "Chains",
    "Checkpoint",
    "CheckpointError",
    "ConvergenceWarning",
    "DivergenceError",
    "Draws",
    "Drift",
    "FisherInformation",
    "GradientMoments",
    "Histogram",
    "Interrupted",
    "LogDensity",
    "Minibatch",
    "Moments",
    "Posterior",
    "Potential",
    "Run",
    "Status",
    "TimeAverage",
    "baoab",
    "bias",
    "certify",
    "checkpoints",
    "diagnostics",
    "draw_noise",
    "estimate",
    "examples",
    "flatten",
    "flows",
    "from_numpyro",
    "inference",
    "integrators",
    "interop",
    "interval",
    "mala",
    "malt",
    "ordered",
    "plots",
    "positive",
    "sample",
    "schedules",
    "simplex",
    "simulate",
    "targets",
    "theory",
    "trackers",
    "ula",
]
