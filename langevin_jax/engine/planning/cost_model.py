"""What one chain's gradient costs, read from its program."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax

from langevin_jax.core.pytree import PyTree
from langevin_jax.engine.backends.xla.batching_rules import (
    UNROLLED_TERMS,
    equations,
    is_matrix_product,
)

_MARKER = 1013
"""A batch size that shows which arrays belong to a chain. A coincidence costs only speed."""


@dataclasses.dataclass(frozen=True)
class GradientCost:
    """A rough measure, for choosing a layout.

    Attributes:
        max_array_size: Numbers in its largest array.
        flop_count: Elementwise operations, or their like.
        has_matrices: Each chain has matrices of its own to multiply, images to convolve, or rows
            to look up in a table.
        total_array_size: Numbers in all of its arrays together.
        argument_size: Numbers in its argument.
    """

    max_array_size: int
    flop_count: int
    has_matrices: bool = False
    total_array_size: int = 0
    argument_size: int = 0

    @classmethod
    def of(cls, function: Callable[..., Any], arguments: PyTree) -> "GradientCost":
        batch = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((_MARKER, *x.shape), x.dtype), arguments
        )
        size = max(math.prod(x.shape) for x in jax.tree.leaves(arguments))
        program = jax.make_jaxpr(jax.vmap(function))(*batch).jaxpr
        parts = [cls(size, 10 * size, total_array_size=8 * size), *_operations(program)]
        return cls(
            max(part.max_array_size for part in parts),
            sum(part.flop_count for part in parts),
            any(part.has_matrices for part in parts),
            sum(part.total_array_size for part in parts),
            size,
        )


def _operations(jaxpr: Any) -> Iterator[GradientCost]:
    for equation, repeats in equations(jaxpr):
        name = equation.primitive.name
        inputs = [getattr(x.aval, "shape", ()) for x in equation.invars]
        for shape in (getattr(x.aval, "shape", ()) for x in equation.outvars):
            if _MARKER not in shape:
                continue
            size = math.prod(shape) // _MARKER
            work, has_matrices = size, name == "conv_general_dilated"
            if name == "dot_general" or has_matrices:
                own = [tuple(n for n in x if n != _MARKER) for x in inputs]
                work += math.isqrt(size * math.prod(map(math.prod, own))) // 8
                has_matrices |= all(_MARKER in x for x in inputs) and is_matrix_product(
                    *own, (size,)
                )
            if name == "gather" and _MARKER in inputs[1] and _MARKER not in inputs[0]:
                has_matrices = size > math.prod(inputs[1]) // _MARKER > UNROLLED_TERMS
            yield GradientCost(size, repeats * work, has_matrices, size)
