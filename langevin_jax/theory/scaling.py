"""Statements of Mou et al. that hold up to unknown constants. None of them is a bound.

They say how an error or a cost changes with its arguments, so compare two with `ratio`. Those that
take no `Constants` assume that L, M and m are of order 1, that |f(0)|^2 and beta are of order d,
and that the start is N(0, Id).
"""

import math
from typing import Any, NamedTuple

from langevin_jax.core.constants import Constants
from langevin_jax.core.errors import validate_count, validate_positive
from langevin_jax.core.pytree import pytree_dataclass, static
from langevin_jax.theory.arithmetic import formula, namespace, provided, step_below, whole
from langevin_jax.theory.initial import InitialLaw, require_gradient
from langevin_jax.theory.moments import DISSIPATIVE, contracting
from langevin_jax.theory.planning import Distance, require_distance


@pytree_dataclass
class ScalingLaw:
    """A formula with its unknown constants set to 1. The truth may be above it or below.

    It is no number, so that it cannot be mistaken for one.

    >>> mixing_time(40, 0.01, 1.0).ratio(mixing_time(10, 0.01, 1.0))
    4.0
    """

    up_to_constant: Any
    statement: str = static()

    def ratio(self, other: "ScalingLaw") -> Any:
        """This law over the same law at other arguments, in which an overall constant cancels."""
        if other.statement != self.statement:
            raise ValueError(f"{self.statement} and {other.statement} have different constants.")
        return self.up_to_constant / other.up_to_constant

    def __array__(self, *_: Any, **__: Any) -> Any:
        raise TypeError("A scaling law is not a bound or a number; see `ratio`.")


class Schedule(NamedTuple):
    """Corollary 1: the time the diffusion needs, and the ULA run that follows it there."""

    time: ScalingLaw
    step_size: ScalingLaw
    num_steps: ScalingLaw


class Averaging(NamedTuple):
    """Corollary 2. The error is per unit of sup |g|^2, or of g's Lipschitz constant squared."""

    step_size: ScalingLaw
    burn_in: ScalingLaw
    mean_squared_error: ScalingLaw


@formula
def theorem1(constants: Constants, start: InitialLaw, step_size: Any, num_steps: Any) -> ScalingLaw:
    """KL to the diffusion for a dissipative drift: about h^2 d^2 t. It needs h <= m / (2 L^2)."""
    L, m, beta, A = constants.completed().require(*DISSIPATIVE)
    (fourth,), d = start.require("fourth_moment"), float(constants.dimension)
    spread = (beta + 2 * d) / m
    square = (A**2 + L**2 * (fourth**0.5 + spread)) / 4
    value = _discretisation(
        constants, start, step_size, num_steps, square, fourth + spread**2 + d**2
    )
    return ScalingLaw(provided(contracting(step_size, L, m), value), "Theorem 1")


@formula
def theorem2(constants: Constants, start: InitialLaw, step_size: Any, num_steps: Any) -> ScalingLaw:
    """KL to the diffusion for any potential U >= 0: about h^2 d^2 t (1 + h^2 t^3)."""
    require_gradient(constants)
    (L,), t, d = constants.require("smoothness"), step_size * num_steps, constants.dimension
    fourth, mean, square = start.require("fourth_moment", "mean_potential", "mean_square_potential")
    # Lemma 9 drops the start's own fourth moment, which is restored here.
    reach = fourth + square / 4 + (L * t) ** 2 * (fourth + 4 * (t * d) ** 2)
    value = _discretisation(constants, start, step_size, num_steps, mean / (4 * t), reach)
    return ScalingLaw(value, "Theorem 2")


def _discretisation(
    constants: Constants, start: InitialLaw, h: Any, num_steps: Any, square: Any, fourth: Any
) -> Any:
    """What Theorems 1 and 2 share, given their terms for E |f|^2 and E |X|^4."""
    L, M, A = constants.require("smoothness", "hessian_lipschitz", "drift_at_origin")
    t, d, xp = h * num_steps, constants.dimension, namespace(h)
    fisher = xp.minimum(d * (1 + xp.log(num_steps)) / (2 * t), start.fisher_information)
    leading = 2 * h**2 * (L**2 * (fisher + L * d / 2 + square) + (M * d) ** 2)
    # Summing Proposition 1 puts t on both terms; the paper has it on the first only.
    value = t * (leading + h**4 * M**2 * (A**4 + L**4 * fourth) / 4)
    return provided(
        start.conditions(constants) | step_below(0.5, h, L) | whole(num_steps, 1), value
    )


