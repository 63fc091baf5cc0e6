"""The first time that each chain enters or leaves a region."""

from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from langevin_jax.core.integrator import Info
from langevin_jax.core.noise import Uniform
from langevin_jax.core.pytree import PyTree, pytree_dataclass, static
from langevin_jax.core.tracker import ChainContext, RunContext
from langevin_jax.numerics.norms import safe_sqrt
from langevin_jax.trackers.observable import ObservableTracker
from langevin_jax.trackers.time_average import CompensatedSum


@pytree_dataclass
class PassageRecords:
    """Passage times as far as they are known at each record, in the time of the dynamics.

    Attributes:
        times: (chain, record); infinite for a chain that is still waiting.
        share: Of the chains that have passed, (record,).
        mean: NaN until all have, since the mean of the quickest is too low.
        standard_error: Of `mean`, from chance alone.
    """

    times: Array
    share: Array
    mean: Array
    standard_error: Array


@pytree_dataclass
class _Passage(ObservableTracker):
    function: Callable[[PyTree], Array] = static()

    waits_inside: ClassVar[bool]

    def noise(self, setup: RunContext) -> Uniform:
        return Uniform()

    def init(self, chain: ChainContext) -> PyTree:
        has_passed, distance = self._look(chain)
        zero = jnp.zeros_like(distance)
        return jnp.where(has_passed, zero, jnp.inf), CompensatedSum(zero, zero), distance

    def update(self, memory: PyTree, chain: ChainContext, info: Info | None) -> PyTree:
        time, clock, before = memory
        has_passed, distance = self._look(chain)
        step_size = chain.integrator.step_size
        # The chance that a Brownian bridge between two steps touched the boundary.
        has_passed |= chain.noise < jnp.exp(-before * distance / step_size)
        time = jnp.minimum(time, jnp.where(has_passed, clock.total + step_size / 2, jnp.inf))
        is_unknown = jnp.isnan(distance) & jnp.isinf(time)
        return jnp.where(is_unknown, jnp.nan, time), clock.add(step_size), distance

    def keep(self, memory: PyTree, chain: ChainContext) -> Array:
        return memory[0]

    def finish(self, records: None, kept: Array, setup: RunContext) -> PassageRecords:
        is_waiting = jnp.isinf(kept)
        passed = jnp.where(jnp.isnan(kept), kept, ~is_waiting)
        known = jnp.where(is_waiting, jnp.nan, kept)
        error = safe_sqrt(known.var(0, ddof=1) / setup.num_chains)
        return PassageRecords(kept, passed.mean(0), known.mean(0), error)

    def _look(self, chain: ChainContext) -> tuple[Array, Array]:
        """Whether the chain is past the boundary, and how far from it for its diffusivity."""

        def level_at(vector: Array) -> Array:
            level = self.evaluate(chain.target.position(vector), chain)
            if getattr(level, "shape", None) != ():
                raise ValueError(f"The region of a {type(self).__name__} must give one value.")
            return level if level.dtype == bool else level.astype(vector.dtype)

        vector = jax.lax.stop_gradient(chain.state.position)
        if jax.eval_shape(level_at, vector).dtype == bool:
            return level_at(vector) != self.waits_inside, jnp.full((), jnp.inf, vector.dtype)
        level, slope = jax.value_and_grad(level_at)(vector)
        rate = chain.integrator.diffusivity(chain.target, chain.state, slope)
        distance = jnp.abs(level) * jnp.where(rate > 0, jax.lax.rsqrt(rate), jnp.inf)
        has_passed = level >= 0 if self.waits_inside else level <= 0
        return has_passed, jnp.where(level == 0, 0, distance)


@pytree_dataclass
class ExitTime(_Passage):
    """When each chain first leaves a region.

    Attributes:
        function: The region: a function of the position that is negative inside and crosses zero at
            the boundary, such as `lambda x: x @ x - 1`. Crossings between two steps are then found
            too, and the bias is of order h. A function that is `True` inside misses those, which
            under overdamped dynamics makes times too long by order sqrt(h); so does
            `leimkuhler_matthews` with either kind.

    >>> import jax, langevin_jax as lj
    >>> run = lj.simulate(jax.random.key(0), lj.Drift(lambda x: 0 * x), lj.ula(0.01), 0.0, 1000,
    ...                   num_chains=4096, trackers={"exit": ExitTime(lambda x: abs(x) - 1)})
    >>> round(float(run.tracked["exit"].mean[-1]), 1)  # (1 - x^2) / 2
    0.5
    """

    waits_inside = True


@pytree_dataclass
class HittingTime(_Passage):
    """When each chain first enters a region, which is given as for `ExitTime`."""

    waits_inside = False
