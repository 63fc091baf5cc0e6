"""Rules for the primitives that only rearrange elements."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from langevin_jax.engine.backends.fused.expressions import (
    Expression,
    Index,
    Operator,
    ravel_index,
    unravel_index,
)
from langevin_jax.engine.backends.fused.graph import Reader, Tensor, Variable, View, Write
from langevin_jax.engine.backends.fused.lowering.context import (
    LoweringContext,
    make_constant,
    register_rule,
)

MAX_SELECTED_PIECES = 4
"""A concatenation of more pieces is stored, since a view reads all pieces for each element."""

register_view = functools.partial(register_rule, is_inlined=True)


def read_at(reader: Reader, tensor: Tensor, coordinates: Sequence[Index]) -> Expression:
    return reader.read(tensor, ravel_index(coordinates, tensor.shape))


def make_view(
    tensor: Tensor, shape: Sequence[int], locate: Callable[[list[Index]], Sequence[Index]]
) -> View:
    """The view whose element at some coordinates is that of `tensor` at `locate(coordinates)`."""

    def element(reader: Reader, index: Index) -> Expression:
        return read_at(reader, tensor, locate(unravel_index(index, shape)))

    return View(tuple(shape), tensor.dtype, element)


def reshape_tensor(tensor: Tensor, shape: Sequence[int]) -> View:
    return View(tuple(shape), tensor.dtype, lambda reader, index: reader.read(tensor, index))


def transpose_tensor(x: Tensor, permutation: Sequence[int]) -> View:
    inverse = [permutation.index(axis) for axis in range(len(permutation))]
    return make_view(
        x, [x.shape[axis] for axis in permutation], lambda at: [at[i] for i in inverse]
    )


def broadcast_tensor(tensor: Tensor, shape: tuple[int, ...], axes: Sequence[int]) -> Tensor:
    if tensor.shape == shape and list(axes) == sorted(axes):
        return tensor
    pairs = list(zip(axes, tensor.shape, strict=True))
    return make_view(tensor, shape, lambda at: [at[axis] if n > 1 else 0 for axis, n in pairs])


@register_view("copy", "stop_gradient", "optimization_barrier", "name", "device_put", "stage")
@register_view("sharding_constraint", "layout_constraint", "reshard", "xla_metadata_value")
def _lower_identity(_: LoweringContext, types: list[Tensor], *operands: Tensor, **__: Any) -> Any:
    return operands


@register_view("empty", "empty2")
def _lower_empty(_: LoweringContext, types: list[Tensor], **__: Any) -> Tensor:
    return make_constant(0, types[0].dtype, types[0].shape)


@register_view("iota")
def _lower_iota(_: LoweringContext, types: list[Tensor], *, dimension: int, **__: Any) -> Tensor:
    shape, dtype = types[0].shape, types[0].dtype

    def element(reader: Reader, index: Index) -> Expression:
        coordinate = unravel_index(index, shape)[dimension]
        return reader.builder.apply(Operator("(T){0}", 0), dtype, coordinate)

    return View(shape, dtype, element)


@register_view("transpose")
def _lower_transpose(_: Any, types: Any, x: Tensor, *, permutation: Sequence[int]) -> Tensor:
    return transpose_tensor(x, permutation)


@register_view("reshape")
def _lower_reshape(_: Any, types: list[Tensor], x: Tensor, *, dimensions: Any, **__: Any) -> Tensor:
    ordered = x if dimensions is None else transpose_tensor(x, dimensions)
    return reshape_tensor(ordered, types[0].shape)


@register_view("squeeze")
def _lower_squeeze(_: LoweringContext, types: list[Tensor], x: Tensor, **__: Any) -> Tensor:
    return reshape_tensor(x, types[0].shape)


@register_view("broadcast_in_dim")
def _lower_broadcast(_: LoweringContext, types: list[Tensor], x: Tensor, **params: Any) -> Tensor:
    return broadcast_tensor(x, types[0].shape, params["broadcast_dimensions"])


@register_view("tile")
def _lower_tile(_: LoweringContext, types: list[Tensor], x: Tensor, **__: Any) -> Tensor:
    return make_view(
        x, types[0].shape, lambda at: [i % n for i, n in zip(at, x.shape, strict=True)]
    )


@register_view("rev")
def _lower_reverse(_: Any, types: Any, x: Tensor, *, dimensions: Sequence[int]) -> Tensor:
    def locate(at: list[Index]) -> list[Index]:
        return [x.shape[axis] - 1 - i if axis in dimensions else i for axis, i in enumerate(at)]

    return make_view(x, x.shape, locate)


@register_view("slice")
def _lower_slice(_: LoweringContext, types: list[Tensor], x: Tensor, **params: Any) -> Tensor:
    starts, strides = params["start_indices"], params["strides"] or (1,) * len(x.shape)

    def locate(at: list[Index]) -> list[Index]:
        return [i * int(n) + int(start) for i, n, start in zip(at, strides, starts, strict=True)]

    return make_view(x, types[0].shape, locate)


def _shift_axis(at: Sequence[Index], axis: int, offset: int) -> list[Index]:
    return [*at[:axis], at[axis] + offset, *at[axis + 1 :]]


@register_view("split")
def _lower_split(_: Any, types: list[Tensor], x: Tensor, *, axis: int, **__: Any) -> list[Tensor]:
    offsets = itertools.accumulate((piece.shape[axis] for piece in types), initial=0)
    return [
        make_view(x, piece.shape, functools.partial(_shift_axis, axis=axis, offset=offset))
        for piece, offset in zip(types, offsets, strict=False)
    ]


@register_view("unstack")
def _lower_unstack(_: Any, types: list[Tensor], x: Tensor, *, axis: int) -> list[Tensor]:
    def select(position: int) -> Tensor:
        return make_view(x, types[0].shape, lambda at: [*at[:axis], position, *at[axis:]])

    return list(map(select, range(len(types))))


@register_view("stack")
def _lower_stack(context: LoweringContext, types: list[Tensor], *pieces: Tensor, axis: int) -> Any:
    shape = (*pieces[0].shape[:axis], 1, *pieces[0].shape[axis:])
    expanded = (reshape_tensor(piece, shape) for piece in pieces)
    return _lower_concatenate(context, types, *expanded, dimension=axis)


@register_view("concatenate")
def _lower_concatenate(
    context: LoweringContext, types: list[Tensor], *operands: Tensor, dimension: int
) -> Tensor:
    shape, pieces = types[0].shape, [piece for piece in operands if piece.size]
    offsets = list(itertools.accumulate((piece.shape[dimension] for piece in pieces), initial=0))
    if len(pieces) > MAX_SELECTED_PIECES:
        result = Variable(shape, types[0].dtype)

        def locate(piece: Tensor, offset: int, _: Reader, index: Index) -> Index:
            at = _shift_axis(unravel_index(index, piece.shape), dimension, offset)
            return ravel_index(at, shape)

        for piece, offset in zip(pieces, offsets, strict=False):
            context.block.append(Write(result, piece, functools.partial(locate, piece, offset)))
        return result

    def element(reader: Reader, index: Index) -> Expression:
        at, values = unravel_index(index, shape), []
        for piece, offset in zip(pieces, offsets, strict=False):
            local, last = _shift_axis(at, dimension, -offset), piece.shape[dimension] - 1
            local[dimension] = reader.builder.clamp_index(local[dimension], last)
            values.append(read_at(reader, piece, local))
        selected = values.pop()
        for value, end in reversed(list(zip(values, offsets[1:], strict=False))):
            selected = reader.builder.select_within(at[dimension], 0, end - 1, value, selected)
        return selected

    return View(shape, types[0].dtype, element)


@register_view("pad")
def _lower_pad(
    _: LoweringContext, types: list[Tensor], x: Tensor, fill: Tensor, *, padding_config: Any
) -> Tensor:
    shape = types[0].shape
    if not x.size:
        return broadcast_tensor(fill, shape, ())

    def element(reader: Reader, index: Index) -> Expression:
        coordinates: list[Index] = []
        conditions: list[tuple[Index, int]] = []
        axes = zip(unravel_index(index, shape), x.shape, padding_config, strict=True)
        for coordinate, size, (low, high, interior) in axes:
            stride, shifted = int(interior) + 1, coordinate - int(low)
            clamped = reader.builder.clamp_index(shifted, (size - 1) * stride)
            coordinates.append(clamped // stride)
            conditions += [(shifted, (size - 1) * stride)] if low > 0 or high > 0 else []
            conditions += [(clamped % stride, 0)] if interior else []
        value = read_at(reader, x, coordinates)
        for position, last in conditions:
            value = reader.builder.select_within(position, 0, last, value, reader.read(fill, 0))
        return value

    return View(shape, x.dtype, element)
