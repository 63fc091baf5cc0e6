"""Linear systems and eigenvectors of the jump generator, by SciPy in float64.

Barriers make these problems ill-conditioned, so float32 would not do even for a float32 answer.
"""

import functools
from typing import Any

import numpy as np
from jax import Array, lax

from langevin_jax.flows.grid import Grid, require_grid, sides, to_cells
from langevin_jax.flows.host import on_host
from langevin_jax.flows.rates import Rates

MOST_CELLS = 2**21


def require_solvable(grid: Any) -> Grid:
    if require_grid(grid).size > MOST_CELLS:
        raise ValueError(f"Sparse solves take up to {MOST_CELLS:,} cells, not {grid.size:,}.")
    return grid


def solve_with_sink(rates: Rates, sink: Array, source: Array, backward: bool = False) -> Array:
    """Solve (sink - A) x = source, or with A transposed. NaN if the answer cannot be trusted.

    Forward, x is the time spent in each cell by a chain that starts from `source` and is killed at
    the rate `sink`. Backward, x is the integral of `source` along its life, from each start.
    """

    def apply(x: Array) -> Array:
        total = sink * x
        for axis, (up, down) in enumerate(rates):
            below, above = sides(x, axis)
            if backward:
                total -= to_cells(up * (above - below), axis)[1]
                total -= to_cells(down * (below - above), axis)[0]
            else:
                inward, outward = to_cells(up * below - down * above, axis)
                total += outward - inward
        return total

    def solve(transposed: bool, _: Any, right: Array) -> Array:
        function = functools.partial(_solve, transposed)
        return on_host(function, right.size, rates, sink, right).reshape(right.shape)

    solvers = functools.partial(solve, backward), functools.partial(solve, not backward)
    return lax.custom_linear_solve(apply, source, *solvers)


def slowest_mode(rates: Rates, masses: Array) -> tuple[Array, Array]:
    """For rates in balance with `masses`: the gap, and its mode times sqrt(masses), of norm 1."""
    packed = on_host(_slowest_mode, 1 + masses.size, rates, masses)
    return packed[0], packed[1:].reshape(masses.shape)


def _jumps(rates: Any, shape: tuple[int, ...]) -> Any:
    """The sparse matrix whose entry (i, j) is the rate from cell j to cell i."""
    from scipy.sparse import coo_array

    index = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    rows, columns, values = [], [], []
    for axis, (up, down) in enumerate(rates):
        below, above = np.delete(index, -1, axis).ravel(), np.delete(index, 0, axis).ravel()
        rows += [above, below]
        columns += [below, above]
        values += [up.ravel(), down.ravel()]
    entries = np.concatenate(values), (np.concatenate(rows), np.concatenate(columns))
    return coo_array(entries, shape=(index.size, index.size)).tocsc()


def _solver(matrix: Any, dimension: int) -> Any:
    """A function of a right-hand side and whether to transpose."""
    from scipy.sparse import diags_array, linalg

    if dimension < 3:  # an M-matrix needs no pivoting
        factors = linalg.splu(matrix.tocsc(), "MMD_AT_PLUS_A", 0, options={"SymmetricMode": True})
        return lambda right, transposed: factors.solve(right, "T" if transposed else "N")

    def iterate(right: np.ndarray, transposed: bool) -> np.ndarray:  # factors would fill in
        solution, failed = linalg.gcrotmk(
            matrix.T if transposed else matrix.tocsr(),
            right,
            M=diags_array(1 / matrix.diagonal()),
            rtol=1e-9,
            maxiter=200,
        )
        return solution * (np.nan if failed else 1)

    return iterate


def _solve(transposed: bool, rates: Any, sink: np.ndarray, right: np.ndarray) -> np.ndarray:
    from scipy.sparse import diags_array

    jumps = _jumps(rates, sink.shape)
    try:
        solve = _solver(diags_array(jumps.sum(axis=0) + sink.ravel()) - jumps, sink.ndim)
    except RuntimeError:  # singular: some cells never reach the sink
        return np.full(sink.size, np.nan)
    # Every start is killed in the end, so this known answer measures the solver's true error.
    if not np.max(np.abs(solve(sink.ravel(), True) - 1)) < 1e-4:
        return np.full(sink.size, np.nan)
    return solve(right.ravel(), transposed)


def _slowest_mode(rates: Any, masses: np.ndarray) -> np.ndarray:
    from scipy.sparse import diags_array, linalg

    jumps = _jumps(rates, masses.shape)
    leaving = jumps.sum(axis=0)
    top, size = leaving.max(), masses.size
    matrix = diags_array(np.where(leaving > 0, leaving, top)) - (jumps * jumps.T).sqrt()
    guess = np.random.default_rng(0).normal(size=size)
    try:
        if masses.ndim < 3:
            shift = top / max(masses.shape) ** 2
            solve = _solver(matrix + diags_array(np.full(size, shift)), masses.ndim)
            inverse = linalg.LinearOperator(matrix.shape, lambda x: solve(x, False), dtype=float)
            values, vectors = linalg.eigsh(matrix, 2, sigma=-shift, OPinv=inverse, v0=guess)
        else:  # lift the known lowest mode out of the way
            ground = np.sqrt(masses.ravel() / masses.sum())
            lifted = linalg.LinearOperator(
                matrix.shape, lambda x: matrix @ x + top * ground * (ground @ x), dtype=float
            )
            values, vectors = linalg.eigsh(
                lifted, 1, which="SA", v0=guess, ncv=32, tol=1e-7, maxiter=500
            )
    except RuntimeError:
        return np.full(1 + size, np.nan)
    chosen = np.argmax(values)
    resolved = values[chosen] > 1e-12 * top
    return np.append(values[chosen] if resolved else np.nan, vectors[:, chosen])
