"""How a solver that returns a plain array fails: an exception when eager, NaN when traced."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from langevin_jax.core.errors import is_concrete, mask_with_nan, validate_positive
from langevin_jax.core.pytree import PyTree, pytree_dataclass, static
from langevin_jax.numerics.matrices import full_precision


class GridError(ValueError):
    """The grid cuts off mass, or is too coarse for the problem."""


class Fault(NamedTuple):
    """One way to fail. `message` is formatted with `measure`."""

    happened: ArrayLike
    message: str
    measure: ArrayLike = 0.0
    error: type[Exception] = ValueError


@pytree_dataclass
class _Report:
    happened: Array
    measures: Array
    wording: tuple[tuple[str, type[Exception]], ...] = static()


def any_fault(faults: Sequence[Fault]) -> Array:
    return jnp.any(jnp.array([jnp.any(fault.happened) for fault in faults]))


def guarded(*static_names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Compile a function that returns `(value, faults)` into one that returns the value or fails.

    The earliest fault in the list is the one raised, so causes go before their effects.
    """

    def decorate(solver: Callable[..., Any]) -> Callable[..., Any]:
        @functools.partial(jax.jit, static_argnames=static_names)
        @functools.wraps(solver)
        def compiled(*args: Any, **kwargs: Any) -> tuple[PyTree, _Report]:
            value, faults = full_precision(solver)(*args, **kwargs)
            report = _Report(
                jnp.array([jnp.any(fault.happened) for fault in faults]),
                jax.lax.stop_gradient(jnp.array([jnp.max(f.measure) for f in faults], float)),
                tuple((fault.message, fault.error) for fault in faults),
            )
            return mask_with_nan(~report.happened.any(), value), report

        def call(*args: Any, **kwargs: Any) -> PyTree:
            value, report = compiled(*args, **kwargs)
            if is_concrete(report) and (happened := np.asarray(report.happened)).any():
                first = int(happened.argmax())
                message, error = report.wording[first]
                raise error(message.format(float(report.measures[first])))
            return value

        return call

    return decorate


def positive_settings(**settings: ArrayLike) -> list[Fault]:
    """Refuse settings that are not single, finite, positive numbers."""
    faults = []
    for name, value in settings.items():
        validate_positive(name, value)
        valid = jnp.isfinite(value) & (jnp.asarray(value) > 0)
        faults.append(Fault(~valid, f"{name} must be finite and positive, not {{:g}}.", value))
    return faults
