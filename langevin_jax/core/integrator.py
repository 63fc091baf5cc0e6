"""The integrator protocol: one step of one chain, given its noise."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike, DTypeLike

from langevin_jax.core.errors import validate_positive
from langevin_jax.core.metric import Metric, as_metric
from langevin_jax.core.noise import Normal
from langevin_jax.core.pytree import PyTree, pytree_dataclass
from langevin_jax.core.target import FlatTarget, Target

type ScalarOrSchedule = ArrayLike | Callable[[Array], ArrayLike]
"""A number, or a schedule: a function of the step count, such as optax's."""


@pytree_dataclass
class State:
    """One chain, as flat vectors. Fields that an integrator does not use are `None`.

    `momentum` is whitened by the metric, so its stationary distribution is N(0, T Id).
    """

    position: Array
    potential: Any = None
    gradient: Any = None
    momentum: Any = None

    def members(self) -> tuple["State", ...]:
        """The sub-chains of this state. It has failed if any of them has."""
        return (self,)


@pytree_dataclass
class Info:
    """The outcome of a Metropolis step. Unadjusted integrators return `None` instead.

    Attributes:
        accepted: Whether the chain moved.
        probability: The acceptance probability.
        invalid: The proposal's position, value or gradient was not finite.
        unresolved: The potential's rounding error was too large for the accept test.
    """

    accepted: Array
    probability: Array
    invalid: Array
    unresolved: Array

    def leaves_unresolved(self, previous: Array) -> Array:
        """Update the precision-loss flag. Only the last finite proposal counts: U may decrease."""
        return jnp.where(self.invalid, previous, self.unresolved)


