"""Bounds on a whole ULA run from constants alone, with no simulation.

`num_steps` is a number, or up to 1,000 of them. The cost does not grow with its size.
"""

import functools
from typing import Any

import numpy as np

from langevin_jax.core.constants import Constants
from langevin_jax.core.errors import is_concrete, validate_positive
from langevin_jax.theory import moments
from langevin_jax.theory.arithmetic import (
    assume,
    formula,
    geometric,
    namespace,
    step_below,
    times,
    whole,
)
from langevin_jax.theory.bound import Bound
from langevin_jax.theory.fisher import fisher_average, fisher_lipschitz
from langevin_jax.theory.initial import InitialLaw, require_gradient
from langevin_jax.theory.steps import StepStatistics, best_step, mou_step

# Runs up to this long are summed step by step. Longer ones are cut into this many geometrically
# growing stretches, and each step is charged the worst statistics of its stretch.
NUM_STRETCHES = 4096


@formula
def kl_to_diffusion(
    constants: Constants, start: InitialLaw, step_size: Any, num_steps: Any
) -> Bound:
    """Explicit forms of Theorems 1 and 2: KL(ULA's law, the diffusion's at the same time).

    It sums `best_step` over the Lipschitz Fisher recursion and moment bounds, for hL <= 1. The
    moments come from dissipativity and the start's moments (Theorem 1), or from the start's mean
    and mean square of a non-negative potential (Theorem 2); given both, the lower are used.

    >>> known = Constants(1, 1.0, 0.0, strong_convexity=1.0, drift_at_origin=0.0)
    >>> print(f"{kl_to_diffusion(known, InitialLaw.point(2.0), 0.01, 100).kl:.4e}")
    2.4164e-04
    """
    conditions = _conditions(constants, start, step_size, num_steps, 1)
    return Bound.bind_argument(
        conditions, _sum_of_steps(constants, start, step_size, num_steps, 0.0)
    )


@formula
def kl_to_target(constants: Constants, start: InitialLaw, step_size: Any, num_steps: Any) -> Bound:
    """An explicit form of Theorem 3: KL(ULA's law, the target), for hL <= 1.

    It iterates KL' = exp(-rho h) KL + 2 `best_step`. Beyond what `kl_to_diffusion` needs, it needs
    the log-Sobolev constant rho and the start's KL. For a drift that is no gradient, the target
    is the diffusion's stationary law.
    """
    (rho,), (initial,) = constants.completed().require("log_sobolev"), start.require("kl")
    conditions = _conditions(constants, start, step_size, num_steps, 1)
    remembered = _remembered(initial, rho * step_size * num_steps)
    added = _sum_of_steps(constants, start, step_size, num_steps, rho * step_size)
    return Bound.bind_argument(conditions, remembered + 2 * added)


@formula
def kl_to_diffusion_closed_form(
    constants: Constants, start: InitialLaw, step_size: Any, num_steps: Any
) -> Bound:
    """Theorem 1 by the route of Mou et al., with constants made explicit.

    It assumes hL <= 1/8 and h <= m / (2 L^2), and is far looser than `kl_to_diffusion`.
    """
    L, m, _, A = constants.completed().require(*moments.DISSIPATIVE)
    h, conditions = step_size, _conditions(constants, start, step_size, num_steps, 1 / 8)
    drift = A + L * moments.moment_radius(constants, start, h)
    fisher = fisher_average(constants, h, start.fisher_information, num_steps)
    each = mou_step(constants, h, StepStatistics(fisher, drift**2, drift**4))
    conditions |= moments.contracting(h, L, m) | whole(num_steps, 1)
    return Bound.bind_argument(
        conditions, (L * h) ** 2 * constants.dimension / 4 + num_steps * each
    )


@formula
def kl_to_target_first_order(
    constants: Constants, start: InitialLaw, step_size: Any, num_steps: Any
) -> Bound:
    """Vempala and Wibisono's exp(-rho t) KL_0 + 8 h d L^2 / rho, for h <= rho / (4 L^2).

    Its bias is of order h, not h^2, but it needs neither moments nor a Lipschitz Hessian.
    """
    require_gradient(constants)
    L, rho = constants.completed().require("smoothness", "log_sobolev")
    (initial,), h = start.require("kl"), step_size
    conditions = _conditions(constants, start, h, num_steps, 1)
    conditions["step_size <= log_sobolev / (4 smoothness^2)"] = 4 * h * L**2 <= rho
    bias = 8 * h * constants.dimension * L**2 / rho
    return Bound.bind_argument(conditions, _remembered(initial, rho * h * num_steps) + bias)


def _remembered(kl: Any, decay: Any) -> Any:
    xp = namespace(kl)
    return xp.exp(xp.log(kl) - decay)  # an infinite KL stays so, however small exp(-decay) is


def _conditions(
    constants: Constants, start: InitialLaw, step_size: Any, num_steps: Any, limit: float
) -> dict[str, Any]:
    if not isinstance(start, InitialLaw):
        raise TypeError("start must be an InitialLaw, such as InitialLaw.point(position).")
    validate_positive("step_size", step_size)
    if num_steps.size > 1000:
        raise ValueError(f"num_steps may hold up to 1,000 numbers, not {num_steps.size:,}.")
    (smoothness,) = constants.require("smoothness")
    conditions = step_below(limit, step_size, smoothness) | whole(num_steps)
    assume(conditions)
    return conditions | start.conditions(constants)


def _sum_of_steps(
    constants: Constants, start: InitialLaw, step_size: Any, num_steps: Any, decay: Any
) -> Any:
    """The sum of `best_step`, each discounted by exp(-decay) for every later step."""
    xp, end = namespace(num_steps), num_steps[..., None]
    size = int(np.clip(end.max(), 1, NUM_STRETCHES)) if is_concrete(end) else NUM_STRETCHES
    index = xp.arange(size, dtype=end.dtype)
    first = xp.minimum(xp.maximum(index, xp.floor(xp.expm1(xp.log1p(end) * index / size))), end)
    after = xp.concatenate([first[..., 1:], end], -1)
    last = xp.maximum(after - 1, first)

    # The Fisher recursion is monotone, so its worst value is at one end of a stretch.
    ends = fisher_lipschitz(constants, step_size, start.fisher_information, xp.stack([first, last]))
    drift = _drift_moments(constants, start, step_size, first, last)
    each = best_step(constants, step_size, StepStatistics(ends.max(0), *drift))
    weight = geometric(xp.expm1(-decay), after - first)[1] * xp.exp(-decay * (end - after))
    return times(weight, each).sum(-1)


def _drift_moments(
    constants: Constants, start: InitialLaw, step_size: Any, first: Any, last: Any
) -> list[Any]:
    routes = []
    if constants.completed().dissipativity is not None and start.fourth_moment is not None:
        position = moments.dissipative_moments(constants, start, step_size, first, last)
        routes.append(moments.drift_moments(constants, *position))
    if start.mean_potential is not None:
        routes.append(moments.nonnegative_drift_moments(constants, start, step_size, last))
    if not routes:
        raise ValueError(
            "This bound needs moments: either the target's dissipativity with the start's "
            "fourth_moment, or the start's mean_potential and mean_square_potential."
        )
    return [functools.reduce(namespace(first).minimum, each) for each in zip(*routes, strict=True)]
