"""Statistics that are gathered while chains run."""

from langevin_jax.trackers.acceptance import Acceptance
from langevin_jax.trackers.best import Best
from langevin_jax.trackers.draws import Draws
from langevin_jax.trackers.exchanges import Exchanges
from langevin_jax.trackers.fisher import FisherInformation
from langevin_jax.trackers.histogram import Histogram
from langevin_jax.trackers.moments import GradientMoments, Moments
from langevin_jax.trackers.passage import ExitTime, HittingTime
from langevin_jax.trackers.time_average import TimeAverage

__all__ = [
    "Acceptance",
    "Best",
    "Draws",
    "Exchanges",
    "ExitTime",
    "FisherInformation",
    "GradientMoments",
    "Histogram",
    "HittingTime",
    "Moments",
    "TimeAverage",
]
