"""One step of one chain's integrator. Every loop over steps in the library calls it."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from langevin_jax.core.integrator import Info, Integrator, State, is_schedule
from langevin_jax.core.pytree import PyTree
from langevin_jax.core.structure import Structure
from langevin_jax.core.target import FlatTarget, Target
from langevin_jax.core.tracker import ChainContext, RunContext


@dataclasses.dataclass(frozen=True)
class ChainKernel:
    """A target and an integrator. `noise` has the entries "target" and "integrator".

    Attributes:
        structure: Of a position in the constrained space.
        free_structure: Of a position in the unconstrained space.
    """

    target: Target
    integrator: Integrator
    structure: Structure
    free_structure: Structure
    precision: str = "highest"
    num_chains: int = 1

    def get_run_context(self, step: Array) -> RunContext:
        """The target and the integrator, with schedules evaluated at `step`."""
        integrator = self.integrator.at(step, self.free_structure.dtype)
        target = FlatTarget(
            self.target, self.free_structure, integrator.temperature, self.precision
        )
        return RunContext(target, integrator, self.structure, self.num_chains)

    def get_chain_context(
        self, state: State, step: Array, noise: PyTree, data: PyTree = None
    ) -> ChainContext:
        """The chain at `step`, with the target bound to the chain's `data` and noise."""
        context = self.get_run_context(step)
        target = self.target if data is None else self.target.bind_argument(data)
        flat_target = context.target.wrapping(target.at(step, noise["target"]))
        return ChainContext(
            flat_target, context.integrator, self.structure, self.num_chains, state, step
        )

    def refresh_chain(self, chain: ChainContext) -> ChainContext:
        """Recompute the cached potential and gradient, if the target differs between steps."""
        # The temperature weights the Jacobian of the constraints.
        is_annealed = is_schedule(self.integrator.temperature) and self.target.is_constrained
        if not (self.target.is_time_dependent or is_annealed):
            return chain
        return dataclasses.replace(chain, state=chain.integrator.refresh(chain.target, chain.state))

    def step_chain(
        self, state: State, step: Array, noise: PyTree, data: PyTree = None
    ) -> tuple[ChainContext, ChainContext, Info | None]:
        """Return the chain before the step, the chain after it, and the Metropolis information."""
        before = self.refresh_chain(self.get_chain_context(state, step, noise, data))
        state, info = before.integrator.step(before.target, before.state, noise["integrator"])
        return before, dataclasses.replace(before, state=state, step=step + 1), info


def is_in_support(chain: ChainContext) -> Array:
    """The gradient may stay finite outside the support, so this checks the potential."""
    members = chain.state.members()
    return jnp.stack([_is_state_in_support(chain.target, state) for state in members]).all()


def _is_state_in_support(target: FlatTarget, state: State) -> Array:
    position, potential = jax.lax.stop_gradient(state.position), state.potential
    if potential is None and target.target.has_density:
        potential = target.potential(position)
    elif potential is None:
        with jax.default_matmul_precision(target.precision):
            potential = jnp.where(
                target.target.is_in_support(target.position(position)), 0, jnp.nan
            )
    return jnp.isfinite(jnp.sum(position - position) + (0 if potential is None else potential))
