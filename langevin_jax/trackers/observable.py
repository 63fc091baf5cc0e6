"""Trackers of a user's function of the position."""

from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from langevin_jax.core.pytree import PyTree, replace_attributes
from langevin_jax.core.structure import Structure
from langevin_jax.core.traced_function import trace_function
from langevin_jax.core.tracker import ChainContext, RunContext, Tracker


class ObservableTracker(Tracker):
    """`function` maps a position to any pytree of arrays; None stands for the position itself."""

    function: Callable[[PyTree], PyTree] | None

    def trace_functions(self, position: PyTree) -> Self:
        if not callable(self.function):
            return self
        return replace_attributes(self, function=trace_function(self.function, position))

    def evaluate(self, position: PyTree, setup: RunContext) -> PyTree:
        if self.function is None:
            return position
        if not callable(self.function):
            raise TypeError(
                f"The function of a {type(self).__name__} must be callable, not {self.function!r}."
            )
        with jax.default_matmul_precision(setup.target.precision):
            return jax.tree.map(jnp.asarray, self.function(position))

    def structure(self, setup: RunContext) -> Structure:
        """Of the function's value, as floats of the position's dtype."""
        vector = jax.ShapeDtypeStruct((setup.structure.size,), setup.structure.dtype)
        value = jax.eval_shape(lambda x: self.evaluate(setup.structure.unflatten(x), setup), vector)
        found = Structure.of(value)
        return Structure(found.treedef, found.shapes, (vector.dtype,) * len(found.shapes))

    def flat_value(self, chain: ChainContext) -> Array:
        if self.function is None:
            return chain.coordinates
        return self.structure(chain).flatten(self.evaluate(chain.position, chain))
