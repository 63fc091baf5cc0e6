"""Bounds on ULA's error, plans that meet a tolerance, and exact laws to check them against.

The diffusion is dX = f(X) dt + sqrt(2) dB, and ULA is x + h f(x) + sqrt(2h) xi. Statement numbers
are those of Mou, Flammarion, Wainwright and Bartlett (2022), "Improved Bounds for Discretization of
Langevin Diffusions". Statements with unknown constants are kept apart, in `scaling`.
"""

from langevin_jax.core.constants import Constants
from langevin_jax.numerics.gaussian import Gaussian
from langevin_jax.theory import scaling
from langevin_jax.theory.bound import Bound, total_variation, wasserstein
from langevin_jax.theory.fisher import (
    fisher_after_drift,
    fisher_average,
    fisher_envelope,
    fisher_lipschitz,
    fisher_stam_step,
    fisher_weights,
)
from langevin_jax.theory.initial import InitialLaw
from langevin_jax.theory.linear import diffusion_law, linear_statistics, stationary_law, ula_law
from langevin_jax.theory.moments import (
    dissipative_moments,
    drift_moments,
    gradient_sum_moments,
    moment_radius,
    nonnegative_drift_moments,
    nonnegative_fourth_moment,
)
from langevin_jax.theory.planning import Plan, cheng_bartlett, plan
from langevin_jax.theory.scaling import ScalingLaw
from langevin_jax.theory.steps import (
    StepStatistics,
    best_step,
    girsanov_step,
    mou_step,
    sharpened_step,
)
from langevin_jax.theory.theorems import (
    kl_to_diffusion,
    kl_to_diffusion_closed_form,
    kl_to_target,
    kl_to_target_first_order,
)

__all__ = [
    "Bound",
    "Constants",
    "Gaussian",
    "InitialLaw",
    "Plan",
    "ScalingLaw",
    "StepStatistics",
    "best_step",
    "cheng_bartlett",
    "diffusion_law",
    "dissipative_moments",
    "drift_moments",
    "fisher_after_drift",
    "fisher_average",
    "fisher_envelope",
    "fisher_lipschitz",
    "fisher_stam_step",
    "fisher_weights",
    "girsanov_step",
    "gradient_sum_moments",
    "kl_to_diffusion",
    "kl_to_diffusion_closed_form",
    "kl_to_target",
    "kl_to_target_first_order",
    "linear_statistics",
    "moment_radius",
    "mou_step",
    "nonnegative_drift_moments",
    "nonnegative_fourth_moment",
    "plan",
    "scaling",
    "sharpened_step",
    "stationary_law",
    "total_variation",
    "ula_law",
    "wasserstein",
]
