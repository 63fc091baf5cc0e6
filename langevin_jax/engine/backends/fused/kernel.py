"""A complete kernel for one number of threads per chain: its statements, resources and source."""

import dataclasses
import functools
import math
from importlib import resources

import jax.numpy as jnp
from jax import Array

from langevin_jax.engine.backends.fused.emission import Emitter, format_type
from langevin_jax.engine.backends.fused.graph import Argument, Block, Role
from langevin_jax.engine.backends.fused.memory import (
    ALIGNMENT,
    LiveRanges,
    SharedMemory,
    find_live_ranges,
)
from langevin_jax.engine.backends.fused.scheduling import Scheduler
from langevin_jax.engine.backends.fused.statements import Statement, format_statements
from langevin_jax.engine.backends.fused.storage import Schedule, Storage, assign_storage
from langevin_jax.engine.backends.fused.tasks import (
    VECTOR_WIDTH,
    WARP_SIZE,
    Buffer,
    has_uniform_control_flow,
)

ENTRY_POINT = "run_chains"
MAX_WARP_BLOCK_SIZE = 128
"""The most threads in a block whose chains each take at most a warp."""
_BANK_ROW_BYTES = 128


@dataclasses.dataclass(eq=False)
class Kernel:
    """The kernel's parameters are the chain count, then `inputs`, then `outputs`."""

    schedule: Schedule
    statements: list[Statement]
    live_ranges: LiveRanges
    shared_memory: SharedMemory

    @classmethod
    def generate(cls, graph: Block, group_size: int) -> "Kernel":
        schedule = assign_storage(Scheduler(group_size).schedule_block(graph), group_size)
        statements = Emitter(schedule).emit_region(schedule.root)
        ranges = find_live_ranges(statements)
        shared = [x for x, storage in schedule.storage.items() if storage is Storage.SHARED]
        memory = SharedMemory.allocate(shared, ranges)
        memory.insert_barriers(statements, set())
        return cls(schedule, statements, ranges, memory)

    @property
    def group_size(self) -> int:
        return self.schedule.group_size

    @property
    def inputs(self) -> list[Buffer]:
        return self._get_arguments(Role.SHARED_INPUT, Role.CHAIN_INPUT)

    @property
    def outputs(self) -> list[Buffer]:
        return self._get_arguments(Role.CHAIN_OUTPUT, Role.ROW_OUTPUT)

    def _get_arguments(self, *roles: Role) -> list[Buffer]:
        return [x for x in self.schedule.storage if x.argument and x.argument.role in roles]

    @property
    def shared_bytes(self) -> int:
        """Of one chain. Chains that share a warp are offset so that they use different banks."""
        size = self.shared_memory.size
        if not size or self.group_size >= WARP_SIZE:
            return size
        return size + (max(4 * self.group_size, ALIGNMENT) - size) % _BANK_ROW_BYTES

    def count_thread_bytes(self, buffer: Buffer) -> int:
        """The part of a buffer in registers or local memory that each thread holds."""
        return self.schedule.count_trips(buffer.size) * max(buffer.dtype.itemsize, 4)

    def format_source(self, batch_strides: tuple[int, ...] = ()) -> str:
        """CUDA C++, which also compiles for the host.

        Args:
            batch_strides: Under `vmap`, for each input and output, the number of elements from one
                batch entry to the next.
        """
        arguments = [*self.inputs, *self.outputs]
        parameters, pointers = ["const int* __restrict__ chain_count_pointer"], []
        for buffer, stride in zip(arguments, batch_strides or [0] * len(arguments), strict=True):
            role, name = get_argument(buffer).role, f"b{buffer.serial}"
            is_input = role in (Role.SHARED_INPUT, Role.CHAIN_INPUT)
            c_type = f"{'const ' * is_input}{format_type(buffer.dtype)}*"
            parameters.append(f"{c_type} __restrict__ {name}")
            if role is Role.SHARED_INPUT:
                pointers.append(f"{name} = ({c_type})__builtin_assume_aligned({name}, 16);")
            else:
                pointers.append(f"{name} += chain * {buffer.size};")
            pointers += [f"{name} += batch * {stride};"] * bool(stride)
        casts = (f"({x.split('__restrict__')[0]})pointers[{i}]" for i, x in enumerate(parameters))
        is_converged = self.group_size >= WARP_SIZE or self._has_uniform_control_flow
        return "\n".join(
            [
                f"#define GROUP_SIZE {self.group_size}",
                f"#define MAX_BLOCK_SIZE {max(self.group_size, MAX_WARP_BLOCK_SIZE)}",
                f"#define SHARED_BYTES {self.shared_bytes}",
                f"#define IS_CONVERGED {int(is_converged)}",
                f"#define HOST_ARGUMENTS {', '.join(casts)}",
                read_header("platform.h"),
                read_header("prelude.h"),
                read_header("special_functions.h"),
                f"KERNEL {ENTRY_POINT}({', '.join(parameters)}) {{",
                "  LOCATE_CHAIN(*chain_count_pointer);",
                *(f"  {line}" for line in (*pointers, *self._format_declarations())),
                *format_statements(self.statements),
                "}",
                "DEFINE_HOST_ENTRY\n",
            ]
        )

    @functools.cached_property
    def _has_uniform_control_flow(self) -> bool:
        return has_uniform_control_flow(self.schedule.root, self.schedule.live)

    def _format_declarations(self) -> list[str]:
        lines = []
        for buffer, storage in self.schedule.storage.items():
            c_type, name = format_type(buffer.dtype), f"b{buffer.serial}"
            if storage is Storage.SHARED:
                offset = self.shared_memory.intervals[buffer][0]
                lines.append(f"{c_type}* const {name} = ({c_type}*)(shared + {offset});")
            elif storage is Storage.SCALAR:
                lines.append(f"{c_type} {name};")
            elif storage is not Storage.GLOBAL:
                lines.append(f"{c_type} {name}[{self.schedule.count_trips(buffer.size)}];")
        return lines


@functools.cache
def read_header(name: str) -> str:
    return resources.files(__package__).joinpath("runtime", name).read_text(encoding="utf-8")


def get_argument(buffer: Buffer) -> Argument:
    assert buffer.argument
    return buffer.argument


def arrange_input(buffer: Buffer, value: Array) -> Array:
    """An input in the layout that the kernel reads."""
    if not buffer.row_length:
        return value
    tile_count = math.ceil(buffer.row_length / VECTOR_WIDTH)
    matrix = value.reshape(-1, buffer.row_length)
    padded = jnp.pad(matrix, ((0, 0), (0, tile_count * VECTOR_WIDTH - buffer.row_length)))
    return padded.reshape(-1, tile_count, VECTOR_WIDTH).swapaxes(0, 1).ravel()
