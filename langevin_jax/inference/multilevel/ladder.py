"""Levels at ever smaller step sizes, and sharing gradients among them to reach a goal."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from langevin_jax.core.integrator import Integrator
from langevin_jax.core.pytree import PyTree
from langevin_jax.inference.multilevel.levels import FiniteLevel, Level, LongLevel
from langevin_jax.inference.multilevel.richardson import Combination, Differences
from langevin_jax.inference.multilevel.step_search import pair_at
from langevin_jax.inference.multilevel.workbench import GaveUp, Workbench

FIRST_PAIRS = 3
MOST_PAIRS = 16
MOST_GROWTH = 7
"""In one round, so that variances are measured again before much is staked on them."""

Goal = tuple[Combination, Any]
"""A sum of levels, and the error wanted for each of its entries."""


@dataclasses.dataclass
class Ladder:
    """Pairs at the steps top, top / 2, top / 4, ...

    Attributes:
        num_steps: At the top: up to the final time or, in the long run, in a window.
        positions: Where chains start in the long run.
    """

    bench: Workbench
    scheme: Integrator
    order: float
    top: float
    num_steps: int
    positions: PyTree = None
    pairs: list[Level] = dataclasses.field(default_factory=list)

    @classmethod
    def until(
        cls, time: float, bench: Workbench, scheme: Integrator, order: float, step: float
    ) -> "Ladder":
        """Its top is the largest step up to `step` that divides `time`."""
        num_steps = math.ceil(time / step * (1 - 1e-6))
        return cls(bench, scheme, order, float(time) / num_steps, num_steps)

    def level(self, scheme: Integrator, num_steps: int) -> Level:
        if self.bench.in_long_run:
            return LongLevel(self.bench, scheme, self.positions, num_steps)
        return FiniteLevel(self.bench, scheme, num_steps)

    def deepen(self, count: int = 1) -> "Ladder":
        for _ in range(count):
            if len(self.pairs) == MOST_PAIRS:
                raise GaveUp("The bias does not fall as a power of the step size.")
            factor = 2 ** len(self.pairs)
            pair = pair_at(self.scheme, self.top / factor)
            self.pairs.append(self.level(pair, self.num_steps * factor))
        return self

    def differences(self) -> Differences:
        means, variances = zip(*((pair.mean, pair.variance) for pair in self.pairs), strict=True)
        return Differences(self.top, self.order, np.array(means), np.array(variances))


def refine(
    bench: Workbench,
    levels: Callable[[], Sequence[Level]],
    goals: Callable[[], Sequence[Goal]],
    deepen: Callable[[], Any],
    limit: float,
    patience: float = math.inf,
) -> float:
    """Work until every goal is met, or `limit` gradients are spent.

    It stops at once if the goals need `patience` times the limit.

    Returns:
        About how many more gradients the goals need; 0 if they are met.
    """
    while True:
        unmet = [(found, goal) for found, goal in goals() if (found.error > goal).any()]
        if not unmet:
            return 0
        current = levels()
        efforts = np.array([level.effort for level in current])
        wanted = np.max([_best_efforts(current, *goal) for goal in unmet], 0)
        extra = np.maximum(1.05 * wanted - efforts, 0)
        if not extra.any():  # what is left is a remainder that chance may explain
            extra = efforts / 4
        left = 0.98 * limit - bench.spent
        if left < 0.02 * limit or extra.sum() > patience * limit:
            return float(extra.sum())
        try:
            if any((x.is_remainder_clear & (x.remainder > goal / 2)).any() for x, goal in unmet):
                deepen()
                continue
            now = np.minimum(extra, MOST_GROWTH * efforts)
            for level, gradients in zip(current, now * min(1, left / now.sum()), strict=True):
                if gradients:
                    level.extend(gradients)
        except GaveUp:
            return float(extra.sum())


def _best_efforts(levels: Sequence[Level], found: Combination, goal: Any) -> np.ndarray:
    """The total is least when each level's effort goes as the square root of its need."""
    room = np.maximum(goal**2 - np.minimum(found.remainder, goal / 2) ** 2, 1e-200)
    needs = np.array([level.variance * level.effort / room for level in levels])
    needs *= found.weights[:, None] ** 2
    shares = np.sqrt(needs.max(1))
    return shares * np.sum(needs / np.maximum(shares, 1e-200)[:, None], 0).max()
