"""Rules for reductions and matrix products."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from langevin_jax.engine.backends.fused.expressions import Expression, Index, unravel_index
from langevin_jax.engine.backends.fused.graph import (
    Reader,
    Reduction,
    Tensor,
    UnsupportedProgramError,
)
from langevin_jax.engine.backends.fused.lowering.context import (
    LoweringContext,
    make_constant,
    register_rule,
)
from langevin_jax.engine.backends.fused.lowering.elementwise import OPERATORS
from langevin_jax.engine.backends.fused.lowering.views import read_at


def get_identity(operation: str, dtype: np.dtype) -> Any:
    """The identity element of a key of `OPERATORS`."""
    if operation in ("max", "min") and dtype.kind in "iu":
        return np.iinfo(dtype).min if operation == "max" else np.iinfo(dtype).max
    if operation in ("max", "min") and dtype.kind == "f":
        return -np.inf if operation == "max" else np.inf
    if operation in ("and", "min"):
        return ~np.zeros((), dtype)
    return int(operation == "mul")


def add_reduction(
    context: LoweringContext, result: Tensor, operation: str, length: int, term: Any
) -> Tensor:
    """Element j of `result` combines `term(reader, j, k)` over `range(length)`."""
    identity = get_identity(operation, result.dtype)
    if not length:
        return make_constant(identity, result.dtype, result.shape)
    combine = OPERATORS[operation]
    return context.add(Reduction(result.shape, result.dtype, length, term, combine, identity))


def _lower_reduction(
    operation: str,
    context: LoweringContext,
    types: list[Tensor],
    x: Tensor,
    *,
    axes: Sequence[int],
    **_: Any,
) -> Tensor:
    lengths = [x.shape[axis] for axis in sorted(axes)]

    def term(reader: Reader, output_index: Index, reduced_index: Index) -> Expression:
        kept = iter(unravel_index(output_index, types[0].shape))
        reduced = iter(unravel_index(reduced_index, lengths))
        at = [next(reduced if axis in axes else kept) for axis in range(len(x.shape))]
        return read_at(reader, x, at)

    return add_reduction(context, types[0], operation, math.prod(lengths), term)


_OPERATIONS = {"sum": "add", "prod": "mul"} | {x: x for x in ("max", "min", "and", "or", "xor")}
for _suffix, _operation in _OPERATIONS.items():
    register_rule(f"reduce_{_suffix}")(functools.partial(_lower_reduction, _operation))


def multiply_elements(reader: Reader, dtype: np.dtype, *factors: Expression) -> Expression:
    """The product of two elements, each converted to `dtype` first."""
    apply, convert = reader.builder.apply, OPERATORS["convert_element_type"]
    converted = (x if x.dtype == dtype else apply(convert, dtype, x) for x in factors)
    return apply(OPERATORS["mul"], dtype, *converted)


@register_rule("dot_general")
def _lower_product(
    context: LoweringContext,
    types: list[Tensor],
    *factors: Tensor,
    dimension_numbers: Any,
    **_: Any,
) -> Tensor:
    (result,), (contracted, batched) = types, dimension_numbers
    if result.dtype.kind != "f" and any(x.dtype.kind == "f" for x in factors):
        raise UnsupportedProgramError(f"it has a product of floats with a {result.dtype} result")
    lengths = [factors[0].shape[axis] for axis in contracted[0]]

    def term(reader: Reader, output_index: Index, reduced_index: Index) -> Expression:
        output = unravel_index(output_index, result.shape)
        free, elements = iter(output[len(batched[0]) :]), []
        for factor, summed_axes, batch_axes in zip(factors, contracted, batched, strict=True):
            known = dict(zip(summed_axes, unravel_index(reduced_index, lengths), strict=True))
            known |= dict(zip(batch_axes, output, strict=False))
            at = [known[axis] if axis in known else next(free) for axis in range(len(factor.shape))]
            elements.append(read_at(reader, factor, at))
        return multiply_elements(reader, result.dtype, *elements)

    return add_reduction(context, result, "add", math.prod(lengths), term)