@pytree_dataclass
class Integrator:
    """A discretisation of dX = -M grad U dt + sqrt(2 T M) dB, or for its kinetic counterpart.

    A subclass is a `pytree_dataclass` that defines `step`. The engine evaluates schedules first, so
    `step` sees only numbers.
    """

    step_size: Any
    temperature: Any
    metric: Metric

    is_adjusted: ClassVar[bool] = False
    """Whether it has a Metropolis step, and so needs exact values of the potential."""
    is_euler: ClassVar[bool] = False
    """Whether a step is exactly x + h M f(x) + sqrt(2 h T M) xi, as ULA's error bounds assume."""
    bias_order: ClassVar[float | None] = None
    """p, where stationary expectations have bias O(h^p). None if there is no bias, or unknown."""
    weak_order: ClassVar[float | None] = None
    """The same for expectations at a finite time."""
    strong_order: ClassVar[float | None] = None
    """The same for the root-mean-square error of paths, where there is a coupling."""
    gradients_per_step: ClassVar[int | None] = None
    """None if it varies."""

    @property
    def name(self) -> str:
        """Integrators with the same name can resume from each other's states."""
        return type(self).__name__

    @property
    def has_accept_step(self) -> bool:
        """Whether a step has a non-differentiable accept test."""
        return self.is_adjusted

    @property
    def has_coupling(self) -> bool:
        return type(self).coarsen is not Integrator.coarsen

    def coarsen(self, first: PyTree, second: PyTree) -> PyTree:
        """The noise of one step, on the Brownian path of two half steps with these noises.

        It must have exactly the distribution that `noise` declares.
        """
        raise TypeError(
            f"{self.name} has no rule for sharing one Brownian path between two step sizes. "
            "Use an unadjusted integrator that has one, such as lj.ula or lj.baoab."
        )

    def diffusivity(self, target: FlatTarget, state: State, gradient: Array) -> Array:
        """Half the rate at which Brownian motion adds variance to gradient . x between two steps.

        It is zero where paths are smooth, as kinetic ones are. Passage times use it to find the
        crossings that the steps themselves miss.
        """
        return jnp.zeros((), gradient.dtype)

    def move_variance(self) -> Array:
        """The variance of one step's noise in a whitened coordinate, for the precision check."""
        return 2 * self.step_size * self.temperature

    def validate_compatibility(self, target: Target) -> None:
        """Raise if this integrator is not valid for `target`."""

    def trace_functions(self, position: PyTree, unconstrained: PyTree) -> Self:
        """This integrator with the user's functions, other than schedules, traced.

        Both arguments are abstract values of one position.
        """
        return self

    def noise(self, size: int) -> PyTree:
        """The noise of `step`, as a pytree of `NoiseSpec`, for a position of `size` coordinates."""
        return Normal((size,))

    def initial_noise(self, size: int) -> PyTree:
        """The noise of `init`, as a pytree of `NoiseSpec`."""
        return None

    def init(self, target: FlatTarget, position: Array, noise: PyTree = None) -> State:
        return self.refresh(target, State(position))

    def refresh(self, target: FlatTarget, state: State) -> State:
        """Recompute the cached potential and gradient, since `target` may have changed."""
        return state

    def step(self, target: FlatTarget, state: State, noise: PyTree) -> tuple[State, Info | None]:
        raise NotImplementedError

    def at(self, step: ArrayLike, dtype: DTypeLike = float) -> Self:
        """This integrator with each schedule replaced by its value after `step` steps."""

        def evaluate(node: Any) -> Any:
            if not is_schedule(node):
                return node
            value, first = (jnp.asarray(node(n), dtype) for n in (step, jnp.zeros_like(step)))
            # Rounding can take a schedule that ends at 0 just below it. A setting cannot fall below
            # 0, so its derivative there is 0, but its square root's is infinite.
            tolerance = jnp.where(first < 0, 0, 1e-6 * jnp.maximum(first, 1))
            return jnp.where((value <= 0) & (value >= -tolerance), 0, value)

        return jax.tree.map(evaluate, self, is_leaf=is_schedule)

    def astype(self, dtype: DTypeLike) -> Self:
        """Cast the settings, so that they neither promote positions nor retrace by their type."""

        def cast(leaf: Any) -> Any:
            if not isinstance(leaf, float) and not jnp.issubdtype(
                jnp.result_type(leaf), jnp.floating
            ):
                return leaf
            is_on_host = isinstance(leaf, float | np.generic | np.ndarray)
            return (np if is_on_host else jnp).asarray(leaf, dtype)

        return jax.tree.map(cast, self)

    def is_valid(self) -> Array:
        """Whether the settings, which may be traced or come from schedules, are in range."""
        finite = [jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(self)]
        is_temperature_valid = self.temperature > 0 if self.is_adjusted else self.temperature >= 0
        return jnp.stack(
            [*finite, is_temperature_valid, self.step_size >= 0, self.metric.is_valid()]
        ).all()

    @classmethod
    def of(
        cls,
        step_size: ScalarOrSchedule,
        temperature: ScalarOrSchedule = 1.0,
        metric: Any = None,
        **fields: Any,
    ) -> Self:
        """Validate a user's arguments and construct the integrator."""
        return cls(
            parse_setting("step_size", step_size),
            parse_setting("temperature", temperature, allow_zero=not cls.is_adjusted),
            as_metric(metric),
            **fields,
        )

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)


def validate_integrator_type(integrator: Any) -> Integrator:
    if isinstance(integrator, Integrator):
        return integrator
    raise TypeError(f"integrator must be an Integrator, such as lj.ula(0.01), not {integrator!r}.")


def is_schedule(setting: Any) -> bool:
    return isinstance(setting, Partial)


def parse_setting(name: str, value: ScalarOrSchedule, *, allow_zero: bool = False) -> Any:
    """A validated float, or a schedule as a pytree. A `Partial`'s own arguments stay traced."""
    if callable(value):
        shape = jax.eval_shape(value, np.int32(0))
        if getattr(shape, "shape", None) != ():
            raise TypeError(f"A schedule for {name} must map a step count to one number.")
        return value if is_schedule(value) else Partial(value)
    validate_positive(name, value, allow_zero=allow_zero)
    return value * 1.0
