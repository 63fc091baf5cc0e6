"""The scheduler's output: buffers, the tasks that write them, and the order of those tasks."""

import dataclasses
from collections.abc import Iterable, Iterator

import numpy as np

from langevin_jax.engine.backends.fused.expressions import Expression, Kind, Operator
from langevin_jax.engine.backends.fused.graph import Argument

WARP_SIZE = 32
MAX_UNROLL = 32
"""The most iterations that are unrolled. An array stays in registers only in unrolled loops."""
VECTOR_WIDTH = 4
"""Columns in a tile of a matrix argument, which one instruction loads."""


@dataclasses.dataclass(eq=False, repr=False)
class Buffer:
    """Storage for one tensor.

    Attributes:
        argument: The kernel argument that it is, if any.
        row_length: If not 0, the argument is a matrix with this row length, passed as
            (column tile, row, `VECTOR_WIDTH`).
        writers: The tasks that a new reader must follow.
    """

    serial: int
    size: int
    dtype: np.dtype
    argument: Argument | None = None
    row_length: int = 0
    writers: list["Task"] = dataclasses.field(default_factory=list)

    def is_aligned(self, index: Expression) -> bool:
        """Whether each thread accesses only the elements that it owns."""
        return index.kind is Kind.VARIABLE and index.payload == (0, self.size)


@dataclasses.dataclass(eq=False, repr=False)
class Store:
    """`buffer[location] = value`, in a parallel loop of `extent` iterations.

    Attributes:
        row: The row of a `ROW_OUTPUT`.
        is_last: It follows everything else in its region.
        is_movable: It is the only writer of `buffer`, and may be delayed.
    """

    buffer: Buffer
    extent: int
    location: Expression
    value: Expression
    row: Expression | None = None
    is_last: bool = False
    is_movable: bool = False

    @property
    def expressions(self) -> list[Expression]:
        return [self.location, self.value, *([self.row] if self.row else [])]


@dataclasses.dataclass(eq=False, repr=False)
class Accumulation:
    """Combines `value` over a parallel loop, for each `output`. `buffer` is (output, warp)."""

    buffer: Buffer
    extent: int
    output: Expression
    value: Expression
    combine: Operator
    identity: Expression

    @property
    def expressions(self) -> list[Expression]:
        return [self.value]


@dataclasses.dataclass(eq=False, repr=False)
class Control:
    """A loop, whose regions are its condition and its body, or a branch among its regions."""

    predicate: Expression
    regions: list["Region"]
    is_loop: bool
    trip_count: int | None = None

    @property
    def expressions(self) -> list[Expression]:
        return [self.predicate]


type Task = Store | Accumulation | Control


def walk_expressions(roots: Iterable[Expression]) -> Iterator[Expression]:
    """Every distinct subexpression."""
    pending = list(roots)
    seen = set(pending)
    while pending:
        yield (node := pending.pop())
        fresh = [operand for operand in node.operands if operand not in seen]
        seen.update(fresh)
        pending += fresh


