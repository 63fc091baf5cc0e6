"""A posterior in ArviZ's format."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from langevin_jax.core.extras import import_extra
from langevin_jax.core.pytree import PyTree
from langevin_jax.core.structure import format_leaf_name

LEADING = ("chain", "draw")


def _legal(name: str) -> str:
    """NumPyro's scopes put slashes in names, which a `DataTree` and netCDF both refuse."""
    return str(name).replace("/", ".")


def to_arviz(
    draws: PyTree,
    statistics: Mapping[str, Any],
    dims: Mapping[str, Sequence[str | None]],
    coords: Mapping[str, Any],
) -> Any:
    """An `xarray.DataTree`. `statistics` are broadcast."""
    xarray = import_extra("xarray", "arviz")
    leaves = jax.tree.leaves_with_path(draws)
    arrays = {_legal(format_leaf_name(path)): np.asarray(leaf) for path, leaf in leaves}
    dims, coords = ({_legal(name): x for name, x in given.items()} for given in (dims, coords))
    if len(arrays) < len(leaves) or arrays.keys() & set(LEADING):
        raise ValueError('ArviZ needs distinct parameter names other than "chain" and "draw".')
    if unknown := dims.keys() - arrays.keys():
        raise ValueError(f"dims names {sorted(unknown)}, but the parameters are {list(arrays)}.")

    def axes(name: str, count: int) -> list[str]:
        given = dims.get(name, [None] * count)
        if isinstance(given, str) or len(given) != count:
            raise ValueError(f"dims[{name!r}] must be a list of {count} names, not {given!r}.")
        return [
            f"{name}_dim_{index}" if axis in ("", *LEADING, *arrays) else axis
            for index, axis in enumerate(_legal(axis or "") for axis in given)
        ]

    def group(variables: Mapping[str, Any]) -> Any:
        dataset = xarray.Dataset(variables, attrs={"inference_library": "langevin_jax"})
        return dataset.assign_coords(
            {axis: coords.get(axis, np.arange(size)) for axis, size in dataset.sizes.items()}
        )

    posterior = group({k: ([*LEADING, *axes(k, x.ndim - 2)], x) for k, x in arrays.items()})
    if unknown := coords.keys() - posterior.sizes.keys():
        raise ValueError(f"coords names {sorted(unknown)}, but the axes are {[*posterior.sizes]}.")
    shape = [posterior.sizes[axis] for axis in LEADING]
    stats = group({k: (LEADING, np.broadcast_to(x, shape).copy()) for k, x in statistics.items()})
    return xarray.DataTree.from_dict({"posterior": posterior, "sample_stats": stats})
