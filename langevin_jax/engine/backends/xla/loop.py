"""The loop over a segment's steps, in the form that suits the device and the transformation."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from langevin_jax.core.branching import cond_or_select
from langevin_jax.core.pytree import PyTree
from langevin_jax.engine.planning.step_plan import Loop


def zeros_like_result(function: Callable[..., PyTree], *arguments: Any) -> PyTree:
    shapes = jax.eval_shape(function, *arguments)
    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)


def repeat_step(
    step: Callable[[PyTree, Array], tuple[PyTree, PyTree]],
    carry: PyTree,
    length: Array,
    loop: Loop,
    prefetch: Callable[[PyTree, Array], PyTree] | None,
    unroll: int,
) -> tuple[PyTree, PyTree]:
    """Like `lax.scan` of `step` over `range(length)`, with its outputs padded to the capacity.

    Args:
        step: From the carry and the index to the carry and an output.
        carry: The initial carry.
        length: The number of steps.
        loop: The static form of the loop.
        prefetch: If given, it updates the carry before every second step, and the loop has no
            branches.
        unroll: Of the scan.
    """
    step = jax.jit(step)  # One trace serves its shapes and the loop.
    placeholder = zeros_like_result(step, carry, length)[1]
    if loop.is_dynamic:

        def store_output(index: Array, state: PyTree) -> PyTree:
            carry, output = step(state[0], index)
            return carry, jax.tree.map(
                lambda rows, row: lax.dynamic_update_index_in_dim(rows, row, index, 0),
                state[1],
                output,
            )

        outputs = jax.tree.map(lambda x: jnp.zeros((loop.capacity, *x.shape), x.dtype), placeholder)
        return lax.fori_loop(np.int32(0), length, store_output, (carry, outputs))

    def take_step(state: PyTree, _: None = None) -> tuple[PyTree, PyTree]:
        carry, index = state
        if loop.is_ragged:
            carry, output = cond_or_select(
                index < length, lambda: step(*state), (carry, placeholder), prefetch is None
            )
        else:
            carry, output = step(carry, index)
        return (carry, index + 1), output

    def take_steps_after_prefetch(state: PyTree, count: int) -> tuple[PyTree, PyTree]:
        assert prefetch
        return lax.scan(take_step, (prefetch(*state), state[1]), length=count, unroll=True)

    def run_piece(state: PyTree, _: None = None) -> tuple[PyTree, PyTree]:
        count = loop.capacity // loop.pieces
        if prefetch is None:
            return lax.scan(take_step, state, length=count)
        state, outputs = lax.scan(
            lambda state, _: take_steps_after_prefetch(state, 2),
            state,
            None,
            count // 2,
            unroll=unroll,
        )
        outputs = jax.tree.map(lambda x: lax.collapse(x, 0, 2), outputs)
        if count % 2 == 0:
            return state, outputs
        state, last = take_steps_after_prefetch(state, 1)
        return state, jax.tree.map(lambda *parts: jnp.concatenate(parts), outputs, last)

    if loop.pieces == 1:
        (carry, _), outputs = run_piece((carry, np.int32(0)))
        return carry, outputs
    checkpointed = jax.checkpoint(run_piece, prevent_cse=False)
    (carry, _), outputs = lax.scan(checkpointed, (carry, np.int32(0)), length=loop.pieces)
    return carry, jax.tree.map(lambda x: lax.collapse(x, 0, 2), outputs)
