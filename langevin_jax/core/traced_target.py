"""Any target, with its methods replaced by their traced programs."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from langevin_jax.core.noise import Streams, derive_key_words
from langevin_jax.core.pytree import Data, PyTree, pytree_dataclass, static
from langevin_jax.core.structure import Structure
from langevin_jax.core.target import AxisNames, Target
from langevin_jax.core.traced_function import (
    TracedFunction,
    collect_options,
    to_abstract,
    trace_function,
)

ABSTRACT_STEP = jax.ShapeDtypeStruct((), np.int32)


@dataclasses.dataclass(frozen=True)
class _Properties:
    has_density: bool
    is_time_dependent: bool
    is_constrained: bool
    axis_names: AxisNames
    noise_specs: tuple[Any, ...]
    noise_treedef: Any


@pytree_dataclass
class TracedTarget(Target):
    """A proxy for a target whose methods run a user's code.

    Attributes:
        source_leaves: The leaves of the source target.
        methods: Those that the source overrides, as functions of (position, source_leaves,
            arguments, step_inputs). Methods that it inherits from `Target` are inherited here too.
        arguments: The values passed to `bind_argument`.
        step_inputs: The step and the noise passed to `at`.
        source_treedef: If not None, other attributes are read from the source target.
    """

    source_leaves: list[Any]
    methods: dict[str, TracedFunction]
    arguments: tuple[Data, ...]
    step_inputs: tuple[Any, ...]
    properties: _Properties = static()
    options: tuple[str, ...] = static()
    source_treedef: Any = static()

    @classmethod
    def of(
        cls,
        source: Target,
        position: PyTree,
        arguments: tuple[PyTree, ...],
        *,
        forwards_attributes: bool = True,
    ) -> "TracedTarget":
        leaves, treedef = jax.tree.flatten(source)
        if leaves and leaves[0] is source:
            raise TypeError(
                f"{type(source).__name__} must be a pytree. Decorate it with @pytree_dataclass."
            )

        def trace(name: str, point: PyTree, arguments: Any = (), step_inputs: Any = ()) -> Any:
            def call(point: PyTree, leaves: list[Any], arguments: Any, step_inputs: Any) -> Any:
                target = jax.tree.unflatten(treedef, leaves)
                for argument in arguments:
                    target = target.bind_argument(argument)
                return getattr(target.at(*step_inputs) if step_inputs else target, name)(point)

            return trace_function(call, point, to_abstract(leaves), arguments, step_inputs)

        def is_overridden(name: str) -> bool:
            return getattr(type(source), name) is not getattr(Target, name)

        methods, unconstrained = {}, position
        if is_overridden("unconstrain"):
            methods["unconstrain"] = trace("unconstrain", position)
            unconstrained = jax.eval_shape(methods["unconstrain"], position, leaves, (), ())
        if is_overridden("constrain"):
            methods["constrain"] = trace("constrain", unconstrained)
        if is_overridden("derived"):
            methods["derived"] = trace("derived", position)
        step_inputs = _make_step_inputs(source, unconstrained) if source.is_time_dependent else ()

        # `at` and `bind_argument` may return another class, so their result is inspected.
        names: list[str] = []

        def find_overrides(target: Target, arguments: Any, step_inputs: Any) -> None:
            for argument in arguments.value:
                target = target.bind_argument(argument)
            target = target.at(*step_inputs) if step_inputs else target
            names.extend(["potential"] if target.has_density else [])
            for name in ("gradient", "value_and_gradient", "is_in_support"):
                if getattr(type(target), name) is not getattr(Target, name):
                    names.append(name)

        jax.eval_shape(find_overrides, source, Data.of(arguments), step_inputs)
        methods |= {name: trace(name, position, arguments, step_inputs) for name in names}
        specs, noise_treedef = jax.tree.flatten(source.noise())
        properties = _Properties(
            source.has_density,
            source.is_time_dependent,
            source.is_constrained,
            source.axis_names,
            tuple(specs),
            noise_treedef,
        )
        source_treedef = treedef if forwards_attributes else None
        return cls(leaves, methods, (), (), properties, collect_options(treedef), source_treedef)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or vars(self).get("source_treedef") is None:
            raise AttributeError(name)
        source = self.source_treedef.unflatten(self.source_leaves)
        for argument in self.arguments:
            source = source.bind_argument(argument.value)
        return getattr(source.at(*self.step_inputs) if self.step_inputs else source, name)

    @property
    def has_density(self) -> bool:
        return self.properties.has_density

    @property
    def is_time_dependent(self) -> bool:
        return self.properties.is_time_dependent

    @property
    def is_constrained(self) -> bool:
        return self.properties.is_constrained

    @property
    def axis_names(self) -> AxisNames:
        return self.properties.axis_names

    @property
    def traced_potential(self) -> TracedFunction | None:
        return self.methods.get("potential")

    def trace_functions(self, position: PyTree, arguments: tuple[PyTree, ...]) -> Self:
        return self

    def noise(self) -> PyTree:
        return self.properties.noise_treedef.unflatten(self.properties.noise_specs)

    def at(self, step: Array, noise: PyTree) -> Self:
        if not self.is_time_dependent:
            return self
        return dataclasses.replace(self, step_inputs=(jnp.asarray(step), noise))

    def bind_argument(self, argument: PyTree) -> Self:
        return dataclasses.replace(self, arguments=(*self.arguments, Data.of(argument)))

    def potential(self, position: PyTree) -> Array:
        return self._call_bound("potential", position)

    def gradient(self, position: PyTree) -> PyTree:
        return self._call_bound("gradient", position)

    def value_and_gradient(self, position: PyTree) -> tuple[Array, PyTree]:
        if self.methods.keys().isdisjoint(("gradient", "value_and_gradient")):
            return jax.value_and_grad(self.potential)(position)
        return self._call_bound("value_and_gradient", position)

    def is_in_support(self, position: PyTree) -> ArrayLike:
        return self._call_bound("is_in_support", position)

    def constrain(self, unconstrained: PyTree) -> tuple[PyTree, ArrayLike]:
        return self._call("constrain", unconstrained)

    def unconstrain(self, position: PyTree) -> PyTree:
        return self._call("unconstrain", position)

    def derived(self, position: PyTree) -> dict[str, Array]:
        return self._call("derived", position)

    def _call_bound(self, name: str, position: PyTree) -> Any:
        arguments = tuple(argument.value for argument in self.arguments)
        return self._call(name, position, arguments, self.step_inputs)

    def _call(self, name: str, point: PyTree, arguments: Any = (), step_inputs: Any = ()) -> Any:
        if name not in self.methods:
            inherited: Callable[..., Any] = getattr(Target, name)
            return inherited(self, point)
        leaves = [jnp.asarray(leaf) for leaf in self.source_leaves]
        return self.methods[name](point, leaves, arguments, step_inputs)


def _make_step_inputs(target: Target, unconstrained: PyTree) -> tuple[Any, PyTree]:
    """Abstract values of the arguments of `target.at`."""

    def draw_noise(step: Array) -> PyTree:
        words, dtype = derive_key_words(jax.random.key(0)), Structure.of(unconstrained).dtype
        return Streams.of(words, target.noise(), dtype).draw_one(step, jnp.uint32(0))

    return ABSTRACT_STEP, jax.eval_shape(draw_noise, ABSTRACT_STEP)
