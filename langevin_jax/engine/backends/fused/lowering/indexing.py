"""Rules for the primitives whose indices are run-time values."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from langevin_jax.engine.backends.fused.expressions import (
    BOOL,
    INDEX,
    SELECT,
    Expression,
    Index,
    Operator,
    unravel_index,
)
from langevin_jax.engine.backends.fused.graph import (
    Map,
    Reader,
    Tensor,
    UnsupportedProgramError,
    View,
)
from langevin_jax.engine.backends.fused.lowering.context import (
    LoweringContext,
    make_shared_input,
    register_rule,
)
from langevin_jax.engine.backends.fused.lowering.elementwise import OPERATORS
from langevin_jax.engine.backends.fused.lowering.reductions import get_identity
from langevin_jax.engine.backends.fused.lowering.views import read_at

MAX_SCANNED_UPDATES = 8
"""With so few updates, each element of a scatter tests them all, and nothing is sorted."""
_OVERWRITE = Operator("{1}", 0)
_LAST_MATCH = OPERATORS["max"]


def _read_starts(
    reader: Reader, starts: Sequence[Tensor], outer: Sequence[int], window: Sequence[int]
) -> list[Index]:
    """The start of a window, clamped as XLA does so that the window stays in bounds."""
    return [
        reader.builder.clamp_value(reader.read(start, 0), size - width)
        for start, size, width in zip(starts, outer, window, strict=True)
    ]


@register_rule("dynamic_slice", is_inlined=True)
def _lower_dynamic_slice(_: Any, types: list[Tensor], x: Tensor, *starts: Tensor, **__: Any) -> Any:
    shape = types[0].shape

    def element(reader: Reader, index: Index) -> Expression:
        origin = _read_starts(reader, starts, x.shape, shape)
        pairs = zip(unravel_index(index, shape), origin, strict=True)
        return read_at(reader, x, [offset + start for offset, start in pairs])

    return View(shape, x.dtype, element)


@register_rule("dynamic_update_slice")
def _lower_dynamic_update(
    context: LoweringContext, types: list[Tensor], x: Tensor, update: Tensor, *starts: Tensor
) -> Tensor:
    def element(reader: Reader, index: Index) -> Expression:
        origin = _read_starts(reader, starts, x.shape, update.shape)
        offsets = [a - b for a, b in zip(unravel_index(index, x.shape), origin, strict=True)]
        pairs = list(zip(offsets, update.shape, strict=True))
        value = read_at(reader, update, [reader.builder.clamp_index(i, n - 1) for i, n in pairs])
        for offset, size in pairs:
            value = reader.builder.select_within(offset, 0, size - 1, value, reader.read(x, index))
        return value

    return context.add(Map(x.shape, x.dtype, element)) if update.size else x


@register_rule("gather")
def _lower_gather(
    context: LoweringContext, types: list[Tensor], x: Tensor, indices: Tensor, **params: Any
) -> Tensor:
    shape, numbers, widths = types[0].shape, params["dimension_numbers"], params["slice_sizes"]
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    window_axes = [axis for axis in range(len(x.shape)) if axis not in dropped]
    fills = params["mode"] == lax.GatherScatterMode.FILL_OR_DROP

    def element(reader: Reader, index: Index) -> Expression:
        builder, output = reader.builder, unravel_index(index, shape)
        batch = [i for axis, i in enumerate(output) if axis not in numbers.offset_dims]
        at: list[Index] = [0] * len(x.shape)
        for axis, output_axis in zip(window_axes, numbers.offset_dims, strict=True):
            at[axis] = output[output_axis]
        batching = numbers.operand_batching_dims, numbers.start_indices_batching_dims
        for axis, batch_axis in zip(*batching, strict=True):
            at[axis] = batch[batch_axis]
        limits = []
        for component, axis in enumerate(numbers.start_index_map):
            start, last = (
                read_at(reader, indices, [*batch, component]),
                x.shape[axis] - widths[axis],
            )
            at[axis] = at[axis] + builder.clamp_value(start, last)
            limits.append((start, last))
        value = read_at(reader, x, at)
        for start, last in limits if fills else ():
            fill = builder.make_constant(params["fill_value"], x.dtype)
            value = builder.select_within(start, 0, last, value, fill)
        return value

    return View(shape, x.dtype, element)


def _locate_updates(
    indices: Array, shape: tuple[int, ...], update_shape: tuple[int, ...], numbers: Any, mode: Any
) -> Array:
    """The flat index in the operand of each update, or the operand's size if it is dropped."""
    dropped = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    window_axes = [axis for axis in range(len(shape)) if axis not in dropped]
    batch_axes = [i for i in range(len(update_shape)) if i not in numbers.update_window_dims]
    sources = dict(zip(window_axes, numbers.update_window_dims, strict=True))
    widths = {axis: update_shape[source] for axis, source in sources.items()}
    batching = numbers.operand_batching_dims, numbers.scatter_indices_batching_dims
    sources |= {axis: batch_axes[source] for axis, source in zip(*batching, strict=True)}
    position, is_kept = jnp.zeros(update_shape, INDEX), jnp.ones(update_shape, bool)
    for axis, source in sources.items():
        position += lax.broadcasted_iota(INDEX, update_shape, source) * math.prod(shape[axis + 1 :])
    for component, axis in enumerate(numbers.scatter_dims_to_operand_dims):
        start = lax.broadcast_in_dim(indices[..., component], update_shape, batch_axes)
        start = start.astype(INDEX) if start.dtype.itemsize < INDEX.itemsize else start
        clamped = jnp.clip(start, 0, shape[axis] - widths.get(axis, 1))
        is_kept &= (clamped == start) | (mode == lax.GatherScatterMode.CLIP)
        position += clamped.astype(INDEX) * math.prod(shape[axis + 1 :])
    return jnp.where(is_kept, position, math.prod(shape)).ravel()


