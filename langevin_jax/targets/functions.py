"""Targets made from a user's function."""

import copy
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike

from langevin_jax.core.cancellation import validate_cancellation
from langevin_jax.core.pytree import (
    Data,
    PyTree,
    is_numeric,
    register_attributes,
    replace_attributes,
)
from langevin_jax.core.structure import validate_structure
from langevin_jax.core.target import Target
from langevin_jax.core.traced_function import TracedFunction, collect_options, trace_function
from langevin_jax.core.user_data import parse_data
from langevin_jax.targets.constraints import (
    Constraint,
    constrain_tree,
    map_constraints,
    trace_constraints,
    unconstrain_tree,
)


class FunctionTarget(Target):
    """Holds users' functions, the extra arguments they take, and constraints.

    Subclasses are pytrees over the attributes named in `traced_names`, with those in
    `static_names` compiled in. They are not dataclasses, since their constructors convert.
    """

    traced_names: ClassVar[tuple[str, ...]] = ("arguments", "constraints")
    static_names: ClassVar[tuple[str, ...]] = ("function",)

    def __init__(self, function: Callable[..., Any], data: PyTree, constraints: Any) -> None:
        if not callable(function):
            raise TypeError(f"{type(self).__name__} needs a function, not {function!r}.")
        self.function = function
        self.arguments: tuple[Data, ...] = (
            () if data is None else (Data.of(parse_data(data, "data")),)
        )
        self.constraints = constraints
        for leaf in jax.tree.leaves(constraints, is_leaf=lambda node: isinstance(node, Constraint)):
            map_constraints(lambda *_: None, leaf, None)  # refuses what is not a constraint

    def __init_subclass__(cls) -> None:
        register_attributes(cls, cls.traced_names, cls.static_names)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({getattr(self.function, '__name__', self.function)})"

    @property
    def is_constrained(self) -> bool:
        return bool(self.constraints)

    def bind_argument(self, argument: PyTree) -> Self:
        target = copy.copy(self)
        target.arguments = (*self.arguments, Data.of(argument))
        return target

    def constrain(self, free: PyTree) -> tuple[PyTree, ArrayLike]:
        return constrain_tree(self.constraints, free)

    def unconstrain(self, position: PyTree) -> PyTree:
        return unconstrain_tree(self.constraints, position)

    def get_leading_arguments(self, position: PyTree) -> dict[str, tuple[PyTree, ...]]:
        """For each attribute that may hold a user's function, the arguments before the data."""
        return {"function": (position,)}

    def trace_functions(self, position: PyTree, arguments: tuple[PyTree, ...]) -> Self:
        if isinstance(self.function, TracedFunction):
            return self
        constraints = trace_constraints(self.constraints, position)
        # The static leaves of the data affect the programs, and need not be keys themselves.
        leaves, treedef = jax.tree.flatten(self.arguments)

        def trace(function: Callable[..., Any], leading: tuple[PyTree, ...]) -> TracedFunction:
            def call(function: Callable[..., Any], *inputs: PyTree) -> Any:
                data_leaves, *trailing = inputs[len(leading) :]
                data = (argument.value for argument in jax.tree.unflatten(treedef, data_leaves))
                return function(*inputs[: len(leading)], *data, *trailing)

            traced = trace_function(Partial(call, function), *leading, leaves, *arguments)
            if leaves:
                validate_cancellation(traced, len(jax.tree.leaves(leading)), leaves)
            return replace_attributes(traced, options=traced.options + collect_options(treedef))

        functions = {
            name: trace(getattr(self, name), leading)
            for name, leading in self.get_leading_arguments(position).items()
            if getattr(self, name) is not None
        }
        return replace_attributes(
            self, arguments=(Data.of(leaves),), constraints=constraints, **functions
        )

    def call(self, function: Callable[..., Any], *leading: Any) -> Any:
        return function(*leading, *(argument.value for argument in self.arguments))

    def call_for_field(self, function: Callable[..., Any], position: PyTree, name: str) -> PyTree:
        """Call a function that must return something shaped like the position."""
        field = validate_structure(f"The {name}", self.call(function, position), position)
        return jax.tree.map(lambda f, x: jnp.asarray(f, jnp.result_type(x)), field, position)


