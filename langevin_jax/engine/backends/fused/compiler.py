"""`map_chains`: like `jax.vmap`, but compiled into one kernel."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from langevin_jax.core.pytree import PyTree
from langevin_jax.engine.backends.fused.cost_model import Gpu
from langevin_jax.engine.backends.fused.graph import (
    Argument,
    Block,
    Role,
    Tensor,
    Write,
)
from langevin_jax.engine.backends.fused.kernel import Kernel, arrange_input, get_argument
from langevin_jax.engine.backends.fused.lowering import (  # noqa: F401 (they register the rules)
    control_flow,
    decompositions,
    indexing,
    windows,
)
from langevin_jax.engine.backends.fused.lowering.context import (
    LoweringContext,
    get_tensor_type,
)
from langevin_jax.engine.backends.fused.recorder import Recorder
from langevin_jax.engine.backends.fused.runtime.launch import Launch

type ChainFunction = Callable[[PyTree, Recorder], tuple[PyTree, Recorder]]
"""From one chain's inputs to its results. It closes over what all chains share."""


@dataclasses.dataclass
class ChainGraph:
    """A chain function, lowered for given inputs.

    Attributes:
        inputs: The array behind each `CHAIN_INPUT`.
        results: Like the function's result, with a `CHAIN_OUTPUT` or a `CHAIN_INPUT` as each leaf.
        rows: For each stream, a row with a `ROW_OUTPUT` as each leaf.
    """

    block: Block
    jaxpr: Any
    chain_count: int
    inputs: dict[Tensor, Any]
    results: PyTree
    rows: dict[str, PyTree]

    @classmethod
    def lower(cls, function: ChainFunction, inputs: PyTree) -> "ChainGraph":
        """`inputs` has a leading chain axis in each leaf."""
        recorder = Recorder.create()
        one = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), inputs)
        jaxpr, (shapes, _) = jax.make_jaxpr(lambda x: function(x, recorder), return_shape=True)(one)
        types = map(get_tensor_type, jax.tree.leaves(one))
        arguments = [Argument(x.shape, x.dtype, Role.CHAIN_INPUT) for x in types]
        arrays: dict[Tensor, Any] = dict(zip(arguments, jax.tree.leaves(inputs), strict=True))
        context = LoweringContext()
        *values, _ = context.lower_jaxpr(jaxpr, arguments)
        results = [
            x if x in arrays else Argument(x.shape, x.dtype, Role.CHAIN_OUTPUT) for x in values
        ]
        context.block += [
            Write(*pair) for pair in zip(results, values, strict=True) if pair[1] not in arrays
        ]
        rows = {
            stream: jax.tree.unflatten(
                jax.tree.structure(row),
                [context.row_outputs[stream, i] for i in range(len(jax.tree.leaves(row)))],
            )
            for stream, row in recorder.types.streams.items()
        }
        chain_count = len(jax.tree.leaves(inputs)[0])
        tree = jax.tree.unflatten(jax.tree.structure(shapes), results)
        return cls(context.block, jaxpr, chain_count, arrays, tree, rows)

    def run(
        self, kernel: Kernel, gpu: Gpu | None, row_counts: Mapping[str, int]
    ) -> tuple[PyTree, dict[str, PyTree]]:
        """The results as (chain, ...), and the streams as (row, chain, ...).

        Rows that the function does not write hold arbitrary bits.
        """
        shapes = {x: (self.chain_count, *x.shape) for x in jax.tree.leaves(self.results)}
        for stream, row in self.rows.items():
            leading = row_counts[stream], self.chain_count
            shapes |= {x: (*leading, *x.shape) for x in jax.tree.leaves(row)}
        outputs = [get_argument(buffer) for buffer in kernel.outputs]
        types = tuple(jax.ShapeDtypeStruct(shapes[x], x.dtype) for x in outputs)
        inputs = [
            arrange_input(buffer, x.evaluate())
            if (x := get_argument(buffer)).evaluate
            else self.inputs[x]
            for buffer in kernel.inputs
        ]
        launched = Launch(kernel, gpu, self.chain_count, types)(*inputs) if outputs else []
        arrays = self.inputs | dict(zip(outputs, launched, strict=True))

        def get_array(tensor: Tensor) -> Any:
            return arrays[tensor] if tensor.size else jnp.zeros(shapes[tensor], tensor.dtype)

        return jax.tree.map(get_array, (self.results, self.rows))
