"""Checks that the tools on coupled runs share."""

from typing import Any

import jax

from langevin_jax.core.errors import is_eager, validate_positive
from langevin_jax.core.integrator import Integrator, is_schedule
from langevin_jax.integrators.coupled import coupled


def require_function(function: Any) -> None:
    if not callable(function):
        raise TypeError(f"function must map one position to numbers, not be {function!r}.")


def require_eager(caller: str) -> None:
    if not is_eager():
        raise TypeError(
            f"{caller} chooses its own run lengths as it goes, so it cannot run under jit, vmap or "
            "grad. Call it outside; it compiles its own loops. lj.inference.extrapolate has fixed "
            "sizes, and can be traced."
        )


def expansion_order(integrator: Integrator, in_long_run: bool) -> float:
    """p, where the bias is a h^p + b h^(p+1) + ... Refuses a scheme that cannot be coupled."""
    coupled(integrator)
    if any(map(is_schedule, jax.tree.leaves(integrator, is_leaf=is_schedule))):
        raise ValueError("Comparing step sizes needs fixed settings, not a schedule.")
    validate_positive("step_size", integrator.step_size)
    return (integrator.bias_order if in_long_run else integrator.weak_order) or 1
