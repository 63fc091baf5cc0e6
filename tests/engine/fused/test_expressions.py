"""The index algebra against NumPy's integer arithmetic, at every value of the loop variables."""

import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from langevin_jax.engine.backends.fused.expressions import (
    INDEX,
    Expression,
    ExpressionBuilder,
    Kind,
    get_bounds,
    get_constant,
    ravel_index,
    unravel_index,
)

SHAPES = st.lists(st.integers(1, 6), min_size=1, max_size=4)
OPERATIONS = st.sampled_from(["add", "subtract", "shift", "scale", "divide", "remainder", "clamp"])
STEPS = st.tuples(OPERATIONS, st.integers(0, 3), st.integers(0, 20), st.integers(1, 12))


def evaluate_index(index, variables):
    """With the semantics of the generated code, whose division needs a non-negative dividend."""
    if not isinstance(index, Expression):
        return index
    operands = [evaluate_index(x, variables) for x in index.operands]
    match index.kind:
        case Kind.CONSTANT:
            return get_constant(index)
        case Kind.VARIABLE:
            return variables[index]
        case Kind.AFFINE:
            factors, offset = index.payload
            return sum(factor * x for factor, x in zip(factors, operands, strict=True)) + offset
        case Kind.QUOTIENT:
            assert np.min(operands[0]) >= 0
            return operands[0] // index.payload
        case _:
            return np.clip(*operands)


def assert_index_equals(index, variables, expected):
    assert np.all(evaluate_index(index, variables) == expected)
    low, high = get_bounds(index)
    assert low <= np.min(expected)
    assert np.max(expected) <= high


@settings(max_examples=300)
@given(st.tuples(st.integers(1, 40), st.integers(1, 9)), st.lists(STEPS, min_size=4, max_size=10))
def test_arithmetic_preserves_values_and_bounds(extents, steps):
    builder = ExpressionBuilder()
    grids = zip(extents, np.indices(extents), strict=True)
    variables = {builder.make_variable(depth, n): grid for depth, (n, grid) in enumerate(grids)}
    pairs = list(variables.items())
    for operation, first, second, n in steps:
        (x, x_values), (y, y_values) = pairs[-1 - first % len(pairs)], pairs[second % len(pairs)]
        if operation in ("divide", "remainder"):
            offset = min(int(np.min(x_values)), 0)
            x, x_values = x - offset, x_values - offset
        match operation:
            case "add":
                pairs.append((x * n + y, x_values * n + y_values))
            case "subtract":
                pairs.append((x - y, x_values - y_values))
            case "shift":
                pairs.append((second - x, second - x_values))
            case "scale":
                pairs.append((x * (n - 4), x_values * (n - 4)))
            case "divide":
                pairs.append((x // n, x_values // n))
            case "remainder":
                pairs.append((x % n, x_values % n))
            case "clamp":
                pairs.append((builder.clamp_index(x, second), np.clip(x_values, 0, second)))
    # A later operation may narrow the bounds of an earlier expression.
    for index, expected in pairs:
        assert_index_equals(index, variables, expected)


@settings(max_examples=100)
@given(SHAPES, st.data())
def test_transposes_and_reshapes_match_numpy(shape, data):
    size = math.prod(shape)
    index = ExpressionBuilder().make_variable(0, size)
    variables, expected = {index: np.arange(size)}, np.arange(size)
    for _ in range(3):
        shape = data.draw(st.permutations(shape))
        axes = data.draw(st.permutations(range(len(shape))))
        coordinates, transposed = unravel_index(index, shape), [shape[axis] for axis in axes]
        index = ravel_index([coordinates[axis] for axis in axes], transposed)
        expected = np.ravel_multi_index(
            np.take(np.unravel_index(expected, shape), axes, 0), transposed
        )
        assert_index_equals(index, variables, expected)


@settings(max_examples=100)
@given(SHAPES.filter(lambda shape: math.prod(shape) > 1))
def test_unravel_then_ravel_simplifies_to_the_variable(shape):
    """The scheduler fuses two loops only if it sees the loop variable itself."""
    variable = ExpressionBuilder().make_variable(0, math.prod(shape))
    assert ravel_index(unravel_index(variable, shape), shape) is variable


@settings(max_examples=100)
@given(SHAPES)
def test_ravel_then_unravel_simplifies_to_the_variables(shape):
    builder = ExpressionBuilder()
    coordinates = [builder.make_variable(depth, n) if n > 1 else 0 for depth, n in enumerate(shape)]
    assert unravel_index(ravel_index(coordinates, shape), shape) == coordinates


def test_equal_expressions_are_one_object():
    builder = ExpressionBuilder()
    i, j = builder.make_variable(0, 50), builder.make_variable(1, 7)
    assert i * 2 + j + 1 is j + 1 + i + i
    assert i // 2 // 3 is i // 6
    assert i + j - i is j


def test_constants_are_interned_by_bits_and_dtype():
    make_constant, dtype = ExpressionBuilder().make_constant, np.dtype("float32")
    assert make_constant(np.nan, dtype) is make_constant(np.nan, dtype)
    assert make_constant(0.0, dtype) is not make_constant(-0.0, dtype)
    assert make_constant(0, dtype) is not make_constant(0, INDEX)
