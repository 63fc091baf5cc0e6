"""Scalar expressions, interned so that equal subexpressions are one object.

Array indices are kept as affine forms with known bounds. A reshape followed by its inverse then
simplifies to the loop variable itself, which is how the scheduler sees that two loops can be fused.
"""

import dataclasses
import enum
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

INDEX = np.dtype("int32")
BOOL = np.dtype("bool")


class Kind(enum.Enum):
    """What an expression computes, and what its `payload` holds."""

    CONSTANT = enum.auto()
    """The value's bytes."""
    VARIABLE = enum.auto()
    """(nesting depth, extent). Depth 0 is the loop that a chain's threads share."""
    OPERATION = enum.auto()
    """An `Operator`."""
    AFFINE = enum.auto()
    """(coefficients of the operands, offset)."""
    QUOTIENT = enum.auto()
    """The divisor of a non-negative index."""
    LOAD = enum.auto()
    """The buffer. The operand is the flat index."""
    FOLD = enum.auto()
    """(variable, combining `Operator`). The operands are the initial value, start, stop, term."""


@dataclasses.dataclass(frozen=True)
class Operator:
    """A C++ format string over the operands and the result type `T`, and its instruction count."""

    template: str
    cost: float = 1


@dataclasses.dataclass(eq=False, repr=False, slots=True)
class Expression:
    """A node of the expression graph.

    Attributes:
        serial: Its creation order, which is a topological order.
        variables: The loop variables that it depends on.
        bounds: The minimum and maximum of an index.
    """

    builder: "ExpressionBuilder"
    serial: int
    kind: Kind
    dtype: np.dtype
    operands: tuple["Expression", ...]
    payload: Any
    variables: frozenset["Expression"]
    bounds: tuple[int, int] = (0, 0)

    def __add__(self, other: "Index") -> "Index":
        return self.builder.combine_linearly([(self, 1), (other, 1)])

    def __sub__(self, other: "Index") -> "Index":
        return self.builder.combine_linearly([(self, 1), (other, -1)])

    def __rsub__(self, other: int) -> "Index":
        return self.builder.combine_linearly([(self, -1), (other, 1)])

    def __mul__(self, factor: int) -> "Index":
        return self.builder.combine_linearly([(self, factor)])

    def __floordiv__(self, divisor: int) -> "Index":
        return self.builder.divide_index(self, int(divisor))

    def __mod__(self, divisor: int) -> "Index":
        return restrict_bounds(self - self // divisor * divisor, 0, divisor - 1)

    __radd__ = __add__

    @property
    def extent(self) -> int:
        """The trip count of a loop variable."""
        return self.payload[1]


type Index = Expression | int

SELECT = Operator("({0} ? {1} : {2})")
_CLAMP = Operator("(T)minimum<long long>(maximum<long long>({0}, {1}), {2})", 2)
_CLAMP_UNSIGNED = Operator("(T)minimum<uint64>({0}, {2})")
_CLAMP_INT32 = Operator("minimum({2}, maximum({0}, {1}))", 2)
_IS_WITHIN = Operator("({0} >= {1} && {0} <= {2})", 2)


class ExpressionBuilder:
    """Creates and interns the expressions of one kernel."""

    def __init__(self) -> None:
        self._interned: dict[Any, Expression] = {}

    def intern(
        self, kind: Kind, dtype: np.dtype, operands: Sequence[Index], payload: Any
    ) -> Expression:
        nodes = tuple(map(self.to_expression, operands))
        key = (kind, dtype, nodes, payload)
        if (node := self._interned.get(key)) is None:
            variables = frozenset[Expression]().union(*(x.variables for x in nodes))
            if kind is Kind.FOLD:
                variables -= {payload[0]}
            node = Expression(self, len(self._interned), kind, dtype, nodes, payload, variables)
            self._interned[key] = node
        return node

    def to_expression(self, value: Index) -> Expression:
        return value if isinstance(value, Expression) else self.make_constant(value, INDEX)

    def make_constant(self, value: Any, dtype: np.dtype) -> Expression:
        return self.intern(Kind.CONSTANT, dtype, (), np.asarray(value, dtype).tobytes())

    def make_variable(self, depth: int, extent: int) -> Expression:
        variable = self.intern(Kind.VARIABLE, INDEX, (), (depth, extent))
        variable.variables, variable.bounds = frozenset({variable}), (0, extent - 1)
        return variable

    def apply(self, operator: Operator, dtype: np.dtype, *operands: Index) -> Expression:
        return self.intern(Kind.OPERATION, dtype, operands, operator)

    def clamp_value(self, value: Expression, maximum: int) -> Index:
        """An integer that was read from an array, as an index in [0, `maximum`]."""
        if maximum == 0:
            return 0
        if value.kind is Kind.CONSTANT:
            return min(max(int(get_constant(value)), 0), maximum)
        operator = _CLAMP_INT32 if value.dtype == INDEX else _CLAMP
        operator = _CLAMP_UNSIGNED if value.dtype.kind == "u" else operator
        index = self.apply(operator, INDEX, value, 0, maximum)
        index.bounds = (0, maximum)
        return index

    def clamp_index(self, index: Index, maximum: int) -> Index:
        low, high = get_bounds(index)
        if low >= 0 and high <= maximum:
            return index
        return self.clamp_value(self.to_expression(index), maximum)

    def select_within(
        self, value: Index, low: int, high: int, inside: Expression, outside: Expression
    ) -> Expression:
        """`inside` if `low <= value <= high`, and otherwise `outside`."""
        if isinstance(value, int):
            return inside if low <= value <= high else outside
        condition = self.apply(_IS_WITHIN, BOOL, value, low, high)
        return self.apply(SELECT, inside.dtype, condition, inside, outside)

    def combine_linearly(self, terms: Sequence[tuple[Index, int]]) -> Index:
        coefficients: dict[Expression, int] = {}
        offset = 0
        for index, factor in terms:
            atoms, constant = get_affine_form(index)
            offset += constant * int(factor)
            for atom, coefficient in atoms.items():
                coefficients[atom] = coefficients.get(atom, 0) + coefficient * int(factor)
        used = sorted(filter(coefficients.get, coefficients), key=lambda atom: atom.serial)
        factors = tuple(coefficients[atom] for atom in used)
        if not used:
            return offset
        if factors == (1,) and offset == 0:
            return used[0]
        count = len(self._interned)
        node = self.intern(Kind.AFFINE, INDEX, used, (factors, offset))
        if len(self._interned) > count:
            ranges = [[coefficients[atom] * bound for bound in atom.bounds] for atom in used]
            node.bounds = offset + sum(map(min, ranges)), offset + sum(map(max, ranges))
        return node

    def divide_index(self, index: Expression, divisor: int) -> Index:
        """The quotient of an index that is not negative."""
        if index.bounds[0] // divisor == index.bounds[1] // divisor:
            return index.bounds[0] // divisor
        atoms, offset = get_affine_form(index)
        terms: list[tuple[Index, int]] = [*atoms.items(), (1, offset)]

        def split(parts: list[tuple[Index, int]]) -> tuple[Index, Index]:
            quotient = self.combine_linearly([(x, factor // divisor) for x, factor in parts])
            return quotient, index - quotient * divisor

        quotient, remainder = split(terms)
        if get_bounds(remainder)[1] < divisor:
            return quotient
        quotient, remainder = split([term for term in terms if term[1] % divisor == 0])
        if get_bounds(remainder)[0] < 0:
            quotient, remainder = 0, index
        dividend = self.to_expression(remainder)
        if dividend.kind is Kind.QUOTIENT:
            dividend, divisor = dividend.operands[0], dividend.payload * divisor
        node = self.intern(Kind.QUOTIENT, INDEX, (dividend,), divisor)
        node.bounds = max(dividend.bounds[0], 0) // divisor, dividend.bounds[1] // divisor
        return quotient + node


def get_constant(expression: Expression) -> Any:
    return np.frombuffer(expression.payload, expression.dtype)[0]


def get_bounds(index: Index) -> tuple[int, int]:
    return index.bounds if isinstance(index, Expression) else (index, index)


def restrict_bounds(index: Index, low: int, high: int) -> Index:
    """Record that `index` always lies in [`low`, `high`]."""
    if isinstance(index, Expression):
        index.bounds = max(index.bounds[0], low), min(index.bounds[1], high)
    return index


def get_affine_form(index: Index) -> tuple[dict[Expression, int], int]:
    """The coefficient of each term, and the offset."""
    if not isinstance(index, Expression):
        return {}, int(index)
    if index.kind is Kind.AFFINE:
        return dict(zip(index.operands, index.payload[0], strict=True)), index.payload[1]
    return {index: 1}, 0


def unravel_index(index: Index, shape: Sequence[int]) -> list[Index]:
    """The coordinates of a flat row-major index."""
    quotients = [index // math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return [
        0 if size == 1 else restrict_bounds(quotient - outer * size, 0, size - 1)
        for quotient, outer, size in zip(quotients, [0, *quotients], shape, strict=False)
    ]


def ravel_index(coordinates: Sequence[Index], shape: Sequence[int]) -> Index:
    index: Index = 0
    for coordinate, size in zip(coordinates, shape, strict=True):
        index = index * size + coordinate
    return restrict_bounds(index, 0, math.prod(shape) - 1)
