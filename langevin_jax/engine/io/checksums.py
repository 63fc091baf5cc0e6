"""Checksums of arrays. Their values are part of the checkpoint format."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from langevin_jax.core.pytree import PyTree


def compute_checksum(leaf: Any) -> Any:
    """A uint32 hash of an array's bits that is the same in NumPy and on any devices."""
    xp = np if isinstance(leaf, np.ndarray) else jnp
    if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        leaf = jax.random.key_data(leaf)
    words = leaf.ravel().view(np.uint32 if leaf.dtype.itemsize >= 4 else np.uint8)
    mixed = words.astype(np.uint32) * (2 * xp.arange(words.size, dtype=np.uint32) + 1)
    return xp.sum((mixed ^ (mixed >> 15)) * np.uint32(0x9E3779B1), dtype=np.uint32)


@jax.jit
def _compute_on_device(leaves: list[Any]) -> list[Any]:
    return list(map(compute_checksum, leaves))


@jax.jit
def compute_tree_checksum(tree: PyTree) -> jax.Array:
    """One uint32 for all leaves, in order. It accepts tracers, and has no derivative."""
    leaves = jax.lax.stop_gradient(jax.tree.leaves(tree))
    return compute_checksum(jnp.array(list(map(compute_checksum, leaves)), np.uint32))


def compute_checksums(tree: PyTree) -> PyTree:
    """The tree with a Python integer for each leaf, from one dispatch."""
    leaves, treedef = jax.tree.flatten(tree)
    return jax.tree.unflatten(treedef, map(int, jax.device_get(_compute_on_device(leaves))))
