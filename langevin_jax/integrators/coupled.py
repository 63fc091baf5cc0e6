"""Two step sizes on one Brownian path."""

from dataclasses import replace
from typing import Any

import jax
from jax import Array

from langevin_jax.core.integrator import Integrator, State
from langevin_jax.core.pytree import PyTree, pytree_dataclass
from langevin_jax.core.target import FlatTarget, Target
from langevin_jax.integrators.wrapper import Wrapper, require_single


@pytree_dataclass
class CoupledState(State):
    """`fine` and `coarse` are the two chains' states. `position` is the fine chain's."""

    coarse: Any = None
    rest_of_fine: Any = None

    @classmethod
    def of(cls, fine: State, coarse: State) -> "CoupledState":
        nothing: Any = None
        return cls(fine.position, coarse=coarse, rest_of_fine=replace(fine, position=nothing))

    @property
    def fine(self) -> State:
        return replace(self.rest_of_fine, position=self.position)

    def members(self) -> tuple[State, ...]:
        return *self.fine.members(), *self.coarse.members()


@pytree_dataclass
class Coupled(Wrapper):
    is_ensemble = True

    @property
    def coarse(self) -> Integrator:
        return self.inner

    @property
    def fine(self) -> Integrator:
        return self.inner.replace(step_size=self.step_size / 2)

    @property
    def gradients_per_step(self) -> Any:  # type: ignore[override]
        each = self.inner.gradients_per_step
        return each and 3 * each

    def validate_compatibility(self, target: Target) -> None:
        super().validate_compatibility(target)
        if jax.tree.leaves(target.noise()):
            raise ValueError(
                f"A {type(target).__name__} has noise of its own, which a coupled run cannot split "
                "between two half steps. Couple on the full target, or compare two separate runs."
            )

    def noise(self, size: int) -> PyTree:
        return self.inner.noise(size), self.inner.noise(size)

    def init(self, target: FlatTarget, position: Array, noise: PyTree = None) -> CoupledState:
        return CoupledState.of(
            self.fine.init(target, position, noise), self.coarse.init(target, position, noise)
        )

    def refresh(self, target: FlatTarget, state: Any) -> CoupledState:
        return CoupledState.of(
            self.fine.refresh(target, state.fine), self.coarse.refresh(target, state.coarse)
        )

    def step(self, target: FlatTarget, state: Any, noise: PyTree) -> tuple[CoupledState, None]:
        first, second = noise
        fine, _ = self.fine.step(target, self.fine.step(target, state.fine, first)[0], second)
        coarse, _ = self.coarse.step(target, state.coarse, self.coarse.coarsen(first, second))
        return CoupledState.of(fine, coarse), None


def coupled(integrator: Integrator) -> Coupled:
    """Run a scheme at its step size h and at h/2, on one Brownian path.

    A step takes the coarse chain one step and the fine chain two, from the same start. Each has
    exactly the law that it would have alone, and their gap shrinks as h to the strong order. The
    run's positions and the usual trackers show the fine chain; a tracker of your own finds both in
    `chain.state.fine` and `chain.state.coarse`, and `chain.target.position` puts a vector on the
    user's scale. If either chain fails, the pair has failed.

    >>> import jax, langevin_jax as lj
    >>> target = lj.Potential(lambda x: x**2 / 2)
    >>> run = lj.simulate(jax.random.key(0), target, coupled(lj.ula(0.1)), 0.0, 50, num_chains=4096)
    >>> pair = run.state.chains
    >>> round(float((pair.fine.position - pair.coarse.position).std()), 2)
    0.03
    """
    require_single(integrator, "coupled")
    if not integrator.has_coupling:
        integrator.coarsen(None, None)  # its refusal says why
    return Coupled.around(integrator)