@formula
def theorem3(constants: Constants, initial_kl: Any, step_size: Any, num_steps: Any) -> ScalingLaw:
    """KL to the target from N(0, (2/L) Id), under a log-Sobolev inequality."""
    require_gradient(constants)
    names = (*DISSIPATIVE, "hessian_lipschitz", "log_sobolev")
    L, m, beta, A, M, rho = constants.completed().require(*names)
    h, d = step_size, float(constants.dimension)
    radius = (2 / L) ** 0.5 * (d * (d + 2)) ** 0.25 + ((2 * d + beta) / m) ** 0.5 + A / L
    linear = L**4 * radius**2 / 4 + L**3 * d / 2
    bias = h**2 * (linear + M**2 * (h**2 * (L * radius) ** 4 / 4 + d**2)) / rho
    value = namespace(h).exp(-rho * h * num_steps / 4) * initial_kl + bias
    return ScalingLaw(provided(step_below(0.25, h, L) | whole(num_steps), value), "Theorem 3")


@formula
def moment(constants: Constants, order: Any, initial_norm: Any) -> ScalingLaw:
    """Lemma 8: (E |X|^order)^(1/order) at all times, given its start, for h <= m / (2 L^2)."""
    m, beta = constants.completed().require("dissipativity", "dissipativity_offset")
    value = initial_norm + ((2 * order + beta + 2 * constants.dimension) / m) ** 0.5
    return ScalingLaw(provided({"order >= 1": order >= 1}, value), "Lemma 8")


def mixing_time(
    dimension: int, tolerance: float, log_sobolev: float, distance: Distance = "kl"
) -> ScalingLaw:
    """The steps to come within a tolerance of the target, with logarithms dropped.

    These are the paper's rates. For W1 and W2, its KL rate gives d / (tolerance rho^2) directly.
    """
    require_distance(distance)
    _require(dimension, tolerance=tolerance, log_sobolev=log_sobolev)
    powers = {"kl": (1, 0.5, 1.5), "tv": (1, 1, 1.5), "w2": (1, 1, 2.5), "w1": (1.5, 1, 1.5)}
    a, b, c = powers[distance]
    return ScalingLaw(dimension**a / (tolerance**b * log_sobolev**c), f"Mixing time in {distance}")


def corollary1(
    dimension: int,
    tolerance: float,
    *,
    time: float | None = None,
    log_sobolev: float | None = None,
    poincare: float | None = None,
    tail_exponent: float | None = None,
) -> Schedule:
    """A run to a total variation below 1, for U >= 0, from one fact about the diffusion's mixing.

    Args:
        dimension: d.
        tolerance: In total variation.
        time: When the diffusion is within half the tolerance.
        log_sobolev: Or the target's log-Sobolev constant.
        poincare: Or its Poincare constant.
        tail_exponent: Or, for heavy tails, r > d/2 with <grad U(x), x> >= 2r far out. That is our
            reading of the paper's condition, which as printed would exclude heavy tails.
    """
    facts = {"time": time, "log_sobolev": log_sobolev, "poincare": poincare}
    given = {k: v for k, v in (facts | {"tail_exponent": tail_exponent}).items() if v is not None}
    if len(given) != 1:
        raise TypeError("Give one of time, log_sobolev, poincare and tail_exponent.")
    _require(dimension, tolerance=tolerance, **given)
    ((case, value),), d = given.items(), dimension
    if tolerance >= 1 or (case == "tail_exponent" and 2 * value <= d):
        raise ValueError("Corollary 1 needs tolerance < 1, and any tail_exponent > dimension / 2.")
    if case == "log_sobolev":
        value = math.log(d / tolerance) / value
    elif case == "poincare":
        value = d * math.log(1 / tolerance) / value
    elif case == "tail_exponent":
        value = tolerance ** (-2 / (2 * value - d))
    step_size = min(tolerance / (d * value**0.5), (tolerance / d) ** 0.5 / value)
    num_steps = d * value**1.5 / tolerance + value**2 * (d / tolerance) ** 0.5
    return _laws(Schedule, f"Corollary 1 from {case}", value, step_size, num_steps)


def corollary2(
    dimension: int, num_steps: int, log_sobolev: float, *, lipschitz: bool = False
) -> Averaging:
    """The step and the burn-in, in steps, for averaging g over `num_steps` steps of one chain.

    g is bounded (an indicator will do), or else `lipschitz`. The error falls as N^(-2/3).
    """
    _require(dimension, num_steps=num_steps, log_sobolev=log_sobolev)
    d, rho = dimension, log_sobolev
    logarithm = max(math.log(num_steps * d / rho), 1.0)
    share = logarithm / num_steps
    if lipschitz:
        step_size, error = (rho * share / d) ** (1 / 3), (share * (d / rho) ** 2) ** (2 / 3)
    else:
        step_size, error = (share / d**2) ** (1 / 3), (share * d) ** (2 / 3) / rho
    statement = f"Corollary 2 for {'Lipschitz' if lipschitz else 'bounded'} g"
    return _laws(Averaging, statement, step_size, logarithm / (step_size * rho), error)


def _laws(result: Any, statement: str, *values: float) -> Any:
    named = zip(result._fields, values, strict=True)
    return result(*(ScalingLaw(value, f"{statement}: {name}") for name, value in named))


def _require(dimension: int, **positive: float) -> None:
    validate_count("dimension", dimension)
    for name, value in positive.items():
        validate_positive(name, value)
