"""Calling NumPy code in float64 from traced code."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def on_host(function: Callable[..., np.ndarray], size: int, *arguments: Any) -> Array:
    """`function(*arguments)`, a vector of `size` floats, as a constant to derivatives.

    Arrays cross as raw bits, since the thread that runs a callback does not see `jax.enable_x64`.
    """
    dtype = jnp.result_type(*jax.tree.leaves(arguments))

    def encode(array: Array) -> Array:
        return lax.bitcast_convert_type(lax.stop_gradient(array).astype(dtype), jnp.uint16)

    def decode(bits: Any) -> np.ndarray:
        return np.ascontiguousarray(bits).view(dtype)[..., 0].astype(np.float64)

    def call(*encoded: Any) -> np.ndarray:
        values = jax.tree.map(decode, encoded)
        with np.errstate(all="ignore"):
            finite = all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(values))
            result = function(*values) if finite else np.full(size, np.nan)
            return result.astype(dtype).reshape(size, 1).view(np.uint16)

    shape = jax.ShapeDtypeStruct((size, dtype.itemsize // 2), jnp.uint16)
    bits = jax.pure_callback(
        call, shape, *jax.tree.map(encode, arguments), vmap_method="sequential"
    )
    return lax.bitcast_convert_type(bits, dtype)
