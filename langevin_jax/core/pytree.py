"""Frozen dataclasses that are pytrees."""

import dataclasses
from typing import Any, dataclass_transform

import jax
import numpy as np

type PyTree = Any

_TRACED_TYPES = (float, jax.Array, jax.ShapeDtypeStruct)


def static(**options: Any) -> Any:
    """A field that is part of the treedef and not a leaf. Its value must be hashable."""
    return dataclasses.field(metadata={"static": True}, **options)


class DynamicCallable:
    """A callable pytree that is flattened as a child even where it fills a static field."""


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field, static))
def pytree_dataclass[T](cls: type[T]) -> type[T]:
    """Make a class a frozen dataclass whose fields, except `static()` ones, JAX traces.

    With `register_dataclass`, JAX 0.12 gives two classes with equal field counts equal treedefs,
    and `jit` can then run the program of one for the other.
    """
    dataclass: Any = dataclasses.dataclass(frozen=True, eq=False)(cls)
    fields = dataclasses.fields(dataclass)
    static_names = tuple(field.name for field in fields if field.metadata.get("static"))
    traced_names = tuple(field.name for field in fields if field.name not in static_names)
    register_attributes(dataclass, traced_names, static_names)
    return dataclass


def register_attributes(
    cls: type, traced_names: tuple[str, ...], static_names: tuple[str, ...]
) -> None:
    """Register `cls` as a pytree over these instance attributes. Unflattening skips `__init__`."""
    names = traced_names + static_names

    def flatten(node: Any) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        get_attribute = vars(node).__getitem__
        children = tuple(map(get_attribute, traced_names))
        statics = tuple(map(get_attribute, static_names))
        for value in statics:
            if isinstance(value, DynamicCallable):
                children += tuple(x for x in statics if isinstance(x, DynamicCallable))
                return children, tuple(
                    DynamicCallable if isinstance(x, DynamicCallable) else x for x in statics
                )
        return children, statics

    def flatten_with_keys(node: Any) -> tuple[Any, tuple[Any, ...]]:
        children, statics = flatten(node)
        pairs = zip(static_names, statics, strict=True)
        child_names = (*traced_names, *(name for name, x in pairs if x is DynamicCallable))
        return list(zip(map(jax.tree_util.GetAttrKey, child_names), children, strict=True)), statics

    def unflatten(statics: tuple[Any, ...], children: Any) -> Any:
        if len(children) > len(traced_names):
            children, callables = children[: len(traced_names)], iter(children[len(traced_names) :])
            statics = tuple(next(callables) if x is DynamicCallable else x for x in statics)
        node: Any = object.__new__(cls)
        vars(node).update(zip(names, (*children, *statics), strict=True))
        return node

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)


def replace_attributes[T](node: T, **changes: Any) -> T:
    """A shallow copy of `node` with these attributes replaced, without calling `__init__`."""
    result = object.__new__(type(node))
    vars(result).update(vars(node), **changes)
    return result


def is_numeric(value: Any) -> bool:
    """Whether `value` is a number or an array, traced or not."""
    return isinstance(value, (int, float, np.generic, np.ndarray, jax.Array, jax.core.Tracer))


@pytree_dataclass
class Data:
    """A user's pytree whose arrays and floats are traced and whose other leaves are static.

    Python integers stay usable as shapes, and a network's activation functions may be leaves.
    """

    traced: tuple[Any, ...]
    fixed: tuple[Any, ...] = static()
    treedef: Any = static()

    @classmethod
    def of(cls, tree: PyTree) -> "Data":
        leaves, treedef = jax.tree.flatten(tree)
        numeric = [isinstance(x, _TRACED_TYPES) or hasattr(x, "__array__") for x in leaves]
        return cls(
            tuple(
                _as_array(x) if is_traced else None
                for x, is_traced in zip(leaves, numeric, strict=True)
            ),
            tuple(None if is_traced else x for x, is_traced in zip(leaves, numeric, strict=True)),
            treedef,
        )

    @property
    def value(self) -> PyTree:
        pairs = zip(self.traced, self.fixed, strict=True)
        return self.treedef.unflatten(fixed if x is None else x for x, fixed in pairs)


def _as_array(leaf: Any) -> Any:
    return leaf if is_numeric(leaf) or isinstance(leaf, _TRACED_TYPES) else np.asarray(leaf)
