"""How each common operation acts on arrays whose last axis runs over chains."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from langevin_jax.core.fusion import uses_fusion_barriers

ELEMENTWISE = frozenset(
    """abs add add_any and atan2 clamp convert_element_type div eq exp ge gt integer_pow is_finite
    le log log1p logistic lt max min mul ne neg not or pow rem select_n shift_left
    shift_right_logical sqrt square sub tanh xor""".split()  # noqa: SIM905
)
SAME_AXES = frozenset(
    """argmax argmin concatenate cumsum reduce_and reduce_max reduce_min reduce_or reduce_prod
    reduce_sum rev split squeeze stack unstack""".split()  # noqa: SIM905
)
"""These count their axes from the front, so a last one more changes nothing."""
UNROLLED_TERMS = 8
"""A sum of so few terms is written out, which lets it fuse with its neighbours."""
MANY_LANES = 128
"""From here, a kernel's launch on a CPU costs less than working a chain's scalar out again."""
LONG_SUM = 2**15
"""Terms of all chains, from which a sum on a CPU is made by adding slices."""
MANY_SUMS = 40
"""With more in a program, writing them out makes one huge kernel that is slow to compile."""


class Value(NamedTuple):
    array: Any
    is_batched: bool


class Lanes(NamedTuple):
    """The number of chains, and the choices that the rules make for one program."""

    number: int
    stores_scalars: bool
    most_terms: int

    @classmethod
    def of(cls, number: int, jaxpr: Any) -> "Lanes":
        stores_scalars = number >= MANY_LANES and uses_fusion_barriers()
        if sum(x.primitive.name == "reduce_sum" for x, _ in equations(jaxpr)) > MANY_SUMS:
            return cls(number, stores_scalars, 1)
        return cls(number, stores_scalars, UNROLLED_TERMS * (2 if stores_scalars else 1))


def equations(jaxpr: Any, repeats: int = 1) -> Iterator[tuple[Any, int]]:
    """Those of a program and of the programs within it, each with the times that it runs."""
    for equation in jaxpr.eqns:
        for inner in jax.tree.leaves(equation.params):
            if hasattr(inner, "eqns"):
                yield from equations(inner, repeats * equation.params.get("length", 1))
        yield equation, repeats


def with_lanes(value: Value, lanes: int, shape: tuple[int, ...] | None = None) -> Array:
    """The value with a chain axis, and one chain's part broadcast to `shape`."""
    array = value.array
    rank = jnp.ndim(array) - value.is_batched
    shape = jnp.shape(array)[:rank] if shape is None else shape
    if value.is_batched and array.shape[:-1] == shape:
        return array
    return lax.broadcast_in_dim(
        array, (*shape, lanes), (*range(rank), *[len(shape)] * value.is_batched)
    )


def by_rule(equation: Any, values: list[Value], choices: Lanes) -> Any:
    """The results of an equation with a batched input, or None if there is no rule for it."""
    name, parameters, bind = equation.primitive.name, equation.params, equation.primitive.bind
    if not equation.outvars or any(
        jax.dtypes.issubdtype(x.dtype, jax.dtypes.extended) for x, _ in values
    ):
        return None
    shape, (lanes, stores_scalars, most_terms) = equation.outvars[0].aval.shape, choices
    if stores_scalars and math.prod(shape) > 1 and (name in ELEMENTWISE or "broadcast" in name):
        values = [_stored_if_scalar(value, lanes) for value in values]
    first = values[0].array
    if name in ELEMENTWISE:
        return bind(*(with_lanes(value, lanes, shape) for value in values), **parameters)
    if (
        name == "reduce_sum"
        and not shape
        and first.size
        and most_terms > 1
        and _can_accumulate(first.dtype)
    ):
        return _sum(first, most_terms)
    if name in SAME_AXES:
        return bind(*(with_lanes(value, lanes) for value in values), **parameters)
    if name == "broadcast_in_dim":
        axes = (*parameters["broadcast_dimensions"], len(shape))
        return lax.broadcast_in_dim(first, (*shape, lanes), axes)
    if name == "reshape" and parameters["dimensions"] is None:
        return lax.reshape(first, (*shape, lanes))
    if name == "transpose":
        return lax.transpose(first, (*parameters["permutation"], len(shape)))
    if name == "slice":
        strides = parameters["strides"] and (*parameters["strides"], 1)
        starts, limits = parameters["start_indices"], parameters["limit_indices"]
        return lax.slice(first, (*starts, 0), (*limits, lanes), strides)
    if name == "pad" and not values[1].is_batched:
        return lax.pad(first, values[1].array, (*parameters["padding_config"], (0, 0, 0)))
    if name == "dynamic_slice" and shape and not any(value.is_batched for value in values[1:]):
        starts = [value.array for value in values[1:]]
        return bind(first, *starts, jnp.zeros_like(starts[0]), slice_sizes=(*shape, lanes))
    if name == "gather" and not values[1].is_batched:
        numbers = parameters["dimension_numbers"]
        numbers = numbers._replace(offset_dims=(*numbers.offset_dims, len(shape)))
        changes = {"dimension_numbers": numbers, "slice_sizes": (*parameters["slice_sizes"], lanes)}
        return bind(first, values[1].array, **parameters | changes)
    if name == "scatter-add" and not values[1].is_batched:
        operand, updates = with_lanes(values[0], lanes), with_lanes(values[2], lanes)
        numbers = parameters["dimension_numbers"]
        window = (*numbers.update_window_dims, updates.ndim - 1)
        changes = {"dimension_numbers": numbers._replace(update_window_dims=window)}
        return bind(operand, values[1].array, updates, **parameters | changes)
    if name == "dot_general" and isinstance(parameters["precision"], tuple | None):
        return _product(parameters, values[0], values[1], equation.outvars[0].aval, lanes)
    return None


