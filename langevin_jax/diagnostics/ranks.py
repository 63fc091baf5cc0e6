"""Normal scores of ranks, with tied values sharing their average rank.

This is the one step that NumPy and JAX do differently, since its cost is in the sort.
"""

import functools
import statistics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from langevin_jax.numerics.sorting import argsort


def sort_and_score(rows: Any) -> tuple[Any, Any]:
    """Each row sorted, and the normal score of each entry within its row (Blom's offsets)."""
    return _with_numpy(rows) if isinstance(rows, np.ndarray) else _with_jax(rows)


def _level(doubled_rank: Any, size: int) -> Any:
    """The probability for a rank, counted from zero and doubled so that averages are whole."""
    return (doubled_rank / 2 + 5 / 8) / (size + 1 / 4)


def _with_jax(rows: Array) -> tuple[Array, Array]:
    size, order = rows.shape[1], argsort(rows)
    ordered = jnp.take_along_axis(rows, order, 1, mode="promise_in_bounds")
    earlier, later = _count_ties(ordered)
    below = 2 * jnp.arange(size, dtype=np.int32) + later - earlier
    above = 2 * (size - 1) - below
    # Levels near 1 have few digits, so count from the nearer end.
    level = _level(jnp.minimum(below, above).astype(rows.dtype), size)
    scores = jnp.sign(above - below).astype(rows.dtype) * jax.scipy.special.ndtri(level)
    return ordered, jnp.put_along_axis(jnp.zeros_like(rows), order, scores, 1, inplace=False)


def _count_ties(ordered: Array) -> tuple[Array, Array]:
    """How many equal entries come before each, and after it.

    Each turn looks twice as far. Ties are short, so that is cheaper than a cumulative maximum.
    """

    def double(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        reach, earlier, later = carry
        earlier += jnp.where(earlier == reach, jnp.roll(earlier, reach, 1), 0)
        later += jnp.where(later == reach, jnp.roll(later, -reach, 1), 0)
        return 2 * reach, earlier, later

    is_tied = (ordered[:, 1:] == ordered[:, :-1]).astype(np.int32)
    earlier, later = (jnp.pad(is_tied, ((0, 0), sides)) for sides in ((1, 0), (0, 1)))
    start = jnp.int32(1), earlier, later
    return jax.lax.while_loop(lambda carry: carry[1].max() == carry[0], double, start)[1:]


def _with_numpy(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    count, size = rows.shape
    table, order = _score_table(size, rows.dtype), _flat_order(rows)
    ordered = rows.take(order, mode="clip")
    scores = np.tile(table[::2], count)

    repeats = np.zeros(rows.size + 1, bool)
    np.equal(ordered[:, 1:], ordered[:, :-1], out=repeats[:-1].reshape(count, size)[:, 1:])
    first, last = np.flatnonzero(repeats[1:] != repeats[:-1]).reshape(-1, 2).T
    tied = np.flatnonzero(repeats[1:] | repeats[:-1])
    scores[tied] = np.repeat(table[(first + last) % (2 * size)], last - first + 1)

    unsorted = np.empty_like(scores)
    unsorted[order.ravel()] = scores
    return ordered, unsorted.reshape(count, size)


def _flat_order(rows: np.ndarray) -> np.ndarray:
    """The indices into the flattened array that sort each row."""
    if rows.dtype != np.float32 or rows.size >= 2**32:
        return np.argsort(rows) + np.arange(0, rows.size, rows.shape[1])[:, None]
    # Sorting one integer that holds both a value's bits and its index is faster than `argsort`.
    bits = rows.view(np.int32)
    keys = (bits ^ ((bits >> 31) & 0x7FFFFFFF)).astype(np.int64)
    keys <<= 32
    keys |= np.arange(rows.size).reshape(rows.shape)
    keys.sort()
    keys &= 0xFFFFFFFF
    return keys


@functools.lru_cache(maxsize=4)
def _score_table(size: int, dtype: np.dtype) -> np.ndarray:
    """The score for each doubled rank. Importing SciPy for it would cost more than computing it."""
    levels = map(float, _level(np.arange(size), size))
    lower = np.fromiter(map(statistics.NormalDist().inv_cdf, levels), dtype, size)
    return np.concatenate([lower, -lower[-2::-1]])
