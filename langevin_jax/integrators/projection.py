"""Keeping an unadjusted scheme inside a convex set."""

from collections.abc import Callable
from dataclasses import replace
from typing import Self

import jax
from jax import Array

from langevin_jax.core.integrator import Integrator, State
from langevin_jax.core.metric import Metric
from langevin_jax.core.pytree import Data, PyTree, pytree_dataclass, static
from langevin_jax.core.structure import validate_structure
from langevin_jax.core.target import FlatTarget, Target
from langevin_jax.core.traced_function import trace_function
from langevin_jax.integrators.metropolis import nan_unless_finite
from langevin_jax.integrators.wrapper import Wrapper, delegated, require_single


class _Unfolded(Target):
    """The target inside the set, and its mirror image outside.

    The target's own continuation would heat a chain at each bounce that it pushed outward.
    """

    def __init__(self, inside: FlatTarget, fold: Callable[[Array], Array]) -> None:
        self.inside, self.fold = inside, fold

    def gradient(self, position: PyTree) -> PyTree:
        image, pull_back = jax.vjp(self.fold, self.inside.vector(position))
        return self.inside.position(pull_back(self.inside.gradient(image))[0])


@pytree_dataclass
class Projected(Wrapper):
    project: Data
    reflects: bool = static()

    has_coupling = delegated("has_coupling")
    gradients_per_step = None
    strong_order = 0.5
    bias_order = weak_order = property(lambda self: 1 if self.reflects else 0.5)  # type: ignore[assignment]

    def validate_compatibility(self, target: Target) -> None:
        super().validate_compatibility(target)
        if target.is_constrained:
            raise ValueError("Use either constraints= or a projection, not both.")

    def coarsen(self, first: PyTree, second: PyTree) -> PyTree:
        return self.inner.coarsen(first, second)

    def init(self, target: FlatTarget, position: Array, noise: PyTree = None) -> State:
        return self.inner.init(target, self.nearest(target, position), noise)

    def refresh(self, target: FlatTarget, state: State) -> State:
        return self.inner.refresh(target, state)

    def step(self, target: FlatTarget, state: State, noise: PyTree) -> tuple[State, None]:
        def mirror(x: Array) -> Array:
            return 2 * self.nearest(target, x) - x

        unfolded = target.wrapping(_Unfolded(target, lambda x: self.nearest(target, mirror(x))))
        state, _ = self.inner.step(target if state.momentum is None else unfolded, state, noise)
        position, momentum = state.position, state.momentum
        if momentum is not None:  # pressed against the wall, chains would pile up on it
            position, momentum = jax.jvp(mirror, (position,), (momentum,))
        elif self.reflects:
            position = mirror(position)
        state = replace(state, position=self.nearest(target, position), momentum=momentum)
        return self.refresh(target, state), None

    def trace_functions(self, position: PyTree, unconstrained: PyTree) -> Self:
        return self.replace(project=Data.of(trace_function(self.project.value, position)))

    def nearest(self, target: FlatTarget, vector: Array) -> Array:
        position = target.position(vector)
        inside = validate_structure("What project returned", self.project.value(position), position)
        # Clamping would hide a chain that has blown up.
        return target.vector(inside) + nan_unless_finite(vector)


def projected(
    integrator: Integrator, project: Callable[[PyTree], PyTree], *, reflect: bool = False
) -> Projected:
    """An unadjusted scheme for the target restricted to a convex set.

    The start, and the end of each step, are moved to the nearest point of the set. Bias order 0.5,
    weak order 0.5, strong order 0.5, because chains collect on the boundary. `shark`,
    `randomised_midpoint` and `proximal_ula` take gradients a little outside the set too.
    Source: Bubeck, Eldan and Lehec 2018.

    Args:
        integrator: An unadjusted scheme with a constant, isotropic diffusion, so no metric.
        project: The Euclidean projection of a position, such as `jnp.clip` or one of
            `optax.projections`. The arrays of a `jax.tree_util.Partial` are traced.
        reflect: Mirror the step in the boundary instead, which raises the bias and weak orders
            to 1. A scheme with a momentum always does, and its momentum is mirrored too.

    >>> import jax, jax.numpy as jnp, langevin_jax as lj
    >>> scheme = projected(lj.ula(0.01), lambda x: jnp.maximum(x, 0), reflect=True)
    >>> target = lj.Potential(lambda x: x**2 / 2)
    >>> run = lj.simulate(jax.random.key(0), target, scheme, 1.0, 500, num_chains=20_000)
    >>> round(float(run.position.mean()), 1)  # sqrt(2 / pi)
    0.8
    """
    require_single(integrator, "projected")
    if integrator.is_adjusted:
        raise TypeError(
            "A projection would undo a Metropolis step's balance. Make the potential infinite "
            "outside the set instead, or use constraints=."
        )
    if type(integrator.metric) is not Metric or hasattr(integrator, "diffusion"):
        raise ValueError(
            "With a metric or a diffusion matrix, a Euclidean projection pushes chains along the "
            "boundary and changes their law. Rescale the position instead."
        )
    if not callable(project):
        raise TypeError(f"project must be a function of the position, not {project!r}.")
    reflects = bool(reflect) or integrator.initial_noise(1) is not None
    return Projected.around(integrator, project=Data.of(project), reflects=reflects)
