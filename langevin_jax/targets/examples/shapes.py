"""Examples whose geometry is hard: a neck, a curved ridge, heavy tails."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from langevin_jax.core.constants import Constants
from langevin_jax.core.errors import validate_count, validate_positive
from langevin_jax.targets.examples.example import Example, as_parameter
from langevin_jax.targets.functions import Potential


def _funnel_potential(x: Array, scale: float) -> Array:
    log_variance, rest = x[0], x[1:]
    spread = jnp.exp(-log_variance) * jnp.sum(rest**2) + rest.size * log_variance
    return ((log_variance / scale) ** 2 + spread) / 2


def _banana_potential(x: Array, data: tuple[float, float]) -> Array:
    curvature, scale = data
    return ((x[0] / scale) ** 2 + (x[1] - curvature * (x[0] ** 2 - scale**2)) ** 2) / 2


def _student_potential(x: Array, freedom: float) -> Array:
    return (freedom + x.size) / 2 * jnp.log1p(jnp.sum(x**2) / freedom)


def funnel(dimension: int = 10, scale: float = 3.0) -> Example:
    """Neal's funnel: x[0] is N(0, scale^2), and given it the rest are N(0, exp(x[0]))."""
    dimension, scale = validate_count("dimension", dimension, 2), _positive("scale", scale)
    return Example(
        Potential(_funnel_potential, scale),
        jnp.zeros(dimension),
        Constants(dimension, drift_at_origin=(dimension - 1) / 2),
        mean=np.zeros(dimension),
        variance=np.r_[scale**2, np.full(dimension - 1, np.exp(scale**2 / 2))],
        log_normaliser=dimension * math.log(2 * math.pi) / 2 + math.log(scale),
    )


def banana(curvature: float = 0.03, scale: float = 10.0) -> Example:
    """x[0] is N(0, scale^2), and given it x[1] is N(curvature (x[0]^2 - scale^2), 1)."""
    curvature, scale = float(as_parameter("curvature", curvature)), _positive("scale", scale)
    sag = curvature * scale**2
    return Example(
        Potential(_banana_potential, (curvature, scale)),
        jnp.array([0.0, -sag]),
        Constants(2, drift_at_origin=abs(sag)),
        mean=np.zeros(2),
        variance=np.array([scale**2, 1 + 2 * sag**2]),
        log_normaliser=math.log(2 * math.pi * scale),
    )


def student_t(dimension: int = 1, degrees_of_freedom: float = 5.0) -> Example:
    """The spherical Student-t law: smooth, but with tails too heavy to be dissipative.

    It has a mean for more than one degree of freedom, and a finite variance for more than two.
    """
    dimension = validate_count("dimension", dimension)
    freedom = _positive("degrees_of_freedom", degrees_of_freedom)
    power = (freedom + dimension) / 2
    constants = Constants(
        dimension,
        smoothness=2 * power / freedom,
        # The third derivative of log(1 + s^2) is largest in size at s = sqrt(2) - 1.
        hessian_lipschitz=power * (1.5 + math.sqrt(2)) / freedom**1.5,
        drift_at_origin=0.0,
    )
    log_volume = dimension * math.log(freedom * math.pi) / 2
    return Example(
        Potential(_student_potential, freedom),
        jnp.zeros(dimension),
        constants,
        mean=np.zeros(dimension) if freedom > 1 else None,
        variance=np.full(dimension, freedom / (freedom - 2)) if freedom > 2 else None,
        log_normaliser=log_volume + math.lgamma(freedom / 2) - math.lgamma(power),
    )


def _positive(name: str, value: float) -> float:
    validate_positive(name, value)
    return float(as_parameter(name, value))
