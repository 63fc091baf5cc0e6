"""Non-convex examples, each a product of identical, even, one-dimensional factors."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from langevin_jax.core.constants import Constants
from langevin_jax.core.errors import validate_count
from langevin_jax.core.target import Target
from langevin_jax.targets.examples.example import Example, as_parameter
from langevin_jax.targets.functions import Potential


def _cosine_potential(x: Array, data: tuple[float, float]) -> Array:
    amplitude, frequency = data
    return jnp.sum(x**2 / 2 + amplitude * jnp.cos(frequency * x))


def _quartic_potential(x: Array) -> Array:
    return jnp.sum((x**2 - 1) ** 2)


def _mixture_potential(x: Array, offset: float) -> Array:
    return jnp.sum(x**2 / 2 - jnp.logaddexp(offset * x, -offset * x) + math.log(2))


def cosine_well(dimension: int = 1, amplitude: float = 2.0, frequency: float = 1.0) -> Example:
    """U = sum of x^2/2 + amplitude cos(frequency x): smooth and dissipative, but not convex.

    >>> print(cosine_well().variance.round(6))
    [3.30454]
    """
    dimension = validate_count("dimension", dimension)
    amplitude = float(as_parameter("amplitude", amplitude))
    frequency = abs(float(as_parameter("frequency", frequency)))
    height, ripple = abs(amplitude), abs(amplitude) * frequency**2
    constants = Constants(
        dimension,
        smoothness=1 + ripple,
        hessian_lipschitz=ripple * frequency,
        dissipativity=0.5,
        dissipativity_offset=dimension * (height * frequency) ** 2 / 2,
        drift_at_origin=0.0,
        strong_convexity=1 - ripple if ripple < 1 else None,
        # Each factor is a bounded perturbation of N(0, 1), and products keep the constant.
        log_sobolev=max(math.exp(-2 * height), 1 - ripple) or None,
    )
    x = _nodes(math.sqrt(100 + 4 * height), 0.1 / (math.sqrt(1 + ripple) + frequency))
    moments = _integrate(x, x**2 / 2 + amplitude * np.cos(frequency * x))
    return _product(Potential(_cosine_potential, (amplitude, frequency)), constants, *moments)


def quartic_well(dimension: int = 1) -> Example:
    """U = sum of (x^2 - 1)^2. Its gradient is not Lipschitz, so the KL bounds do not apply."""
    dimension = validate_count("dimension", dimension)
    constants = Constants(
        dimension, dissipativity=4.0, dissipativity_offset=4.0 * dimension, drift_at_origin=0.0
    )
    x = _nodes(4.0, 0.02)
    return _product(Potential(_quartic_potential), constants, *_integrate(x, (x**2 - 1) ** 2))


def mixture(dimension: int = 1, offset: float = 2.0) -> Example:
    """Each coordinate is an equal mixture of N(-offset, 1) and N(offset, 1)."""
    dimension = validate_count("dimension", dimension)
    offset = abs(float(as_parameter("offset", offset)))
    constants = Constants(
        dimension,
        smoothness=max(1.0, offset**2 - 1),
        hessian_lipschitz=4 * offset**3 / math.sqrt(27),
        dissipativity=0.5,
        dissipativity_offset=dimension * offset**2 / 2,
        drift_at_origin=0.0,
        strong_convexity=1 - offset**2 if offset < 1 else None,
    )
    log_normaliser = (math.log(2 * math.pi) + offset**2) / 2
    return _product(Potential(_mixture_potential, offset), constants, 1 + offset**2, log_normaliser)


def _nodes(reach: float, spacing: float) -> np.ndarray:
    if reach / spacing > 5e6:
        raise ValueError("This well is too rough for its moments to be found by quadrature.")
    return np.arange(-reach, reach, spacing)


def _integrate(x: np.ndarray, potential: np.ndarray) -> tuple[float, float]:
    """E x^2 and log Z. A plain sum converges geometrically for an analytic, decaying density."""
    weight = np.exp(potential.min() - potential)
    return np.average(x**2, weights=weight), np.log(weight.sum() * (x[1] - x[0])) - potential.min()


def _product(
    target: Target, constants: Constants, variance: float, log_normaliser: float
) -> Example:
    dimension = constants.dimension
    return Example(
        target,
        jnp.zeros(dimension),
        constants.completed(),
        mean=np.zeros(dimension),
        variance=np.full(dimension, variance),
        log_normaliser=dimension * float(log_normaliser),
    )
