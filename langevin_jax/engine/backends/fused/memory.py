"""Allocation of shared memory by live range, and the barriers that its accesses need."""

import dataclasses
import itertools
from collections.abc import Iterable

from langevin_jax.engine.backends.fused.statements import (
    Access,
    Compound,
    Line,
    Statement,
    get_accesses,
)
from langevin_jax.engine.backends.fused.tasks import Buffer

ALIGNMENT = 16
BARRIER_STALL = 30

type LiveRanges = dict[Buffer, tuple[int, int]]


def find_live_ranges(statements: list[Statement]) -> LiveRanges:
    """The first and last position at which each buffer holds a value."""
    ranges: LiveRanges = {}
    positions = itertools.count()
    loops: list[tuple[int, int, set[Buffer]]] = []

    def extend(buffers: Iterable[Buffer], position: int) -> None:
        for buffer in buffers:
            ranges[buffer] = ranges.get(buffer, (position,))[0], position

    def visit(statements: list[Statement]) -> None:
        for statement in statements:
            buffers = {access.buffer for access in get_accesses([statement])}
            if isinstance(statement, Compound) and statement.is_control:
                # A value from before a loop must survive all of its iterations.
                start, local = next(positions), buffers - ranges.keys()
                buffers -= local
                visit(statement.body)
                if statement.unroll:
                    loops.append((start, next(positions), local))
            extend(buffers, next(positions))

    visit(statements)
    # So must a buffer that a loop fills row by row, and that is read after the loop.
    for start, stop, buffers in loops:
        ranges |= {x: (start, ranges[x][1]) for x in buffers if ranges[x][1] > stop}
    return ranges


@dataclasses.dataclass
class SharedMemory:
    """The byte range of each buffer within one chain's shared memory."""

    intervals: dict[Buffer, tuple[int, int]]

    @classmethod
    def allocate(cls, buffers: list[Buffer], ranges: LiveRanges) -> "SharedMemory":
        """First fit, with the largest buffers first."""
        intervals: dict[Buffer, tuple[int, int]] = {}
        for buffer in sorted(buffers, key=lambda x: -x.size * x.dtype.itemsize):
            size = -(-buffer.size * buffer.dtype.itemsize // ALIGNMENT) * ALIGNMENT
            first, last = ranges[buffer]
            offset = 0
            for start, stop in sorted(
                interval
                for other, interval in intervals.items()
                if ranges[other][0] <= last and first <= ranges[other][1]
            ):
                if offset + size > start:
                    offset = max(offset, stop)
            intervals[buffer] = offset, offset + size
        return cls(intervals)

    @property
    def size(self) -> int:
        return max((stop for _, stop in self.intervals.values()), default=0)

    def insert_barriers(self, statements: list[Statement], pending: set[Access]) -> set[Access]:
        """Edits `statements`, and returns the accesses that no barrier has followed at their end.

        Args:
            statements: Those of one control scope.
            pending: The accesses since the last barrier before them.
        """
        original, statements[:] = list(statements), []
        for statement in original:
            accesses = {x for x in get_accesses([statement]) if x.buffer in self.intervals}
            if self._has_hazard(pending, accesses):
                statements.append(_make_barrier())
                pending = set()
            if isinstance(statement, Compound) and statement.is_control:
                remaining = self.insert_barriers(statement.body, set())
                if statement.unroll and self._has_hazard(remaining, accesses):
                    statement.body.append(_make_barrier())
            statements.append(statement)
            pending = pending | accesses
        return pending

    def _has_hazard(self, earlier: set[Access], later: set[Access]) -> bool:
        for first, second in itertools.product(earlier, later):
            (start, stop), (low, high) = self.intervals[first.buffer], self.intervals[second.buffer]
            is_one_thread = first.is_serial and second.is_serial
            if (
                (first.is_write or second.is_write)
                and not is_one_thread
                and start < high
                and low < stop
            ):
                return True
        return False


def _make_barrier() -> Line:
    return Line("synchronize(mask);", 1, BARRIER_STALL)
