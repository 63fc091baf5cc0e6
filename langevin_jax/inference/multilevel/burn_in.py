"""Running chains until they forget where they were, wells that they had not seen included."""

import math

import jax
import numpy as np

from langevin_jax.core.errors import DivergenceError
from langevin_jax.core.integrator import Integrator
from langevin_jax.core.pytree import PyTree
from langevin_jax.core.target import FlatTarget
from langevin_jax.engine.run import Run
from langevin_jax.inference.multilevel.rounding import require_resolved
from langevin_jax.inference.multilevel.workbench import GaveUp, Workbench

HEATINGS = ((8.0, 64.0, 8.0), (8.0,))
"""Multiples of the temperature that scouts pass through. The second is for when they blow up."""
NEGLIGIBLE = 5.0
"""A scout this many temperatures above every other chain's potential is called back."""


def burn_in(
    bench: Workbench, scheme: Integrator, positions: PyTree, explore: bool
) -> tuple[PyTree, int]:
    """Stationary positions, and a number of steps over which a chain forgets its past."""
    run, window = _settle(bench, scheme, positions, 2)
    if explore:
        run, window = _settle(bench, scheme, _with_scouts(bench, scheme, run, window), window)
    return run.position, window


def _settle(bench: Workbench, scheme: Integrator, positions: PyTree, steps: int) -> tuple[Run, int]:
    """Double a window until two in a row show neither drift nor memory.

    One is not enough: in a rotating flow, correlations pass through zero.
    """
    run = bench.run(scheme, positions, steps)
    before, has_passed, earlier = _features(bench, run), False, math.inf
    while True:
        run = bench.run(scheme, run.position, steps)
        after = _features(bench, run)
        drift, memory = _drift_and_memory(before, after)
        noise = (2 + math.sqrt(2 * math.log(after.shape[1]))) / math.sqrt(len(after))
        passes = max(drift, memory) <= noise
        if passes and has_passed:
            return run, steps // 2
        # Memory fades ever more slowly, so its latest fall says how much longer it needs at least.
        fall = abs(earlier - memory) + 3 * (1 - memory**2) / math.sqrt(len(after)) + 3 / len(after)
        needed = steps * max(4, 0 if passes else memory / fall)
        if bench.spent + bench.cost(scheme, needed) > bench.budget or steps > 2**26:
            require_resolved(run, scheme, 1)
            raise GaveUp(
                f"The chains had not settled after {steps:,} steps (correlation {memory:.2f} with "
                f"where they were), and would not within the budget of {bench.budget:.3g} "
                "gradients. There may be wells that they rarely leave, whose weights are then "
                "unknown, or no stationary law at all, as with a reversed sign.",
                bench.values(run.position).mean(0),
            )
        before, has_passed, earlier, steps = after, passes, memory, 2 * steps


def _features(bench: Workbench, run: Run) -> np.ndarray:
    vectors = np.asarray(run.state.chains.position, np.float64)
    return np.hstack([vectors, (vectors - vectors.mean(0)) ** 2, bench.values(run.position)])


def _drift_and_memory(before: np.ndarray, after: np.ndarray) -> tuple[float, float]:
    """The largest shift of a mean and the largest correlation. Each has noise 1 / sqrt(chains)."""
    change = after - before
    drift = np.abs(change.mean(0)) / np.maximum(change.std(0), 1e-300)
    old, new = ((x - x.mean(0)) / np.maximum(x.std(0), 1e-300) for x in (before, after))
    # Wells that lie apart along a diagonal hardly show in any one coordinate.
    axis = _leading_axis(old)
    along = [x @ axis / max((x @ axis).std(), 1e-300) for x in (old, new)]
    memory = np.abs([*np.mean(old * new, 0), np.mean(along[0] * along[1])])
    return float(drift.max()), float(memory.max())


def _leading_axis(rows: np.ndarray) -> np.ndarray:
    axis = rows[0]
    for _ in range(8):
        axis = (rows @ axis) @ rows
        axis /= max(np.linalg.norm(axis), 1e-300)
    return axis


def _with_scouts(bench: Workbench, scheme: Integrator, run: Run, window: int) -> PyTree:
    """The positions, half of them after heating and cooling, which carries chains over barriers."""
    for heating in HEATINGS:
        scouts = run.position
        try:
            for heat in (*heating, 1.0):
                hot = scheme.replace(
                    temperature=scheme.temperature * heat, step_size=scheme.step_size / heat**0.5
                )
                steps = max(window, 8) * (1 if scheme.is_adjusted else heat**0.5)
                scouts = bench.run(hot, scouts, math.ceil(steps)).position
        except DivergenceError:
            continue
        is_scout = np.arange(bench.num_chains) % 2 == 0
        if bench.launcher.target.has_density:
            flat = FlatTarget(bench.flat.target, bench.flat.structure, scheme.temperature)
            own, others = (np.asarray(_potentials(flat, x)) for x in (scouts, run.position))
            is_scout &= own <= others.max() + NEGLIGIBLE * float(scheme.temperature)
        return _choose(is_scout, scouts, run.position)
    return run.position


@jax.jit
def _potentials(flat: FlatTarget, positions: PyTree) -> jax.Array:
    return jax.vmap(lambda x: flat.potential(flat.vector(x)))(positions)


@jax.jit
def _choose(is_first: jax.Array, first: PyTree, second: PyTree) -> PyTree:
    return jax.tree.map(lambda a, b: jax.vmap(jax.lax.select)(is_first, a, b), first, second)
