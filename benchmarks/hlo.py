"""Counting kernel launches in the text of a program that XLA compiled for a GPU."""

import re
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY )?(%[\w.\-]+) .*\{\n((?: .*\n)*)\}", re.MULTILINE)
_OPCODE = re.compile(r" = .*? ([a-z][a-z\-]*)\(")
_TRIP_COUNT = re.compile(r'"known_trip_count":\{"n":"(\d+)"')
_LAUNCHING_OPCODES = {"copy", "custom-call", "fusion", "sort"}
_CALLING_OPCODES = {"async-start", "call", "fusion-start"}


class LaunchCount(NamedTuple):
    """The launches of one execution. A conditional counts as its most expensive branch.

    Attributes:
        total: With each loop of run-time length counted as one iteration.
        dynamic_loops: The launches in one iteration of each such loop, which waits for the host.
    """

    total: int = 0
    dynamic_loops: tuple[int, ...] = ()


def count_launches(text: str) -> LaunchCount:
    """`text` is from `Compiled.as_text`."""
    computations = _COMPUTATION.findall(text)
    bodies = {name: body for _, name, body in computations}

    def count_computation(name: str) -> LaunchCount:
        counts = list(map(count_instruction, bodies[name].splitlines()))
        return LaunchCount(sum(x.total for x in counts), _join_dynamic_loops(counts))

    def count_instruction(line: str) -> LaunchCount:
        def count_callees(attribute: str) -> list[LaunchCount]:
            values = re.findall(rf"\b(?:{attribute})=(\{{[^}}]*\}}|%[\w.\-]+)", line)
            return [count_computation(x) for x in re.findall(r"%[\w.\-]+", " ".join(values))]

        opcode = match[1] if (match := _OPCODE.search(line)) else None
        if opcode in _CALLING_OPCODES:
            return count_callees("to_apply|calls")[0]
        if opcode == "conditional":
            branches = count_callees("branch_computations|true_computation|false_computation")
            return LaunchCount(max(x.total for x in branches), _join_dynamic_loops(branches))
        if opcode != "while":
            return LaunchCount(int(opcode in _LAUNCHING_OPCODES))
        (body,) = count_callees("body")
        if trip_count := _TRIP_COUNT.search(line):
            return LaunchCount(int(trip_count[1]) * body.total, body.dynamic_loops)
        total = body.total + count_callees("condition")[0].total
        return LaunchCount(total, (total, *body.dynamic_loops))

    (entry,) = (name for is_entry, name, _ in computations if is_entry)
    return count_computation(entry)


def _join_dynamic_loops(counts: list[LaunchCount]) -> tuple[int, ...]:
    return tuple(launches for count in counts for launches in count.dynamic_loops)
