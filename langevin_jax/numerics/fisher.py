"""The recursion behind the upper bound on ULA's Fisher information, in NumPy or JAX."""

from typing import Any


def next_weights(weights: Any, h: Any, diagonal: Any, variance: Any, diffusivity: Any = 1) -> Any:
    """u, with I <= sum(1 / u), after a step whose Jacobian has this mean diagonal and variance."""
    grown = weights * ((1 + h * diagonal) ** 2 + h**2 * variance) + 2 * h * diffusivity
    return grown / (1 + weights * h * variance / (2 * diffusivity))
