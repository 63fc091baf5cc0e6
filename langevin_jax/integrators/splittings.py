"""The kinetic splittings beside BAOAB."""

from dataclasses import replace
from typing import Any

from langevin_jax.core.integrator import ScalarOrSchedule, State, parse_setting
from langevin_jax.core.noise import Normal
from langevin_jax.core.pytree import PyTree, pytree_dataclass
from langevin_jax.core.target import FlatTarget
from langevin_jax.integrators.kinetic import Kinetic
from langevin_jax.integrators.moves import (
    apply_force_free_flow,
    kick,
    merge_increments,
    merge_levy_areas,
    partially_refresh_momentum,
    update_position,
)


@pytree_dataclass
class OBABO(Kinetic):
    bias_order = weak_order = 2
    strong_order = 1
    gradients_per_step = 1

    def noise(self, size: int) -> PyTree:
        return Normal((size,)), Normal((size,))

    def coarsen(self, first: PyTree, second: PyTree) -> PyTree:
        damping = self.friction * self.step_size / 4
        return tuple(merge_increments(early, late, damping) for early, late in (first, second))

    def step(self, target: FlatTarget, state: State, noise: PyTree) -> tuple[State, None]:
        half = self.step_size / 2
        state = kick(
            self, partially_refresh_momentum(self, state, self.friction * half, noise[0]), half
        )
        state = kick(self, self.refresh(target, update_position(self, state, self.step_size)), half)
        return partially_refresh_momentum(self, state, self.friction * half, noise[1]), None


@pytree_dataclass
class UBU(Kinetic):
    bias_order = weak_order = strong_order = 2
    gradients_per_step = 1

    def noise(self, size: int) -> PyTree:
        return ((Normal((size,)), Normal((size,))),) * 2

    def coarsen(self, first: PyTree, second: PyTree) -> PyTree:
        damping = self.friction * self.step_size / 4
        return tuple(merge_levy_areas(early, late, damping) for early, late in (first, second))

    def refresh(self, target: FlatTarget, state: State) -> State:
        return state

    def step(self, target: FlatTarget, state: State, noise: PyTree) -> tuple[State, None]:
        half = self.step_size / 2
        state = apply_force_free_flow(self, state, half, noise[0])
        state = kick(self, replace(state, gradient=target.gradient(state.position)), self.step_size)
        return apply_force_free_flow(self, replace(state, gradient=None), half, noise[1]), None


def obabo(
    step_size: ScalarOrSchedule,
    friction: ScalarOrSchedule = 1.0,
    *,
    temperature: ScalarOrSchedule = 1.0,
    metric: Any = None,
) -> OBABO:
    """Kinetic Langevin dynamics by the splitting O(h/2) B(h/2) A(h) B(h/2) O(h/2).

    One gradient a step. Bias order 2, weak order 2, strong order 1. On a Gaussian its momenta have
    no bias, where `baoab`'s positions have none, so choose it when momenta matter. Arguments are
    as for `baoab`. Source: Bussi and Parrinello 2007.

    >>> import jax, langevin_jax as lj
    >>> target = lj.Potential(lambda x: x**2 / 2)
    >>> run = lj.simulate(jax.random.key(0), target, obabo(1.0), 0.0, 50, num_chains=100_000)
    >>> round(float(run.position.var()), 1)  # 1 / (1 - h^2/4)
    1.3
    """
    friction = parse_setting("friction", friction, allow_zero=True)
    return OBABO.of(step_size, temperature, metric, friction=friction)


def ubu(
    step_size: ScalarOrSchedule,
    friction: ScalarOrSchedule = 1.0,
    *,
    temperature: ScalarOrSchedule = 1.0,
    metric: Any = None,
) -> UBU:
    """Kinetic Langevin dynamics by U(h/2) B(h) U(h/2), where U is the exact flow with no force.

    One gradient a step. Bias order 2, weak order 2, strong order 2. Choose it when kinetic paths
    matter, for coupled runs, and on a minibatch or any target that changes with the step, where
    the other splittings take a second gradient. Arguments are as for `baoab`.
    Source: Sanz-Serna and Zygalakis 2021.

    >>> import jax, langevin_jax as lj
    >>> target = lj.Potential(lambda x: x**2 / 2)
    >>> run = lj.simulate(jax.random.key(0), target, ubu(0.25), 0.0, 100, num_chains=100_000)
    >>> round(float(run.position.var()), 1)
    1.0
    """
    friction = parse_setting("friction", friction, allow_zero=True)
    return UBU.of(step_size, temperature, metric, friction=friction)
