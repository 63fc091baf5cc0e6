"""The best point that the chains have seen."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from langevin_jax.core.branching import select
from langevin_jax.core.integrator import Info
from langevin_jax.core.pytree import PyTree, pytree_dataclass, static
from langevin_jax.core.tracker import ChainContext, RunContext
from langevin_jax.trackers.observable import ObservableTracker


@pytree_dataclass
class BestRecords:
    """The lowest value from the start up to each record, and where it was taken.

    Attributes:
        value: Over all chains, (record,).
        position: Like a position, each leaf (record, ...).
        chain_value: Of each chain, (chain, record).
        chain_position: Each leaf (chain, record, ...).
    """

    value: Array
    position: PyTree
    chain_value: Array
    chain_position: PyTree


@pytree_dataclass
class Best(ObservableTracker):
    """The lowest U, or the lowest value of `function`, at any step. U excludes any Jacobian.

    >>> import jax, jax.numpy as jnp, langevin_jax as lj
    >>> target = lj.Potential(lambda x: (x - 6) ** 2 / 10 - jnp.cos(jnp.pi * x))
    >>> scheme = lj.ula(0.02, temperature=lj.schedules.geometric(3.0, 0.01, 1000))
    >>> run = lj.simulate(jax.random.key(0), target, scheme, 0.0, 1000, num_chains=32,
    ...                   trackers={"best": Best()})
    >>> round(float(run.tracked["best"].position[-1]), 2)
    6.0
    """

    function: Callable[[PyTree], Array] | None = static(default=None)

    def noise(self, setup: RunContext) -> None:
        target = setup.target.target
        if self.function is None and (target.is_time_dependent or not target.has_density):
            raise ValueError(
                f"A {type(target).__name__} has no one potential to compare points by. Give Best "
                "the function to minimise."
            )

    def init(self, chain: ChainContext) -> PyTree:
        return self._value(chain), chain.coordinates

    def update(self, memory: PyTree, chain: ChainContext, info: Info | None) -> PyTree:
        now = self.init(chain)
        is_better = (now[0] < memory[0]) | jnp.isnan(memory[0])
        return select(is_better, now, memory)

    def keep(self, memory: PyTree, chain: ChainContext) -> PyTree:
        return memory

    def finish(self, records: None, kept: PyTree, setup: RunContext) -> BestRecords:
        values, points = kept
        best = jnp.argmin(values, 0), jnp.arange(values.shape[1])  # a failed chain's NaN wins
        point = jnp.where(jnp.isnan(values[best])[:, None], jnp.nan, points[best])
        unflatten = setup.structure.unflatten
        return BestRecords(values[best], unflatten(point), values, unflatten(points))

    def _value(self, chain: ChainContext) -> Array:
        if self.function is not None:
            value = self.evaluate(chain.position, chain)
            if getattr(value, "shape", None) != ():
                raise ValueError("The function of a Best must return a scalar.")
            return value.astype(chain.state.position.dtype)
        if chain.state.potential is None or chain.target.target.is_constrained:
            return chain.target.energy(chain.state.position)
        return chain.state.potential
