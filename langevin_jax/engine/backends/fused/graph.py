"""One chain's program as tensors that are defined element by element.

The graph does not depend on the number of threads per chain.
"""

import dataclasses
import enum
import math
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from jax import Array

from langevin_jax.engine.backends.fused.expressions import (
    Expression,
    ExpressionBuilder,
    Index,
    Operator,
)


class UnsupportedProgramError(ValueError):
    """The fused back end cannot run a program. The message names the cause."""


class Reader(Protocol):
    """What the definition of a tensor's elements may use."""

    builder: ExpressionBuilder

    def read(self, tensor: "Tensor", index: Index) -> Expression:
        """The element at a flat row-major index, which must be in bounds."""

    def fold(
        self,
        combine: Operator,
        initial: Expression,
        length: int,
        term: Callable[[Index], Expression],
        limits: tuple[Index, Index] | None = None,
    ) -> Expression:
        """Combine `term(k)` serially over `range(length)`, or over the part within `limits`."""


type Element = Callable[[Reader, Index], Expression]


@dataclasses.dataclass(eq=False, repr=False)
class Tensor:
    """An array of one chain.

    Attributes:
        evaluate: If the tensor is the same for all chains and loop iterations, a function that
            computes it with JAX outside the kernel.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    evaluate: Callable[[], Array] | None = dataclasses.field(default=None, kw_only=True)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclasses.dataclass(eq=False, repr=False)
class View(Tensor):
    """A tensor that costs only index arithmetic, and so is never stored."""

    element: Element


@dataclasses.dataclass(eq=False, repr=False)
class Map(Tensor):
    """A tensor whose elements are computed independently. `is_snapshot` forces it to be stored."""

    element: Element
    is_snapshot: bool = False


@dataclasses.dataclass(eq=False, repr=False)
class Reduction(Tensor):
    """Element j combines `term(reader, j, k)` over `range(length)`, in any order."""

    length: int
    term: Callable[[Reader, Index, Index], Expression]
    combine: Operator
    identity: Any


@dataclasses.dataclass(eq=False, repr=False)
class Variable(Tensor):
    """Storage that `Write` fills, such as the carry of a loop."""


class Role(enum.Enum):
    """The layout of a kernel argument. `Argument.shape` is that of one chain's part."""

    SHARED_INPUT = enum.auto()
    CHAIN_INPUT = enum.auto()
    """With a leading chain axis."""
    CHAIN_OUTPUT = enum.auto()
    ROW_OUTPUT = enum.auto()
    """With leading axes (row, chain)."""


@dataclasses.dataclass(eq=False, repr=False)
class Argument(Tensor):
    """An array in device memory."""

    role: Role


@dataclasses.dataclass(eq=False, repr=False)
class Write:
    """Copy `source` into `target`.

    Attributes:
        locate: The index in `target` of each element; by default its own.
        row: The row of a `ROW_OUTPUT`.
        is_last: It overwrites a loop's carry, so it follows everything else in its block.
    """

    target: Tensor
    source: Tensor
    locate: Callable[[Reader, Index], Index] | None = None
    row: Tensor | None = None
    is_last: bool = False


@dataclasses.dataclass(eq=False, repr=False)
class Loop:
    """Run `condition`, and then `body` while `predicate` holds. `trip_count` is None if dynamic."""

    condition: "Block"
    predicate: Tensor
    body: "Block"
    trip_count: int | None


@dataclasses.dataclass(eq=False, repr=False)
class Branch:
    """Run the block whose position is the value of `index`."""

    index: Tensor
    blocks: list["Block"]


type Block = list[Map | Reduction | Write | Loop | Branch]
