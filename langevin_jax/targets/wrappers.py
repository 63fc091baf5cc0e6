"""Targets that change another: by the step, by clipping, or by a non-smooth term."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike

from langevin_jax.core.errors import validate_positive
from langevin_jax.core.pytree import Data, PyTree, pytree_dataclass, static
from langevin_jax.core.structure import Structure, validate_structure
from langevin_jax.core.target import Target, validate_target
from langevin_jax.core.traced_function import TracedFunction, trace_function
from langevin_jax.core.tracing import ABSTRACT_STEP, trace_schedule, trace_target
from langevin_jax.numerics.norms import norm


@pytree_dataclass
class Wrapped(Target):
    """A target with another gradient, and so no density. All else is that of `inner`."""

    inner: Target

    @property
    def has_density(self) -> bool:
        return False

    @property
    def is_time_dependent(self) -> bool:
        return self.inner.is_time_dependent

    @property
    def is_constrained(self) -> bool:
        return self.inner.is_constrained

    @property
    def traced_potential(self) -> TracedFunction | None:
        return self.inner.traced_potential

    def is_in_support(self, position: PyTree) -> ArrayLike:
        return self.inner.is_in_support(position)

    def noise(self) -> PyTree:
        return self.inner.noise()

    def at(self, step: Array, noise: PyTree) -> Target:
        return dataclasses.replace(self, inner=self.inner.at(step, noise))

    def bind_argument(self, argument: PyTree) -> Self:
        return dataclasses.replace(self, inner=self.inner.bind_argument(argument))

    def trace_functions(self, position: PyTree, arguments: tuple[PyTree, ...]) -> Self:
        inner = trace_target(self.inner, position, *arguments, precision=None)
        return dataclasses.replace(self, inner=inner)

    def constrain(self, free: PyTree) -> tuple[PyTree, ArrayLike]:
        return self.inner.constrain(free)

    def unconstrain(self, position: PyTree) -> PyTree:
        return self.inner.unconstrain(position)


@pytree_dataclass
class Annealed(Wrapped):
    schedule: Partial

    @property
    def has_density(self) -> bool:
        return self.inner.has_density

    @property
    def is_time_dependent(self) -> bool:
        return True

    def potential(self, position: PyTree) -> Array:
        raise TypeError("An annealed target changes with the step; take one with .at(step, None).")

    def at(self, step: Array, noise: PyTree) -> Target:
        return self.inner.bind_argument(self.schedule(step)).at(step, noise)

    def trace_functions(self, position: PyTree, arguments: tuple[PyTree, ...]) -> Self:
        schedule = trace_schedule(self.schedule)
        value = jax.eval_shape(lambda step: Data.of(schedule(step)), ABSTRACT_STEP).value
        traced = Wrapped.trace_functions(self, position, (*arguments, value))
        return dataclasses.replace(traced, schedule=schedule)


@pytree_dataclass
class Clipped(Wrapped):
    limit: Any
    coordinatewise: bool = static()

    def gradient(self, position: PyTree) -> PyTree:
        structure = Structure.of(position)
        gradient = structure.flatten(self.inner.gradient(position))
        size = jnp.abs(gradient) if self.coordinatewise else norm(gradient)
        # A product, unlike a clamp, keeps an infinite gradient from passing for the limit.
        return structure.unflatten(gradient * _usable(self.limit) / jnp.maximum(size, self.limit))


@pytree_dataclass
class MoreauYosida(Wrapped):
    prox: Data
    smoothing: Any

    def trace_functions(self, position: PyTree, arguments: tuple[PyTree, ...]) -> Self:
        prox = Data.of(trace_function(self.prox.value, position, self.smoothing))
        return dataclasses.replace(Wrapped.trace_functions(self, position, arguments), prox=prox)

    def gradient(self, position: PyTree) -> PyTree:
        nearest = self.prox.value(position, self.smoothing)
        validate_structure("What prox returned", nearest, position)
        return jax.tree.map(
            lambda g, x, y: (g + (x - y) / _usable(self.smoothing)).astype(x.dtype),
            self.inner.gradient(position),
            position,
            nearest,
        )


def _usable(setting: Array) -> Array:
    """A traced setting cannot be refused, so a bad one fails the chains."""
    return jnp.where(setting > 0, setting, jnp.nan)


def annealed(target: Target, schedule: Callable[[Array], PyTree]) -> Annealed:
    """A target that changes with the step: its function takes `schedule(step)` as a last argument.

    That comes after the target's data and each chain's data. For annealed Langevin dynamics on a
    score network, wrap `lj.Drift(score)` and let the schedule give the noise level. A `Potential`
    keeps its density, so adjusted schemes work too.

    >>> import jax, langevin_jax as lj
    >>> def score(x, sigma):  # of N(3, 1), blurred by noise of that size
    ...     return (3 - x) / (1 + sigma**2)
    >>> target = annealed(lj.Drift(score), lj.schedules.geometric(10.0, 0.1, 10, hold=50))
    >>> scheme = lj.ula(lj.schedules.geometric(10.0, 0.05, 10, hold=50))
    >>> run = lj.simulate(jax.random.key(0), target, scheme, 0.0, 500, num_chains=10_000)
    >>> round(float(run.position.mean()), 1)
    3.0
    """
    if not callable(schedule):
        raise TypeError(f"schedule must be a function of the step count, not {schedule!r}.")
    schedule = schedule if isinstance(schedule, Partial) else Partial(schedule)
    return Annealed(validate_target(target), schedule)


def clipped(target: Target, limit: float, *, coordinatewise: bool = False) -> Clipped:
    """The target with its gradient's norm, or each of its entries, cut down to `limit`.

    It is for unadjusted schemes. Wherever the limit bites it changes the chains' law, at every
    step size; `lj.integrators.tamed_ula` is as stable, and its bias vanishes with the step.

    >>> import jax.numpy as jnp, langevin_jax as lj
    >>> target = clipped(lj.Potential(lambda x: x @ x / 2), 10.0)
    >>> target.gradient(jnp.array([30.0, 40.0])).tolist()
    [6.0, 8.0]
    """
    validate_positive("limit", limit)
    return Clipped(validate_target(target), limit * 1.0, bool(coordinatewise))


def moreau_yosida(
    target: Target, prox: Callable[[PyTree, Array], PyTree], smoothing: float
) -> MoreauYosida:
    """exp(-U - g), with a convex, non-smooth g replaced by its Moreau envelope.

    `lj.ula` on it is MYULA. The envelope's gradient is (x - prox(x, smoothing)) / smoothing, so
    keep an overdamped step size below `smoothing`. The smoothing leaves a bias of its own that no
    step size removes: of order `smoothing` for a Lipschitz g, and of its root for a constraint.
    Source: Durmus, Moulines and Pereyra 2018.

    Args:
        target: The smooth part, U.
        prox: `prox(x, t)`, the y that minimises g(y) + |y - x|^2 / (2t). The arrays of a
            `jax.tree_util.Partial` are traced.
        smoothing: The t at which it is called.

    >>> import jax.numpy as jnp, langevin_jax as lj
    >>> def shrink(x, t):  # for g = |x|
    ...     return jnp.sign(x) * jnp.maximum(jnp.abs(x) - t, 0)
    >>> target = moreau_yosida(lj.Potential(lambda x: 0 * x.sum()), shrink, 0.5)
    >>> target.gradient(jnp.array([-3.0, 0.25])).tolist()
    [-1.0, 0.5]
    """
    if not callable(prox):
        raise TypeError(f"prox must be a function, prox(x, t), not {prox!r}.")
    validate_positive("smoothing", smoothing)
    return MoreauYosida(validate_target(target), Data.of(prox), smoothing * 1.0)
