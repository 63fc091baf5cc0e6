"""The storage class of each buffer, from the way in which a chain's threads access it."""

import dataclasses
import enum
import math

from langevin_jax.engine.backends.fused.expressions import Expression, Kind
from langevin_jax.engine.backends.fused.tasks import (
    MAX_UNROLL,
    Accumulation,
    Buffer,
    Control,
    Region,
    Store,
    Task,
    find_live_tasks,
    walk_expressions,
)


class Storage(enum.Enum):
    GLOBAL = enum.auto()
    """A kernel argument."""
    SCALAR = enum.auto()
    """One register, with the same value in all of the chain's threads."""
    REGISTERS = enum.auto()
    """Each thread has the elements that it owns, and indexes them by constants."""
    LOCAL = enum.auto()
    """The same with run-time indices, which the compiler puts in local memory."""
    SHARED = enum.auto()


@dataclasses.dataclass
class Schedule:
    """The live tasks of a kernel in execution order, and the storage of their buffers.

    Attributes:
        levels: For each region, its groups of tasks.
        storage: A buffer is absent if it is read only in the loop that computes it.
    """

    root: Region
    group_size: int
    live: set[Task]
    levels: dict[Region, list[list[Task]]]
    storage: dict[Buffer, Storage]

    def count_trips(self, extent: int) -> int:
        """The iterations that each thread takes of a parallel loop."""
        return math.ceil(extent / self.group_size)


def assign_storage(root: Region, group_size: int) -> Schedule:
    live = find_live_tasks(root)
    regions = [root, *(x for task, _, _ in root.walk() for x in getattr(task, "regions", ()))]
    levels = {region: region.get_levels(live) for region in regions}
    reads: dict[Buffer, list[Expression]] = {}
    writes: dict[Buffer, list[Expression]] = {}
    for tasks in (tasks for groups in levels.values() for tasks in groups):
        computed: set[Buffer] = set()
        for task in tasks:
            for node in walk_expressions(task.expressions):
                if node.kind is Kind.LOAD and node.payload not in computed:
                    reads.setdefault(node.payload, []).append(node.operands[0])
            if not isinstance(task, Control):
                location = task.output if isinstance(task, Accumulation) else task.location
                writes.setdefault(task.buffer, []).append(location)
            if (
                isinstance(task, Store)
                and task.extent > 1
                and task.buffer.is_aligned(task.location)
            ):
                computed.add(task.buffer)
    used = {*reads, *(buffer for buffer in writes if buffer.argument)}
    storage = {
        buffer: _classify(buffer, reads.get(buffer, []) + writes.get(buffer, []), group_size)
        for buffer in sorted(used, key=lambda buffer: buffer.serial)
    }
    return Schedule(root, group_size, live, levels, storage)


def _classify(buffer: Buffer, indices: list[Expression], group_size: int) -> Storage:
    if buffer.argument:
        return Storage.GLOBAL
    if buffer.size == 1:
        return Storage.SCALAR
    if group_size > 1 and not all(map(buffer.is_aligned, indices)):
        return Storage.SHARED
    is_static = all(is_compile_time_constant(index, group_size) for index in indices)
    return Storage.REGISTERS if is_static else Storage.LOCAL


def is_compile_time_constant(index: Expression, group_size: int) -> bool:
    """Whether unrolling turns the index, apart from the thread's own offset, into a constant."""
    limits = (MAX_UNROLL * (1 if x.payload[0] else group_size) >= x.extent for x in index.variables)
    return all(limits) and not any(node.kind is Kind.LOAD for node in walk_expressions([index]))
