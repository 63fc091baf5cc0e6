"""Translation of scheduled tasks into C++ statements.

An expression is emitted once, in the outermost scope that binds all of its loop variables.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from langevin_jax.engine.backends.fused.expressions import Expression, Kind, get_constant
from langevin_jax.engine.backends.fused.statements import (
    Access,
    Compound,
    Line,
    Statement,
    count_code_size,
    get_accesses,
)
from langevin_jax.engine.backends.fused.storage import (
    Schedule,
    Storage,
    is_compile_time_constant,
)
from langevin_jax.engine.backends.fused.tasks import (
    MAX_UNROLL,
    WARP_SIZE,
    Accumulation,
    Buffer,
    Control,
    Region,
    Store,
)

DYNAMIC_TRIP_COUNT = 16
"""The cost model's estimate for a loop of run-time length."""
SMALL_BODY_SIZE = 128
"""Instructions up to which a loop that cannot be unrolled fully is unrolled in part."""
MAX_PLAIN_SUM_LENGTH = 64
"""A longer serial sum of floats is made in two levels, to limit its rounding error."""
SHUFFLE_STALL = 24
LOAD_STALL = 40
_ACCESS_COSTS = {Storage.GLOBAL: 3, Storage.SHARED: 2, Storage.LOCAL: 6}
_C_TYPES = {"float32": "float", "float64": "double", "bool": "bool"}


def format_type(dtype: np.dtype) -> str:
    """`prelude.h` defines the integer types under their NumPy names."""
    return _C_TYPES.get(dtype.name, dtype.name)


def format_constant(value: Any) -> str:
    name = format_type(value.dtype)
    if value.dtype.kind != "f":
        return str(int(value)) if name == "int32" and value >= 0 else f"({name}){int(value)}ULL"
    if np.isfinite(value):
        return f"({float(value).hex()}{'f' if name == 'float' else ''})"
    return f"bitcast<{name}>({format_constant(value.view(f'uint{8 * value.itemsize}'))})"


@dataclasses.dataclass
class _Scope:
    """A C++ block, the loop variable that it binds, and the names of the values defined in it."""

    variable: Expression | None
    statements: list[Statement] = dataclasses.field(default_factory=list)
    names: dict[Expression, str] = dataclasses.field(default_factory=dict)

    @classmethod
    def bind(cls, variable: Expression) -> "_Scope":
        return cls(variable, names={variable: f"i{variable.serial}"})


