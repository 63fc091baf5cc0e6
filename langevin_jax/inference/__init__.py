"""Answers built on the engine: draws, bounds and estimates.

`sample`, `certify`, `bias` and `estimate` are at the top level. Their lesser relatives are here.
"""

from langevin_jax.inference.certificates.certificate import Certificate
from langevin_jax.inference.interpolation import BackwardDrift, backward_drift, interpolate
from langevin_jax.inference.multilevel.bias import Bias
from langevin_jax.inference.multilevel.estimate import Estimate
from langevin_jax.inference.multilevel.fixed import Extrapolation, Orders, extrapolate, orders

__all__ = [
    "BackwardDrift",
    "Bias",
    "Certificate",
    "Estimate",
    "Extrapolation",
    "Orders",
    "backward_drift",
    "extrapolate",
    "interpolate",
    "orders",
]