class _Density(FunctionTarget):
    static_names = ("function", "supplied_gradient")
    sign: ClassVar[int]

    def __init__(
        self,
        function: Callable[..., ArrayLike],
        data: PyTree = None,
        *,
        gradient: Callable[..., PyTree] | None = None,
        constraints: Any = None,
    ) -> None:
        super().__init__(function, data, constraints)
        if gradient is not None and not callable(gradient):
            raise TypeError(f"gradient must be a function, not {gradient!r}.")
        self.supplied_gradient = gradient

    def get_leading_arguments(self, position: PyTree) -> dict[str, tuple[PyTree, ...]]:
        return {"function": (position,), "supplied_gradient": (position,)}

    @property
    def traced_potential(self) -> TracedFunction | None:
        return self.function if isinstance(self.function, TracedFunction) else None

    def potential(self, position: PyTree) -> Array:
        if self.supplied_gradient is None:
            return self._value(position)
        return _potential_with_supplied_gradient(self, position)

    def gradient(self, position: PyTree) -> PyTree:
        if self.supplied_gradient is None:
            return super().gradient(position)
        gradient = self.call_for_field(self.supplied_gradient, position, "supplied gradient")
        return gradient if self.sign > 0 else jax.tree.map(jnp.negative, gradient)

    def value_and_gradient(self, position: PyTree) -> tuple[Array, PyTree]:
        if self.supplied_gradient is None:
            return jax.value_and_grad(self.potential)(position)
        return super().value_and_gradient(position)

    def _value(self, position: PyTree) -> Array:
        value = self.call(self.function, position)
        if not is_numeric(value) or jnp.shape(value) != ():
            raise ValueError(
                f"The function of a {type(self).__name__} must return a scalar, but for a position "
                f"of shape {jax.tree.map(jnp.shape, position)} it returned "
                f"{f'shape {jnp.shape(value)}' if is_numeric(value) else repr(value)}. "
                "Sum its terms; or, if that position is a batch of starts, wrap it in lj.Chains."
            )
        value = jnp.asarray(value, jnp.result_type(value, float))
        return value if self.sign > 0 else -value


def _potential_with_supplied_gradient(target: _Density, position: PyTree) -> Array:
    """The value, differentiated in the position by the user's gradient and in data by autodiff."""
    fixed = jax.lax.stop_gradient(position)
    return target._value(fixed) + _zero_with_slope(position, target.gradient(position))


@jax.custom_jvp
def _zero_with_slope(position: PyTree, slope: PyTree) -> Array:
    return jnp.zeros((), jnp.result_type(*jax.tree.leaves(position)))


@_zero_with_slope.defjvp
def _slope_times_tangent(primals: Any, tangents: Any) -> tuple[Array, Array]:
    products = jax.tree.map(lambda g, t: jnp.sum(g * t), primals[1], tangents[0])
    return _zero_with_slope(*primals), jax.tree.reduce(jnp.add, products)


class Potential(_Density):
    """The density proportional to exp(-U(x)).

    Args:
        function: `U(x)`, or `U(x, data)` if there is data. It takes one position, any pytree of
            floats, and returns a scalar. Data for each chain comes as one more argument.
        data: Any pytree. Its arrays and floats are traced, so new values compile nothing. A list
            of floats becomes one array, and a data frame a mapping of its columns.
        gradient: grad U, with the same arguments, in place of autodiff.
        constraints: One constraint for the whole position, or a dict that names some of its parts.
            `function` sees constrained values, and the Jacobian is added for you.

    >>> import jax.numpy as jnp
    >>> target = Potential(lambda x, scale: jnp.sum((x / scale) ** 2) / 2, 2.0)
    >>> target.gradient(jnp.array([1.0, 2.0])).tolist()
    [0.25, 0.5]
    """

    sign = 1


class LogDensity(_Density):
    """The density proportional to exp(logp(x)). Arguments are as for `Potential`, with logp for U.

    >>> float(LogDensity(lambda x: -(x**2)).potential(3.0))
    9.0
    """

    sign = -1


class Drift(FunctionTarget):
    """The diffusion dX = f(X) dt + sqrt(2T) dB, where f need not be a gradient.

    Args:
        function: `f(x)`, or `f(x, data)` if there is data; it returns a pytree like `x`.
        data: As for `Potential`.
    """

    def __init__(self, function: Callable[..., PyTree], data: PyTree = None) -> None:
        super().__init__(function, data, None)

    @property
    def has_density(self) -> bool:
        return False

    def gradient(self, position: PyTree) -> PyTree:
        return jax.tree.map(jnp.negative, self.call_for_field(self.function, position, "drift"))
