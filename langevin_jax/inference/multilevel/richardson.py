"""From measured differences between step sizes to the bias at any step size.

Level l measures D_l = B(s_l) - B(s_l / 2), where s_l = top / 2^l and B is the bias. Their sum gives
B(top) up to the bias of the finest chain, which B(s) = a s^p + b s^(p+1) + ... supplies.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np


class Combination(NamedTuple):
    """A weighted sum of levels. All but `weights` have an entry for each of the function's.

    Attributes:
        variance: From chance.
        remainder: An estimate of the error from cutting the series short.
        is_remainder_clear: Whether chance cannot explain it.
    """

    weights: np.ndarray
    value: np.ndarray
    variance: np.ndarray
    remainder: Any
    is_remainder_clear: Any

    @property
    def error(self) -> np.ndarray:
        return np.sqrt(self.variance + self.remainder**2)


@dataclasses.dataclass(frozen=True)
class Differences:
    """`means` and `variances` are (level, entry), for three levels or more."""

    top: float
    order: float
    means: np.ndarray
    variances: np.ndarray

    def bias_at(self, step_size: float) -> Combination:
        """With two terms of the series; twice the effect of a third counts as the remainder."""
        weights = self._weights(step_size / self.top, 2)
        third = self._weights(step_size / self.top, 3) - weights
        change, noise = np.abs(third @ self.means), np.sqrt(third**2 @ self.variances)
        chance = 1 + math.sqrt(2 * math.log(len(change)))
        return Combination(
            weights,
            weights @ self.means,
            weights**2 @ self.variances,
            2 * np.maximum(change - chance * noise, 0),
            change > (chance + 2) * noise,
        )

    def _weights(self, step: float, terms: int) -> np.ndarray:
        """B(step) / step^p is taken as linear between the measured steps, and beyond them."""
        count = len(self.means)
        nodes, powers = 0.5 ** np.arange(count + 1), self.order + np.arange(terms)
        series = (nodes[-terms - 1 :, None] / nodes[-1]) ** powers
        finest = np.linalg.solve((series[:-1] - series[1:]).T, series[-1])
        at_nodes = np.triu(np.ones((count + 1, count))) + np.pad(finest, (count - terms, 0))
        slopes = at_nodes / nodes[:, None] ** self.order
        index = int(np.clip(np.floor(-np.log2(step)), 0, count - 1))
        share = (step - nodes[index + 1]) / (nodes[index] - nodes[index + 1])
        return step**self.order * (share * slopes[index] + (1 - share) * slopes[index + 1])
