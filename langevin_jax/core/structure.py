"""Conversion between a user's pytree of arrays and the flat vector of an integrator."""

import dataclasses
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from langevin_jax.core.pytree import PyTree

FLOAT_DTYPES = (np.dtype("float32"), np.dtype("float64"))


def as_position(tree: PyTree, name: str = "the start") -> PyTree:
    """Convert a user's position to float arrays. A list of numbers counts as one array."""

    def convert(path: Any, leaf: Any) -> Array:
        if (
            isinstance(leaf, jax.Array)
            and leaf.dtype in FLOAT_DTYPES
            and not jax.typeof(leaf).weak_type
        ):
            return leaf
        leaf_name = name + jax.tree_util.keystr(path)
        try:
            array = jnp.asarray(leaf)
        except (TypeError, ValueError) as error:
            raise TypeError(
                f"{leaf_name} must be an array of real numbers, not {leaf!r}."
            ) from error
        if array.dtype in FLOAT_DTYPES:
            return array.astype(array.dtype)
        if jnp.issubdtype(array.dtype, jnp.inexact):
            raise TypeError(f"{leaf_name} has dtype {array.dtype}; cast it to float32 or float64.")
        return array.astype(float)

    position = jax.tree_util.tree_map_with_path(convert, tree, is_leaf=is_number_list)
    if not sum(leaf.size for leaf in jax.tree.leaves(position)):
        raise ValueError(f"{name} holds no numbers; give an array or a pytree of arrays.")
    return position


def is_number_list(node: Any) -> bool:
    """Whether `node` is an array written as (nested) lists of Python numbers."""
    return (
        isinstance(node, list)
        and bool(node)
        and all(isinstance(item, int | float) or is_number_list(item) for item in node)
    )


def get_leading_size(tree: PyTree, name: str) -> int:
    sizes = {jnp.shape(leaf)[:1] for leaf in jax.tree.leaves(tree)}
    if len(sizes) != 1 or () in sizes:
        raise ValueError(
            f"Every leaf of {name} needs the same leading axis, but the shapes are "
            f"{jax.tree.map(jnp.shape, tree)}."
        )
    return sizes.pop()[0]


def validate_structure(name: str, value: PyTree, position: PyTree) -> PyTree:
    """Return `value`, or raise `ValueError` if its shapes differ from those of `position`."""
    actual, expected = (jax.tree.map(jnp.shape, tree) for tree in (value, position))
    if actual != expected:
        raise ValueError(f"{name} has shape {actual}, but the position has shape {expected}.")
    return value


def format_leaf_name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".") or "x"


@dataclasses.dataclass(frozen=True)
class Structure:
    """The tree, shapes and dtypes of one position. Hashable, so it can be a static field."""

    treedef: Any
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[np.dtype, ...]

    @classmethod
    def of(cls, tree: PyTree, batch_axes: int = 0) -> "Structure":
        leaves, treedef = jax.tree.flatten(tree)
        shapes = tuple(leaf.shape[batch_axes:] for leaf in leaves)
        return cls(treedef, shapes, tuple(leaf.dtype for leaf in leaves))

    @property
    def size(self) -> int:
        return sum(math.prod(shape) for shape in self.shapes)

    @property
    def dtype(self) -> np.dtype:
        return np.result_type(*self.dtypes)

    def abstract(self) -> PyTree:
        """The tree, with a `ShapeDtypeStruct` for each leaf."""
        return self.treedef.unflatten(map(jax.ShapeDtypeStruct, self.shapes, self.dtypes))

    def flatten(self, tree: PyTree) -> Array:
        """Concatenate the leaves along one last axis, preserving leading batch axes."""
        segments = [
            leaf.reshape(*leaf.shape[: leaf.ndim - len(shape)], math.prod(shape))
            for leaf, shape in zip(self.treedef.flatten_up_to(tree), self.shapes, strict=True)
        ]
        return jnp.concatenate(segments, axis=-1, dtype=self.dtype)

    def unflatten(self, vector: Array) -> PyTree:
        """The inverse of `flatten`."""
        sizes = [math.prod(shape) for shape in self.shapes]
        segments = jax.lax.split(vector, sizes, vector.ndim - 1) if len(sizes) > 1 else [vector]
        return self.treedef.unflatten(
            segment.reshape(*vector.shape[:-1], *shape).astype(dtype)
            for segment, shape, dtype in zip(segments, self.shapes, self.dtypes, strict=True)
        )

    def names(self) -> list[str]:
        """A name for each coordinate of the flat vector, such as `theta[3]`."""
        paths = jax.tree.leaves_with_path(self.treedef.unflatten(range(len(self.shapes))))
        return [
            format_leaf_name(path) + (f"[{','.join(map(str, index))}]" if index else "")
            for (path, _), shape in zip(paths, self.shapes, strict=True)
            for index in itertools.product(*map(range, shape))
        ]
