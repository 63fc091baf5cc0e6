import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.integrate import cumulative_trapezoid
from threadpoolctl import threadpool_limits

import langevin_jax as lj
from langevin_jax import flows
from langevin_jax.flows import Gaussian, Grid, GridError, NotConvergedError

COSINE = lj.Potential(lambda x: jnp.sum(x**2 / 2 + 2 * jnp.cos(x)))
QUARTIC = lj.Potential(lambda x: jnp.sum((x**2 - 1) ** 2))
FREE = lj.Drift(jnp.zeros_like)
LONG, SHORT = Grid(-8, 8, 4000), Grid(-3, 3, 4000)


def swirl(x, spin):
    """(Id + skew) times minus the gradient of sum (k + 1) x_k^2 / 2, which keeps that target."""
    gradient = x * jnp.arange(1, len(x) + 1)
    return -gradient - spin * (jnp.roll(gradient, 1) - jnp.roll(gradient, -1))


@pytest.mark.parametrize(
    ("target", "grid", "gap", "square", "fisher"),
    [
        (COSINE, LONG, 0.20402773, 3.30453994, 1.09795611),
        (QUARTIC, SHORT, 0.74868167, 0.83274549, 5.99294585),
    ],
)
def test_reference_values_of_the_wells(x64, target, grid, gap, square, fisher):
    assert flows.spectral_gap(target, grid) == pytest.approx(gap, rel=1e-5)
    density = flows.stationary_density(target, grid)
    assert grid.integrate(density * grid.axes[0] ** 2) == pytest.approx(square, rel=1e-7)
    assert flows.fisher_information(density, grid) == pytest.approx(fisher, rel=1e-7)


def test_a_tiny_gap_in_float32_follows_kramers_and_a_tinier_one_is_refused():
    kramers = np.sqrt(8 * 4) / np.pi * np.exp(-1 / 0.1)
    assert flows.spectral_gap(QUARTIC, SHORT, temperature=0.1) == pytest.approx(kramers, rel=0.06)
    with pytest.raises(NotConvergedError, match="too small"):
        flows.spectral_gap(QUARTIC, SHORT, temperature=0.02)
    with pytest.raises(GridError, match="cuts off"):
        flows.spectral_gap(QUARTIC, SHORT, temperature=30.0)


def test_gap_and_its_derivative_in_two_dimensions():
    def gap(stiffness):
        target = lj.Potential(lambda x: stiffness * x[0] ** 2 / 2 + x[1] ** 2)
        return flows.spectral_gap(target, Grid((-7, -4), (7, 4), (140, 40)))

    # The scheme's gap for a x^2 / 2 is a - (a dx)^2 / 6, to leading order.
    expected = 0.7 - 0.07**2 / 6, 1 - 0.7 * 0.1**2 / 3
    assert jax.jit(jax.value_and_grad(gap))(0.7) == pytest.approx(expected, rel=2e-5)


def test_stationary_law_of_a_non_gradient_drift_at_order_two(x64):
    target = lj.Drift(lambda x: -jnp.array([[1.0, 2.0], [-2.0, 2.0]]) @ x)
    exact = Gaussian.of([0.0, 0.0], np.array([[14, 2], [2, 11]]) / 18)
    errors = [
        flows.total_variation(flows.stationary_density(target, grid), exact, grid)
        for grid in (Grid(-5, 5, (64, 64)), Grid(-5, 5, (128, 128)))
    ]
    assert errors[1] < 2e-3
    assert np.log2(errors[0] / errors[1]) == pytest.approx(2, abs=0.05)


@threadpool_limits.wrap(1)  # NumPy's and SciPy's BLAS threads would spin against each other
def test_swirl_keeps_the_law_and_the_poincare_constant_in_three_dimensions():
    grid, target = Grid((-5, -3.5, -3), (5, 3.5, 3), (32, 32, 32)), lj.Drift(swirl, 0.3)
    covariance = grid.covariance(flows.stationary_density(target, grid))
    # Cells are 0.3 standard deviations wide, and the error is about that squared over 4.
    np.testing.assert_allclose(covariance, np.diag([1, 1 / 2, 1 / 3]), atol=0.02)
    assert flows.spectral_gap(target, grid) == pytest.approx(1, abs=0.02)


def test_derivative_of_a_stationary_law(x64):
    grid = Grid(-5, 5, (40, 40))

    def moment(shear):
        target = lj.Drift(lambda x: -2 * x + jnp.array([shear * x[1], 0]))
        return grid.covariance(flows.stationary_density(target, grid))[0, 1]

    both = jax.jit(jax.value_and_grad(moment))
    np.testing.assert_allclose(both(1.0)[1], (both(1.001)[0] - both(0.999)[0]) / 0.002, rtol=1e-5)
    assert both(1.0)[0] == pytest.approx(1 / 8, rel=0.02)


def test_escape_from_a_well_matches_the_double_integral():
    x = np.linspace(-3, 0.5, 200_001)
    weight = np.exp(-((x**2 - 1) ** 2) / 0.2)
    passage = cumulative_trapezoid(
        cumulative_trapezoid(weight, x, initial=0) / weight, x, initial=0
    )
    grid = Grid(-3, 3, 1001)

    def times(temperature, region=lambda x: x - 0.5):
        return flows.mean_exit_time(QUARTIC, grid, region, temperature=temperature)

    exact = np.interp(grid.axes[0], x, (passage[-1] - passage) / 0.2)
    np.testing.assert_allclose(times(0.2), exact, rtol=5e-4)
    np.testing.assert_allclose(times(0.2, lambda x: x < 0.5)[:500], exact[:500], rtol=5e-4)
    with pytest.raises(ValueError, match="does not cross"):
        times(0.2, lambda x: x - 9)
    with pytest.raises(GridError, match="cuts off"):
        times(100.0)
    with pytest.raises(NotConvergedError, match="too long"):
        times(0.02)


@pytest.mark.parametrize(("dimension", "cells"), [(2, 61), (3, 25)])
def test_exit_from_a_ball_and_its_derivatives(dimension, cells):
    grid = Grid(-1.2, 1.2, (cells,) * dimension)

    def from_centre(radius, temperature):
        times = flows.mean_exit_time(
            FREE, grid, lambda x: jnp.linalg.norm(x) - radius, temperature=temperature
        )
        return times[(cells // 2,) * dimension]

    time, slopes = jax.jit(jax.value_and_grad(from_centre, (0, 1)))(1.01, 0.5)
    exact = 1.01**2 / dimension
    assert time == pytest.approx(exact, rel=grid.spacing[0] ** 2 / 2)
    assert slopes == pytest.approx((2 * exact / 1.01, -2 * exact), rel=0.01)


def test_exit_from_the_box_against_a_current():
    grid = Grid(0, 1, 200)
    x = np.asarray(grid.axes[0], np.float64)
    exact = (np.expm1(-3 * x) / np.expm1(-3.0) - x) / 3
    times = flows.mean_exit_time(lj.Drift(lambda x: 3 + 0 * x), grid)
    np.testing.assert_allclose(times, exact, atol=1e-5)