def _lower_scatter(
    operation: str | None,
    context: LoweringContext,
    types: list[Tensor],
    x: Tensor,
    indices: Tensor,
    updates: Tensor,
    **params: Any,
) -> Tensor:
    """Each element collects its own updates in order, so the result is deterministic."""
    if operation is None and params["update_jaxpr"] is not None:
        (selected,), jaxpr = params["update_jaxpr"].outvars, params["update_jaxpr"]
        if selected is not jaxpr.invars[1]:
            raise UnsupportedProgramError("it has a scatter that applies a function")
    if not updates.size:
        return x
    locate = functools.partial(
        _locate_updates,
        shape=x.shape,
        update_shape=updates.shape,
        numbers=params["dimension_numbers"],
        mode=params["mode"],
    )
    if (evaluate := indices.evaluate) and updates.size > MAX_SCANNED_UPDATES:
        element = _make_sorted_scatter(operation, x, updates, lambda: locate(evaluate()))
    else:
        (positions,) = context.lower_function(locate, indices)
        element = _make_scanning_scatter(operation, x, updates, positions)
    return context.add(Map(x.shape, x.dtype, element))


def _make_sorted_scatter(operation: str | None, x: Tensor, updates: Tensor, locate: Any) -> Any:
    """For indices that all chains share: XLA sorts them into compressed sparse rows."""

    @functools.cache
    def sort_positions() -> Sequence[Array]:
        return lax.sort((locate(), lax.iota(INDEX, updates.size)), num_keys=1)

    def find_row_starts() -> Array:
        counts = jnp.zeros(x.size + 1, INDEX).at[locate() + 1].add(1, mode="drop")
        return jnp.cumsum(counts, dtype=INDEX)

    order = make_shared_input(Tensor((updates.size,), INDEX), lambda: sort_positions()[1])
    starts = make_shared_input(Tensor((x.size + 1,), INDEX), find_row_starts)
    combine = OPERATORS[operation] if operation else _OVERWRITE

    def element(reader: Reader, index: Index) -> Expression:
        def term(entry: Index) -> Expression:
            source = reader.builder.clamp_value(reader.read(order, entry), updates.size - 1)
            return reader.read(updates, source)

        limits = reader.read(starts, index), reader.read(starts, index + 1)
        return reader.fold(combine, reader.read(x, index), updates.size, term, limits)

    return element


def _make_scanning_scatter(
    operation: str | None, x: Tensor, updates: Tensor, positions: Tensor
) -> Any:
    def element(reader: Reader, index: Index) -> Expression:
        builder, original = reader.builder, reader.read(x, index)

        def select(entry: Index, value: Index, otherwise: Expression) -> Expression:
            matches = builder.apply(OPERATORS["eq"], BOOL, reader.read(positions, entry), index)
            return builder.apply(SELECT, otherwise.dtype, matches, value, otherwise)

        if operation is None:
            none = builder.make_constant(-1, INDEX)
            last = reader.fold(_LAST_MATCH, none, updates.size, lambda k: select(k, k, none))
            update = reader.read(updates, builder.clamp_value(last, updates.size - 1))
            return builder.select_within(last, 0, updates.size, update, original)
        neutral = get_identity("add" if operation == "sub" else operation, np.dtype(x.dtype))
        identity = builder.make_constant(neutral, x.dtype)
        return reader.fold(
            OPERATORS[operation],
            original,
            updates.size,
            lambda entry: select(entry, reader.read(updates, entry), identity),
        )

    return element


register_rule("scatter")(functools.partial(_lower_scatter, None))
for _operation in ("add", "sub", "mul", "min", "max"):
    register_rule(f"scatter-{_operation}")(functools.partial(_lower_scatter, _operation))
