"""Bridges to other libraries."""

from langevin_jax.interop.numpyro_model import NumPyroModel, from_numpyro
from langevin_jax.interop.sampling_algorithm import as_blackjax
from langevin_jax.interop.transformations import preconditioned_sgld, sgld

__all__ = ["NumPyroModel", "as_blackjax", "from_numpyro", "preconditioned_sgld", "sgld"]
