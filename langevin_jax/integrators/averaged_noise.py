"""Euler's step with each normal shared between two steps."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from langevin_jax.core.integrator import ScalarOrSchedule, State
from langevin_jax.core.pytree import pytree_dataclass
from langevin_jax.core.target import FlatTarget
from langevin_jax.integrators.kinetic import WithMomentum
from langevin_jax.integrators.moves import merge_increments, update_position
from langevin_jax.integrators.overdamped import euler_move


@pytree_dataclass
class LeimkuhlerMatthews(WithMomentum):
    """The momentum is the last step's normal, times sqrt(T)."""

    bias_order = 2
    weak_order = 1
    strong_order = 0.5
    gradients_per_step = 1

    def coarsen(self, first: Array, second: Array) -> Array:
        return merge_increments(first, second)

    def step(self, target: FlatTarget, state: State, noise: Array) -> tuple[State, None]:
        carried = update_position(self, state, jnp.sqrt(self.step_size / 2)).position
        position = euler_move(self, carried, target.gradient(state.position), noise / 2)
        return State(position, momentum=jnp.sqrt(self.temperature) * noise), None


def leimkuhler_matthews(
    step_size: ScalarOrSchedule, *, temperature: ScalarOrSchedule = 1.0, metric: Any = None
) -> LeimkuhlerMatthews:
    """x' = x - h M grad U(x) + sqrt(2 h T M) (xi + xi') / 2, where the next step reuses xi'.

    One gradient a step. Bias order 2, weak order 1, strong order 0.5; on a Gaussian it has no
    bias. Choose it over `ula` whenever only the long run matters: it costs the same. Arguments are
    as for `ula`. Source: Leimkuhler and Matthews 2013.

    >>> import jax, langevin_jax as lj
    >>> target, scheme = lj.Potential(lambda x: x**2 / 2), leimkuhler_matthews(0.5)
    >>> run = lj.simulate(jax.random.key(0), target, scheme, 0.0, 50, num_chains=100_000)
    >>> round(float(run.position.var()), 1)
    1.0
    """
    return LeimkuhlerMatthews.of(step_size, temperature, metric)
