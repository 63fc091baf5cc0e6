"""Unadjusted splittings of kinetic Langevin dynamics."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array

from langevin_jax.core.integrator import Integrator, ScalarOrSchedule, State, parse_setting
from langevin_jax.core.noise import Normal
from langevin_jax.core.pytree import PyTree, pytree_dataclass
from langevin_jax.core.target import FlatTarget
from langevin_jax.integrators.moves import (
    compute_position_step_variance,
    kick,
    merge_increments,
    partially_refresh_momentum,
    update_position,
)


@pytree_dataclass
class WithMomentum(Integrator):
    """A scheme that carries a momentum, drawn at the start from its stationary law."""

    def initial_noise(self, size: int) -> PyTree:
        return Normal((size,))

    def init(self, target: FlatTarget, position: Array, noise: PyTree = None) -> State:
        momentum = jnp.zeros_like(position) if noise is None else jnp.sqrt(self.temperature) * noise
        return self.refresh(target, State(position, momentum=momentum))


@pytree_dataclass
class Kinetic(WithMomentum):
    friction: Any

    def is_valid(self) -> Array:
        return super().is_valid() & (self.friction >= 0)

    def move_variance(self) -> Array:
        return compute_position_step_variance(self)

    def refresh(self, target: FlatTarget, state: State) -> State:
        return replace(state, gradient=target.gradient(state.position))


@pytree_dataclass
class BAOAB(Kinetic):
    bias_order = weak_order = 2
    strong_order = 1
    gradients_per_step = 1

    def coarsen(self, first: Array, second: Array) -> Array:
        return merge_increments(first, second, self.friction * self.step_size / 2)

    def step(self, target: FlatTarget, state: State, noise: Array) -> tuple[State, None]:
        half = self.step_size / 2
        state = update_position(self, kick(self, state, half), half)
        state = partially_refresh_momentum(self, state, self.friction * self.step_size, noise)
        return kick(self, self.refresh(target, update_position(self, state, half)), half), None


def baoab(
    step_size: ScalarOrSchedule,
    friction: ScalarOrSchedule = 1.0,
    *,
    temperature: ScalarOrSchedule = 1.0,
    metric: Any = None,
) -> BAOAB:
    """Kinetic Langevin dynamics by the splitting B(h/2) A(h/2) O(h) A(h/2) B(h/2).

    One gradient a step. Bias order 2, weak order 2, strong order 1; on a Gaussian its positions
    have no bias. Choose it over `ula` when only the long run matters. Its step is a time of the
    kinetic dynamics, comparable to sqrt(2h) of `ula`'s. Source: Leimkuhler and Matthews 2013.

    Args:
        step_size: h, a number or a schedule.
        friction: The rate at which momentum is forgotten; about 1 / (the widest whitened standard
            deviation) mixes fastest.
        temperature: As for `ula`.
        metric: As for `ula`; it is the inverse of the mass matrix.

    >>> import jax, langevin_jax as lj
    >>> target = lj.Potential(lambda x: x**2 / 2)
    >>> run = lj.simulate(jax.random.key(0), target, lj.baoab(1.0), 0.0, 50, num_chains=100_000)
    >>> round(float(run.position.var()), 1)
    1.0
    """
    friction = parse_setting("friction", friction, allow_zero=True)
    return BAOAB.of(step_size, temperature, metric, friction=friction)
