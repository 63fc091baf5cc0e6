"""Any integrator as a BlackJAX `SamplingAlgorithm`."""

import dataclasses
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np
from jax import Array, tree

from langevin_jax.core.errors import mask_with_nan
from langevin_jax.core.extras import import_extra
from langevin_jax.core.half_precision import validate_potential_dtype
from langevin_jax.core.integrator import Integrator, State
from langevin_jax.core.noise import draw_noise
from langevin_jax.core.pytree import PyTree, pytree_dataclass, static
from langevin_jax.core.structure import Structure, as_position
from langevin_jax.core.target import Target, flatten, validate_target
from langevin_jax.core.tracing import trace_target
from langevin_jax.core.tracker import ChainContext
from langevin_jax.engine.chain_kernel import ChainKernel, is_in_support
from langevin_jax.engine.simulate import validate_integrator

if TYPE_CHECKING:
    import blackjax


@pytree_dataclass
class AlgorithmState:
    """One chain.

    Attributes:
        position: In the constrained space. It is NaN while the chain has `failed`.
        has_diverged: Whether it has ever diverged, left the support or had an invalid setting.
        has_precision_loss: Whether rounding error invalidated the latest accept step.
        count: Steps taken, at which schedules are evaluated.
        inner: The integrator's own state.
    """

    position: PyTree
    has_diverged: Array
    has_precision_loss: Array
    count: Array
    inner: State
    structure: Structure = static()
    free_structure: Structure = static()

    @property
    def failed(self) -> Array:
        return self.has_diverged | self.has_precision_loss


@pytree_dataclass
class AlgorithmInfo:
    """Under BlackJAX's names. An unadjusted integrator accepts every step."""

    acceptance_rate: Array
    is_accepted: Array


def as_blackjax(target: Target, integrator: Integrator) -> "blackjax.base.SamplingAlgorithm":
    """`init(position, rng_key)` and `step(rng_key, state)` for one chain of any integrator.

    It needs the `blackjax` extra. Constraints, schedules and minibatches work as in `simulate`,
    which is faster for many chains. `init` needs its key only to draw a momentum.

    >>> import jax, langevin_jax as lj
    >>> algorithm = as_blackjax(lj.Potential(lambda x: x**2 / 2), lj.ula(0.5, temperature=0))
    >>> state, info = jax.jit(algorithm.step)(jax.random.key(0), algorithm.init(4.0))
    >>> float(state.position)
    2.0
    """
    base = import_extra("blackjax.base", "blackjax")
    validate_integrator(integrator, validate_target(target))

    def create_kernel(structure: Structure, free_structure: Structure) -> ChainKernel:
        return ChainKernel(
            target, integrator.astype(free_structure.dtype), structure, free_structure
        )

    def init(position: PyTree, rng_key: Array | None = None) -> AlgorithmState:
        position = as_position(position)
        if integrator.has_accept_step:
            validate_potential_dtype(trace_target(target, position))
        flat_target, vector = flatten(target, position)
        structures = Structure.of(position), flat_target.structure
        integrator.metric.validate_compatibility(flat_target.structure)
        specs = {"initial": integrator.initial_noise(vector.size), "target": target.noise()}
        if rng_key is None and tree.leaves(specs["initial"]):
            raise TypeError(f"{integrator.name} draws a momentum: call init(position, rng_key).")
        key: Any = np.zeros(2, np.uint32) if rng_key is None else rng_key
        noise, count = draw_noise(key, specs, dtype=vector.dtype), jnp.zeros((), np.int32)
        chain = create_kernel(*structures).get_chain_context(State(vector), count, noise)
        inner = chain.integrator.init(chain.target, vector, noise["initial"])
        false = jnp.zeros((), bool)
        state = AlgorithmState(None, false, false, count, inner, *structures)
        return _update_state(state, dataclasses.replace(chain, state=inner))

    def step(rng_key: Array, state: AlgorithmState) -> tuple[AlgorithmState, AlgorithmInfo]:
        size, dtype = state.free_structure.size, state.free_structure.dtype
        specs = {"integrator": integrator.noise(size), "target": target.noise()}
        noise = draw_noise(rng_key, specs, state.count, dtype)
        kernel = create_kernel(state.structure, state.free_structure)
        _, chain, info = kernel.step_chain(state.inner, state.count, noise)
        if info is None:
            return _update_state(state, chain), AlgorithmInfo(
                jnp.ones((), dtype), jnp.ones((), bool)
            )
        has_precision_loss = info.leaves_unresolved(state.has_precision_loss)
        state = dataclasses.replace(state, has_precision_loss=has_precision_loss)
        return _update_state(state, chain), AlgorithmInfo(info.probability, info.accepted)

    return base.SamplingAlgorithm(init, step)


def _update_state(state: AlgorithmState, chain: ChainContext) -> AlgorithmState:
    """Take the integrator's state and the step count from `chain`, and check for divergence."""
    is_healthy = ~state.has_diverged & is_in_support(chain) & chain.integrator.is_valid()
    return dataclasses.replace(
        state,
        position=mask_with_nan(is_healthy & ~state.has_precision_loss, chain.position),
        has_diverged=~is_healthy,
        count=chain.step,
        inner=chain.state,
    )
