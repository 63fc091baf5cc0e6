"""Exact Wasserstein distances on the line, between samples and grid densities alike."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from langevin_jax.flows.grid import Grid
from langevin_jax.numerics.sorting import argsort, sort


class Line(NamedTuple):
    """Intervals [start, start + width] in order, each with mass spread evenly over it."""

    below: Array  # the mass before each interval, and then 1
    starts: Array
    width: float

    @classmethod
    def of_samples(cls, samples: Array) -> "Line":
        below = jnp.arange(len(samples) + 1, dtype=samples.dtype) / len(samples)
        return cls(below, sort(samples), 0.0)

    @classmethod
    def of_atoms(cls, positions: Array, masses: Array) -> "Line":
        order = argsort(positions)
        return cls(_accumulate(masses[order]), positions[order], 0.0)

    @classmethod
    def of_cells(cls, masses: Array, grid: Grid) -> "Line":
        width = grid.spacing[0]
        return cls(_accumulate(masses), grid.centres(0, masses.dtype) - width / 2, width)

    def quantiles(self, low: Array, high: Array) -> Array:
        """At both ends of ranges of levels, none of which spans two intervals."""
        index = jnp.searchsorted(self.below, low, side="right").clip(1, len(self.starts)) - 1
        mass = self.below[index + 1] - self.below[index]
        fraction = (jnp.stack([low, high]) - self.below[index]) / jnp.where(mass > 1e-18, mass, 1)
        return self.starts[index] + self.width * fraction


def _accumulate(masses: Array) -> Array:
    below = jnp.cumulative_sum(masses, include_initial=True)
    return below / below[-1]


def mean_absolute(left: Array, right: Array) -> Array:
    """The mean of |x| for x uniform between two numbers."""
    crosses = left * right < 0
    span = jnp.where(crosses, jnp.abs(left - right), 1)
    return jnp.where(crosses, (left**2 + right**2) / span, jnp.abs(left + right)) / 2


def transport_cost(p: Line, q: Line, order: int) -> Array:
    """W^order: the integral over levels of |difference of the quantiles|^order."""
    levels = sort(jnp.concatenate([p.below, q.below]))
    low, high = levels[:-1], levels[1:]
    left, right = p.quantiles(low, high) - q.quantiles(low, high)
    mean = mean_absolute(left, right) if order == 1 else (left**2 + left * right + right**2) / 3
    return jnp.sum((high - low) * mean)
