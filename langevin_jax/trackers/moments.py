"""Moments across chains, of positions and of gradients."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from langevin_jax.core.errors import validate_positive
from langevin_jax.core.pooling import Covariance, Mean
from langevin_jax.core.pytree import PyTree, pytree_dataclass, static
from langevin_jax.core.tracker import ChainContext, RunContext, Tracker


@pytree_dataclass
class MomentRecords:
    """Moments across chains, with the number of chains as the divisor.

    Attributes:
        mean: Like a position, each leaf (record, ...).
        variance: The same.
        covariance: (record, d, d) over the flattened position, if asked for.
        norm_moments: E |x|^p under each p, (record,).
    """

    mean: PyTree
    variance: PyTree
    covariance: Any
    norm_moments: dict[float, Array]


@pytree_dataclass
class Moments(Tracker):
    """The mean and variance across chains at each record, on the user's scale.

    Attributes:
        covariance: Also give the covariance matrix.
        powers: The p for which to give E |x|^p, with |x| the Euclidean norm of the position.
    """

    covariance: bool = static(default=False)
    powers: Sequence[float] = static(default=())

    def __post_init__(self) -> None:
        # Static fields are never traced, so they can be checked here.
        object.__setattr__(self, "powers", _read_powers(self.powers))

    def observe(self, memory: None, chain: ChainContext) -> PyTree:
        x = chain.coordinates
        matrix = Covariance(x[:, None], x[None, :]) if self.covariance else None
        return Covariance(x, x), matrix, _norm_moments(x, self.powers)

    def finish(self, records: PyTree, kept: None, setup: RunContext) -> MomentRecords:
        entries, matrix, norms = records
        return MomentRecords(
            setup.structure.unflatten(entries.mean),
            setup.structure.unflatten(jnp.maximum(entries.covariance, 0)),
            matrix.covariance if self.covariance else None,
            {power: pooled.mean for power, pooled in norms.items()},
        )


@pytree_dataclass
class GradientMoments(Tracker):
    """E |grad U|^p (or E |f|^p for a drift) across chains: a dict from p to (record,).

    With constraints, the gradient is that in the unconstrained coordinates.
    """

    powers: Sequence[float] = static(default=(2, 4))

    def __post_init__(self) -> None:
        object.__setattr__(self, "powers", _read_powers(self.powers))

    def observe(self, memory: None, chain: ChainContext) -> PyTree:
        return _norm_moments(chain.gradient, self.powers)

    def finish(self, records: PyTree, kept: None, setup: RunContext) -> dict[float, Array]:
        return {power: pooled.mean for power, pooled in records.items()}


def _norm_moments(vector: Array, powers: Sequence[float]) -> dict[float, Mean]:
    square = jnp.sum(vector * vector)
    return {p: Mean(square ** (int(p) // 2 if p % 2 == 0 else p / 2)) for p in powers}


def _read_powers(powers: Any) -> tuple[float, ...]:
    powers = tuple(powers) if jnp.iterable(powers) else (powers,)
    for power in powers:
        validate_positive("Each of powers", power)
    return tuple(int(power) if power % 1 == 0 else float(power) for power in powers)
