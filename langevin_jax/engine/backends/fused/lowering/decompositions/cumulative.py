"""Decompositions of the cumulative reductions."""

import functools
import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from langevin_jax.engine.backends.fused.lowering.decompositions.registration import (
    register_decomposition,
)
from langevin_jax.engine.backends.fused.lowering.reductions import get_identity

MAX_CUMULATIVE_BLOCK = 32
_REDUCTIONS = {
    "add": lax.reduce_sum,
    "mul": lax.reduce_prod,
    "max": lax.reduce_max,
    "min": lax.reduce_min,
}


def _pad_last_axis(x: Array, fill: Array, low: int, high: int) -> Array:
    return lax.pad(x, fill, [(0, 0, 0)] * (x.ndim - 1) + [(low, high, 0)])


def _accumulate_blocks(operation: str, x: Array) -> Array:
    """Along the last axis: a masked reduction within each block, then one over the blocks."""
    length = x.shape[-1]
    # A C++ compiler removes the addition of -0.0, but not that of 0.0.
    identity = jnp.array(-0.0 if operation == "add" else get_identity(operation, x.dtype), x.dtype)
    if length <= MAX_CUMULATIVE_BLOCK:
        terms = jnp.where(jnp.tri(length, dtype=bool), x[..., None, :], identity)
        return _REDUCTIONS[operation](terms, (x.ndim,))
    width = min(MAX_CUMULATIVE_BLOCK, math.isqrt(length))
    padded = _pad_last_axis(x, identity, 0, -length % width)
    blocks = _accumulate_blocks(operation, padded.reshape(*x.shape[:-1], -1, width))
    offsets = _pad_last_axis(_accumulate_blocks(operation, blocks[..., -1]), identity, 1, -1)
    combined = getattr(lax, operation)(blocks, offsets[..., None])
    return combined.reshape(padded.shape)[..., :length]


def _accumulate_log_sums(x: Array) -> Array:
    """Along the last axis, by a Hillis-Steele scan."""
    for step in range((x.shape[-1] - 1).bit_length()):
        x = jnp.logaddexp(x, _pad_last_axis(x, jnp.array(-jnp.inf, x.dtype), 2**step, -(2**step)))
    return x


def _accumulate_axis(
    accumulate: Callable[[Array], Array], x: Array, *, axis: int, reverse: bool
) -> Array:
    x = jnp.moveaxis(jnp.flip(x, axis) if reverse else x, axis, -1)
    result = jnp.moveaxis(accumulate(x), -1, axis)
    return jnp.flip(result, axis) if reverse else result


register_decomposition("cumlogsumexp")(functools.partial(_accumulate_axis, _accumulate_log_sums))
for _suffix, _operation in {"sum": "add", "prod": "mul", "max": "max", "min": "min"}.items():
    _accumulate = functools.partial(_accumulate_blocks, _operation)
    register_decomposition(f"cum{_suffix}")(functools.partial(_accumulate_axis, _accumulate))
