"""What schemes that are built on another scheme share."""

from typing import Any, ClassVar, Self

from jax import Array

from langevin_jax.core.integrator import Integrator, State, validate_integrator_type
from langevin_jax.core.pytree import PyTree, pytree_dataclass
from langevin_jax.core.target import FlatTarget, Target


def delegated(name: str) -> Any:
    """A class attribute that a wrapper takes from the scheme inside it."""
    return property(lambda self: getattr(self.inner, name))


def require_single(integrator: Any, wrapper: str) -> None:
    """Refuse anything but a scheme for one chain."""
    validate_integrator_type(integrator)
    if isinstance(integrator, Wrapper) and integrator.is_ensemble:
        raise TypeError(f"{wrapper} takes a scheme for one chain, not {integrator.name}.")


@pytree_dataclass
class Wrapper(Integrator):
    """It takes over the step size, temperature and metric, so that each is stored once."""

    stripped: Integrator

    is_ensemble: ClassVar[bool] = False
    """Whether its state holds several chains."""

    is_adjusted = delegated("is_adjusted")
    bias_order = delegated("bias_order")
    weak_order = delegated("weak_order")
    strong_order = delegated("strong_order")

    @classmethod
    def around(cls, inner: Integrator, **others: Any) -> Self:
        stripped = inner.replace(step_size=None, temperature=None, metric=None)
        return cls(inner.step_size, inner.temperature, inner.metric, stripped, **others)

    @property
    def inner(self) -> Integrator:
        return self.stripped.replace(
            step_size=self.step_size, temperature=self.temperature, metric=self.metric
        )

    @property
    def name(self) -> str:
        return f"{type(self).__name__}({self.stripped.name})"

    def validate_compatibility(self, target: Target) -> None:
        self.inner.validate_compatibility(target)

    def is_valid(self) -> Array:
        return self.inner.is_valid()

    def diffusivity(self, target: FlatTarget, state: State, slope: Array) -> Array:
        return self.inner.diffusivity(target, state, slope)

    def move_variance(self) -> Array:
        return self.inner.move_variance()

    def noise(self, size: int) -> PyTree:
        return self.inner.noise(size)

    def initial_noise(self, size: int) -> PyTree:
        return self.inner.initial_noise(size)
