"""A posterior whose gradient is estimated from a few rows at each step."""

import copy
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from langevin_jax.core.errors import is_concrete, validate_count
from langevin_jax.core.pytree import PyTree
from langevin_jax.core.structure import (
    as_position,
    get_leading_size,
    is_number_list,
    validate_structure,
)
from langevin_jax.core.tracing import trace_target
from langevin_jax.core.user_data import parse_data
from langevin_jax.targets.functions import FunctionTarget, LogDensity
from langevin_jax.targets.rows import Rows

CHUNK_ROWS = 1024
"""A pass over all the data holds this many rows at once, or one batch if that is more."""


class Minibatch(FunctionTarget):
    """The posterior for many rows of data, seen through a fresh random batch at each step.

    `lj.ula` on it is stochastic-gradient Langevin dynamics (SGLD), and a kinetic scheme is SGHMC.
    The batch's log likelihood is scaled by rows / batch_size, and the prior is not. The batches'
    noise widens the chains' law, by an amount of order h that control variates make far smaller.

    Args:
        log_likelihood: `log_likelihood(x, row)`, for ONE row; it returns a scalar.
        log_prior: `log_prior(x)`, or None for a flat prior.
        data: A pytree of arrays that all lead with the row axis.
        batch_size: Rows for each step, drawn with replacement.
        centre: A position near the mode. The gradient there is taken once, over all rows, and each
            batch then estimates only its change (control variates).
        shared: Give all chains the same batch. It is faster, but their errors are then correlated:
            spreads across chains, and standard errors, miss the batches' noise.
        constraints: As for `Potential`.

    >>> import jax, jax.numpy as jnp, langevin_jax as lj
    >>> target = Minibatch(lambda x, y: -((y - x) ** 2) / 2, None, jnp.linspace(2, 4, 1000), 10)
    >>> run = lj.simulate(jax.random.key(0), target, lj.ula(1e-4), 0.0, 200, num_chains=256)
    >>> round(float(run.position.mean()), 1)
    3.0
    """

    traced_names = (*FunctionTarget.traced_names, "data", "batch", "centre", "slope_at_centre")
    static_names = ("function", "log_prior", "batch_size", "shared")

    def __init__(
        self,
        log_likelihood: Callable[..., ArrayLike],
        log_prior: Callable[..., ArrayLike] | None,
        data: PyTree,
        batch_size: int,
        *,
        centre: PyTree = None,
        shared: bool = False,
        constraints: Any = None,
    ) -> None:
        super().__init__(log_likelihood, None, constraints)
        if log_prior is not None and not callable(log_prior):
            raise TypeError(f"log_prior must be a function or None, not {log_prior!r}.")
        self.log_prior, self.shared, self.data = log_prior, bool(shared), _read_rows(data)
        self.batch_size = validate_count("batch_size", batch_size, most=self.num_rows)
        self.batch = self.centre = self.slope_at_centre = None
        if centre is not None:
            centre = as_position(centre, "centre")
            slope = _whole_slope(centre, trace_target(self, centre))
            self.centre, self.slope_at_centre = centre, slope
            if is_concrete(self.slope_at_centre) and not _is_finite(self.slope_at_centre):
                raise ValueError(
                    "The likelihood or its gradient is not finite at centre. Put it inside the "
                    "support, and check the data for NaN."
                )

    @property
    def num_rows(self) -> int:
        return len(jax.tree.leaves(self.data)[0])

    @property
    def has_density(self) -> bool:
        return False

    @property
    def full(self) -> LogDensity:
        """The same posterior from all the rows: to find a centre, or for `lj.sample`."""
        return LogDensity(_whole_log_density, self, constraints=self.constraints)

    def get_leading_arguments(self, position: PyTree) -> dict[str, tuple[PyTree, ...]]:
        row = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), self.data)
        return {"function": (position, row), "log_prior": (position,)}

    def noise(self) -> Rows:
        return Rows((self.batch_size,), count=self.num_rows, shared=self.shared)

    def at(self, step: Array, noise: Array) -> Self:
        target = copy.copy(self)
        target.batch = jax.tree.map(lambda x: x.at[noise].get(mode="promise_in_bounds"), self.data)
        return target

    def bind_argument(self, argument: PyTree) -> Self:
        if self.centre is not None:
            raise ValueError(
                "Control variates need one likelihood for all chains and steps. Leave out centre=."
            )
        return super().bind_argument(argument)

    def is_in_support(self, position: PyTree) -> Array:
        return jnp.isfinite(self._log_density(position))

    def gradient(self, position: PyTree) -> PyTree:
        """Of U, from the batch of `at` or else from all rows. It is NaN outside the support."""
        slope = _checked_slope(self._log_density, position)
        if self.centre is None or self.batch is None:
            return jax.tree.map(jnp.negative, slope)
        validate_structure("centre", self.centre, position)
        return jax.tree.map(
            lambda here, there, whole: (there - here - whole).astype(here.dtype),
            slope,
            jax.grad(self._likelihood)(self.centre),
            self.slope_at_centre,
        )

    def _log_density(self, position: PyTree) -> Array:
        value = self._likelihood(position)
        if self.log_prior is None:
            return value
        return value + self._term("log_prior", self.log_prior, position)

    def _likelihood(self, position: PyTree) -> Array:
        def of_row(row: PyTree) -> Array:
            return self._term("log_likelihood, which sees one row,", self.function, position, row)

        if self.batch is not None:
            return self.num_rows / self.batch_size * jnp.sum(jax.vmap(of_row)(self.batch))
        chunk = min(max(CHUNK_ROWS, self.batch_size), self.num_rows)
        return jnp.sum(lax.map(jax.checkpoint(of_row), self.data, batch_size=chunk))

    def _term(self, name: str, function: Callable[..., ArrayLike], *leading: Any) -> Array:
        value = self.call(function, *leading)
        if jnp.shape(value) != ():
            raise ValueError(f"{name} must return a scalar, not shape {jnp.shape(value)}.")
        return jnp.asarray(value, jnp.result_type(value, float))


def _checked_slope(function: Callable[[PyTree], Array], position: PyTree) -> PyTree:
    """Only the rows of a batch can tell that they rule a position out, so every step must look."""
    value, slope = jax.value_and_grad(function)(position)
    return jax.tree.map(lambda x: jnp.where(jnp.isfinite(value), x, jnp.nan), slope)


@jax.jit
def _whole_slope(centre: PyTree, target: Minibatch) -> PyTree:
    with jax.default_matmul_precision("highest"):
        return _checked_slope(target._likelihood, centre)


def _whole_log_density(position: PyTree, target: Minibatch, *arguments: PyTree) -> Array:
    for argument in arguments:
        target = FunctionTarget.bind_argument(target, argument)
    return target._log_density(position)


def _is_finite(tree: PyTree) -> bool:
    return all(jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree))


def _read_rows(data: PyTree) -> PyTree:
    data = jax.tree.map(jnp.asarray, parse_data(data, "data"), is_leaf=is_number_list)
    validate_count("The number of rows in data", get_leading_size(data, "data"))
    return data
