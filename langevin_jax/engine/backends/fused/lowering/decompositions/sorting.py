"""Decompositions of the primitives that order elements."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from langevin_jax.engine.backends.fused.graph import UnsupportedProgramError
from langevin_jax.engine.backends.fused.lowering.decompositions.registration import (
    register_decomposition,
)

MAX_SORTED_LENGTH = 1024
"""A sort compares all pairs of elements."""


def _find_extremum(
    reduce: Callable[..., Array], x: Array, *, axes: tuple[int], index_dtype: Any
) -> Array:
    """The index of the first NaN, or else of the first element that `reduce` selects."""
    (axis,) = axes
    is_extremum = (x == reduce(x, axis, keepdims=True)) | jnp.isnan(x)
    indices = lax.broadcasted_iota(jnp.int32, x.shape, axis)
    return jnp.where(is_extremum, indices, x.shape[axis] - 1).min(axis).astype(index_dtype)


for _name, _reduce in {"argmax": jnp.max, "argmin": jnp.min}.items():
    register_decomposition(_name, stores_operands=True)(functools.partial(_find_extremum, _reduce))


def _compute_order_keys(x: Array) -> Array:
    """Integers in the order of `x`. For floats that is the total order, from -NaN to +NaN."""
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return x
    bits = lax.bitcast_convert_type(x, jnp.dtype(f"int{8 * x.dtype.itemsize}"))
    return jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits)


def _compute_sorting_indices(keys: Sequence[Array], count: int) -> Array:
    """The first `count` indices of a stable lexicographic sort along the last axis."""
    length = keys[0].shape[-1]
    if length > MAX_SORTED_LENGTH:
        raise UnsupportedProgramError(
            f"it sorts {length} elements, and the limit is {MAX_SORTED_LENGTH}"
        )
    indices = lax.iota(jnp.int32, length)
    precedes = indices < indices[:, None]
    for key in reversed(keys):
        other, own = key[..., None, :], key[..., None]
        precedes = jnp.where(other == own, precedes, other < own)
    ranks = precedes.sum(-1, jnp.int32)
    return jnp.where(ranks[..., None, :] == indices[:count, None], indices, 0).max(-1)


def _take_along_last_axis(x: Array, indices: Array) -> Array:
    return jnp.take_along_axis(x, indices.astype(jnp.uint32), -1, mode="promise_in_bounds")


@register_decomposition("sort", stores_operands=True)
def _sort_operands(*operands: Array, dimension: int, num_keys: int, **_: Any) -> list[Array]:
    def compute_keys(x: Array) -> Array:
        """`sort` treats -0 as equal to 0, and every NaN as greater than infinity."""
        if jnp.issubdtype(x.dtype, jnp.floating):
            x = jnp.where(jnp.isnan(x), jnp.nan, jnp.where(x == 0, 0, x))
        return _compute_order_keys(x)

    moved = [jnp.moveaxis(x, dimension, -1) for x in operands]
    keys = list(map(compute_keys, moved[:num_keys]))
    indices = _compute_sorting_indices(keys, moved[0].shape[-1])
    return [jnp.moveaxis(_take_along_last_axis(x, indices), -1, dimension) for x in moved]


@register_decomposition("top_k", stores_operands=True)
def _select_largest(x: Array, *, k: int, axis: int, **_: Any) -> list[Array]:
    x = jnp.moveaxis(x, axis, -1)
    indices = _compute_sorting_indices([~_compute_order_keys(x)], k)
    return [jnp.moveaxis(y, -1, axis) for y in (_take_along_last_axis(x, indices), indices)]
