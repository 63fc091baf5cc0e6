"""Lets one formula run in NumPy float64 on plain numbers, and in JAX on its arrays and tracers."""

import functools
import operator
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from langevin_jax.core.errors import is_concrete
from langevin_jax.core.structure import is_number_list

P = ParamSpec("P")
R = TypeVar("R")


def namespace(*values: Any) -> Any:
    leaves = jax.tree.leaves(values)
    return jnp if any(isinstance(leaf, jax.Array | jax.core.Tracer) for leaf in leaves) else np


def formula[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Pass concrete arguments in NumPy float64, or all as JAX floats if any is traced.

    Infinite bounds are legitimate, so NumPy's warnings about them are off.
    """

    @functools.wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> R:
        convert = _for_numpy if is_concrete(args, kwargs) else _for_jax
        args, kwargs = jax.tree.map(convert, (args, kwargs), is_leaf=is_number_list)
        with np.errstate(all="ignore"):
            return function(*args, **kwargs)

    return wrapped


def _for_numpy(value: Any) -> Any:
    return np.asarray(value, np.float64)[()]


def _for_jax(value: Any) -> Any:
    # Plain numbers stay weakly typed, so float32 statistics keep their type with x64 on.
    return jnp.asarray(float(value) if isinstance(value, int) else value) * 1.0


def where(condition: Any, value: Any, otherwise: Any) -> Any:
    return namespace(condition, value, otherwise).where(condition, value, otherwise)[()]


def times(factor: Any, value: Any) -> Any:
    """A product in which a zero factor cancels an infinite value."""
    return factor * where((factor == 0) & (value == np.inf), 0, value)


def geometric(change: Any, count: Any) -> tuple[Any, Any]:
    """a^count, and the sum of the lower powers, for a = 1 + change. Accurate for tiny changes."""
    xp = namespace(change, count)
    exponent = times(count, -xp.log1p(change))
    total = -xp.expm1(-exponent) / where(change == 0, 1, -change)
    return xp.exp(-exponent), where(change == 0, count, total)


def assume(conditions: dict[str, Any]) -> Any:
    """Refuse if a concrete condition fails, and return whether all hold."""
    for statement, holds in conditions.items():
        if holds is not np.True_ and is_concrete(holds) and not np.all(holds):
            raise ValueError(f"This result assumes that {statement}, which does not hold here.")
    return functools.reduce(operator.and_, conditions.values())


def provided(conditions: dict[str, Any], value: Any) -> Any:
    """`value` if the conditions hold; otherwise a refusal, or NaN under a trace."""
    holds = assume(conditions)
    if holds is np.True_:
        return value
    return jax.tree.map(lambda leaf: where(holds, leaf, np.nan), value)


def step_below(limit: float, step_size: Any, smoothness: Any) -> dict[str, Any]:
    """The usual step restriction, as conditions for `assume`."""
    return {
        "step_size > 0": step_size > 0,
        f"0 <= step_size * smoothness <= {limit:g}": (smoothness >= 0)
        & (step_size * smoothness <= limit),
    }


def whole(num_steps: Any, least: int = 0) -> dict[str, Any]:
    holds = (num_steps >= least) & (num_steps - namespace(num_steps).floor(num_steps) == 0)
    return {f"num_steps is a whole number, at least {least}": holds}
