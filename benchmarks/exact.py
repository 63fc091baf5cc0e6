"""Exact errors of ULA in one dimension, from `flows`, for tests and benchmarks. Use float64."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

import langevin_jax as lj
from langevin_jax import flows, theory
from langevin_jax.core.target import Target
from langevin_jax.theory import StepStatistics

WIDE, NARROW = flows.Grid(-12, 12, 961), flows.Grid(-3, 3, 400)
ORDER = 10


class Truth(NamedTuple):
    kl: np.ndarray
    """From the diffusion's law, at the last step."""
    fisher: np.ndarray
    """After 0 to N steps."""
    exact: StepStatistics
    """Before each step, without the divergence."""
    tracked: StepStatistics
    """With it, and with the weight recursion's bound on the Fisher information."""


@functools.cache
def truth(amplitude: float, mean: float, variance: float, h: float) -> Truth:
    """For U = x^2/2 + amplitude cos(x), from N(mean, variance) up to t = 1."""
    target, x = lj.examples.cosine_well(1, amplitude).target, np.asarray(WIDE.axes[0])
    start = flows.Gaussian.of(mean, variance) if variance else flows.PointMass(mean)
    laws = np.asarray(flows.ula_law(target, WIDE, start, h, round(1 / h), record_every=1))
    kl = flows.kl(laws[-1], flows.fokker_planck(target, WIDE, start, 1.0, order=ORDER), WIDE)
    fisher = np.append(1 / variance if variance else np.inf, flows.fisher_information(laws, WIDE))

    masses = np.vstack([flows.discretize(start, WIDE), laws[:-1]]) * WIDE.cell_volume
    drift, slope = amplitude * np.sin(x) - x, amplitude * np.cos(x) - 1
    moments, divergence = (masses @ drift**2, masses @ drift**4), masses @ slope
    uppers, u = [], variance
    for average, square in zip(divergence, masses @ slope**2, strict=True):
        uppers.append(1 / u if u else np.inf)
        u = theory.fisher_weights(h, u, average, square)
    exact = StepStatistics(fisher[:-1], *moments)
    return Truth(
        np.asarray(kl), fisher, exact, StepStatistics(np.array(uppers), *moments, divergence)
    )


def bounds(amplitude: float, mean: float, variance: float, h: float, copies: int = 1) -> np.ndarray:
    """The exact KL, then the Girsanov, Proposition 1 and best sums, for independent copies."""
    known = lj.examples.cosine_well(copies, amplitude).constants
    found = truth(amplitude, mean, variance, h)

    def product(one: StepStatistics) -> StepStatistics:
        fourth = copies * (one.drift_fourth + (copies - 1) * one.drift_square**2)
        divergence = None if one.divergence is None else copies * one.divergence
        fisher = copies * one.fisher_information
        return StepStatistics(fisher, copies * one.drift_square, fourth, divergence)

    sums = [f(known, h, product(found.exact)) for f in (theory.girsanov_step, theory.mou_step)]
    sums.append(theory.best_step(known, h, product(found.tracked)))
    return np.array([copies * found.kl, *np.sum(sums, 1)])


def expectation(
    target: Target,
    grid: flows.Grid,
    function: Callable[[jax.Array], jax.Array],
    time: float | None,
    step_size: float | None = None,
) -> np.ndarray:
    """From x = 1, under the diffusion or under ULA at a step size; with no time, in the end."""
    start = flows.PointMass(1.0)
    if step_size is not None:
        # One count compiles once. At h = 0.01 it is 16 relaxation times of the cosine well.
        count = 2**13 if time is None else round(time / step_size)
        density = flows.ula_law(target, grid, start, step_size, count)[-1]
    elif time is None:
        density = flows.stationary_density(target, grid)
    else:
        density = flows.fokker_planck(target, grid, start, time, order=ORDER)
    values = np.asarray(jax.vmap(function)(grid.points))
    return np.tensordot(np.asarray(density), values, 1) * grid.cell_volume
