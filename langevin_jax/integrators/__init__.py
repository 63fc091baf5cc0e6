"""Schemes that advance one chain by one step."""

from langevin_jax.integrators.averaged_noise import leimkuhler_matthews
from langevin_jax.integrators.coupled import coupled
from langevin_jax.integrators.implicit import proximal_ula
from langevin_jax.integrators.kinetic import baoab
from langevin_jax.integrators.linearisation import ozaki
from langevin_jax.integrators.overdamped import mala, ula
from langevin_jax.integrators.position_dependent import (
    position_dependent_mala,
    position_dependent_ula,
)
from langevin_jax.integrators.projection import projected
from langevin_jax.integrators.runge_kutta import randomised_midpoint, shark
from langevin_jax.integrators.splittings import obabo, ubu
from langevin_jax.integrators.tamed import tamed_ula
from langevin_jax.integrators.tempering import replica_exchange
from langevin_jax.integrators.trajectories import malt

__all__ = [
    "baoab",
    "coupled",
    "leimkuhler_matthews",
    "mala",
    "malt",
    "obabo",
    "ozaki",
    "position_dependent_mala",
    "position_dependent_ula",
    "projected",
    "proximal_ula",
    "randomised_midpoint",
    "replica_exchange",
    "shark",
    "tamed_ula",
    "ubu",
    "ula",
]
