"""Detecting a coordinate whose scale is below the floating-point spacing at its value."""

from typing import Any

import jax.numpy as jnp

USE_FLOAT64 = "use float64 (jax.config.update('jax_enable_x64', True), with a float64 start)"


def is_unresolved(length: Any, values: Any, spacings: Any) -> Any:
    """Whether `length` is below `spacings` times the floating-point spacing at each of `values`."""
    return length < spacings * jnp.finfo(values.dtype).eps * abs(values)


def make_precision_error(quantity: str) -> ValueError:
    return ValueError(
        f"A coordinate's scale is so small relative to its magnitude that rounding error "
        f"invalidates {quantity}. Centre it, or {USE_FLOAT64}."
    )
