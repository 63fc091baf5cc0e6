"""Euler's step with a bounded drift."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from langevin_jax.core.integrator import ScalarOrSchedule, State
from langevin_jax.core.pytree import pytree_dataclass, static
from langevin_jax.core.target import FlatTarget
from langevin_jax.integrators.overdamped import FirstOrder, whitened_move
from langevin_jax.numerics.norms import norm


@pytree_dataclass
class TamedULA(FirstOrder):
    coordinatewise: bool = static(default=False)

    def step(self, target: FlatTarget, state: State, noise: Array) -> tuple[State, None]:
        slope = self.metric.whiten_gradient(target.gradient(state.position))
        size = jnp.abs(slope) if self.coordinatewise else norm(slope)
        move = whitened_move(self, slope / (1 + self.step_size * size), noise)
        return State(state.position + self.metric.color(move)), None


def tamed_ula(
    step_size: ScalarOrSchedule,
    *,
    coordinatewise: bool = False,
    temperature: ScalarOrSchedule = 1.0,
    metric: Any = None,
) -> TamedULA:
    """`ula` with grad U / (1 + h |grad U|) for the gradient, so that no drift moves it beyond 1.

    One gradient a step. Bias order 1, weak order 1, strong order 1. Choose it where the gradient
    grows faster than linearly, so that `ula` blows up from far away at every step size. It cannot
    blow up, so a step that is too large shows only as bias. Lengths are whitened by the metric.
    Source: Brosse, Durmus, Moulines and Sabanis 2019.

    Args:
        step_size: As for `ula`.
        coordinatewise: Tame each coordinate by its own size. In many dimensions the bias is far
            smaller, but the drift turns, which needs U to confine each coordinate.
        temperature: As for `ula`.
        metric: As for `ula`.

    >>> import jax, langevin_jax as lj
    >>> target = lj.Potential(lambda x: x**4)
    >>> run = lj.simulate(jax.random.key(0), target, tamed_ula(0.1), 10.0, 100, num_chains=4096)
    >>> bool(abs(run.position.mean()) < 0.1)
    True
    """
    return TamedULA.of(step_size, temperature, metric, coordinatewise=bool(coordinatewise))
