"""The draws of some parameters, and the quantities that their diagnostics share."""

import math
from functools import cached_property
from typing import Any

import numpy as np

from langevin_jax.diagnostics import estimators
from langevin_jax.diagnostics.ranks import sort_and_score
from langevin_jax.numerics.sorting import sort

TAILS = (0.05, 0.95)
# Chains that never move are called stuck if rejections alone would do that less often than this.
STUCK_BY_CHANCE = 1e-3


class Block:
    """Draws shaped (parameter, chain, draw), in NumPy or JAX. Each sort is done once, if at all."""

    def __init__(self, values: Any) -> None:
        self.xp = estimators.namespace(values)
        self.values = values
        self.rows = values.reshape(len(values), -1)
        self.even = self.trim(values)

    def trim(self, series: Any) -> Any:
        """Drop the middle draw of chains that could not otherwise be halved."""
        length = series.shape[-1]
        if length % 2 == 0 or length < estimators.LEAST_TO_SPLIT:
            return series
        return self.xp.concatenate([series[..., : length // 2], series[..., length // 2 + 1 :]], -1)

    @cached_property
    def standardised(self) -> tuple[Any, Any, Any]:
        """Mean, standard deviation, and the draws in those units.

        Shifting and scaling first keeps float32 accurate far from zero, and squares in range.
        """
        origin = self.rows[:, :1]
        shifted = self.rows - origin
        scale = abs(shifted).max(1, keepdims=True)
        shifted /= self.xp.where(scale > 0, scale, 1)
        centre = shifted.mean(1, keepdims=True)
        shifted -= centre
        spread = ((shifted**2).sum(1, keepdims=True) / (shifted.shape[1] - 1)) ** 0.5
        shifted /= spread
        mean, sd = origin + scale * centre, scale * spread
        return mean[:, 0], sd[:, 0], shifted.reshape(self.values.shape)

    @cached_property
    def _ranked(self) -> tuple[Any, Any]:
        return sort_and_score(self.even.reshape(len(self.even), -1))

    @property
    def scores(self) -> Any:
        """The normal scores of the draws' ranks."""
        return self._ranked[1].reshape(self.even.shape)

    @cached_property
    def _ordered(self) -> Any:
        if "_ranked" in vars(self) and self.even is self.values:
            return self._ranked[0]
        return (np.sort if self.xp is np else sort)(self.rows)  # cheaper than ranking

    def quantile(self, level: float) -> Any:
        return _interpolate(self._ordered, level)

    def tail_indicators(self) -> list[Any]:
        """Whether each draw is at most the 5% quantile, and at most the 95% quantile."""
        edges = [self._ordered[:, int(level * (self.rows.shape[1] - 1))] for level in TAILS]
        return [self.even <= edge[:, None, None] for edge in edges]

    @cached_property
    def _score_moments(self) -> tuple[Any, Any]:
        """`chain_moments` of the scores of the draws, and of their distances from the median."""
        rows = self.even.reshape(len(self.even), -1)
        folded = sort_and_score(abs(rows - _interpolate(self._ranked[0], 0.5)[:, None]))[1]
        return estimators.chain_moments(
            self.xp.stack([self.scores, folded.reshape(self.even.shape)])
        )

    def rhat(self) -> Any:
        both = estimators.split_rhat(*self._score_moments, self.even.shape[-1])
        return self.flag(self.xp.fmax(*both), math.inf)

    def nested_rhat(self, num_groups: int, rank_normalise: bool = True) -> Any:
        if rank_normalise:
            value = self.xp.fmax(*estimators.grouped_rhat(*self._score_moments, num_groups))
        else:
            moments = estimators.chain_moments(self.standardised[2], split=False)
            value = estimators.grouped_rhat(*moments, num_groups)
        return self.flag(value, math.inf)

    def effective_sizes(self, *series: Any) -> Any:
        """One row for each series derived from the draws."""
        stack = self.xp.stack(list(map(self.trim, series)), dtype=self.values.dtype)
        return self.flag(estimators.effective_size(stack))

    @cached_property
    def finite(self) -> Any:
        return self.xp.isfinite(self.rows).all(1)

    @cached_property
    def stuck(self) -> Any:
        """Whether some chain never moves, although the others show that it should have."""
        xp, (_, chains, length) = self.xp, self.values.shape
        if length == 1:
            return (self.rows == self.rows[:, :1]).all(1)
        moves = self.values[..., 1:] != self.values[..., :-1]
        resting = ~moves.any(2)
        count = resting.sum(1)
        if xp is np and not count.any():
            return count > 0
        total = moves.sum((1, 2), dtype=self.values.dtype)
        # If rejections are independent, this many chains rest with a chance below both their
        # expected number and expected^count / count!.
        stay = 1 - total / (xp.maximum(chains - count, 1) * (length - 1))
        expected = chains * stay ** (length - 1)
        chance = xp.minimum(expected, (math.e * expected / count) ** count)
        # Resting is natural at a value that chains keep returning to, as an indicator's do to 0.
        value = xp.where(resting, self.values[..., 0], -math.inf).max(1)
        returns = (moves & (self.values[..., 1:] == value[:, None, None])).sum((1, 2))
        suspect = (count > expected) & (chance < STUCK_BY_CHANCE) & (returns < total / 4)
        return (count == chains) | suspect

    def flag(self, value: Any, if_stuck: float = math.nan) -> Any:
        """Replace the statistic of any parameter whose draws are stuck or not finite."""
        return self.if_finite(self.xp.where(self.stuck, if_stuck, value))

    def if_finite(self, value: Any) -> Any:
        return self.xp.where(self.finite, value, math.nan)


def _interpolate(ordered: Any, level: float) -> Any:
    place = level * (ordered.shape[1] - 1)
    below, above = ordered[:, math.floor(place)], ordered[:, math.ceil(place)]
    return below + (above - below) * (place % 1)
