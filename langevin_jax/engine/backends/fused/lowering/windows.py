"""Rules for convolutions and the other reductions over sliding windows."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from jax import lax

from langevin_jax.engine.backends.fused.expressions import Expression, Index, unravel_index
from langevin_jax.engine.backends.fused.graph import Reader, Tensor
from langevin_jax.engine.backends.fused.lowering.context import (
    LoweringContext,
    make_constant,
    register_rule,
)
from langevin_jax.engine.backends.fused.lowering.reductions import (
    add_reduction,
    get_identity,
    multiply_elements,
)
from langevin_jax.engine.backends.fused.lowering.views import make_view, read_at, transpose_tensor


def _make_windows(
    context: LoweringContext,
    x: Tensor,
    fill: Any,
    padding: Sequence[tuple[int, int]],
    base_dilation: Sequence[int],
    strides: Sequence[int],
    window_dilation: Sequence[int],
    shape: tuple[int, ...],
) -> Tensor:
    """A view whose `shape` is the window counts, then the window lengths, of the axes of `x`."""
    config = [(*pair, step - 1) for pair, step in zip(padding, base_dilation, strict=True)]
    pad = functools.partial(lax.pad, padding_config=config)
    (padded,) = context.lower_function(pad, x, make_constant(fill, x.dtype))

    def locate(at: list[Index]) -> list[Index]:
        axes = zip(at, strides, at[len(strides) :], window_dilation, strict=False)
        return [start * int(stride) + offset * int(step) for start, stride, offset, step in axes]

    return make_view(padded, shape, locate)


def _lower_window_reduction(
    operation: str, context: LoweringContext, types: list[Tensor], x: Tensor, **params: Any
) -> Tensor:
    (result,), lengths = types, tuple(map(int, params["window_dimensions"]))
    windows = _make_windows(
        context,
        x,
        get_identity(operation, x.dtype),
        params["padding"],
        params["base_dilation"],
        params["window_strides"],
        params["window_dilation"],
        result.shape + lengths,
    )
    length = math.prod(lengths)

    def term(reader: Reader, output_index: Index, reduced_index: Index) -> Expression:
        return reader.read(windows, output_index * length + reduced_index)

    return add_reduction(context, result, operation, length, term)


for _suffix, _operation in {"sum": "add", "max": "max", "min": "min"}.items():
    _rule = functools.partial(_lower_window_reduction, _operation)
    register_rule(f"reduce_window_{_suffix}")(_rule)


@register_rule("conv_general_dilated")
def _lower_convolution(
    context: LoweringContext, types: list[Tensor], x: Tensor, kernel: Tensor, **params: Any
) -> Tensor:
    (result,), numbers = types, params["dimension_numbers"]
    # The axes become (batch, feature, *space) and (output feature, input feature, *space).
    x, kernel = transpose_tensor(x, numbers.lhs_spec), transpose_tensor(kernel, numbers.rhs_spec)
    batch_size, feature_count, *window_counts = (result.shape[i] for i in numbers.out_spec)
    windows = _make_windows(
        context,
        x,
        0,
        [(0, 0), (0, 0), *params["padding"]],
        [1, 1, *params["lhs_dilation"]],
        [1, 1, *params["window_strides"]],
        [1, 1, *params["rhs_dilation"]],
        (*x.shape[:2], *window_counts, 1, 1, *kernel.shape[2:]),
    )

    def term(reader: Reader, output_index: Index, reduced_index: Index) -> Expression:
        output = unravel_index(output_index, result.shape)
        batch, feature, *window = (output[axis] for axis in numbers.out_spec)
        source, *offsets = unravel_index(reduced_index, kernel.shape[1:])
        batch_group = feature // (feature_count // params["batch_group_count"])
        feature_group = feature // (feature_count // params["feature_group_count"])
        at = [batch_group * batch_size + batch, feature_group * kernel.shape[1] + source, *window]
        element = read_at(reader, windows, [*at, 0, 0, *offsets])
        weight = read_at(reader, kernel, [feature, source, *offsets])
        return multiply_elements(reader, result.dtype, element, weight)

    return add_reduction(context, result, "add", math.prod(kernel.shape[1:]), term)
