"""One term of a multilevel sum: a mean that more gradients make more exact."""

import math
from typing import Any

import numpy as np

from langevin_jax.core.integrator import Integrator
from langevin_jax.core.pytree import PyTree
from langevin_jax.engine.run import Run
from langevin_jax.inference.multilevel.rounding import require_resolved
from langevin_jax.inference.multilevel.workbench import Workbench, as_rows

MOST_STEPS_AT_ONCE = 2**28


class Level:
    """What is known of the term so far.

    Attributes:
        mean: Of the function, or for a pair of its coarse value less its fine one.
        variance: Of `mean`. It falls as 1 / `effort`.
        effort: The gradients that went into `mean`.
        count: About how many independent values it holds.
        run: The latest.
    """

    mean: np.ndarray
    variance: np.ndarray
    effort: float
    count: float
    run: Run

    def extend(self, gradients: float) -> None:
        raise NotImplementedError

    def read(self) -> tuple[np.ndarray, np.ndarray]:
        found = self.run.tracked["mean"]
        return as_rows(found.mean)[0], as_rows(found.standard_error)[0] ** 2


class FiniteLevel(Level):
    """Independent batches of chains, each run from the start."""

    def __init__(self, bench: Workbench, scheme: Integrator, num_steps: int) -> None:
        self.bench, self.scheme, self.num_steps = bench, scheme, num_steps
        self.batches, self.sums = 0, np.zeros((2, bench.output.size))
        self.extend(1)
        require_resolved(self.run, scheme, num_steps)

    def extend(self, gradients: float) -> None:
        cost = self.bench.cost(self.scheme, self.num_steps)
        for _ in range(math.ceil(gradients / cost)):
            self.run = self.bench.run(self.scheme, self.bench.starts, self.num_steps)
            self.sums += self.read()
            self.batches += 1
            self.mean, self.variance = self.sums[0] / self.batches, self.sums[1] / self.batches**2
            self.effort, self.count = self.batches * cost, self.batches * self.bench.num_chains


class LongLevel(Level):
    """Time averages of chains that go on. Errors come from their spread, so no memory hides.

    `window` is the steps over which a chain forgets. Two are left out while the chains adjust to
    this scheme, and a pair's gap builds up.
    """

    def __init__(self, bench: Workbench, scheme: Integrator, start: PyTree, window: int) -> None:
        self.bench, self.scheme, self.window, self.steps = bench, scheme, window, 0
        self._advance(start, 2 * window, skipped=2 * window)
        require_resolved(self.run, scheme, window)

    def extend(self, gradients: float) -> None:
        steps = math.ceil(self.steps * gradients / self.effort)
        self._advance(self.run, min(steps, MOST_STEPS_AT_ONCE))

    def _advance(self, start: Any, steps: int, skipped: int = 0) -> None:
        self.run = self.bench.run(self.scheme, start, skipped + steps, burn_in=2 * self.window)
        self.steps += steps
        self.mean, self.variance = self.read()
        self.effort = self.bench.cost(self.scheme, self.steps)
        self.count = self.bench.num_chains * self.steps / self.window