class Region:
    """Tasks that run in sequence with no control flow between them.

    Attributes:
        dependencies: For each task in program order, its producers in this region, each with the
            number of levels by which it must precede the task.
        loads: The buffers that each task's own expressions read.
        free_writers: Producers in enclosing regions.
        written: The buffers that this region, or one inside it, writes.
    """

    def __init__(self) -> None:
        self.dependencies: dict[Task, dict[Task, int]] = {}
        self.loads: dict[Task, set[Buffer]] = {}
        self.free_writers: dict[Task, None] = {}
        self.written: dict[Buffer, None] = {}

    def append(self, task: Task) -> None:
        loads = [x for x in walk_expressions(task.expressions) if x.kind is Kind.LOAD]
        edges = [
            (writer, _get_distance(writer, load))
            for load in loads
            for writer in load.payload.writers
        ]
        if isinstance(task, Control):
            outputs = [buffer for region in task.regions for buffer in region.written]
            producers = [writer for region in task.regions for writer in region.free_writers]
            producers += [writer for buffer in outputs for writer in buffer.writers]
            inner = {writer for region in task.regions for writer in region.dependencies}
            edges += [(writer, 1) for writer in producers]
            edges = [edge for edge in edges if edge[0] not in inner]
            for buffer in outputs:
                buffer.writers = [task]
        else:
            outputs = [task.buffer]
            task.buffer.writers.append(task)
        distances: dict[Task, int] = {}
        for writer, distance in edges:
            if writer in self.dependencies:
                distances[writer] = max(distances.get(writer, 0), distance)
            else:
                self.free_writers[writer] = None
        self.dependencies[task] = distances
        self.loads[task] = {load.payload for load in loads}
        self.written.update(dict.fromkeys(outputs))

    def walk(
        self, controls: tuple[Task, ...] = ()
    ) -> Iterator[tuple[Task, "Region", tuple[Task, ...]]]:
        """Every task at any depth, with its region and the controls around it."""
        for task in self.dependencies:
            yield task, self, controls
            for region in task.regions if isinstance(task, Control) else ():
                yield from region.walk((*controls, task))

    def get_levels(self, live: set[Task]) -> list[list[Task]]:
        """The live tasks, grouped so that each group depends only on itself and earlier groups."""
        edges = {
            task: {writer: distance for writer, distance in writers.items() if writer in live}
            for task, writers in self.dependencies.items()
            if task in live
        }
        last = [task for task in edges if isinstance(task, Store) and task.is_last]
        levels: dict[Task, int] = {}
        for task, writers in edges.items():
            levels[task] = max((levels[x] + distance for x, distance in writers.items()), default=0)
        # Delaying a task that has at most one array operand shortens a live range.
        top = max(levels.values(), default=0)
        deadlines = dict.fromkeys(edges, top)
        for task, writers in reversed(edges.items()):
            is_movable = isinstance(task, Store) and task.is_movable and task.extent > 1
            if is_movable and sum(not _is_scalar_store(writer) for writer in writers) <= 1:
                levels[task] = deadlines[task]
            for writer, distance in writers.items():
                deadlines[writer] = min(deadlines[writer], levels[task] - distance)
        levels |= dict.fromkeys(last, top + 1)
        groups: list[list[Task]] = [[] for _ in range(top + 2)]
        for task, level in levels.items():
            groups[level].append(task)
        return groups


def _is_scalar_store(task: Task) -> bool:
    return isinstance(task, Store) and task.buffer.size == 1


def _get_distance(writer: Task, load: Expression) -> int:
    """0 if the value can be read in the level that writes it, and otherwise 1."""
    is_forwarded = isinstance(writer, Store) and all(
        map(writer.buffer.is_aligned, (writer.location, load.operands[0]))
    )
    return 0 if is_forwarded or _is_scalar_store(writer) else 1


def find_live_tasks(root: Region) -> set[Task]:
    """The tasks that the kernel's outputs depend on."""
    entries = {task: (region, controls) for task, region, controls in root.walk()}
    writers: dict[Buffer, list[Task]] = {}
    for task in entries:
        if not isinstance(task, Control):
            writers.setdefault(task.buffer, []).append(task)
    pending = [task for buffer, tasks in writers.items() if buffer.argument for task in tasks]
    live: set[Task] = set()
    while pending:
        if (task := pending.pop()) not in live:
            live.add(task)
            region, controls = entries[task]
            pending += controls
            pending += [
                writer for buffer in region.loads[task] for writer in writers.get(buffer, ())
            ]
    return live


def has_uniform_control_flow(root: Region, live: set[Task]) -> bool:
    """Whether all chains take the same branches, so that the chains of a warp stay converged."""
    loads = {task: region.loads[task] for task, region, _ in root.walk() if task in live}
    varying = {
        buffer
        for buffers in loads.values()
        for buffer in buffers
        if buffer.argument and not buffer.argument.evaluate
    }
    count = -1
    while count < len(varying):
        count = len(varying)
        for task, buffers in loads.items():
            if not varying.isdisjoint(buffers):
                if isinstance(task, Control):
                    return False
                varying.add(task.buffer)
    return True
