"""Threefry and Box-Muller in plain arithmetic, which the compiler fuses and vectorises.

`jax.random.normal` costs several times as much on a CPU: its rounds are not unrolled, it uses
half of the bits, and it inverts the error function.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = np.uint32(0x1BD11BDA)


@jax.jit
def threefry(key0: Array, key1: Array, word0: Array, word1: Array) -> tuple[Array, Array]:
    """Threefry-2x32 with 20 rounds (Salmon et al. 2011), bit for bit as in JAX."""
    keys = (key0, key1, key0 ^ key1 ^ _PARITY)
    word0, word1 = word0 + key0, word1 + key1
    for group in range(5):
        for shift in _ROTATIONS[group % 2]:
            word0 = word0 + word1
            word1 = ((word1 << np.uint32(shift)) | (word1 >> np.uint32(32 - shift))) ^ word0
        word0 = word0 + keys[(group + 1) % 3]
        word1 = word1 + (keys[(group + 2) % 3] + np.uint32(group + 1))
    return word0, word1


def words_per_number(dtype: DTypeLike) -> int:
    return np.dtype(dtype).itemsize // 4


def unit_interval(words: Sequence[Array], dtype: DTypeLike) -> Array:
    """A uniform number in (0, 1] from 32-bit words, the most significant first."""
    value = jnp.asarray(0.5, dtype)
    for word in reversed(words):
        value = (word.astype(dtype) + value) * 2.0**-32
    return value


@jax.jit
def box_muller(radial: Sequence[Array], angular: Sequence[Array]) -> tuple[Array, Array]:
    """Two independent standard normals: float32 from one word each, float64 from two."""
    dtype, terms = (np.float32, 6) if len(radial) == 1 else (np.float64, 11)
    radius = jnp.sqrt(-2 * _compute_log(unit_interval(radial, dtype)))
    # The top bit picks the half circle, and the others an angle within it.
    radius = jnp.where(angular[0] >> np.uint32(31) == 0, radius, -radius)
    phase = lax.bitcast_convert_type(angular[0] << np.uint32(1), np.int32).astype(dtype)
    if len(angular) > 1:
        phase = phase + 2 * unit_interval(angular[1:], dtype)
    angle = phase * (math.pi * 2.0**-32)
    cosine = _evaluate_polynomial(
        -angle * angle, [1 / math.factorial(2 * k) for k in range(terms + 1)]
    )
    sine = angle * _evaluate_polynomial(
        -angle * angle, [1 / math.factorial(2 * k + 1) for k in range(terms)]
    )
    return radius * cosine, radius * sine


def _compute_log(x: Array) -> Array:
    """The logarithm of a positive, normal float. A division here would split the fused kernel."""
    integer = np.dtype(f"int{8 * x.dtype.itemsize}")
    fraction_bits = int(np.finfo(x.dtype).nmant)
    root_half = np.asarray(math.sqrt(0.5), x.dtype).view(integer)
    bits = lax.bitcast_convert_type(x, integer) - root_half
    exponent = (bits >> fraction_bits).astype(x.dtype)
    mantissa = lax.bitcast_convert_type((bits & (2**fraction_bits - 1)) + root_half, x.dtype)
    offset = mantissa - 1
    fit = np.polynomial.Chebyshev.interpolate(
        lambda t: np.log1p(t) / t, 8 if x.dtype == np.float32 else 20, (0.5**0.5 - 1, 2**0.5 - 1)
    )
    coefficients = fit.convert(kind=np.polynomial.Polynomial).coef.real.astype(float).tolist()
    return exponent * math.log(2) + offset * _evaluate_polynomial(offset, coefficients)


def _evaluate_polynomial(x: Array, coefficients: Sequence[float]) -> Array:
    total = coefficients[-1] * x + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        total = total * x + coefficient
    return total
