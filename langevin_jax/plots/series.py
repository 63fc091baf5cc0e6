"""Choosing named entries of a pytree to plot."""

import jax
import numpy as np

from langevin_jax.core.errors import format_truncated_list
from langevin_jax.core.pytree import PyTree
from langevin_jax.core.structure import Structure
from langevin_jax.inference.sampling.summary import Names, find_name_indices


def named_series(tree: PyTree, batch_axes: int, names: Names, most: int) -> dict[str, np.ndarray]:
    """Entries such as `w[3]`, each over the batch axes. The name `w` stands for all of its own."""
    tree = jax.tree.map(np.asarray, tree)
    leaves = jax.tree.leaves(tree)
    leading = {leaf.shape[:batch_axes] for leaf in leaves}
    if len(leading) != 1 or min(leaf.ndim for leaf in leaves) < batch_axes:
        wanted = "(chain, draw, ...)" if batch_axes == 2 else "(record, ...)"
        raise ValueError(f"Every array must be {wanted}, not {[x.shape for x in leaves]}.")
    batch = leading.pop()
    entries = (x for leaf in leaves for x in np.moveaxis(leaf.reshape(*batch, -1), -1, 0))
    found = dict(zip(Structure.of(tree, batch_axes).names(), entries, strict=True))
    available = list(found)
    chosen = [available[place] for place in find_name_indices(available, names)]
    if not 1 <= len(chosen) <= most:
        raise ValueError(
            f"This plot shows 1 to {most} entries, not {len(chosen):,}. Choose with names=, from "
            f"{format_truncated_list(available)}."
        )
    return {name: found[name].astype(float) for name in chosen}
