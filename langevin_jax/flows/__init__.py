"""The law itself: Fokker-Planck, JKO, gradient flows, Gaussian inference and distances."""

from langevin_jax.flows.diffusion import fokker_planck
from langevin_jax.flows.divergences import (
    chi_square,
    fisher_information,
    kl,
    relative_fisher,
    total_variation,
)
from langevin_jax.flows.entropic import jko_entropic
from langevin_jax.flows.exit_time import mean_exit_time
from langevin_jax.flows.faults import GridError
from langevin_jax.flows.gaussian_flows import gaussian_flow, gaussian_steps, jko_gaussian
from langevin_jax.flows.grid import Grid
from langevin_jax.flows.grid_flows import chi_square_flow, kl_flow, wasserstein_gradient
from langevin_jax.flows.laws import PointMass, discretize
from langevin_jax.flows.lyapunov import LyapunovCheck, check_lyapunov
from langevin_jax.flows.particles import particle_flow, proximal_map
from langevin_jax.flows.quantiles import from_quantiles, jko_quantiles, to_quantiles
from langevin_jax.flows.samples import (
    goodness_of_fit,
    histogram,
    sliced_wasserstein,
    wasserstein_1d,
)
from langevin_jax.flows.score import estimate_score
from langevin_jax.flows.stationary import spectral_gap, stationary_density
from langevin_jax.flows.ula import ula_law
from langevin_jax.flows.variational import GaussianFit, gaussian_vi
from langevin_jax.flows.wasserstein import wasserstein1, wasserstein2
from langevin_jax.numerics.gaussian import Gaussian
from langevin_jax.numerics.roots import NotConvergedError

__all__ = [
    "Gaussian",
    "GaussianFit",
    "Grid",
    "GridError",
    "LyapunovCheck",
    "NotConvergedError",
    "PointMass",
    "check_lyapunov",
    "chi_square",
    "chi_square_flow",
    "discretize",
    "estimate_score",
    "fisher_information",
    "fokker_planck",
    "from_quantiles",
    "gaussian_flow",
    "gaussian_steps",
    "gaussian_vi",
    "goodness_of_fit",
    "histogram",
    "jko_entropic",
    "jko_gaussian",
    "jko_quantiles",
    "kl",
    "kl_flow",
    "mean_exit_time",
    "particle_flow",
    "proximal_map",
    "relative_fisher",
    "sliced_wasserstein",
    "spectral_gap",
    "stationary_density",
    "to_quantiles",
    "total_variation",
    "ula_law",
    "wasserstein1",
    "wasserstein2",
    "wasserstein_1d",
    "wasserstein_gradient",
]
