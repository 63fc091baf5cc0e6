"""KL, chi-square, total variation and Fisher information, for Gaussians and grid densities.

Each takes two `Gaussian`s and uses a closed form, or takes a grid and laws on it: arrays, which
may have leading axes such as time and are scaled to mass one, or Gaussians.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from langevin_jax.flows.differences import first_difference
from langevin_jax.flows.faults import Fault, guarded
from langevin_jax.flows.grid import Grid, cell_maxima, cell_sums, require_grid
from langevin_jax.flows.laws import CheckedLaw, Law, masses_of, read_law
from langevin_jax.numerics import gaussian
from langevin_jax.numerics.gaussian import Gaussian, small_excess
from langevin_jax.numerics.norms import safe_sqrt

OnGrid = Callable[[Array, Array, Grid], tuple[Array, list[Fault]]]


def compare(
    p: Law, q: Law, grid: Grid | None, closed_form: Callable[..., Array], on_grid: OnGrid
) -> Array:
    """Apply `closed_form` to Gaussians if there is no grid, and else `on_grid` to cell masses."""
    if grid is not None:
        require_grid(grid)
        return _compare_on_grid(on_grid, _read(p, grid, "p"), _read(q, grid, "q"), grid)
    if not (isinstance(p, Gaussian) and isinstance(q, Gaussian)):
        raise TypeError("Unless both laws are Gaussians, pass the grid that they lie on.")
    if p.dimension != q.dimension:
        raise ValueError(f"The Gaussians have dimensions {p.dimension} and {q.dimension}.")
    return _compare_gaussians(closed_form, p, q)


def _read(law: Any, grid: Grid, name: str) -> CheckedLaw:
    return grid.values(law, name) if hasattr(law, "shape") else read_law(law, grid, name)


@functools.partial(jax.jit, static_argnums=0)
def _compare_gaussians(closed_form: Callable[..., Array], p: Gaussian, q: Gaussian) -> Array:
    return jnp.vectorize(
        lambda *parts: closed_form(Gaussian(*parts[:2]), Gaussian(*parts[2:])),
        signature="(d),(d,d),(d),(d,d)->()",
    )(p.mean, p.covariance, q.mean, q.covariance)


@guarded("on_grid")
def _compare_on_grid(
    on_grid: OnGrid, p: CheckedLaw, q: CheckedLaw, grid: Grid
) -> tuple[Array, list[Fault]]:
    first, faults = masses_of(p, grid, name="p")
    second, more_faults = masses_of(q, grid, name="q")
    dtype = jnp.result_type(first, second)
    first, second = jnp.broadcast_arrays(first.astype(dtype), second.astype(dtype))
    value, own_faults = on_grid(first, second, grid)
    return value, [*faults, *more_faults, *own_faults]


def _over_support(
    terms: Callable[[Array], Array], p: Array, q: Array, grid: Grid
) -> tuple[Array, list[Fault]]:
    """Sum `terms(q)` where q > 0. It is infinite if p has more than rounding noise elsewhere.

    Cells where both laws are within a solver's noise are left out: a ratio there means nothing.
    """
    floor = 4e-6 if q.dtype == jnp.float32 else 1e-13
    peaks = jnp.expand_dims(cell_maxima(grid, p, q), grid.cell_axes)

    def above(level: float) -> Array:
        return (p > level * peaks[0]) | (q > level * peaks[1])

    positive = q > jnp.finfo(q.dtype).tiny / jnp.finfo(q.dtype).eps
    counted = positive & above(floor)
    values = jnp.where(counted, terms(jnp.where(counted, q, 1)), 0)
    total, faint, outside = cell_sums(
        grid,
        values,
        jnp.where(above(5 * floor), 0, values),
        jnp.where(~positive & above(floor), p, 0),
    )
    infinite = outside > 10 * floor
    in_tails = Fault(
        ~infinite & (faint > 0.02 * total + 1e-3),
        "This divergence is decided far out in the tails, where the densities are near rounding "
        "noise. Use float64, or KL or total variation, which weigh the tails less.",
    )
    return jnp.where(infinite, jnp.inf, total), [in_tails]


def _kl(p: Array, q: Array, grid: Grid) -> tuple[Array, list[Fault]]:
    def terms(q: Array) -> Array:  # p log(p/q) - p + q, which is never negative
        close = jnp.abs(p - q) < p / 2
        near = small_excess(jnp.where(close, q - p, 0), jnp.where(close, p, 1))
        far = p * (jnp.log(jnp.where(p > 0, p, 1)) - jnp.log(q)) - p + q
        return jnp.where(close, near, far)

    return _over_support(terms, p, q, grid)


def _chi_square(p: Array, q: Array, grid: Grid) -> tuple[Array, list[Fault]]:
    return _over_support(lambda q: ((p - q) * jax.lax.rsqrt(q)) ** 2, p, q, grid)


def _total_variation(p: Array, q: Array, grid: Grid) -> tuple[Array, list[Fault]]:
    return cell_sums(grid, jnp.abs(p - q))[0] / 2, []


def _relative_fisher(p: Array, q: Array, grid: Grid) -> tuple[Array, list[Fault]]:
    def terms(safe: Array) -> Array:
        # p |grad log(p/q)|^2 = 4 |grad a - (a/b) grad b|^2 for the roots a and b, which are
        # smoother than the densities and, unlike their logarithms, finite in empty cells.
        a, b = safe_sqrt(p), safe_sqrt(q)
        squares = [
            (first_difference(a, k, 8) - a * (first_difference(b, k, 8) / jnp.sqrt(safe))) ** 2
            * (4 / spacing**2)
            for k, spacing in enumerate(grid.spacing, p.ndim - grid.dimension)
        ]
        return sum(squares[1:], squares[0])

    return _over_support(terms, p, q, grid)


def kl(p: Law, q: Law, grid: Grid | None = None) -> Array:
    """KL(p, q) = E_p log(p/q), in nats.

    >>> p, q = Gaussian.of(1.0, 1.0), Gaussian.of(0.0, 1.0)
    >>> print(f"{kl(p, q):.4f} {kl(p, q, Grid(-8, 8, 64)):.4f}")
    0.5000 0.5000
    """
    return compare(p, q, grid, gaussian.kl, _kl)


def chi_square(p: Law, q: Law, grid: Grid | None = None) -> Array:
    """Var_q(p/q)."""
    return compare(p, q, grid, gaussian.chi_square, _chi_square)


def total_variation(p: Law, q: Law, grid: Grid | None = None) -> Array:
    """Half the L1 distance."""
    return compare(p, q, grid, gaussian.total_variation, _total_variation)


def relative_fisher(p: Law, q: Law, grid: Grid | None = None) -> Array:
    """E_p |grad log(p/q)|^2. On a grid it takes differences of order 8."""
    return compare(p, q, grid, gaussian.relative_fisher, _relative_fisher)


def _own_fisher(p: Gaussian, _: Gaussian) -> Array:
    return gaussian.fisher_information(p)


def _own_fisher_on_grid(p: Array, _: Array, grid: Grid) -> tuple[Array, list[Fault]]:
    return _relative_fisher(p, jnp.ones_like(p), grid)


def fisher_information(p: Law, grid: Grid | None = None) -> Array:
    """E_p |grad log p|^2."""
    return compare(p, p, grid, _own_fisher, _own_fisher_on_grid)
