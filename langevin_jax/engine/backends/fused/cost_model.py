"""A deterministic estimate of a kernel's run time, which chooses the threads for each chain.

Only ratios of the estimates matter. Their constants come from instruction counts and data sheets.
"""

import dataclasses
import itertools
import math

from langevin_jax.engine.backends.fused.emission import DYNAMIC_TRIP_COUNT
from langevin_jax.engine.backends.fused.graph import (
    Block,
    Branch,
    Loop,
    Map,
    Reduction,
    UnsupportedProgramError,
)
from langevin_jax.engine.backends.fused.kernel import MAX_WARP_BLOCK_SIZE, Kernel
from langevin_jax.engine.backends.fused.statements import Line, Statement, count_code_size
from langevin_jax.engine.backends.fused.storage import Storage
from langevin_jax.engine.backends.fused.tasks import WARP_SIZE

GROUP_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512)
SCHEDULERS_PER_CORE = 4
REGISTERS_PER_CORE = 2**16
MAX_REGISTERS = 255
BASE_REGISTERS = 40
"""For addresses and temporaries, besides the kernel's buffers."""
MAX_LOCAL_BYTES = 2**15
"""Of one thread. The driver reserves this much for every thread that the GPU can hold."""
MAX_ARGUMENTS = 500
CYCLES_PER_INSTRUCTION = 2.5
"""Of a warp that has its scheduler to itself."""
CACHED_INSTRUCTIONS = 5000
"""A larger kernel misses the instruction cache, and is slow to compile."""
XLA_LAUNCH_CYCLES = 4000.0
XLA_MAP_COST = 2
XLA_MEMORY_COST = 80
"""Writing and reading one number in device memory, in instructions of one thread."""
_SHARED_KILOBYTES = {75: 64, 80: 163, 87: 163, 90: 227, 100: 227, 103: 227}


@dataclasses.dataclass(frozen=True)
class Gpu:
    """A compute capability, such as 90, and a number of streaming multiprocessors."""

    architecture: int
    core_count: int

    @property
    def shared_bytes(self) -> int:
        return 1024 * _SHARED_KILOBYTES.get(self.architecture, 99)

    def count_block_chains(self, kernel: Kernel, chain_count: int) -> int:
        """Blocks are small enough to fit in shared memory and to reach every multiprocessor."""
        minimum = max(WARP_SIZE // kernel.group_size, 1)
        count = MAX_WARP_BLOCK_SIZE // kernel.group_size if kernel.group_size <= WARP_SIZE else 1
        while count > minimum and (
            2 * count * kernel.shared_bytes > self.shared_bytes
            or chain_count < 0.9 * count * self.core_count
        ):
            count //= 2
        return count

    def find_exceeded_limit(self, kernel: Kernel) -> str | None:
        block_bytes = self.count_block_chains(kernel, 1) * kernel.shared_bytes
        if block_bytes > self.shared_bytes:
            return f"a block needs {block_bytes:,} bytes of shared memory, of {self.shared_bytes:,}"
        if (local_bytes := count_local_bytes(kernel)) > MAX_LOCAL_BYTES:
            return f"a thread needs {local_bytes:,} bytes of local memory, of {MAX_LOCAL_BYTES:,}"
        if (count := len(kernel.inputs) + len(kernel.outputs)) > MAX_ARGUMENTS:
            return f"it has {count} arrays as arguments, and the limit is {MAX_ARGUMENTS}"
        return None

    def estimate_cycles(self, kernel: Kernel, chain_count: int) -> float:
        instructions, stalls = count_instructions(kernel.statements)
        registers = estimate_registers(kernel)
        register_limit = min(MAX_REGISTERS, REGISTERS_PER_CORE // kernel.group_size)
        instructions *= max(registers / register_limit, 1) ** 2
        instructions *= max(count_code_size(kernel.statements) / CACHED_INSTRUCTIONS, 1) ** 0.5
        warps = math.ceil(chain_count * kernel.group_size / WARP_SIZE / self.core_count)
        warp_bytes = max(kernel.shared_bytes * WARP_SIZE / kernel.group_size, 1)
        resident = min(
            REGISTERS_PER_CORE / WARP_SIZE / min(registers, register_limit),
            self.shared_bytes / warp_bytes,
        )
        latency = (CYCLES_PER_INSTRUCTION * instructions + stalls) * max(warps / resident, 1)
        throughput = instructions * max(warps, kernel.group_size / WARP_SIZE) / SCHEDULERS_PER_CORE
        return math.hypot(latency, throughput)

    def estimate_xla_cycles(self, graph: Block, chain_count: int) -> float:
        """The same for XLA, which launches a kernel for each reduction and stores its operands."""
        cycles, lanes = XLA_LAUNCH_CYCLES, self.core_count * SCHEDULERS_PER_CORE * WARP_SIZE
        for item in graph:
            match item:
                case Map():
                    cycles += XLA_MAP_COST * item.size * chain_count / lanes
                case Reduction():
                    work = item.size * item.length + XLA_MEMORY_COST * (item.size + item.length)
                    cycles += XLA_LAUNCH_CYCLES / 2 + work * chain_count / lanes
                case Loop():
                    body = self.estimate_xla_cycles(item.condition + item.body, chain_count)
                    cycles += (item.trip_count or DYNAMIC_TRIP_COUNT) * body
                case Branch():
                    total = sum(self.estimate_xla_cycles(x, chain_count) for x in item.blocks)
                    cycles += total / len(item.blocks) - XLA_LAUNCH_CYCLES
        return cycles

    def select_kernel(self, graph: Block, chain_count: int) -> Kernel:
        """The kernel with the least estimated time, among those that fit."""
        best, best_cycles, limit = None, math.inf, None
        for group_size in GROUP_SIZES:
            kernel = Kernel.generate(graph, group_size)
            if limit := self.find_exceeded_limit(kernel):
                continue
            cycles = self.estimate_cycles(kernel, chain_count)
            if cycles > 1.5 * best_cycles and best and group_size >= 4 * best.group_size:
                break
            if cycles < best_cycles:
                best, best_cycles = kernel, cycles
        if best is None:
            raise UnsupportedProgramError(limit)
        return best


def count_instructions(statements: list[Statement]) -> tuple[float, float]:
    """The instructions that one thread executes, and the cycles for which it stalls besides."""
    instructions = stalls = 0.0
    for statement in statements:
        if isinstance(statement, Line):
            instructions, stalls = instructions + statement.cost, stalls + statement.stall
        else:
            inner = count_instructions(statement.body)
            instructions += statement.trip_count * inner[0]
            stalls += statement.trip_count * inner[1]
    return instructions, stalls


def estimate_registers(kernel: Kernel) -> int:
    """From the peak size of the buffers that are live together."""
    changes = []
    for buffer, storage in kernel.schedule.storage.items():
        if storage is Storage.REGISTERS:
            first, last = kernel.live_ranges[buffer]
            words = kernel.count_thread_bytes(buffer) // 4
            changes += [(first, words), (last, -words)]
    return BASE_REGISTERS + max(itertools.accumulate((x for _, x in sorted(changes)), initial=0))


def count_local_bytes(kernel: Kernel) -> int:
    private = (Storage.REGISTERS, Storage.LOCAL)
    storage = kernel.schedule.storage.items()
    return sum(kernel.count_thread_bytes(buffer) for buffer, kind in storage if kind in private)
