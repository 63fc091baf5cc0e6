"""Assignment of a tensor graph's computations to loops, for one number of threads per chain.

Each stored tensor becomes a task, with a level in its block. A task may share a level with its
producers if it reads their elements at its own index. The tasks of one level and extent then share
one loop, and values pass between them in registers.
"""

import contextlib
import math
from collections.abc import Callable, Iterator

from langevin_jax.engine.backends.fused.expressions import (
    Expression,
    ExpressionBuilder,
    Index,
    Kind,
    Operator,
    get_affine_form,
)
from langevin_jax.engine.backends.fused.graph import (
    Argument,
    Block,
    Branch,
    Loop,
    Map,
    Reader,
    Reduction,
    Role,
    Tensor,
    View,
    Write,
)
from langevin_jax.engine.backends.fused.tasks import (
    MAX_UNROLL,
    VECTOR_WIDTH,
    WARP_SIZE,
    Accumulation,
    Buffer,
    Control,
    Region,
    Store,
    Task,
)

MAX_ACCUMULATORS = 64
"""The most outputs of a reduction that each thread accumulates in registers."""
MAX_INLINED_COPIES = 6
MAX_INLINING_DEPTH = 48
MIN_TILED_SIZE = 512


class Scheduler:
    """Turns a graph into regions of tasks. It is the `Reader` that defines their expressions."""

    def __init__(self, group_size: int) -> None:
        self.builder, self.group_size = ExpressionBuilder(), group_size
        self.buffers: dict[tuple[Tensor, int], Buffer] = {}
        self._region = Region()
        self._definitions: dict[Tensor, tuple[Map, Region]] = {}
        self._elements: dict[tuple[Tensor, Index, Region], Expression] = {}
        self._copy_counts: dict[Tensor, int] = {}
        self._variables: list[tuple[Expression, int]] = []
        self._inlining_depth = 0

    def schedule_block(self, block: Block) -> Region:
        outer, region = self._region, Region()
        self._region = region
        for item in block:
            match item:
                case Map():
                    self._schedule_map(item, item)
                case Reduction():
                    self._schedule_reduction(item)
                case Write():
                    self._schedule_write(item)
                case Loop():
                    condition = self.schedule_block(item.condition)
                    self._region = condition
                    predicate = self.read(item.predicate, 0)
                    self._region = region
                    regions = [condition, self.schedule_block(item.body)]
                    region.append(Control(predicate, regions, True, item.trip_count))
                case Branch():
                    regions = list(map(self.schedule_block, item.blocks))
                    region.append(Control(self.read(item.index, 0), regions, False))
        self._region = outer
        return region

    def read(self, tensor: Tensor, index: Index) -> Expression:
        index = 0 if tensor.size == 1 else index
        if (element := self._elements.get((tensor, index, self._region))) is None:
            if isinstance(tensor, View):
                element = tensor.element(self, index)
            elif (tensor, 0) not in self.buffers and tensor in self._definitions:
                element = self._inline_or_store(tensor, index)
            else:
                element = self._load(tensor, index)
            self._elements[tensor, index, self._region] = element
        return element

    def fold(
        self,
        combine: Operator,
        initial: Expression,
        length: int,
        term: Callable[[Index], Expression],
        limits: tuple[Index, Index] | None = None,
    ) -> Expression:
        if length == 1 and limits is None:
            return self.builder.apply(combine, initial.dtype, initial, term(0))
        # Equal folds must be one expression, so the variable depends only on the enclosing ones.
        depth = 1 + max((variable.payload[0] for variable, _ in self._variables), default=0)
        variable = self.builder.make_variable(depth, length)
        trip_count = length if limits is None else math.ceil(length / self._count_evaluations())
        self._variables.append((variable, trip_count))
        value = term(variable)
        self._variables.pop()
        operands = (initial, *(limits or (0, length)), value)
        return self.builder.intern(Kind.FOLD, initial.dtype, operands, (variable, combine))

    def _count_evaluations(self, index: Index | None = None) -> int:
        """How often the enclosing loops evaluate something that depends on `index`."""
        loops = list(self._variables)
        while index is not None and loops and loops[-1][0] not in getattr(index, "variables", ()):
            loops.pop()
        return math.prod(trip_count for _, trip_count in loops)

    def _exceeds_registers(self, size: int) -> bool:
        return size > MAX_UNROLL * self.group_size

    def _inline_or_store(self, tensor: Tensor, index: Index) -> Expression:
        """A large tensor is recomputed where it is read, unless that repeats much work."""
        definition, region = self._definitions[tensor]
        self._copy_counts[tensor] = self._copy_counts.get(tensor, 0) + 1
        if (
            region is not self._region
            or self._count_evaluations(index) > 1.5 * tensor.size
            or self._copy_counts[tensor] > MAX_INLINED_COPIES
            or self._inlining_depth > MAX_INLINING_DEPTH
        ):
            self._store(tensor)
            return self._load(tensor, index)
        self._inlining_depth += 1
        element = definition.element(self, index)
        self._inlining_depth -= 1
        return element

    def _get_buffer(self, tensor: Tensor, row_length: int = 0) -> Buffer:
        if (tensor, row_length) not in self.buffers:
            argument = tensor if isinstance(tensor, Argument) else None
            self.buffers[tensor, row_length] = Buffer(
                len(self.buffers), tensor.size, tensor.dtype, argument, row_length
            )
        return self.buffers[tensor, row_length]

    def _load(self, tensor: Tensor, index: Index) -> Expression:
        row_length = 0
        is_shared = isinstance(tensor, Argument) and tensor.role is Role.SHARED_INPUT
        if is_shared and tensor.size >= MIN_TILED_SIZE:
            terms = get_affine_form(index)[0].items()
            stride = sum(n for x, n in terms if x.kind is Kind.VARIABLE and x.payload[0] == 0)
            # Adjacent threads read adjacent rows, so the matrix is passed in column tiles.
            if 2 < stride < tensor.size and tensor.size % stride == 0:
                row_length, row, column = stride, index // stride, index % stride
                tile = column // VECTOR_WIDTH * (tensor.size // stride) + row
                index = tile * VECTOR_WIDTH + column % VECTOR_WIDTH
        buffer = self._get_buffer(tensor, row_length)
        return self.builder.intern(Kind.LOAD, tensor.dtype, (index,), buffer)

    @contextlib.contextmanager
    def _enter_loop(self, region: Region, extent: int) -> Iterator[Index]:
        """Yields the index of a new parallel loop in `region`."""
        saved = self._region, self._variables
        variable = self.builder.make_variable(0, extent)
        self._region, self._variables = region, [(variable, extent)]
        yield variable if extent > 1 else 0
        self._region, self._variables = saved

    def _store(self, tensor: Tensor) -> None:
        definition, region = self._definitions[tensor]
        with self._enter_loop(region, tensor.size) as index:
            value = definition.element(self, index)
            location = self.builder.to_expression(index)
            buffer = self._get_buffer(tensor)
            region.append(Store(buffer, tensor.size, location, value, is_movable=True))

    def _schedule_map(self, tensor: Tensor, definition: Map) -> None:
        if not tensor.size:
            return
        self._definitions[tensor] = definition, self._region
        if definition.is_snapshot or not self._exceeds_registers(tensor.size):
            self._store(tensor)
        else:  # Building each expression in program order keeps the recursion shallow.
            with self._enter_loop(self._region, tensor.size) as index:
                self.read(tensor, index)

    def _schedule_write(self, write: Write) -> None:
        if not write.source.size:
            return
        with self._enter_loop(self._region, write.source.size) as index:
            location = self.builder.to_expression(
                write.locate(self, index) if write.locate else index
            )
            row = self.read(write.row, 0) if write.row else None
            buffer, value = self._get_buffer(write.target), self.read(write.source, index)
            task: Task = Store(buffer, write.source.size, location, value, row, write.is_last)
            self._region.append(task)

    def _schedule_reduction(self, reduction: Reduction) -> None:
        count, length, dtype = reduction.size, reduction.length, reduction.dtype
        identity = self.builder.make_constant(reduction.identity, dtype)
        term = reduction.term
        if self._splits_reduced_axis(count, length):
            length = math.ceil(self.group_size / WARP_SIZE)
            partials = Tensor((count, length), dtype)
            with self._enter_loop(self._region, reduction.length) as index:
                output = self.builder.make_variable(1, count)
                self._variables.append((output, count))
                value = reduction.term(self, output if count > 1 else 0, index)
                buffer = self._get_buffer(reduction if length == 1 else partials)
                self._region.append(
                    Accumulation(
                        buffer, reduction.length, output, value, reduction.combine, identity
                    )
                )
            if length == 1:
                return

            def term(reader: Reader, output_index: Index, warp: Index) -> Expression:
                return reader.read(partials, output_index * length + warp)

        def element(reader: Reader, index: Index) -> Expression:
            return reader.fold(
                reduction.combine, identity, length, lambda k: term(reader, index, k)
            )

        self._schedule_map(reduction, Map(reduction.shape, dtype, element))

    def _splits_reduced_axis(self, count: int, length: int) -> bool:
        """Whether threads divide the terms of a reduction, rather than its outputs."""
        if count > MAX_ACCUMULATORS or length <= count:
            return False
        shuffles = 2 * math.log2(self.group_size)
        by_terms = count * (math.ceil(length / self.group_size) + shuffles)
        # A serial sum also loads each term from memory.
        by_outputs = 3 * math.ceil(count / self.group_size) * length
        return count == 1 or self._exceeds_registers(length) or by_terms <= by_outputs
