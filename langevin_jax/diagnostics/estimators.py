"""Effective sample size and R-hat of series shaped (..., chain, draw), in NumPy or JAX.

The definitions are those of Vehtari et al. (2021) and, for nested R-hat, Margossian et al. (2024).
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

LEAST_TO_SPLIT = 4
# With fewer draws than this, Geyer's rule has no lags to sum and would report a huge ESS.
LEAST_FOR_LAGS = 10


def namespace(array: Any) -> Any:
    return np if isinstance(array, np.ndarray | np.generic) else jnp


def _halves(series: Any) -> Any:
    """The halves of each chain as neighbouring chains. Long enough chains have an even length."""
    *batch, chains, length = series.shape
    return series if length < LEAST_TO_SPLIT else series.reshape(*batch, 2 * chains, length // 2)


def _centre(series: Any) -> tuple[Any, Any]:
    """Means along the last axis, and deviations from them."""
    xp, length = namespace(series), series.shape[-1]
    # A product is far faster than a reduction along short rows, but sums long ones less exactly.
    total = series @ xp.ones(length, series.dtype) if length <= 256 else series.sum(-1)
    return total / length, series - total[..., None] / length


def _variance(series: Any) -> Any:
    """The unbiased variance along the last axis; NaN of a single value."""
    return (_centre(series)[1] ** 2).sum(-1) / (series.shape[-1] - 1)


def chain_moments(series: Any, *, split: bool = True) -> tuple[Any, Any]:
    """Each chain's mean, and the variance within a chain averaged over chains."""
    means, deviations = _centre(_halves(series) if split else series)
    chains, length = deviations.shape[-2:]
    return means, (deviations**2).sum((-2, -1)) / (chains * max(length - 1, 1))


def split_rhat(means: Any, within: Any, length: int) -> Any:
    """From `chain_moments` of the halves of chains that have `length` draws."""
    if length < LEAST_TO_SPLIT:
        return within * math.nan
    return (1 - 2 / length + _variance(means) / within) ** 0.5


def grouped_rhat(means: Any, within: Any, num_groups: int) -> Any:
    """Nested R-hat from `chain_moments`, for groups of consecutive chains."""
    group_means, between_chains = chain_moments(
        means.reshape(*means.shape[:-1], num_groups, -1), split=False
    )
    return (1 + _variance(group_means) / (within + between_chains)) ** 0.5


def effective_size(series: Any) -> Any:
    """The number of independent draws whose mean would be as precise."""
    xp, (chains, length) = namespace(series), series.shape[-2:]
    size = chains * length
    if length < LEAST_FOR_LAGS:
        total = _variance(series.reshape(*series.shape[:-2], size))
        return xp.minimum(chains * total / _variance(_centre(series)[0]), size)
    means, deviations = _centre(_halves(series))
    products = _lagged_products(deviations) / size
    within = products[..., :1] * (length / (length - 2))
    total = products[..., :1] + _variance(means)[..., None]
    time = _geyer_time(1 - (within - products) / total)
    return xp.where(total[..., 0] > 0, size / xp.maximum(time, 1 / math.log10(size)), math.nan)


def _lagged_products(series: Any) -> Any:
    """For each lag, the sum over chains and draws of x[t] x[t + lag]."""
    xp, (*batch, chains, length) = namespace(series), series.shape
    if length > min(256, 4 * chains):
        padded = 2 ** math.ceil(math.log2(2 * length))
        spectrum = xp.fft.rfft(series, padded)
        return xp.fft.irfft((spectrum.real**2 + spectrum.imag**2).sum(-2))[..., :length]
    # For many short chains, sum the Gram matrix's diagonals. Rereading its rows one entry longer
    # turns the diagonals into columns.
    upper = xp.tri(length, dtype=series.dtype).T.ravel()
    gram = (series.mT @ series).reshape(*batch, length**2) * upper
    skewed = xp.concatenate([gram, xp.zeros((*batch, length), gram.dtype)], -1)
    return skewed.reshape(*batch, length, length + 1).sum(-2)[..., :length]


def _geyer_time(correlation: Any) -> Any:
    """Integrated autocorrelation time by Geyer's initial monotone sequence, as Stan ends it."""
    xp = namespace(correlation)
    last = (correlation.shape[-1] - 3) // 2
    pair = xp.arange(last + 1)
    even = xp.where(pair == 0, 1, correlation[..., : 2 * last + 1 : 2])
    sums = even + correlation[..., 1 : 2 * last + 2 : 2]
    stop = xp.where(sums > 0, last, pair).min(-1, keepdims=True)
    falling = np.minimum.accumulate(sums, -1) if xp is np else lax.cummin(sums, sums.ndim - 1)
    closing = xp.where((pair == stop) & ((even > 0) | (sums >= 0)), even, 0)
    return xp.where(pair < stop, 2 * falling, closing).sum(-1) - 1
