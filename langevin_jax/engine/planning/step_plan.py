"""How a run's steps are cut up. No choice here changes a path.

A *segment* is a stretch of steps that ends at a record or earlier. A *chunk* is the segments that
each block runs alone before the blocks' statistics are merged.
"""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from langevin_jax.core.pytree import pytree_dataclass, static
from langevin_jax.engine.planning.layout import CHUNK_BYTES, Layout

CHUNK_WORK = 2**33
"""Work in an eager chunk: under a second. Each ends in a check, which costs a few steps."""
MAX_CHUNK_SEGMENTS = 512


@dataclasses.dataclass(frozen=True)
class Loop:
    """The compiled shape of a chunk.

    Attributes:
        segments: In a chunk.
        capacity: The maximum number of steps in a segment; 0 if no array's shape depends on it.
        is_dynamic: Lengths are run-time values, so they recompile nothing but have no gradient.
        is_ragged: Some segments are shorter than `capacity`.
        pieces: Checkpoints for `grad` in a segment.
        is_checkpointed: The whole chunk is one checkpoint.
        has_even_starts: Every segment and piece starts after an even number of the call's steps.
    """

    segments: int
    capacity: int
    is_dynamic: bool
    is_ragged: bool = False
    pieces: int = 1
    is_checkpointed: bool = False
    has_even_starts: bool = False


@pytree_dataclass
class Segment:
    start: Array
    length: Array
    record: Array
    """Its index among the records, or one that is out of range."""
    is_checked: Array
    """Whether it ends at a record, or at the end of its chunk or of the run."""


@pytree_dataclass
class StepPlan:
    num_steps: Any
    record_every: Any
    length: Any
    """Of a full segment."""
    since: Any
    until: Any
    """With `since`, the steps to take now. Pausing between them changes nothing."""
    loop: Loop = static()

    @classmethod
    def plan(
        cls,
        num_steps: int,
        record_every: int,
        step_bytes: int,
        record_bytes: int,
        layout: Layout | None,
    ) -> "StepPlan":
        """`layout` is None for a loop that JAX must be able to differentiate."""
        step_work = layout and layout.work
        chunk_bytes = layout.chunk_bytes if layout else CHUNK_BYTES
        period = max(1, min(record_every, num_steps))
        chunk_steps = max(1, CHUNK_WORK // step_work) if step_work else num_steps + 1
        if step_bytes:
            chunk_steps = max(1, min(chunk_steps, chunk_bytes // step_bytes, MAX_CHUNK_SEGMENTS))
        root = math.isqrt(num_steps) + 1
        if not step_work and (step_bytes or period <= root):
            chunk_steps = min(chunk_steps, root)
        length = _choose_part_size(period, chunk_steps)
        count = cls(num_steps, period, length, 0, 0, Loop(1, 0, True)).num_chunks
        maximum = min(
            chunk_steps // length, chunk_bytes // max(record_bytes, 1), MAX_CHUNK_SEGMENTS
        )
        segments = _choose_part_size(count, max(1, maximum))
        if layout and layout.has_cheap_branches:
            # A capacity of a power of 8, so that few step counts need a program of their own.
            capacity = 8 ** math.ceil((length - 1).bit_length() / 3)
            loop = Loop(segments, min(capacity, chunk_steps // segments) if step_bytes else 0, True)
        elif layout:
            # An accelerator would ask its host about a run-time length at every step.
            loop = Loop(segments, length, False, True)
        else:
            # Pieces of even length keep the two steps of a noise evaluation together.
            unit = 2 - length % 2
            piece = (
                unit * _choose_part_size(length // unit, root // unit) if length > root else length
            )
            is_ragged = num_steps == 0 or any(
                (num_steps % period, period % length, count % segments, length % piece)
            )
            pieces = math.ceil(length / piece)
            loop = Loop(segments, pieces * piece, False, is_ragged, pieces, pieces == 1)
        if not loop.is_dynamic:
            strides = [period, length] * (count > 1) + [loop.capacity // loop.pieces] * (
                loop.pieces > 1
            )
            loop = dataclasses.replace(loop, has_even_starts=not any(x % 2 for x in strides))
        steps = np.int32(num_steps)
        return cls(steps, np.int32(period), np.int32(length), np.int32(0), steps, loop)

    @property
    def num_chunks(self) -> int:
        full, rest = divmod(int(self.num_steps), int(self.record_every))
        segments = full * math.ceil(self.record_every / self.length) + math.ceil(rest / self.length)
        return math.ceil(max(segments, 1) / self.loop.segments)

    def record_steps(self, num_records: int) -> Array:
        """The steps that this call has taken at each record."""
        every = jnp.minimum(self.record_every, self.num_steps)
        return every * jnp.arange(1, num_records + 1, dtype=np.int32)

    def chunk_of(self, step: int) -> np.int32:
        """The chunk that takes the step after so many."""
        record, rest = divmod(step, int(self.record_every))
        parts = math.ceil(self.record_every / self.length)
        return np.int32((record * parts + rest // int(self.length)) // self.loop.segments)

    def end_of(self, chunk: Any) -> int:
        parts = math.ceil(self.record_every / self.length)
        record, part = divmod((int(chunk) + 1) * self.loop.segments, parts)
        return min(record * int(self.record_every) + part * int(self.length), int(self.num_steps))

    def between(self, since: int, until: int, checks: bool) -> "StepPlan":
        """Part of a chunk. With `checks`, the chains are checked at its end as at a run's."""
        end = np.int32(until) if checks else self.num_steps
        return dataclasses.replace(
            self, num_steps=end, since=np.int32(since), until=np.int32(until)
        )

    def segments(self, chunk: Array) -> Segment:
        """The segments of one chunk, stacked. Those past the end have no steps."""
        parts = -(-self.record_every // self.length)
        index = chunk * self.loop.segments + jnp.arange(self.loop.segments, dtype=np.int32)
        record, part = jnp.divmod(index, parts)
        start = record * self.record_every + part * self.length
        due = (record + 1) * self.record_every
        end = jnp.minimum(jnp.minimum(start + self.length, due), self.num_steps)
        is_record = (end == due) | ((self.num_steps == 0) & (index == 0))
        is_last = (end == self.num_steps) | (index == index[-1])
        ends_now = ((self.since < end) & (end <= self.until)) | (self.num_steps == 0)
        first, last = (jnp.clip(x, self.since, self.until) for x in (jnp.minimum(start, end), end))
        return Segment(
            first,
            last - first,
            jnp.where(is_record & ends_now, record, np.iinfo(np.int32).max),
            (is_record | (is_last & (start < end))) & ends_now,
        )


def _choose_part_size(total: int, maximum: int) -> int:
    """A size up to `maximum` that divides `total` if one is near, or else the least wasteful."""
    min_count = math.ceil(total / maximum)
    for parts in range(min_count, min(2 * min_count, min_count + 1000) + 1):
        if total % parts == 0 and (parts < 2 * min_count or min_count == 1):
            return total // parts
    return math.ceil(total / min_count)