def _can_accumulate(dtype: Any) -> bool:
    """Whether a sum may be written out in `dtype`. XLA accumulates narrow floats in float32."""
    return dtype.itemsize >= 4 or jnp.issubdtype(dtype, jnp.integer)


def _sum(array: Array, most_terms: int) -> Array:
    """XLA stores all the terms of a reduction first. Added slices fuse with what makes them."""
    terms = array.reshape(-1, array.shape[-1])
    # The terms of a field are often shifts of it, and those are slower in slices.
    adds_slices = array.ndim == 2 and array.size >= LONG_SUM and uses_fusion_barriers()
    while adds_slices and len(terms) > most_terms:
        parts = min(range(10, 3, -1), key=lambda count: -len(terms) % count)
        slices = jnp.split(jnp.pad(terms, ((0, -len(terms) % parts), (0, 0))), parts)
        terms = lax.optimization_barrier(functools.reduce(jnp.add, slices))
    if len(terms) > most_terms:
        return terms.sum(0, terms.dtype)
    return functools.reduce(jnp.add, list(terms))


def _stored_if_scalar(value: Value, lanes: int) -> Value:
    """XLA would work a chain's scalar out again for each entry that it is broadcast to."""
    if value.is_batched and value.array.size == lanes:
        return Value(lax.optimization_barrier(value.array), True)
    return value


def _product(parameters: Any, left: Value, right: Value, result: Any, lanes: int) -> Any:
    """A matrix product, with the chains as the columns of its right side."""
    contracted, paired = parameters["dimension_numbers"]
    sizes = [jnp.shape(x)[: jnp.ndim(x) - is_batched] for x, is_batched in (left, right)]
    shared = iter(range(len(result.shape), 52))
    labels = [dict(zip(paired[side], range(len(paired[0])), strict=True)) for side in (0, 1)]
    for axes in zip(*contracted, strict=True):
        labels[0][axes[0]] = labels[1][axes[1]] = next(shared)
    free = iter(range(len(paired[0]), len(result.shape)))
    left_axes, right_axes = (
        [
            labels[side][axis] if axis in labels[side] else next(free)
            for axis in range(len(sizes[side]))
        ]
        for side in (0, 1)
    )
    chain, out_axes = next(shared), range(len(result.shape))
    if left.is_batched and right.is_batched:
        if is_matrix_product(*sizes, result.shape) or not _can_accumulate(result.dtype):
            return None
        summed = [label for label in left_axes if label not in out_axes]
        order = [*summed, *out_axes, chain]
        factors = [
            _spread(value.array.astype(result.dtype), [*axes, chain], order)
            for value, axes in ((left, left_axes), (right, right_axes))
        ]
        count = math.prod(factors[0].shape[: len(summed)])
        first, second = (x.reshape(count, *x.shape[len(summed) :]) for x in factors)
        if 1 <= count <= UNROLLED_TERMS:
            return functools.reduce(jnp.add, map(jnp.multiply, first, second))
        return jnp.sum(first * second, 0, result.dtype)
    if left.is_batched:
        left, right, left_axes, right_axes = right, left, right_axes, left_axes
    kept = [label for label in left_axes if label in out_axes]
    summed = [label for label in left_axes if label not in out_axes]
    matrix = jnp.transpose(left.array, [left_axes.index(label) for label in kept + summed])
    left_axes, right_axes = kept + summed, [*right_axes, chain]
    both = [label for label in kept if label in right_axes]
    numbers: Any = tuple(
        tuple([axes.index(label) for label in group] for axes in (left_axes, right_axes))
        for group in (summed, both)
    )
    product = lax.dot_general(matrix, right.array, numbers, parameters["precision"], result.dtype)
    order = both + [x for x in left_axes + right_axes if x not in both and x not in summed]
    return product.transpose([order.index(label) for label in (*out_axes, chain)])


def is_matrix_product(*shapes: tuple[int, ...]) -> bool:
    """Whether a product with these operand and result shapes is best left to a matrix kernel."""
    multiplications = math.isqrt(math.prod(map(math.prod, shapes)))
    return multiplications > max(UNROLLED_TERMS**3, *map(math.prod, shapes))


def _spread(array: Array, labels: list[int], order: list[int]) -> Array:
    """Arrange the labelled axes in `order`, with length 1 for the labels it lacks."""
    array = array.transpose([labels.index(label) for label in order if label in labels])
    return jnp.expand_dims(array, [axis for axis, label in enumerate(order) if label not in labels])
