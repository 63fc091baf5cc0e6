"""Random rows of a data set."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from langevin_jax.core.noise import Counters, NoiseSpec

ONE_WORD_ROWS = 2**22
"""Up to this many rows, 32 random bits make all rows equally likely to within 0.1%."""


@dataclasses.dataclass(frozen=True)
class Rows(NoiseSpec):
    """Independent integers from 0 to `count` - 1.

    They are floor(u count), not a remainder, which would favour the first rows of sorted data.
    """

    count: int = dataclasses.field(kw_only=True)

    def pair(self, counters: Counters, dtype: DTypeLike) -> tuple[Array, Array]:
        even, odd = counters.words(1 if self.count <= ONE_WORD_ROWS else 2)
        return self.scale(*even), self.scale(*odd)

    def scale(self, word: Array, finer: Array | None = None) -> Array:
        row = _high_word(word, self.count)
        if finer is not None:
            low = word * np.uint32(self.count)
            row += low + _high_word(finer, self.count) < low  # the carry
        return row.astype(jnp.int32)


def _high_word(word: Array, factor: int) -> Array:
    """The top half of a 64-bit product, which JAX cannot hold by default."""
    half, mask = np.uint32(16), np.uint32(0xFFFF)
    top, bottom = map(np.uint32, divmod(factor, 2**16))
    middle = (word >> half) * bottom + ((word & mask) * bottom >> half)
    other = (word & mask) * top + (middle & mask)
    return (word >> half) * top + (middle >> half) + (other >> half)
