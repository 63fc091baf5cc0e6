"""Step sizes and run lengths that the explicit bounds guarantee. These run outside `jit`."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from langevin_jax.core.constants import Constants
from langevin_jax.core.errors import is_concrete, validate_positive
from langevin_jax.theory.bound import total_variation, wasserstein
from langevin_jax.theory.initial import InitialLaw, require_gradient
from langevin_jax.theory.theorems import kl_to_diffusion, kl_to_target

Distance = Literal["kl", "tv", "w1", "w2"]
MOST_STEPS = 2**53
MOST_GUESSES = 16  # after so many trials the search only bisects, which cannot stall


class Plan(NamedTuple):
    """A ULA run, and the proven bound on its error in the distance that was asked for."""

    step_size: float
    num_steps: int
    error_bound: float


def plan(
    constants: Constants,
    start: InitialLaw,
    tolerance: float,
    distance: Distance = "kl",
    *,
    time: float | None = None,
) -> Plan:
    """The shortest ULA run, to a part in 10,000, whose explicit bound meets a tolerance.

    By default the error is the distance to the target, bounded by `kl_to_target`. Without a
    log-Sobolev constant, total variation can still be planned from a Poincare constant and the
    start's chi-square, as in Corollary 1: half the tolerance for mixing, half for discretisation.

    Args:
        constants: Of the target.
        start: The law that the chains start from.
        tolerance: The largest error allowed.
        distance: "kl", "tv", "w1" or "w2".
        time: If given, the run ends at this time, and the error is the distance to the
            diffusion's law there, bounded by `kl_to_diffusion`. Only for "kl" and "tv".

    >>> known = Constants(10, 2.0, 1.0, strong_convexity=1.0, drift_at_origin=0.0)
    >>> found = plan(known, InitialLaw.at_mode(known, [0.0] * 10), 0.05, "tv")
    >>> found.error_bound <= 0.05
    True
    """
    constants, start, tolerance = _on_host(constants, start, tolerance)
    require_distance(distance)
    rho = constants.log_sobolev
    if time is not None:
        validate_positive("time", time)
        if distance not in ("kl", "tv"):
            raise ValueError('With time=, distance must be "kl" or "tv".')
    elif distance == "tv" and start.chi_square is not None and None in (rho, start.kl):
        return _by_poincare(constants, start, tolerance)
    else:
        (rho,) = constants.require("log_sobolev", purpose="A plan to reach the target")

    convert: Callable[[float], Any]
    if distance == "kl":
        allowed, convert = tolerance, float
    elif distance == "tv":
        allowed, convert = 2 * tolerance**2, total_variation
    else:
        allowed, convert = rho * tolerance**2 / 2, lambda kl: wasserstein(kl, rho)
    if time is None:
        found = _to_target(constants, start, allowed)
    else:
        found = _to_diffusion(constants, start, allowed, float(time))
    return found._replace(error_bound=float(convert(found.error_bound)))


def cheng_bartlett(constants: Constants, tolerance: float) -> Plan:
    """Cheng and Bartlett's schedule to a KL below 1 for a strongly convex potential.

    The chains start from N(mode, Id / strong_convexity). The `error_bound` is `kl_to_target` for
    that run. `plan` finds much shorter ones.
    """
    constants, _, tolerance = _on_host(constants, InitialLaw(), tolerance)
    require_gradient(constants)
    (L, alpha), d = constants.require("smoothness", "strong_convexity"), constants.dimension
    if tolerance >= 1:
        raise ValueError(f"This schedule needs a tolerance below 1, not {tolerance}.")
    step_size = alpha * tolerance / (16 * d * L**2)
    num_steps = math.ceil(math.log(d * L / (alpha * tolerance)) / (alpha * step_size))
    # Nothing depends on where the origin is, so put it at the mode.
    centred = dataclasses.replace(constants, dissipativity=None, drift_at_origin=0.0)
    kl = d * max(L / alpha - 1, 0) / 2
    start = InitialLaw(d * alpha, d / alpha, d * (d + 2) / alpha**2, kl=kl)
    return Plan(step_size, num_steps, float(kl_to_target(centred, start, step_size, num_steps).kl))


def require_distance(distance: str) -> None:
    if distance not in ("kl", "tv", "w1", "w2"):
        raise ValueError(f'distance must be "kl", "tv", "w1" or "w2", not {distance!r}.')


def _on_host(constants: Constants, start: InitialLaw, tolerance: float) -> tuple[Any, Any, float]:
    if not is_concrete(constants, start, tolerance):
        raise TypeError("A plan sets a number of steps, so its arguments cannot be traced.")
    if not isinstance(start, InitialLaw):
        raise TypeError("start must be an InitialLaw, such as InitialLaw.at_mode(constants, mode).")
    validate_positive("tolerance", tolerance)
    start.conditions(constants)
    return jax.tree.map(float, (constants.completed(), start, tolerance))


def _to_diffusion(constants: Constants, start: InitialLaw, allowed: float, time: float) -> Plan:
    (smoothness,) = constants.require("smoothness")

    def run(num_steps: int) -> Plan:
        step_size = time / num_steps
        if step_size * smoothness > 1:
            return Plan(step_size, num_steps, math.inf)
        bound = kl_to_diffusion(constants, start, step_size, num_steps)
        return Plan(step_size, num_steps, float(bound.kl))

    return _shortest(run, allowed)


def _to_target(constants: Constants, start: InitialLaw, allowed: float) -> Plan:
    from scipy.optimize import minimize_scalar

    (L, rho), (initial,) = constants.require("smoothness", "log_sobolev"), start.require("kl")
    if initial <= allowed:
        return Plan(1 / L, 0, initial)
    if initial == math.inf:
        raise ValueError("A plan to reach the target needs a start whose KL is finite.")
    forgetting = math.log(initial / allowed) / rho

    def run(num_steps: int) -> Plan:
        def kl(step_size: float) -> float:
            return float(kl_to_target(constants, start, step_size, num_steps).kl)

        # A shorter run remembers its start too well; a longer one only adds bias.
        least, most = forgetting / num_steps, min((forgetting + 20 / rho) / num_steps, 1 / L)
        if least >= most:
            return Plan(most, num_steps, math.inf)
        best = minimize_scalar(
            lambda log_step: math.log1p(min(kl(math.exp(log_step)) / allowed, 1e300)),
            bounds=(math.log(least), math.log(most)),
            options={"xatol": 1e-4},
        )
        return Plan(math.exp(best.x), num_steps, kl(math.exp(best.x)))

    return _shortest(run, allowed)


def _by_poincare(constants: Constants, start: InitialLaw, tolerance: float) -> Plan:
    (gap,) = constants.require("poincare", purpose="A plan from the start's chi-square")
    # TV <= sqrt(chi^2) / 2, and under the diffusion chi^2 decays at twice the spectral gap.
    if start.chi_square <= 4 * tolerance**2:
        return Plan(1 / constants.require("smoothness")[0], 0, start.chi_square**0.5 / 2)
    time = math.log(start.chi_square / tolerance**2) / (2 * gap)
    found = plan(constants, start, tolerance / 2, "tv", time=time)
    return found._replace(error_bound=found.error_bound + tolerance / 2)


def _shortest(run: Callable[[int], Plan], allowed: float) -> Plan:
    """Narrow a range of step counts, keeping a run that is known to be enough."""
    too_few, enough = 0, run(MOST_STEPS)
    if not enough.error_bound <= allowed:
        raise ValueError(
            "With these constants, the bounds need over 2^53 steps for this tolerance."
        )
    trials: list[Plan] = []
    while enough.num_steps - too_few > (margin := max(1, too_few // 10_000)):
        count = _by_power_law(trials, allowed) if len(trials) < MOST_GUESSES else math.nan
        if not too_few <= count <= enough.num_steps:
            count = math.isqrt(too_few * enough.num_steps)
        trial = run(max(min(math.ceil(count), enough.num_steps - margin), too_few + margin))
        if trial.error_bound <= allowed:
            enough = trial
        else:
            too_few = trial.num_steps
        trials.append(trial)
    return enough


@np.errstate(all="ignore")
def _by_power_law(trials: list[Plan], allowed: float) -> float:
    """The steps that meet `allowed` if the bound is a power of them, as the nearest two suggest."""
    if len(trials) < 2:
        return math.nan
    counts, excesses = np.log([(x.num_steps, x.error_bound / allowed) for x in trials]).T
    first, second = np.argsort(np.abs(excesses))[:2]
    slope = (excesses[second] - excesses[first]) / (counts[second] - counts[first])
    return float(np.exp(counts[first] - excesses[first] / slope)) if -np.inf < slope else math.nan
