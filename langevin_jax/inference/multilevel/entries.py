"""Reading and printing a number for each entry of the value of a user's function."""

from typing import Any

import jax
import numpy as np

from langevin_jax.core.errors import validate_positive
from langevin_jax.core.pytree import PyTree, is_numeric
from langevin_jax.core.structure import Structure, is_number_list

MOST_LINES = 20


def read_tolerance(tolerance: Any, output: Structure) -> np.ndarray:
    """One number, or a pytree like the value, as a flat vector."""
    if is_numeric(tolerance) and np.ndim(tolerance) == 0:
        validate_positive("tolerance", tolerance)
        return np.full(output.size, float(tolerance))
    leaves, treedef = jax.tree.flatten(tolerance, is_leaf=is_number_list)
    fits = treedef == output.treedef and all(
        (is_numeric(leaf) or is_number_list(leaf)) and np.shape(leaf) in ((), shape)
        for leaf, shape in zip(leaves, output.shapes, strict=True)
    )
    if not fits:
        raise TypeError(
            "tolerance must be one number, or be like the function's value, which has shape "
            f"{output.treedef.unflatten(output.shapes)}; not {tolerance!r}."
        )
    flat = _flat(list(map(np.broadcast_to, leaves, output.shapes)))
    for extreme in (flat.min(), flat.max()):
        validate_positive("tolerance", extreme)
    return flat


def describe(value: PyTree, error: PyTree) -> str:
    """`0.0635 +- 0.0006` for one number, and otherwise a named line for each entry."""
    output = Structure.of(jax.tree.map(np.asarray, value))
    texts = list(map(_with_error, _flat(value)[:MOST_LINES], _flat(error)))
    if jax.tree_util.treedef_is_leaf(output.treedef) and output.shapes == ((),):
        return texts[0]
    # A bare array's entries would be called `x[0]`, like a position's.
    prefix = "x" if jax.tree_util.treedef_is_leaf(output.treedef) else ""
    names = (name.removeprefix(prefix) for name in output.names())
    lines = [f"{name}: {text}" for name, text in zip(names, texts, strict=False)]
    if output.size > MOST_LINES:
        lines.append(f"and {output.size - MOST_LINES:,} more")
    return "".join(f"\n  {line}" for line in lines) + "\n"


def _flat(tree: PyTree) -> np.ndarray:
    return np.concatenate(jax.tree.leaves(tree), axis=None, dtype=np.float64)


def _with_error(value: float, error: float) -> str:
    """With the digits that the error leaves meaningful."""
    digits = 4
    if 0 < error < np.inf and 0 < abs(value) < np.inf:
        digits = int(np.clip(np.floor(np.log10(abs(value))) - np.floor(np.log10(error)) + 2, 1, 16))
    return f"{value:.{digits}g} +- {error:.2g}"
