"""Outputs that a kernel writes a row at a time from inside its loops, such as draws."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.typing import ArrayLike

from langevin_jax.core.pytree import PyTree, pytree_dataclass, static
from langevin_jax.engine.backends.fused.graph import Argument, Role, Tensor, Write
from langevin_jax.engine.backends.fused.lowering.context import LoweringContext, register_rule

_write_row = Primitive("write_row")
_write_row.def_abstract_eval(lambda token, *_, **__: token)


@register_rule(_write_row.name, is_inlined=True)
def _lower_write(
    context: LoweringContext, _: Any, token: Tensor, row: Tensor, *leaves: Tensor, stream: str
) -> Tensor:
    for position, leaf in enumerate(leaves):
        output = Argument(leaf.shape, leaf.dtype, Role.ROW_OUTPUT)
        target = context.row_outputs.setdefault((stream, position), output)
        context.block.append(Write(target, leaf, row=row))
    return token


@pytree_dataclass
class Recorder:
    """Threaded through a chain's loops, and returned, so that its writes are not dead code.

    Attributes:
        types: For each stream, the abstract value of one row. Tracing fills it in.
    """

    token: ArrayLike
    types: Any = static()

    @classmethod
    def create(cls) -> "Recorder":
        return cls(np.int32(0), _RowTypes())

    def write(self, stream: str, row: Array, values: PyTree) -> "Recorder":
        """Store `values` at an index below the stream's row count."""
        self.types.streams[stream] = jax.eval_shape(lambda: values)
        token = _write_row.bind(self.token, row, *jax.tree.leaves(values), stream=stream)
        return dataclasses.replace(self, token=token)


class _RowTypes:
    """A dict that is hashed by identity, as a static field must be hashable."""

    def __init__(self) -> None:
        self.streams: dict[str, PyTree] = {}
