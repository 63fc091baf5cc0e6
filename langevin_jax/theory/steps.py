"""What one ULA step can add to KL(ULA's law, the diffusion's law).

Each bound holds for any step size and any drift, gradient or not. Summed over steps, each with
the statistics of the state *before* it, they bound the KL at the end. Arguments broadcast.

Below, d is the dimension, h the step size, L the smoothness and M the Hessian-Lipschitz constant.
"""

import math
from typing import Any

from langevin_jax.core.constants import Constants
from langevin_jax.core.pytree import pytree_dataclass
from langevin_jax.theory.arithmetic import formula, namespace, provided, times, where


@pytree_dataclass
class StepStatistics:
    """Expectations under ULA's law before a step, or upper bounds on them.

    Attributes:
        fisher_information: I = E |grad log p|^2; infinite for a point, or if unknown.
        drift_square: G2 = E |f|^2.
        drift_fourth: G4 = E |f|^4.
        divergence: D = E div f. Optional; it tightens `sharpened_step`.
    """

    fisher_information: Any
    drift_square: Any
    drift_fourth: Any
    divergence: Any = None


@formula
def girsanov_step(constants: Constants, step_size: Any, statistics: StepStatistics) -> Any:
    """L^2 h^2 (d/4 + h G2/12), from the KL between paths. Its sum is of order h.

    >>> float(girsanov_step(Constants(4, smoothness=1.0), 0.5, StepStatistics(math.inf, 0, 0)))
    0.25
    """
    (L,), h = constants.require("smoothness"), step_size
    value = times((L * h) ** 2, constants.dimension / 4 + h * statistics.drift_square / 12)
    return provided(_signs(constants, h, statistics), value)


@formula
def mou_step(constants: Constants, step_size: Any, statistics: StepStatistics) -> Any:
    """Proposition 1, integrated over the step. Its sum is of order h^2.

    It is (8/3) L^2 h^3 (I + G2) + 3 L^4 h^4 d + (8/5) M^2 h^5 G4 + 32 M^2 d^2 h^3. Where I is
    infinite, as in the first step from a point, `girsanov_step` stands in.
    """
    L, M = constants.require("smoothness", "hessian_lipschitz")
    h, d, fisher = step_size, float(constants.dimension), statistics.fisher_information
    linear = times(L**2, 8 / 3 * (fisher + statistics.drift_square) + 3 * L**2 * h * d)
    curved = times(M**2, 8 / 5 * h**2 * statistics.drift_fourth + 32 * d**2)
    value = provided(_signs(constants, h, statistics), times(h**3, linear + curved))
    return where(fisher == math.inf, girsanov_step(constants, h, statistics), value)


@formula
def sharpened_step(constants: Constants, step_size: Any, statistics: StepStatistics) -> Any:
    """Proposition 1's terms added in L^2, with exact increment moments. Not in Mou et al.

    It is (h^3/12) [L Q + L^2 sqrt(2hd) + (M/2) sqrt(h^2 G4 + 4 (d+2) (h G2 + d))]^2, where
    Q^2 = E |2 grad log p - f|^2 = 4 I + 4 D + G2. Without D, Q is bounded by 2 sqrt(I) + sqrt(G2).
    """
    error = sum(sharpened_terms(constants, step_size, statistics))
    return provided(_signs(constants, step_size, statistics), times(step_size**3 / 12, error**2))


def sharpened_terms(
    constants: Constants, step_size: Any, statistics: StepStatistics
) -> tuple[Any, Any, Any]:
    """The three terms in the bracket of `sharpened_step`."""
    L, M = constants.require("smoothness", "hessian_lipschitz")
    h, d, xp = step_size, float(constants.dimension), namespace(statistics)
    fisher, square = statistics.fisher_information, statistics.drift_square
    if statistics.divergence is None:
        mismatch = 2 * fisher**0.5 + square**0.5
    else:
        mismatch = xp.maximum(4 * (fisher + statistics.divergence) + square, 0) ** 0.5
    increment = (h**2 * statistics.drift_fourth + 4 * (d + 2) * (h * square + d)) ** 0.5
    return times(L, mismatch), L**2 * (2 * h * d) ** 0.5, times(M / 2, increment)


@formula
def best_step(constants: Constants, step_size: Any, statistics: StepStatistics) -> Any:
    """The least of the three bounds; Girsanov's if the Hessian-Lipschitz constant is unknown."""
    girsanov = girsanov_step(constants, step_size, statistics)
    if constants.hessian_lipschitz is None:
        return girsanov
    return namespace(girsanov).minimum(girsanov, sharpened_step(constants, step_size, statistics))


def _signs(constants: Constants, step_size: Any, statistics: StepStatistics) -> dict[str, Any]:
    """NaN passes, so that a failed run's statistics give a NaN bound."""
    named = vars(statistics) | {"divergence": None, "step_size": step_size}
    named |= {name: getattr(constants, name) for name in ("smoothness", "hessian_lipschitz")}
    return {f"{name} >= 0": ~(value < 0) for name, value in named.items() if value is not None}
