"""Crossing barriers: the weights that replica exchange gives two modes, and times to leave a well.

python -m benchmarks.barriers
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import langevin_jax as lj
from benchmarks.harness import write_report
from langevin_jax.core.integrator import Integrator
from langevin_jax.flows import Grid, mean_exit_time

KEY = jax.random.key(0)
WELL = lj.Potential(lambda x: jnp.sum((x**2 - 1) ** 2))
EXITS = {
    "bridged": lj.trackers.ExitTime(lambda x: x),
    "plain": lj.trackers.HittingTime(lambda x: x >= 0),
}


def two_modes(x: Array) -> Array:
    """Weights 0.3 and 0.7 on unit normals 20 apart, along the diagonal."""
    centre = 10 / len(x) ** 0.5
    near, far = (-jnp.sum((x - sign * centre) ** 2) / 2 for sign in (-1, 1))
    return -jnp.logaddexp(jnp.log(0.3) + near, jnp.log(0.7) + far)


def is_far(x: Array) -> Array:
    return x.sum() > 0


def weigh_modes(scheme: Integrator, dimension: int) -> dict[str, Any]:
    """From a start in the lighter mode."""
    target, start = lj.Potential(two_modes), np.full(dimension, -10 / dimension**0.5)
    trackers = {"far": lj.TimeAverage(is_far, burn_in=2000), "ladder": lj.trackers.Exchanges()}
    return lj.simulate(KEY, target, scheme, start, 4000, num_chains=128, trackers=trackers).tracked


def exit_time_on_a_grid() -> float:
    """The mean time from the bottom of the well, at -1, to the top of the barrier, at 0."""
    grid = Grid(-2.75, 0.25, 606)
    return np.interp(-1, grid.points[:, 0], mean_exit_time(WELL, grid, lambda x: x[0]))


def exit_times(step_size: float, num_chains: int, duration: float = 24) -> dict[str, Any]:
    scheme, steps = lj.ula(step_size), int(duration / step_size)
    return lj.simulate(
        KEY, WELL, scheme, -1.0, steps, num_chains=num_chains, trackers=EXITS
    ).tracked


def main() -> None:
    results: dict[str, Any] = {"exit time on a grid": exit_time_on_a_grid()}
    for dimension in (2, 10):
        tracked = weigh_modes(lj.integrators.replica_exchange(lj.mala(0.5)), dimension)
        results[f"weight in {dimension}-D"] = (
            tracked["far"].mean[0],
            tracked["far"].standard_error[0],
        )
    for step_size in (0.016, 0.004, 0.001):
        for name, times in exit_times(step_size, 2**14, 32).items():
            results[f"{name} exit time, h = {step_size}"] = times.mean[0], times.standard_error[0]
    for name, numbers in results.items():
        print(f"{name:32}", " +- ".join(f"{x:.4f}" for x in np.ravel(numbers)))
    write_report("barriers", results)


if __name__ == "__main__":
    main()
