"""Decompositions of the factorisations and solves of small matrices.

Up to `MAX_UNROLLED_ORDER`, elimination is unrolled, so all indices are constants. Above it, one
`scan` iteration eliminates one column, and the code size does not depend on the order.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from langevin_jax.engine.backends.fused.graph import UnsupportedProgramError
from langevin_jax.engine.backends.fused.lowering.decompositions.registration import (
    register_decomposition,
)

MAX_UNROLLED_ORDER = 8
MAX_UNROLLED_LU_ORDER = 4
"""Lower, since each row exchange updates the whole matrix."""
MAX_JACOBI_ORDER = 16
MAX_JACOBI_SWEEPS = 30


def _take_index(x: Array, index: Array, axis: int) -> Array:
    """`x` at `index` of `axis`, which remains with length 1."""
    return lax.dynamic_index_in_dim(x, index, x.ndim + axis, allow_negative_indices=False)


def _factor_cholesky_unrolled(a: Array) -> tuple[Array, Array]:
    order = a.shape[-1]
    factor: dict[tuple[int, int], Array] = {}
    is_definite = jnp.ones(a.shape[:-2], bool)
    for column in range(order):
        for row in range(column, order):
            residual = a[..., row, column]
            for k in range(column):
                residual = lax.sub(residual, lax.mul(factor[row, k], factor[column, k]))
            if row == column:
                is_definite &= residual > 0
                factor[row, column] = lax.sqrt(residual)
            else:
                factor[row, column] = lax.div(residual, factor[column, column])
    zero = jnp.zeros(a.shape[:-2], a.dtype)
    elements = [factor.get(divmod(index, order), zero) for index in range(order**2)]
    return jnp.stack(elements, -1).reshape(a.shape), is_definite


def _factor_cholesky_in_loop(a: Array) -> tuple[Array, Array]:
    indices = lax.iota(jnp.int32, a.shape[-1])

    def eliminate_column(residual: Array, index: Array) -> tuple[Array, Array]:
        column = _take_index(residual, index, -1)
        root = lax.sqrt(_take_index(column, index, -2))
        column = jnp.where(indices[:, None] >= index, column / root, 0)
        return residual - column * column.mT, column[..., 0]

    factor = jnp.moveaxis(lax.scan(eliminate_column, a, indices)[1], 0, -1)
    # A pivot that is not positive makes every later pivot NaN.
    return factor, factor[..., -1, -1] > 0


@register_decomposition("cholesky")
def _factor_cholesky(a: Array) -> Array:
    """Reads the lower triangle. The factor is NaN if `a` is not positive definite."""
    is_small = a.shape[-1] <= MAX_UNROLLED_ORDER
    factor, is_definite = (_factor_cholesky_unrolled if is_small else _factor_cholesky_in_loop)(a)
    return jnp.where(is_definite[..., None, None], factor, jnp.nan)


def _substitute_forward(a: Array, b: Array, unit_diagonal: bool) -> Array:
    """The solution x of `tril(a) @ x = b`."""
    order = a.shape[-1]
    if order <= MAX_UNROLLED_ORDER:
        rows: list[Array] = []
        for row in range(order):
            residual = b[..., row, :]
            for column, solved in enumerate(rows):
                residual = lax.sub(residual, lax.mul(a[..., row, column : column + 1], solved))
            rows.append(residual if unit_diagonal else residual / a[..., row, row : row + 1])
        return jnp.stack(rows, -2)

    def eliminate_column(residual: Array, index: Array) -> tuple[Array, Array]:
        column, solved = _take_index(a, index, -1), _take_index(residual, index, -2)
        solved = solved if unit_diagonal else solved / _take_index(column, index, -2)
        # The upper triangle changes only rows that are already solved.
        return residual - column * solved, solved[..., 0, :]

    return jnp.moveaxis(lax.scan(eliminate_column, b, lax.iota(jnp.int32, order))[1], 0, -2)


@register_decomposition("triangular_solve")
def _solve_triangular(
    a: Array,
    b: Array,
    *,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    conjugate_a: bool,
    unit_diagonal: bool,
) -> Array:
    del conjugate_a  # A kernel has no complex values.
    if transpose_a == left_side:
        a, lower = a.mT, not lower
    b = b if left_side else b.mT
    if lower:
        x = _substitute_forward(a, b, unit_diagonal)
    else:
        x = jnp.flip(_substitute_forward(jnp.flip(a, (-2, -1)), jnp.flip(b, -2), unit_diagonal), -2)
    return x if left_side else x.mT


def _swap_rows(x: Array, index: Array, other: Array) -> Array:
    """`x` with rows `index` and `other` exchanged. `other` has the batch shape of `x`."""
    rows = lax.iota(jnp.int32, x.shape[-2])[:, None]
    is_other = rows == other[..., None, None]
    other_row = jnp.where(is_other, x, 0).sum(-2, x.dtype, keepdims=True)
    return jnp.where(rows == index, other_row, jnp.where(is_other, _take_index(x, index, -2), x))


@register_decomposition("lu_pivots_to_permutation")
def _convert_pivots(pivots: Array, *, permutation_size: int) -> Array:
    """Follows each position backwards through the exchanges, to the row that ends there."""

    def undo_exchange(rows: Array, index: Array) -> tuple[Array, None]:
        pivot = _take_index(pivots, index, -1)
        return jnp.where(rows == index, pivot, jnp.where(rows == pivot, index, rows)), None

    shape = (*pivots.shape[:-1], permutation_size)
    rows = lax.broadcasted_iota(jnp.int32, shape, len(shape) - 1)
    if not pivots.size:
        return rows
    return lax.scan(undo_exchange, rows, lax.iota(jnp.int32, pivots.shape[-1]), reverse=True)[0]


@register_decomposition("lu")
def _factor_lu(a: Array) -> tuple[Array, Array, Array]:
    """With partial pivoting. As in LAPACK, a column whose pivot is 0 is not scaled."""
    rows, columns = lax.iota(jnp.int32, a.shape[-2])[:, None], lax.iota(jnp.int32, a.shape[-1])

    def eliminate_column(a: Array, index: Array) -> tuple[Array, Array]:
        magnitudes = jnp.where(rows >= index, jnp.abs(_take_index(a, index, -1)), -1)
        pivot_index = lax.argmax(magnitudes[..., 0], a.ndim - 2, jnp.int32)
        a = _swap_rows(a, index, pivot_index)
        row = _take_index(a, index, -2)
        pivot = _take_index(row, index, -1)
        multipliers = _take_index(a, index, -1) / jnp.where(pivot == 0, 1, pivot)
        eliminated = jnp.where(columns == index, multipliers, a - multipliers * row)
        return jnp.where((rows > index) & (columns >= index), eliminated, a), pivot_index

    pivot_count = min(a.shape[-2:])
    if not pivot_count:
        pivots = jnp.zeros((*a.shape[:-2], 0), jnp.int32)
    elif max(a.shape[-2:]) <= MAX_UNROLLED_LU_ORDER:
        pivot_indices = []
        for index in range(pivot_count):
            a, pivot_index = eliminate_column(a, jnp.int32(index))
            pivot_indices.append(pivot_index)
        pivots = jnp.stack(pivot_indices, -1)
    else:
        a, pivots = lax.scan(eliminate_column, a, lax.iota(jnp.int32, pivot_count))
        pivots = jnp.moveaxis(pivots, 0, -1)
    return a, pivots, _convert_pivots(pivots, permutation_size=a.shape[-2])


def _apply_jacobi_rotation(matrices: tuple[Array, Array], pair: Array) -> tuple[Any, None]:
    """Zero the off-diagonal element at `pair` of the first matrix, and rotate the second."""
    (a, vectors), p, q = matrices, pair[0], pair[1]
    columns = lax.iota(jnp.int32, a.shape[-1])
    coupling = 2 * _take_index(_take_index(a, p, -2), q, -1)
    first, second = (_take_index(_take_index(a, i, -2), i, -1) for i in (p, q))
    gap = second - first
    tangent = jnp.where(
        coupling == 0, 0, coupling / (gap + jnp.copysign(jnp.hypot(gap, coupling), gap))
    )
    cosine = lax.rsqrt(1 + tangent**2)

    def rotate_columns(x: Array) -> Array:
        left, right = _take_index(x, p, -1), _take_index(x, q, -1)
        x = jnp.where(columns == p, cosine * (left - tangent * right), x)
        return jnp.where(columns == q, cosine * (right + tangent * left), x)

    is_zeroed = (columns[:, None] == p) & (columns == q)
    a = jnp.where(is_zeroed | is_zeroed.T, 0, rotate_columns(rotate_columns(a).mT))
    return (a, rotate_columns(vectors)), None


@register_decomposition("eigh")
def _diagonalize_symmetric(
    a: Array, *, lower: bool, subset_by_index: tuple[int, int] | None, **_: Any
) -> tuple[Array, Array]:
    """By cyclic Jacobi sweeps. The sign of each eigenvector is unspecified, as in JAX."""
    order = a.shape[-1]
    if order > MAX_JACOBI_ORDER:
        raise UnsupportedProgramError(
            f"it uses `eigh` of order {order}, and the limit is {MAX_JACOBI_ORDER}"
        )
    is_diagonal, pairs = (
        jnp.eye(order, dtype=bool),
        jnp.array(np.triu_indices(order, 1), jnp.int32).T,
    )
    a = jnp.where(jnp.tri(order, dtype=bool) == lower, a, a.mT)
    scale = jnp.abs(a).max((-2, -1), keepdims=True)

    def is_unconverged(state: Any) -> Array:
        sweep_count, (a, _) = state
        is_large = jnp.abs(a) > jnp.finfo(a.dtype).eps ** 2 * scale
        return (sweep_count < MAX_JACOBI_SWEEPS) & (is_large & ~is_diagonal).any()

    def run_sweep(state: Any) -> Any:
        return state[0] + 1, lax.scan(_apply_jacobi_rotation, state[1], pairs)[0]

    identity = jnp.broadcast_to(is_diagonal.astype(a.dtype), a.shape)
    a, vectors = lax.while_loop(is_unconverged, run_sweep, (0, (a, identity)))[1]
    values = jnp.where(is_diagonal, a, 0).sum(-2, keepdims=True)
    indices = jnp.argsort(values)[..., slice(*subset_by_index or (order,))]
    vectors, values = (
        jnp.where(jnp.isfinite(scale), jnp.take_along_axis(x, indices, -1), jnp.nan)
        for x in (vectors, values)
    )
    return vectors, values[..., 0, :]
