"""Applies a statistic to every parameter: by NumPy where it can, and otherwise by JAX.

On a CPU, NumPy is the faster, and has nothing to compile.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from langevin_jax.core.cores import get_core_count, map_in_threads
from langevin_jax.core.errors import is_concrete
from langevin_jax.core.pytree import PyTree
from langevin_jax.core.structure import is_number_list
from langevin_jax.diagnostics.block import Block

Statistic = Callable[..., tuple[Any, ...]]

# Draws in a block: few enough to stay in a core's cache, or to bound a device's workspace.
HOST_BLOCK = 2**17
DEVICE_BLOCK = 2**22
THREAD_WORK = 2**17
LEAST_BLOCKS = 8
"""A block needs many times its own size, and under `vmap` it may be one of a large batch."""
MANY_CHAINS = 1024
"""So many chains come from an accelerator, where each further block costs its kernel launches."""


def as_draws(draws: PyTree, least_draws: int = 1) -> PyTree:
    """Check a user's draws, and convert the leaves to float arrays of one library."""
    leaves, treedef = jax.tree.flatten(draws, is_leaf=is_number_list)
    xp = np if all(map(_is_on_host, leaves)) else jnp
    leaves = [xp.asarray(leaf) for leaf in leaves]
    shapes = [leaf.shape for leaf in leaves]
    if len({shape[:2] for shape in shapes}) != 1 or len(shapes[0]) < 2:
        raise ValueError(
            f"draws must be shaped (chain, draw, ...), alike in every leaf, not {shapes}. "
            "For a single chain, add a leading axis of length 1."
        )
    if shapes[0][1] < least_draws or not any(map(math.prod, shapes)):
        raise ValueError(f"draws needs {least_draws} or more draws a chain, not shapes {shapes}.")
    for index, leaf in enumerate(leaves):
        if jnp.issubdtype(leaf.dtype, jnp.integer) or leaf.dtype == bool:
            leaves[index] = leaf.astype(float)
        elif not jnp.issubdtype(leaf.dtype, jnp.floating):
            raise TypeError(f"draws must be real numbers, not {leaf.dtype}.")
        elif leaf.dtype.itemsize < 4:
            leaves[index] = leaf.astype(np.float32)
    return jax.tree.unflatten(treedef, leaves)


def _is_on_host(leaf: Any) -> bool:
    if not is_concrete(leaf):
        return False
    return not isinstance(leaf, jax.Array) or (
        (leaf.is_fully_addressable or leaf.is_fully_replicated)
        and all(device.platform == "cpu" for device in leaf.devices())
    )


def for_each_parameter(statistic: Statistic, draws: PyTree, *options: Any) -> list[PyTree]:
    """Each output of `statistic(block, *options)`, shaped like one draw of `as_draws(...)`."""
    leaves, treedef = jax.tree.flatten(draws)
    xp, apply = (np, _on_host) if isinstance(leaves[0], np.ndarray) else (jnp, _on_device)
    sizes = [math.prod(leaf.shape[2:]) for leaf in leaves]
    flat = [leaf.reshape(*leaf.shape[:2], size) for leaf, size in zip(leaves, sizes, strict=True)]
    outputs = apply(statistic, options, flat[0] if len(flat) == 1 else xp.concatenate(flat, 2))
    places = [
        (slice(end - size, end), leaf.shape[2:])
        for leaf, size, end in zip(leaves, sizes, np.cumsum(sizes).tolist(), strict=True)
    ]
    return [
        jax.tree.unflatten(treedef, [output[at].reshape(shape)[()] for at, shape in places])
        for output in outputs
    ]


def _on_host(statistic: Statistic, options: tuple[Any, ...], draws: Any) -> list[Any]:
    size = draws.shape[2]
    threads = min(get_core_count(), size, math.ceil(draws.size / THREAD_WORK))
    width = math.ceil(size / threads / math.ceil(draws.size / threads / HOST_BLOCK))
    starts, blocks = iter(range(0, size, width)), {}

    def work(_: int) -> None:
        for start in starts:
            values = np.ascontiguousarray(draws[..., start : start + width].transpose(2, 0, 1))
            with np.errstate(all="ignore"):  # draws that divide by zero are flagged afterwards
                blocks[start] = statistic(Block(values), *options)

    # glibc returns freed memory to the system until it has seen a buffer this large, and faulting
    # it back in for each block would double the time. The buffer's pages are never touched.
    np.empty(2**24, np.uint8)
    try:
        map_in_threads(work, range(threads))
    finally:
        list(starts)  # After Ctrl-C, that leaves the other threads nothing more to take.
    return [
        np.concatenate(pieces) for pieces in zip(*(blocks[i] for i in sorted(blocks)), strict=True)
    ]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _on_device(statistic: Statistic, options: tuple[Any, ...], draws: Any) -> list[Any]:
    chains, length, size = draws.shape
    min_block_count = LEAST_BLOCKS if chains < MANY_CHAINS else 1
    width = max(1, min(DEVICE_BLOCK // (chains * length), size // min_block_count))
    num_blocks = math.ceil(size / width)
    # Padding to whole blocks spares compiling a second program for the remainder.
    padded = jnp.pad(draws.transpose(2, 0, 1), ((0, -size % num_blocks), (0, 0), (0, 0)))
    with jax.default_matmul_precision("highest"):
        outputs = jax.lax.map(
            lambda values: statistic(Block(values), *options),
            padded.reshape(num_blocks, -1, chains, length),
        )
    return [output.ravel()[:size] for output in outputs]
