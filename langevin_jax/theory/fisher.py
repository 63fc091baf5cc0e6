"""Upper bounds on the Fisher information I = E |grad log p|^2 of ULA's law.

`fisher` is the information beforehand, or a bound on it, and may be infinite. Arguments broadcast.
A step size outside a bound's range is refused, or gives NaN under a trace.
"""

from typing import Any

from langevin_jax.core.constants import Constants
from langevin_jax.numerics.fisher import next_weights
from langevin_jax.theory.arithmetic import (
    formula,
    geometric,
    namespace,
    provided,
    step_below,
    whole,
)


@formula
def fisher_lipschitz(constants: Constants, step_size: Any, fisher: Any, num_steps: Any = 1) -> Any:
    """After `num_steps` steps of 1/I' = (1 - hL)^2 / I + 2h/d, for hL <= 1. Not in Mou et al.

    It needs only the smoothness, is tighter than (5.2), and is exact for f(x) = -Lx from a point or
    an isotropic Gaussian.

    >>> float(fisher_lipschitz(Constants(3, smoothness=1.0), 0.25, float("inf")))
    6.0
    """
    (L,), h = constants.require("smoothness"), step_size
    kept, total = geometric(h * L * (h * L - 2), num_steps)
    value = 1 / (kept / fisher + total * 2 * h / constants.dimension)
    return provided(step_below(1, h, L) | whole(num_steps) | {"fisher > 0": ~(fisher <= 0)}, value)


@formula
def fisher_weights(step_size: Any, weights: Any, diagonal: Any, square: Any) -> Any:
    """One step of weights u, one for each coordinate, with I <= sum(1 / u). Not in Mou et al.

    It needs no constants. A point starts at u = 0, and an axis-aligned Gaussian at its variances.

    Args:
        diagonal: E J_ii, for the drift's Jacobian J under the law before the step.
        square: E sum_j J_ji^2.

    >>> float(fisher_weights(0.25, 1.0, -1.0, 1.0))  # the variance, for f(x) = -x
    1.0625
    """
    variance = namespace(square).maximum(square - diagonal**2, 0)
    return next_weights(weights, step_size, diagonal, variance)


@formula
def fisher_after_drift(constants: Constants, step_size: Any, fisher: Any) -> Any:
    """Lemma 6: the information of X + h f(X), before noise is added, for hL <= 1/8."""
    L, M = constants.require("smoothness", "hessian_lipschitz")
    value = (1 + 4 * step_size * L) * fisher + 16 * step_size * (M * constants.dimension) ** 2 / L
    return provided(_range(L, step_size, fisher), value)


@formula
def fisher_stam_step(constants: Constants, step_size: Any, fisher: Any) -> Any:
    """(5.2): one whole step, by Lemma 6 and Stam's inequality, for hL <= 1/8."""
    moved = fisher_after_drift(constants, step_size, fisher)
    return 1 / (1 / moved + 2 * step_size / constants.dimension)


@formula
def fisher_envelope(constants: Constants, step_size: Any, fisher: Any, num_steps: Any) -> Any:
    """(5.4): after `num_steps` steps, in closed form, for hL <= 1/8."""
    xp, ceiling = namespace(fisher), _ceiling(constants)
    value = xp.maximum(
        xp.minimum(2 * constants.dimension / (step_size * num_steps), fisher), ceiling
    )
    return provided(_range(constants.smoothness, step_size, fisher) | whole(num_steps), value)


@formula
def fisher_average(constants: Constants, step_size: Any, fisher: Any, num_steps: Any) -> Any:
    """Proposition 2, with explicit constants: the mean over steps 1 to `num_steps`."""
    xp, ceiling = namespace(fisher), _ceiling(constants)
    early = 2 * constants.dimension * (1 + xp.log(num_steps)) / (step_size * num_steps)
    conditions = _range(constants.smoothness, step_size, fisher) | whole(num_steps, 1)
    return provided(conditions, xp.minimum(early, fisher) + ceiling)


def _ceiling(constants: Constants) -> Any:
    (L, M), d = constants.require("smoothness", "hessian_lipschitz"), constants.dimension
    return namespace(L).maximum(64 * (M * d / L) ** 2, 5 * L * d)


def _range(smoothness: Any, step_size: Any, fisher: Any) -> dict[str, Any]:
    signs = {"smoothness > 0": smoothness > 0, "fisher > 0": ~(fisher <= 0)}
    return step_below(1 / 8, step_size, smoothness) | signs
