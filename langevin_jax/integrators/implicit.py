"""The backward Euler step."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from langevin_jax.core.integrator import ScalarOrSchedule, State
from langevin_jax.core.metric import Metric
from langevin_jax.core.pytree import pytree_dataclass
from langevin_jax.core.target import FlatTarget
from langevin_jax.integrators.overdamped import FirstOrder, euler_move
from langevin_jax.numerics.proximal import proximal


@pytree_dataclass
class ProximalULA(FirstOrder):
    gradients_per_step = None

    def step(self, target: FlatTarget, state: State, noise: Array) -> tuple[State, None]:
        x, metric = state.position, self.metric
        is_minimisation = target.target.has_density and type(metric) is Metric
        solution = proximal(
            lambda y: metric.color(metric.whiten_gradient(target.gradient(y))),
            euler_move(self, x, jnp.zeros_like(x), noise),
            self.step_size,
            potential=target.potential if is_minimisation else None,
            guess=x,  # the noise may have thrown the point out of the support
        )
        return State(solution.position), None


def proximal_ula(
    step_size: ScalarOrSchedule, *, temperature: ScalarOrSchedule = 1.0, metric: Any = None
) -> ProximalULA:
    """The implicit step x' = x - h M grad U(x') + sqrt(2 h T M) xi, solved by Newton's method.

    It is the proximal map of h U at the point that the noise reaches. A step takes a few gradients
    and Hessian-vector products. Bias order 1, weak order 1, strong order 1. On a convex U it is
    stable at every step size, so choose it for stiff targets whose stiff directions do not matter:
    it makes them too narrow. A solve that does not converge fails its chain. Arguments are as for
    `ula`. Source: Wibisono 2019.

    >>> import jax, langevin_jax as lj
    >>> target = lj.Potential(lambda x: x**2 / 2)
    >>> run = lj.simulate(jax.random.key(0), target, proximal_ula(8.0), 0.0, 9, num_chains=10_000)
    >>> round(float(run.position.var()), 1)  # 1 / (1 + h/2), where `ula` blows up
    0.2
    """
    return ProximalULA.of(step_size, temperature, metric)
