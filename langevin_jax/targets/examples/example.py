"""A target together with what is known about it."""

from typing import Any

import numpy as np

from langevin_jax.core.constants import Constants
from langevin_jax.core.errors import is_concrete
from langevin_jax.core.pytree import PyTree, pytree_dataclass
from langevin_jax.core.target import Target


@pytree_dataclass
class Example:
    """A target and the truth about it, in NumPy float64. What is not known is `None`.

    Attributes:
        target: What to sample.
        position: One sensible start.
        constants: For error bounds.
        mean: Under the target, shaped like the position.
        variance: Likewise.
        covariance: The full matrix, given only where coordinates are correlated.
        log_normaliser: The log of the integral of exp(-U).
    """

    target: Target
    position: PyTree
    constants: Constants
    mean: PyTree = None
    variance: PyTree = None
    covariance: np.ndarray | None = None
    log_normaliser: float | None = None


def as_parameter(name: str, value: Any, ndims: tuple[int, ...] = (0,)) -> np.ndarray:
    """Return `value` in float64 if it is concrete, finite and has one of these numbers of axes."""
    if not is_concrete(value):
        raise TypeError(f"{name} cannot be traced; build the example first and pass it to jit.")
    array = np.asarray(value, np.float64)
    if array.ndim not in ndims or not array.size:
        wanted = " or ".join(("a number", "a vector", "a matrix")[ndim] for ndim in ndims)
        raise ValueError(f"{name} must be {wanted}, but has shape {array.shape}.")
    if not np.isfinite(array).all():
        raise ValueError(f"{name} must be finite.")
    return array
