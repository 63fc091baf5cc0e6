"""Convergence diagnostics for draws shaped (chain, draw, ...), or pytrees of them.

All work under `jit` and `vmap`. Draws that are stuck or not finite get no effective sample size.
"""

from langevin_jax.diagnostics.single import (
    ess_bulk,
    ess_mean,
    ess_tail,
    mcse_mean,
    mcse_sd,
    nested_rhat,
    rhat,
)
from langevin_jax.diagnostics.stein import (
    SteinDiscrepancy,
    SteinIdentities,
    stein_discrepancy,
    stein_identities,
)
from langevin_jax.diagnostics.summary import Diagnostics, diagnose

__all__ = [
    "Diagnostics",
    "SteinDiscrepancy",
    "SteinIdentities",
    "diagnose",
    "ess_bulk",
    "ess_mean",
    "ess_tail",
    "mcse_mean",
    "mcse_sd",
    "nested_rhat",
    "rhat",
    "stein_discrepancy",
    "stein_identities",
]
