"""Detecting a function that subtracts a large offset from data after its rounding to 32 bits."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from langevin_jax.core.traced_function import TracedFunction
from langevin_jax.core.user_data import ENABLE_X64, MAX_ROUNDING_FRACTION

MIN_OFFSET = 1e4
"""Smaller values are not checked, so ordinary data costs no pass over its entries."""
_VALUE_PRESERVING_PRIMITIVES = ("broadcast_in_dim", "convert_element_type", "reshape", "squeeze")


def validate_cancellation(
    function: TracedFunction, first_index: int, leaves: Sequence[Any]
) -> None:
    """Raise if rounding corrupts the difference between a 64-bit leaf and a scalar offset.

    Args:
        first_index: Of the first of `leaves` among the leaves of the function's arguments.
        leaves: Consecutive argument leaves, before their conversion to 32 bits.
    """
    if (jaxpr := function.program.jaxpr) is None:
        return
    variables = jaxpr.invars[len(function.leaves) + first_index :]
    pairs = zip(variables, leaves, strict=False)
    values = {variable: np.asarray(x) for variable, x in pairs if _is_large_and_narrowed(x)}

    def read_value(atom: Any) -> Any:
        return np.asarray(atom.val) if isinstance(atom, Literal) else values.get(atom)

    for equation in jaxpr.eqns if values else ():
        name, operands = equation.primitive.name, list(map(read_value, equation.invars))
        if any(operand is None for operand in operands):
            continue
        if name in _VALUE_PRESERVING_PRIMITIVES:
            values[equation.outvars[0]] = operands[0]
        elif name in ("add", "sub") and getattr(equation.outvars[0].aval, "dtype", 0) == np.float32:
            left, right = (operand.astype(np.float64).ravel() for operand in operands)
            if 1 in (left.size, right.size):
                _validate_difference(left, right if name == "sub" else -right)


def _is_large_and_narrowed(leaf: Any) -> bool:
    """An offset that cancels an array is close to all its entries, so one entry decides."""
    if not isinstance(leaf, float | np.ndarray | np.generic):
        return False
    array = np.asarray(leaf)
    if array.dtype.kind not in "iuf" or not array.size or abs(array.flat[0]) < MIN_OFFSET:
        return False
    return jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype


def _validate_difference(left: np.ndarray, right: np.ndarray) -> None:
    with np.errstate(invalid="ignore", over="ignore"):
        exact = left - right
        errors = np.abs(left.astype(np.float32) - right.astype(np.float32) - exact)
    is_finite = np.isfinite(exact)
    error, magnitude = (x.max(where=is_finite, initial=0) for x in (errors, np.abs(exact)))
    if error > MAX_ROUNDING_FRACTION * magnitude:
        raise ValueError(
            f"The function subtracts an offset from the 64-bit leaf of data that is near "
            f"{abs(left[0]):.10g}. Rounding to float32 changes the result, of magnitude "
            f"{magnitude:.3g}, by {error:.3g}. Subtract the offset before passing the data, or "
            f"{ENABLE_X64}."
        )
