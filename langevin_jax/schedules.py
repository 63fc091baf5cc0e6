"""Step sizes, temperatures and noise levels as functions of the step count.

Any such function will do, optax's included. These are pytrees, so new numbers compile nothing.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from langevin_jax.core.errors import is_concrete, validate_count, validate_positive

__all__ = ["cyclical", "geometric", "polynomial_decay"]


def polynomial_decay(first: float, delay: float = 1.0, power: float = 1 / 3) -> Partial:
    """first (1 + step / delay)^-power, for a step size whose bias dies away.

    Averages weighted by the step size, as `lj.TimeAverage`'s are, then converge for any power in
    (0, 1]. For `ula` and SGLD, 1/3 is the fastest (Teh, Thiery and Vollmer 2016).

    >>> round(float(polynomial_decay(0.1)(7)), 3)
    0.05
    """
    _require_all_positive(first=first, delay=delay, power=power)
    if is_concrete(power) and power > 1:
        raise ValueError(f"With power {power}, above 1, the steps add up to a finite time.")
    return Partial(_polynomial_decay, first * 1.0, delay * 1.0, power * 1.0)


def cyclical(peak: float, period: int) -> Partial:
    """A step size that falls from `peak` toward 0 along half a cosine, again every `period` steps.

    Long steps move between modes and short ones sample the mode they reach, so take draws with
    `record_every=period`. It finds modes but does not weigh them rightly (Zhang et al. 2020).

    >>> [round(float(cyclical(1.0, 4)(step)), 2) for step in range(5)]
    [1.0, 0.85, 0.5, 0.15, 1.0]
    """
    validate_positive("peak", peak)
    return Partial(_cyclical, peak * 1.0, np.int32(validate_count("period", period, least=2)))


def geometric(first: float, last: float, levels: int, hold: int = 1) -> Partial:
    """From `first` to `last` in `levels` values of equal ratio, each held for `hold` steps.

    It stays at `last` afterwards. As a temperature, it gives simulated annealing.

    >>> [round(float(geometric(4.0, 1.0, 3, hold=2)(step)), 2) for step in range(7)]
    [4.0, 4.0, 2.0, 2.0, 1.0, 1.0, 1.0]
    """
    _require_all_positive(first=first, last=last)
    levels, hold = validate_count("levels", levels, least=2), validate_count("hold", hold)
    return Partial(_geometric, first * 1.0, last * 1.0, np.int32(levels), np.int32(hold))


def _require_all_positive(**values: float) -> None:
    for name, value in values.items():
        validate_positive(name, value)


def _polynomial_decay(first: Array, delay: Array, power: Array, step: Array) -> Array:
    return first * (1 + step / delay) ** -power


def _cyclical(peak: Array, period: Array, step: Array) -> Array:
    # The sine of the steps that are left stays accurate as it nears zero.
    return peak * jnp.sin(jnp.pi / 2 * (period - step % period) / period) ** 2


def _geometric(first: Array, last: Array, levels: Array, hold: Array, step: Array) -> Array:
    done = jnp.minimum(step // hold, levels - 1) * jnp.ones_like(first) / (levels - 1)
    return first ** (1 - done) * last**done
