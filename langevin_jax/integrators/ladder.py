"""The ladder of temperatures for replica exchange, and how it tunes itself."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from langevin_jax.core.pytree import pytree_dataclass

GAIN = 0.1
LEAST_ACCEPTANCE = 0.5
LEAST_SHRINK = 1 / 64
MAX_LOG_GAP = 4.0
RISING, FALLING = 1, -1


@pytree_dataclass
class Ladder:
    """One chain's ladder, coldest rung first.

    Attributes:
        log_gaps: The logarithms of the gaps in log temperature, up to a constant.
        shrink: Each rung's step size over the scheme's own.
        count: Steps so far.
        headings: Of the replica on each rung: rising since it was coldest, falling since it then
            was hottest, or 0 if it has not yet been coldest.
        round_trips: From the coldest rung to the hottest and back, by any replica.
        swap_rates: Each pair's mean chance of a swap: since tuning ended, or lately until then.
    """

    log_gaps: Array
    shrink: Array
    count: Array
    headings: Array
    round_trips: Array
    swap_rates: Array

    @classmethod
    def start(cls, size: int, dtype: DTypeLike) -> "Ladder":
        pairs, zero = jnp.zeros(size - 1, dtype), jnp.zeros((), np.int32)
        headings = jnp.zeros(size, np.int32).at[0].set(RISING)
        return cls(pairs, jnp.ones(size, dtype), zero, headings, zero, pairs)

    @property
    def heights(self) -> Array:
        """The log temperatures, from 0 at the coldest to 1 at the hottest."""
        size = len(self.log_gaps)
        below = np.tri(size + 1, size, -1, self.log_gaps.dtype)
        return jnp.matmul(below, jax.nn.softmax(self.log_gaps), precision="highest")

    def after(
        self, headings: Array, swap_chances: Array, move_chances: Array | None, tuning_steps: Array
    ) -> "Ladder":
        """The ladder one step on. The gain falls to zero, so the chain ends up Markov."""
        dtype, rung = self.log_gaps.dtype, np.arange(len(headings))
        left = jnp.maximum(tuning_steps - self.count, 0) / jnp.maximum(tuning_steps, 1)
        gain = GAIN * left.astype(dtype) ** 2
        log_gaps = self.log_gaps + gain * (swap_chances - swap_chances.mean())
        shrink = self.shrink
        if move_chances is not None:
            shrink *= jnp.exp(gain * (move_chances - LEAST_ACCEPTANCE))
            shrink = jnp.where(rung == 0, 1, jnp.clip(shrink, LEAST_SHRINK, 1))
        since = self.count - tuning_steps
        weight = jnp.where(since < 0, GAIN, 1 / (jnp.maximum(since, 0).astype(dtype) + 1))
        at_top = (rung == rung[-1]) & (headings == RISING)
        return Ladder(
            jnp.clip(log_gaps, -MAX_LOG_GAP, MAX_LOG_GAP),
            shrink,
            self.count + 1,
            jnp.where(rung == 0, RISING, jnp.where(at_top, FALLING, headings)),
            self.round_trips + (headings[0] == FALLING),
            self.swap_rates + weight * (swap_chances - self.swap_rates),
        )