class Emitter:
    def __init__(self, schedule: Schedule) -> None:
        self.schedule, self.storage = schedule, schedule.storage
        self._accumulator_count = 0

    def emit_region(self, region: Region, scope: _Scope | None = None) -> list[Statement]:
        scope = scope or _Scope(None)
        for tasks in self.schedule.levels[region]:
            loops: dict[int, list[Store | Accumulation]] = {}
            for task in tasks:
                if isinstance(task, Store) and task.extent == 1:
                    self._emit_store(task, [scope])
                elif not isinstance(task, Control):
                    loops.setdefault(task.extent, []).append(task)
            for members in loops.values():
                self._emit_parallel_loop(members, scope)
            for task in tasks:
                if isinstance(task, Control):
                    self._emit_control(task, scope)
        return scope.statements

    def _emit_control(self, control: Control, scope: _Scope) -> None:
        if not control.is_loop:
            index, count = self._emit_value(control.predicate, [scope]), len(control.regions)
            for position, region in enumerate(control.regions):
                header = f"if ({index} {'==' if position < count - 1 else '>='} {position})"
                body = self.emit_region(region)
                scope.statements.append(Compound(header, body, 1 / count, is_control=True))
            return
        inner = _Scope(None)
        self.emit_region(control.regions[0], inner)
        inner.statements.append(
            Line(f"if (!{self._emit_value(control.predicate, [inner])}) break;", 2, 12)
        )
        body = self.emit_region(control.regions[1], inner)
        # One copy of a loop of run-time length gives the same bits however its steps are divided.
        unroll = 4 if control.trip_count and count_code_size(body) <= SMALL_BODY_SIZE else 1
        trip_count = control.trip_count or DYNAMIC_TRIP_COUNT
        scope.statements.append(Compound("while (true)", body, trip_count, unroll, is_control=True))

    def _emit_parallel_loop(self, tasks: Sequence[Store | Accumulation], outer: _Scope) -> None:
        extent, trip_count = tasks[0].extent, self.schedule.count_trips(tasks[0].extent)
        variable = tasks[0].value.builder.make_variable(0, extent)
        scope, epilogue = _Scope.bind(variable), list[Statement]()
        for task in tasks:
            if isinstance(task, Store):
                self._emit_store(task, [outer, scope])
            else:
                epilogue += self._emit_accumulation(task, outer, scope)
        size = count_code_size(scope.statements)
        in_registers = any(
            self.storage.get(access.buffer) is Storage.REGISTERS
            for access in get_accesses(scope.statements)
        )
        if trip_count <= MAX_UNROLL and (in_registers or trip_count * size <= 4 * SMALL_BODY_SIZE):
            unroll = trip_count
        else:
            unroll = 4 if size <= SMALL_BODY_SIZE / 2 else 2 if size <= 2 * SMALL_BODY_SIZE else 1
        index, body = scope.names[variable], scope.statements
        if unroll == trip_count:
            header = f"for (int trip = 0; trip < {trip_count}; ++trip)"
            line = Line(f"const int {index} = trip * GROUP_SIZE + lane;")
            body = [line, Compound(f"if ({index} < {extent})", body)]
        else:  # With no branch in the body, the compiler hoists invariant loads into registers.
            header = (
                f"for (int trip = 0, {index} = lane; {index} < {extent}; {index} += GROUP_SIZE)"
            )
            body = [*body, Line("++trip;", 2)]
        outer.statements += [Compound(header, body, trip_count, unroll), *epilogue]

    def _emit_store(self, store: Store, scopes: list[_Scope]) -> None:
        buffer, value = store.buffer, self._emit_value(store.value, scopes)
        if store.extent > 1 and buffer.is_aligned(store.location):
            load = store.value.builder.intern(Kind.LOAD, buffer.dtype, [store.location], buffer)
            scopes[-1].names[load] = value
        if buffer not in self.storage:
            return
        location = self._emit_value(store.location, scopes)
        if store.row:
            row = self._emit_value(store.row, scopes)
            location = f"(int64){row} * chain_count * {buffer.size} + {location}"
        storage = self.storage[buffer]
        is_serial = store.extent == 1 and storage in (Storage.GLOBAL, Storage.SHARED)
        text = f"{'if (lane == 0) ' * is_serial}{self._format_element(buffer, location)} = {value};"
        cost = _ACCESS_COSTS.get(storage, 0)
        scopes[-1].statements.append(Line(text, cost, access=Access(buffer, True, is_serial)))

    def _emit_accumulation(
        self, task: Accumulation, outer: _Scope, loop: _Scope
    ) -> list[Statement]:
        """Emits the loop's part, and returns the statements that follow the loop."""
        self._accumulator_count += 1
        name, c_type = f"a{self._accumulator_count}", format_type(task.buffer.dtype)
        count, group_size = task.output.extent, self.schedule.group_size
        scope, identity = _Scope.bind(task.output), format_constant(get_constant(task.identity))
        output = scope.names[task.output]
        total = f"{name}[{output}]"

        def for_each_output(*body: Statement) -> Compound:
            header = f"for (int {output} = 0; {output} < {count}; ++{output})"
            return Compound(header, list(body), count, count)

        def combine(target: str, value: str) -> Line:
            return Line(
                f"{target} = {_format_operation(task.combine, c_type, target, value)};", 0.5
            )

        outer.statements += [
            Line(f"{c_type} {name}[{count}];"),
            for_each_output(Line(f"{total} = {identity};", 1)),
        ]
        value = self._emit_value(task.value, [outer, loop, scope])
        loop.statements.append(for_each_output(*scope.statements, combine(total, value)))
        epilogue: list[Statement] = []
        trip_count = self.schedule.count_trips(task.extent)
        if count == 1 and task.buffer.dtype.kind == "f" and trip_count > MAX_PLAIN_SUM_LENGTH:
            period = 2 ** round(math.log2(trip_count) / 2)
            outer.statements.append(Line(f"{c_type} {name}_outer = {identity};"))
            flush = [combine(f"{name}_outer", f"{name}[0]"), Line(f"{name}[0] = {identity};", 1)]
            loop.statements.append(Compound(f"if (trip % {period} == {period - 1})", [*flush]))
            epilogue.append(combine(total, f"{name}_outer"))
        # A butterfly leaves the same bits in every thread, so a chain's threads branch together.
        for step in range(int(math.log2(min(group_size, WARP_SIZE)))):
            shuffle = f"const {c_type} other{step} = shuffle_xor(mask, {total}, {2**step});"
            epilogue += [Line(shuffle, 2.5, SHUFFLE_STALL / count), combine(total, f"other{step}")]
        location = f"{output} * {task.buffer.size // count} + lane / {WARP_SIZE}"
        guard = f"if (lane % {WARP_SIZE} == 0) " * (self.storage[task.buffer] is Storage.SHARED)
        text = f"{guard}{self._format_element(task.buffer, location)} = {total};"
        return [for_each_output(*epilogue, Line(text, 1, access=Access(task.buffer, True)))]

    def _format_element(self, buffer: Buffer, index: str) -> str:
        storage = self.storage[buffer]
        if storage is Storage.SCALAR:
            return f"b{buffer.serial}"
        is_distributed = storage in (Storage.REGISTERS, Storage.LOCAL)
        position = "trip" if is_distributed and self.schedule.group_size > 1 else index
        return f"b{buffer.serial}[{position}]"

    def _emit_value(self, root: Expression, scopes: list[_Scope]) -> str:
        def count_scopes(node: Expression) -> int:
            depths = (
                i for i in range(len(scopes), 1, -1) if scopes[i - 1].variable in node.variables
            )
            return next(depths, 1)

        def get_names(node: Expression) -> dict[Expression, str]:
            return scopes[count_scopes(node) - 1].names

        pending = [root]
        while pending:
            node = pending[-1]
            operands = node.operands[:3] if node.kind is Kind.FOLD else node.operands
            if node in (names := get_names(node)):
                pending.pop()
            elif missing := [x for x in operands if x not in get_names(x)]:
                pending += reversed(missing)
            else:
                texts = [get_names(x)[x] for x in operands]
                names[node] = self._define(node, texts, scopes[: count_scopes(node)])
        return get_names(root)[root]

    def _define(self, node: Expression, operands: list[str], scopes: list[_Scope]) -> str:
        name, c_type, access = f"t{node.serial}", format_type(node.dtype), None
        if node.kind is Kind.CONSTANT:
            return format_constant(get_constant(node))
        if node.kind is Kind.FOLD:
            return self._define_fold(node, operands, scopes)
        if node.kind is Kind.LOAD:
            buffer = node.payload
            text, access = self._format_element(buffer, operands[0]), Access(buffer)
            cost = _ACCESS_COSTS.get(self.storage[buffer], 0) / (3 if buffer.row_length else 1)
        elif node.kind is Kind.OPERATION:
            text = _format_operation(node.payload, c_type, *operands)
            cost = node.payload.cost * (node.dtype.itemsize / 4 if node.dtype.kind == "f" else 1)
        else:
            text = _format_index(node, operands)
            # An index that is constant, or a constant offset from the thread's, costs nothing.
            is_free = is_compile_time_constant(node, self.schedule.group_size)
            cost = 0 if is_free or any(x.payload[0] for x in node.variables) else 1.5
        scopes[-1].statements.append(Line(f"const {c_type} {name} = {text};", cost, access=access))
        return name

    def _define_fold(self, node: Expression, operands: list[str], scopes: list[_Scope]) -> str:
        (variable, combine), (initial, start, stop) = node.payload, operands
        name, c_type, scope = f"t{node.serial}", format_type(node.dtype), _Scope.bind(variable)
        term = self._emit_value(node.operands[3], [*scopes, scope])
        text = f"{name} = {_format_operation(combine, c_type, name, term)};"
        index, trip_count, unroll = scope.names[variable], variable.extent, variable.extent
        if node.operands[2].kind is not Kind.CONSTANT:
            # The rows of a sparse matrix differ in length, and a warp waits for the longest.
            rows = math.prod(x.variable.extent for x in scopes if x.variable)
            trip_count, unroll = min(trip_count, 2 * math.ceil(trip_count / rows)), 2
        elif trip_count > MAX_UNROLL:
            unroll = 4
        stall = LOAD_STALL / unroll * (unroll < trip_count)
        header = f"for (int {index} = {start}; {index} < {stop}; ++{index})"
        scopes[-1].statements += [
            Line(f"{c_type} {name} = {initial};"),
            Compound(header, [*scope.statements, Line(text, 0.5, stall)], trip_count, unroll),
        ]
        return name


def _format_operation(operator: Any, c_type: str, *operands: str) -> str:
    return (
        operator.template.replace("(T)", f"({c_type})")
        .replace("<T>", f"<{c_type}>")
        .format(*operands)
    )


def _format_index(node: Expression, operands: list[str]) -> str:
    if node.kind is Kind.QUOTIENT:
        return f"(uint32){operands[0]} / {node.payload}"
    factors, offset = node.payload
    terms = list(zip(factors, node.operands, operands, strict=True))
    if sum(abs(factor) * x.bounds[1] for factor, x, _ in terms) + abs(offset) < 2**31:
        return " + ".join([*(f"{factor} * {text}" for factor, _, text in terms), str(offset)])
    # The terms may overflow although their sum does not, and unsigned arithmetic wraps.
    wrapped = (f"{factor % 2**32}u * {text}" for factor, _, text in terms)
    return " + ".join([*wrapped, f"{offset % 2**32}u"])
