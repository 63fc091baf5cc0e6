"""The largest step size at which a scheme still follows the diffusion, found by trial."""

import math
from typing import Any

import numpy as np

from langevin_jax.core.errors import DivergenceError
from langevin_jax.core.integrator import Integrator
from langevin_jax.core.pytree import PyTree
from langevin_jax.inference.multilevel.workbench import GaveUp, Workbench
from langevin_jax.integrators.coupled import coupled

TRIAL_STEPS = 8
LARGEST_GAP = 0.15
"""Between a pair, over the chains' spread. On a Gaussian, ULA has it at about h L = 0.45."""


def pair_at(scheme: Integrator, step_size: float) -> Integrator:
    return coupled(scheme.replace(step_size=step_size))


def find_step(
    bench: Workbench, scheme: Integrator, positions: PyTree, guess: float, limit: float = math.inf
) -> float:
    step = min(guess, limit)
    for _ in range(30):
        gap = _relative_gap(bench, pair_at(scheme, step), positions)
        proposal = step * float(np.clip(0.8 * LARGEST_GAP / max(gap, 1e-9), 1 / 16, 16))
        if gap > LARGEST_GAP:
            limit = step / 1.25
        elif min(proposal, limit) < 1.3 * step:
            return step
        step = min(proposal, limit)
    raise GaveUp(
        "No step size could be found: the drift may be singular at the start, or may never pull "
        "the chains back."
    )


def approach(bench: Workbench, scheme: Integrator, guess: float) -> tuple[float, PyTree]:
    """Run until the step stops growing, since a far start may be stiffer than the long run."""
    positions, step = bench.starts, find_step(bench, scheme, bench.starts, guess)
    for _ in range(30):
        try:
            positions = bench.run(pair_at(scheme, step), positions, 4 * TRIAL_STEPS).position
        except DivergenceError:
            break  # the caller halves the step for as long as that helps
        earlier, step = step, find_step(bench, scheme, positions, step)
        if step < 1.5 * earlier:
            break
    return step, positions


def _relative_gap(bench: Workbench, pair: Integrator, positions: PyTree) -> float:
    try:
        chains: Any = bench.run(pair, positions, TRIAL_STEPS).state.chains
    except DivergenceError:
        return math.inf
    coarse, fine = (np.asarray(s.position, np.float64) for s in (chains.coarse, chains.fine))
    with np.errstate(all="ignore"):
        gap = np.max((coarse - fine).std(0) / np.maximum(fine.std(0), 1e-300))
    return float(gap) if np.isfinite(gap) else math.inf
