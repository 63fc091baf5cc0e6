"""Approximate upper quantiles of test statistics.

SciPy has the exact ones, but importing it would add a fifth to the time of the first call.
"""

import math
from statistics import NormalDist


def compute_mean_square_quantile(degrees: int, tail_probability: float) -> float:
    """Return the upper quantile of chi-square / `degrees`, by the Wilson-Hilferty approximation."""
    variance = 2 / (9 * degrees)
    return (1 - variance - NormalDist().inv_cdf(tail_probability) * variance**0.5) ** 3


def compute_student_quantile(degrees: int, tail_probability: float) -> float:
    """Return the upper quantile of Student's t.

    It solves z^2 = (degrees - 1/2) log(1 + t^2 / degrees), which is accurate far into the tail.
    """
    z_score = NormalDist().inv_cdf(tail_probability)
    return (degrees * math.expm1(z_score**2 / (degrees - 0.5))) ** 0.5
