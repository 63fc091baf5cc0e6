"""Upper bounds on the moments of ULA's iterates and of the drift at them.

The `nonnegative` bounds and Lemma 10 replace dissipativity by f = -grad U with U >= 0.
Below, m and beta are the dissipativity constants, and A is |f(0)|.
"""

from typing import Any

from langevin_jax.core.constants import Constants
from langevin_jax.theory.arithmetic import (
    formula,
    geometric,
    namespace,
    provided,
    step_below,
    times,
    whole,
)
from langevin_jax.theory.initial import InitialLaw, require_gradient

DISSIPATIVE = ("smoothness", "dissipativity", "dissipativity_offset", "drift_at_origin")


@formula
def dissipative_moments(
    constants: Constants, start: InitialLaw, step_size: Any, num_steps: Any, until: Any = None
) -> tuple[Any, Any]:
    """E |X|^2 and E |X|^4 after `num_steps` steps, or at every step from there to `until`.

    This is an explicit form of Lemma 8, from |x + h f(x)|^2 <= a |x|^2 + c. It holds for any step
    size, but grows exponentially beyond h = m / L^2.
    """
    L, m, beta, A = constants.completed().require(*DISSIPATIVE)
    h, d, xp = step_size, constants.dimension, namespace(step_size)
    (fourth,) = start.require("fourth_moment")
    second = fourth**0.5
    second = second if start.second_moment is None else xp.minimum(start.second_moment, second)
    change, c = 2 * h * (h * L**2 - m), 2 * h * (beta + h * A**2)

    # The recursions solved for the mean and the variance of |X|^2. Both increase with a^k and with
    # the sum of lower powers, so the larger ends of those cover a whole range of steps.
    power, total = geometric(change, num_steps if until is None else until)
    power = xp.maximum(power, geometric(change, num_steps)[0])
    mean = times(second, power) + (c + 2 * h * d) * total
    inflow = ((c + 2 * h * d) * (total - 1) + (c + h * d) * (1 + power)) / (2 + change)
    variance = times(xp.maximum(fourth - second**2, 0), power**2)
    variance += times(8 * h * total, times(second, power) + inflow)
    conditions = start.conditions(constants) | whole(num_steps) | {"step_size > 0": h > 0}
    return provided(conditions, (mean, mean**2 + variance))


@formula
def moment_radius(constants: Constants, start: InitialLaw, step_size: Any) -> Any:
    """A bound on (E |X|^4)^(1/4) at all steps, for h <= m / (2 L^2).

    Lemma 8 omits that restriction, without which ULA can diverge on a drift that rotates.
    """
    L, m, beta, A = constants.completed().require(*DISSIPATIVE)
    (fourth,), h = start.require("fourth_moment"), step_size
    eventual = 2 * (beta + h * A**2 + constants.dimension + 2) / m
    value = namespace(h).maximum(fourth**0.5, eventual) ** 0.5
    return provided(start.conditions(constants) | contracting(h, L, m), value)


def contracting(step_size: Any, smoothness: Any, dissipativity: Any) -> dict[str, Any]:
    holds = (step_size > 0) & (2 * step_size * smoothness**2 <= dissipativity)
    return {"0 < step_size <= dissipativity / (2 smoothness^2)": holds}


@formula
def drift_moments(constants: Constants, second_moment: Any, fourth_moment: Any) -> tuple[Any, Any]:
    """E |f|^2 and E |f|^4 from E |X|^2 and E |X|^4, in place of (2.11b)."""
    L, A = constants.require("smoothness", "drift_at_origin")
    roots = second_moment**0.5, (fourth_moment**0.5) ** 0.5  # NumPy is slow at other powers
    return (A + times(L, roots[0])) ** 2, ((A + times(L, roots[1])) ** 2) ** 2


@formula
def nonnegative_drift_moments(
    constants: Constants, start: InitialLaw, step_size: Any, num_steps: Any
) -> tuple[Any, Any]:
    """E |f|^2 and E |f|^4 at all steps up to `num_steps`, for hL <= 1. Not in Mou et al."""
    L, mean, square, conditions = _nonnegative(constants, start, step_size, num_steps, 1)
    d, heat = constants.dimension, L * step_size * num_steps
    fourth = 4 * L**2 * (square + (d + 2) * heat * (2 * mean + d * heat))
    return provided(conditions, (2 * L * (mean + d * heat), fourth))


@formula
def gradient_sum_moments(
    constants: Constants, start: InitialLaw, step_size: Any, num_steps: Any
) -> tuple[Any, Any]:
    """Lemma 10: E S and E S^2 for S = h times the sum of |grad U|^2 on the path, for hL <= 1/2.

    The path is the start and the `num_steps` states after it.
    """
    L, mean, square, conditions = _nonnegative(constants, start, step_size, num_steps, 1 / 2)
    heat = L * step_size * num_steps * constants.dimension
    return provided(
        conditions, (2 * (mean + heat), 12 * square + 48 * (mean + heat) + 36 * heat**2)
    )


@formula
def nonnegative_fourth_moment(
    constants: Constants, start: InitialLaw, step_size: Any, num_steps: Any
) -> Any:
    """Lemma 9, repaired: E |X|^4 at all steps up to `num_steps`, for hL <= 1/2."""
    (fourth,), t, d = start.require("fourth_moment"), step_size * num_steps, constants.dimension
    travel = t**0.5 * gradient_sum_moments(constants, start, step_size, num_steps)[1] ** 0.25
    return (fourth**0.25 + travel + (4 * t**2 * d * (d + 2)) ** 0.25) ** 4


def _nonnegative(
    constants: Constants, start: InitialLaw, step_size: Any, num_steps: Any, limit: float
) -> tuple[Any, ...]:
    require_gradient(constants)
    (L,) = constants.require("smoothness")
    conditions = start.conditions(constants) | step_below(limit, step_size, L) | whole(num_steps)
    return L, *start.require("mean_potential", "mean_square_potential"), conditions
