"""Overdamped schemes that take two gradients a step."""

from typing import Any

import jax.numpy as jnp

from langevin_jax.core.integrator import ScalarOrSchedule, State
from langevin_jax.core.noise import Normal, Signs, Uniform
from langevin_jax.core.pytree import PyTree, pytree_dataclass
from langevin_jax.core.target import FlatTarget
from langevin_jax.integrators.moves import merge_increments, merge_levy_areas
from langevin_jax.integrators.overdamped import Overdamped, euler_move


@pytree_dataclass
class RandomisedMidpoint(Overdamped):
    bias_order = weak_order = 2
    strong_order = 1
    gradients_per_step = 2

    def noise(self, size: int) -> PyTree:
        """The increment, the bridge at the midpoint, where that is, and a coin for `coarsen`."""
        return Normal((size,)), Normal((size,)), Uniform(), Signs()

    def coarsen(self, first: PyTree, second: PyTree) -> PyTree:
        """Take one half step's midpoint at random, which is then uniform over the whole step."""
        is_first = first[3] > 0
        outer = jnp.where(is_first, first[2], 1 - second[2])  # in half steps from the nearer end
        centre = merge_increments(first[0], -second[0])
        bridge = jnp.sqrt(outer / (2 - outer)) * centre
        bridge += jnp.sqrt((2 - 2 * outer) / (2 - outer)) * jnp.where(is_first, first[1], second[1])
        fraction = jnp.where(is_first, first[2], 1 + second[2]) / 2
        return merge_increments(first[0], second[0]), bridge, fraction, second[3]

    def step(self, target: FlatTarget, state: State, noise: PyTree) -> tuple[State, None]:
        x, (normal, bridge, fraction, _) = state.position, noise
        early = fraction * normal + jnp.sqrt(fraction * (1 - fraction)) * bridge
        midpoint = euler_move(self, x, fraction * target.gradient(x), early)
        return State(euler_move(self, x, target.gradient(midpoint), normal)), None


@pytree_dataclass
class ShARK(Overdamped):
    bias_order = weak_order = 2
    strong_order = 1.5
    gradients_per_step = 2

    def noise(self, size: int) -> PyTree:
        """The increment, and the area between the path and its chord."""
        return Normal((size,)), Normal((size,))

    def coarsen(self, first: PyTree, second: PyTree) -> PyTree:
        return merge_levy_areas(first, second)

    def step(self, target: FlatTarget, state: State, noise: PyTree) -> tuple[State, None]:
        x, (normal, area) = state.position, noise
        shifted = euler_move(self, x, jnp.zeros_like(x), area / 12**0.5)
        first = target.gradient(shifted)
        second = target.gradient(euler_move(self, shifted, 5 / 6 * first, 5 / 6 * normal))
        return State(euler_move(self, x, 0.4 * first + 0.6 * second, normal)), None


def randomised_midpoint(
    step_size: ScalarOrSchedule, *, temperature: ScalarOrSchedule = 1.0, metric: Any = None
) -> RandomisedMidpoint:
    """Euler's step with the gradient taken at a uniformly random time within the step.

    Two gradients a step. Bias order 2, weak order 2, strong order 1. Its strong order needs only a
    Lipschitz gradient, so choose it where U has little smoothness. Arguments are as for `ula`.
    Source: Shen and Lee 2019; He, Balasubramanian and Erdogdu 2020.

    >>> import jax, langevin_jax as lj
    >>> target, scheme = lj.Potential(lambda x: x**2 / 2), randomised_midpoint(0.5)
    >>> run = lj.simulate(jax.random.key(0), target, scheme, 0.0, 50, num_chains=100_000)
    >>> round(float(run.position.var()), 1)
    1.0
    """
    return RandomisedMidpoint.of(step_size, temperature, metric)


def shark(
    step_size: ScalarOrSchedule, *, temperature: ScalarOrSchedule = 1.0, metric: Any = None
) -> ShARK:
    """The shifted additive-noise Runge-Kutta scheme.

    With f the drift, W the step's noise and H the mean gap between its path and its chord:
    y = x + H, z = y + 5/6 (h f(y) + W), and x' = x + h (0.4 f(y) + 0.6 f(z)) + W.

    Two gradients a step. Bias order 2, weak order 2, strong order 1.5. Choose it when paths or
    laws at a finite time matter, for any smooth drift. Arguments are as for `ula`.
    Source: Foster, dos Reis and Strange 2024.

    >>> import jax, langevin_jax as lj
    >>> target = lj.Drift(lambda x: -x)
    >>> run = lj.simulate(jax.random.key(0), target, shark(0.25), 2.0, 4, num_chains=100_000)
    >>> round(float(run.position.mean()), 1)  # 2 / e
    0.7
    """
    return ShARK.of(step_size, temperature, metric)
