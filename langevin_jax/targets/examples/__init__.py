"""Targets with known constants and moments, to try a sampler or a bound on.

Parameters are traced data, so two examples of one kind and shape share compiled programs.
"""

from langevin_jax.targets.examples.example import Example
from langevin_jax.targets.examples.linear import gaussian, linear_drift
from langevin_jax.targets.examples.posteriors import (
    eight_schools,
    logistic_regression,
    synthetic_classification,
)
from langevin_jax.targets.examples.shapes import banana, funnel, student_t
from langevin_jax.targets.examples.wells import cosine_well, mixture, quartic_well

__all__ = [
    "Example",
    "banana",
    "cosine_well",
    "eight_schools",
    "funnel",
    "gaussian",
    "linear_drift",
    "logistic_regression",
    "mixture",
    "quartic_well",
    "student_t",
    "synthetic_classification",
]
