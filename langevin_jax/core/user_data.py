"""Converting a user's `data` to arrays, and rejecting values that 32-bit types would corrupt."""

from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from langevin_jax.core.pytree import PyTree, pytree_dataclass, static

MAX_STATIC_INTEGERS = 64
"""A list of at most this many integers may be a shape, so it is not converted to an array."""
MAX_ROUNDING_FRACTION = 2e-3
"""The largest rounding error that is accepted, as a fraction of the range of the values."""
MIN_COLUMN_LENGTH = 8
"""Shorter columns can have a small range by chance, so they are checked together."""
ENABLE_X64 = "enable x64 with jax.config.update('jax_enable_x64', True)"


@pytree_dataclass
class Columns(Mapping[str, Any]):
    """The numeric columns of a data frame, by key or attribute. A list of keys gives a matrix.

    Attributes:
        column_names: Of all columns, numeric or not, in the frame's order.
    """

    column_arrays: dict[str, Any]
    column_names: tuple[str, ...] = static()

    def __getitem__(self, name: Any) -> Any:
        if isinstance(name, list):
            return jax.numpy.stack([self[item] for item in name], axis=-1)
        if name not in self.column_names:
            raise KeyError(f"The data frame has no column {name!r}, only {self.column_names}.")
        if name not in self.column_arrays:
            raise TypeError(f"The column {name!r} is not numeric. Encode it as numbers.")
        return self.column_arrays[name]

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("column_names", ()):
            raise AttributeError(f"The data frame has no column {name!r}.")
        return self[name]

    def __iter__(self) -> Iterator[str]:
        return (name for name in self.column_names if name in self.column_arrays)

    def __len__(self) -> int:
        return len(self.column_arrays)


def parse_data(data: PyTree, name: str) -> PyTree:
    """Convert lists of numbers to arrays, and data frames to `Columns`.

    Raises:
        ValueError: If x64 is off, and conversion to 32 bits would corrupt a leaf.
    """

    def convert(path: Any, node: Any) -> Any:
        leaf_name = name + jax.tree_util.keystr(path)
        if _is_data_frame(node):
            arrays = {column: np.asarray(node[column]) for column in node.columns}
            numeric = {key: x for key, x in arrays.items() if x.dtype.kind in "biufc"}
            return Columns(parse_data(numeric, leaf_name), tuple(arrays))
        if _is_array_literal(node):
            node = np.asarray(node)
        is_numeric = isinstance(node, float) or hasattr(node, "__array__")
        if is_numeric and not isinstance(node, jax.Array):
            _validate_narrowing(leaf_name, np.asarray(node))
        return node

    return jax.tree.map_with_path(convert, data, is_leaf=_is_array_literal)


def _is_data_frame(node: Any) -> bool:
    is_table = hasattr(node, "__array__") and hasattr(node, "columns")
    return is_table and all(isinstance(column, str) for column in node.columns)


def _is_array_literal(node: Any) -> bool:
    """Whether `node` is a rectangular list of numbers with a float, or a long list or tuple."""
    if type(node) not in (list, tuple) or not _has_only_numbers(node):
        return False
    try:
        array = np.asarray(node)
    except ValueError:  # Its rows have different lengths.
        return False
    is_float_list = isinstance(node, list) and array.dtype.kind == "f"
    return array.dtype.kind in "biuf" and (is_float_list or array.size > MAX_STATIC_INTEGERS)


def _has_only_numbers(node: Any) -> bool:
    if type(node) in (list, tuple):
        return bool(node) and all(map(_has_only_numbers, node))
    return isinstance(node, int | float | np.number | np.bool_)


def _validate_narrowing(name: str, array: np.ndarray) -> None:
    if array.dtype.kind not in "iuf" or not array.size:
        return
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    if dtype == array.dtype:
        return
    if array.dtype.kind == "f":
        _validate_float_narrowing(name, array)
    elif array.min() < np.iinfo(dtype).min or array.max() > np.iinfo(dtype).max:
        raise ValueError(
            f"{name} has {array.dtype} values from {array.min():,} to {array.max():,}, which "
            f"overflow {dtype}. Rescale them or convert them to float first, or {ENABLE_X64}."
        )


def _validate_float_narrowing(name: str, array: np.ndarray) -> None:
    has_columns = array.ndim == 2 and len(array) >= MIN_COLUMN_LENGTH
    columns, limits = array if has_columns else array.reshape(-1, 1), np.finfo(np.float32)
    is_finite = np.isfinite(columns)
    low = columns.min(0, where=is_finite, initial=np.inf)
    high = columns.max(0, where=is_finite, initial=-np.inf)
    magnitude = np.maximum(np.maximum(-low, high), 0)
    if (largest := float(magnitude.max())) > float(limits.max):
        raise ValueError(
            f"{name} has float64 values of magnitude {largest:.3g}, which overflow float32. "
            f"Rescale them first, or {ENABLE_X64}."
        )
    # Values that differ only by float64 rounding error are one constant.
    is_constant = high - low <= 64 * np.finfo(np.float64).eps * magnitude
    tolerance = MAX_ROUNDING_FRACTION * (high - low)
    for index in np.flatnonzero(~is_constant & (limits.eps * magnitude > tolerance)):
        values = columns[is_finite[:, index], index]
        error = np.abs(values - values.astype(np.float32)).max()
        if error > tolerance[index] and magnitude[index] > limits.tiny:
            raise ValueError(
                f"{name}{f'[:, {index}]' if has_columns else ''} has float64 values near "
                f"{high[index]:.6g} with a range of {high[index] - low[index]:.3g}, and float32 "
                f"would round them by up to {error:.3g}. Subtract their offset first, or "
                f"{ENABLE_X64}."
            )
