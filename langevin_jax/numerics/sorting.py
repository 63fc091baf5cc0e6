"""Sorting floats along the last axis, as `jax.numpy` does but several times faster on a CPU.

There XLA calls a comparison for each pair, unless it is asked for a stable sort of one array of
integers. So the floats are sorted as integers, and an order is carried in their low bits.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_take = functools.partial(jnp.take_along_axis, axis=-1, mode="promise_in_bounds")


@jax.custom_jvp
def sort(values: Array) -> Array:
    """Rising, with NaN last."""
    return _flip_negatives(lax.sort(_keys(values), is_stable=True)).view(values.dtype)


@sort.defjvp
def _sort_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    order = argsort(primals[0])
    return _take(primals[0], order), _take(tangents[0], order)


def argsort(values: Array) -> Array:
    """The indices that sort `values`. Equal values keep their order, but -0 comes before 0."""
    return lax.platform_dependent(
        _keys(lax.stop_gradient(values)),
        cpu=_order_by_digits,
        default=lambda keys: jnp.argsort(keys).astype(np.int32),
    )


def _keys(values: Array) -> Array:
    """Signed integers in the same order."""
    integer = np.dtype(f"int{8 * values.dtype.itemsize}")
    return jnp.where(
        jnp.isnan(values), np.iinfo(integer).max, _flip_negatives(values.view(integer))
    )


def _flip_negatives(bits: Array) -> Array:
    """Between a sign with a magnitude and two's complement, in either direction."""
    return jnp.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)


def _order_by_digits(keys: Array) -> Array:
    """A radix sort, lowest digit first. A digit is as much of a key as fits above an index."""
    index_bits, key_bits = (keys.shape[-1] - 1).bit_length(), 8 * keys.dtype.itemsize
    unsigned = (keys ^ np.iinfo(keys.dtype).min).view(f"uint{key_bits}")

    def order_by(digits: Array) -> Array:
        index = lax.broadcasted_iota(digits.dtype, digits.shape, digits.ndim - 1)
        packed = lax.sort(digits << index_bits | index, is_stable=True)
        return (packed & (2**index_bits - 1)).astype(np.int32)

    order = order_by(unsigned)
    for shift in range(key_bits - index_bits, key_bits, key_bits - index_bits):
        order = _take(order, order_by(_take(unsigned, order) >> shift))
    return order
