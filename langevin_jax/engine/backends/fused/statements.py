"""A kernel's body as a tree of C++ statements, with what the later passes need to know of each."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from langevin_jax.engine.backends.fused.tasks import Buffer


class Access(NamedTuple):
    """A read or write of a buffer. `is_serial` means that only the chain's first thread does it."""

    buffer: Buffer
    is_write: bool = False
    is_serial: bool = False


@dataclasses.dataclass(eq=False, slots=True)
class Line:
    """One statement.

    Attributes:
        cost: Estimated instructions.
        stall: Estimated cycles that the next statement waits for it.
    """

    text: str
    cost: float = 0
    stall: float = 0
    access: Access | None = None


@dataclasses.dataclass(eq=False, slots=True)
class Compound:
    """`header { body }`.

    Attributes:
        trip_count: How often the body runs, or an estimate.
        unroll: The unroll factor of a loop, and None for anything else.
        is_control: All threads of a chain enter it together, so that it may hold barriers.
    """

    header: str
    body: list["Statement"]
    trip_count: float = 1
    unroll: int | None = None
    is_control: bool = False


type Statement = Line | Compound


def walk_lines(statements: list[Statement]) -> Iterator[Line]:
    for statement in statements:
        if isinstance(statement, Line):
            yield statement
        else:
            yield from walk_lines(statement.body)


def get_accesses(statements: list[Statement]) -> set[Access]:
    return {line.access for line in walk_lines(statements) if line.access}


def count_code_size(statements: list[Statement]) -> float:
    """Estimated instructions after unrolling."""
    return sum(
        x.cost if isinstance(x, Line) else (x.unroll or 1) * count_code_size(x.body)
        for x in statements
    )


def format_statements(statements: list[Statement], indent: str = "  ") -> Iterator[str]:
    for statement in statements:
        if isinstance(statement, Line):
            yield indent + statement.text
            continue
        if statement.unroll:
            yield f"{indent}UNROLL({statement.unroll})"
        yield f"{indent}{statement.header} {{"
        yield from format_statements(statement.body, indent + "  ")
        yield indent + "}"
