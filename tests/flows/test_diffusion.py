import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

import langevin_jax as lj
from langevin_jax import flows
from langevin_jax.flows import Gaussian, Grid, GridError, PointMass

WELL = lj.Potential(lambda x, depth: jnp.sum(x**2 / 2 + depth * jnp.cos(x)), 2.0)
LINE = Grid(-8, 8, 160)
SWIRL = np.array([[1.0, 2.0, 0.5], [-2.0, 2.0, 0.0], [-0.5, 0.3, 1.5]])


def well(depth):
    return lj.Potential(WELL.function, depth)


def linear_drift(x, matrix):
    return -matrix @ x


def linear_law(matrix, mean, variance, time, temperature):
    decay = scipy.linalg.expm(-time * matrix)
    final = scipy.linalg.solve_continuous_lyapunov(matrix, 2 * temperature * np.eye(len(mean)))
    return Gaussian.of(
        decay @ mean, final + decay @ (variance * np.eye(len(mean)) - final) @ decay.T
    )


@pytest.mark.parametrize(
    ("dimension", "order", "cells"),
    [(1, 2, 80), (1, 8, 80), (2, 2, 48), (2, 6, 64), (3, 2, 40)],
)
def test_error_falls_at_the_stated_order(x64, dimension, order, cells):
    jax.config.update(
        "jax_disable_most_optimizations", dimension < 3
    )  # `quick_compiles` restores it
    matrix, mean = SWIRL[:dimension, :dimension], np.array([0.5, -0.3, 0.2])[:dimension]
    exact = linear_law(matrix, mean, 0.6, 0.3, 1.5)
    errors = []
    for count in (cells, cells * 3 // 2):
        grid = Grid(-7, 7, (count,) * dimension) if order > 4 else Grid(-6, 6, (count,) * dimension)
        start, target = Gaussian.of(mean, 0.6), lj.Drift(linear_drift, matrix)
        density = flows.fokker_planck(target, grid, start, 0.3, temperature=1.5, order=order)
        truth = jax.jit(Gaussian.density)(exact, grid.points)
        errors.append(np.abs(np.asarray(density) - truth).sum() * grid.cell_volume)
    fitted = np.log(errors[0] / errors[1]) / np.log(1.5)
    assert fitted == pytest.approx(order, rel=0.05)


def test_time_steps_add_no_error_to_the_matrix_exponential(x64):
    x = np.asarray(LINE.axes[0])
    climb = np.diff(x**2 / 2 + 2 * np.cos(x)) + 1e-30
    jumps = np.diag(climb / np.expm1(climb), -1) + np.diag(-climb / np.expm1(-climb), 1)
    generator = (jumps - np.diag(jumps.sum(0))) / 0.1**2
    start = np.where(np.abs(x - 4.5) < 0.2, 2.5, 0.0)  # rough, and high on a slope
    times = np.array([0.0, 1e-6, 0.3, 0.3, 40.0])
    exact = np.array([scipy.linalg.expm(t * generator) @ start for t in times])
    for dtype, tolerance in ((np.float64, 1e-10), (np.float32, 2e-5)):
        density = flows.fokker_planck(WELL, LINE, start.astype(dtype), times)
        assert density.dtype == dtype
        assert density.min() >= 0
        assert LINE.integrate(np.abs(density - exact)).max() < tolerance


@pytest.mark.smoke
def test_mass_positivity_and_the_target_are_kept_at_any_temperature():
    grid = Grid((-7, -8), (8, 7), (96, 80))
    for temperature in (0.25, 2.0):
        target = flows.stationary_density(WELL, grid, temperature=temperature)
        options = {"times": [0.5, 20.0], "temperature": temperature}
        kept = flows.fokker_planck(WELL, grid, target, **options)
        assert grid.integrate(abs(kept - target)).max() < 2e-5
        moved = flows.fokker_planck(WELL, grid, target * (grid.points[..., 0] > 1), **options)
        assert moved.shape == (2, 96, 80)
        assert moved.min() >= 0
        np.testing.assert_allclose(grid.integrate(moved), 1, rtol=1e-5)


def test_kl_and_chi_square_decay_at_their_rates(x64):
    start, times = Gaussian.of(1.0, 0.25), np.linspace(0, 10, 101)

    def decay(depth):
        density = flows.kl_flow(well(depth), LINE, start, times, order=8)
        target = flows.stationary_density(well(depth), LINE)
        measures = flows.kl, flows.chi_square, flows.relative_fisher
        return [np.asarray(measure(density, target, LINE)) for measure in measures]

    kl, chi_square, fisher = decay(2.0)
    gap = 0.20402773
    assert np.all(chi_square <= chi_square[0] * np.exp(-2 * gap * times) * (1 + 1e-9))
    assert np.log(chi_square[-2] / chi_square[-1]) / 0.1 == pytest.approx(2 * gap, rel=1e-4)
    simpson = (fisher[5:-2] + 4 * fisher[6:-1] + fisher[7:]) * 0.1 / 3
    np.testing.assert_allclose(kl[5:-2] - kl[7:], simpson, rtol=1e-3)  # d/dt KL = -FI
    kl, _, _ = decay(0.0)  # log-Sobolev constant 1, and sharp
    assert np.all(kl <= kl[0] * np.exp(-2 * times) * (1 + 1e-9))
    assert np.log(kl[59] / kl[60]) / 0.1 == pytest.approx(2, rel=1e-4)


def test_the_second_order_scheme_lowers_kl_and_chi_square_at_every_time(x64):
    density = flows.fokker_planck(WELL, LINE, Gaussian.of(1.0, 0.25), np.linspace(0, 10, 101))
    for measure in (flows.kl, flows.chi_square):
        assert np.all(np.diff(measure(density, flows.stationary_density(WELL, LINE), LINE)) < 0)


def test_reference_moments_in_the_cosine_well(x64):
    grid = Grid(-9, 9, 300)
    density = np.asarray(flows.fokker_planck(WELL, grid, Gaussian.of(1.0, 0.25), 1.0, order=8))
    moments = [np.average(np.asarray(grid.axes[0]) ** k, weights=density) for k in (1, 2)]
    assert moments == pytest.approx([1.05057277, 2.83293258], abs=1e-8)


def test_derivatives_in_data_temperature_time_and_start(x64):
    def second_moment(stiffness, temperature, time, mean):
        target = lj.Potential(lambda x: stiffness * jnp.sum(x**2) / 2)
        start, times = Gaussian.of(mean, 0.25), jnp.array([0.1, time])
        density = flows.fokker_planck(target, LINE, start, times, temperature=temperature, order=8)
        return LINE.integrate(density[-1] * LINE.axes[0] ** 2)

    def exact(stiffness, temperature, time, mean):
        decay = jnp.exp(-2 * stiffness * time)
        return decay * (mean**2 + 0.25) + (1 - decay) * temperature / stiffness

    got, wanted = (
        jax.grad(jax.jit(f), (0, 1, 2, 3))(1.2, 0.8, 1.5, 2.0) for f in (second_moment, exact)
    )
    np.testing.assert_allclose(got, wanted, rtol=1e-5)


def test_walls_reflect_and_infinite_potentials_confine():
    grid = Grid(0, 1, 50, walls=True)
    flat = lj.Potential(lambda x: jnp.where(x[0] < 0.8, 0.0, jnp.inf))
    x = np.asarray(grid.axes[0])
    wave = np.cos(np.pi * x / 0.8)
    density = flows.fokker_planck(flat, grid, (1 + wave) * (x < 0.8), 0.1)
    exact = (1 + wave * np.exp(-0.1 * (np.pi / 0.8) ** 2)) * (x < 0.8) / 0.8
    np.testing.assert_allclose(density, exact, atol=3e-4)
    with pytest.raises(ValueError, match="where the target has none"):
        flows.fokker_planck(flat, grid, np.ones(50), 0.1)


BUMP = np.exp(-(np.linspace(-8, 8, 160) ** 2))
BAD_CALLS = [
    ({"temperature": 30.0}, GridError, "cuts off mass"),
    ({"initial_density": np.ones(160)}, GridError, "cuts off mass"),
    ({"temperature": 0.01}, GridError, "too coarse"),
    ({"temperature": 0.0}, ValueError, "temperature must be finite and positive"),
    ({"initial_density": BUMP - 0.1}, ValueError, "negative"),
    ({"initial_density": BUMP * np.nan}, ValueError, "not finite"),
    ({"initial_density": BUMP * 0}, ValueError, "zero all over"),
    ({"target": well(np.nan)}, ValueError, "potential is NaN"),
    ({"target": well(1e6)}, ValueError, "rounding"),
    ({"times": [1.0, 0.5]}, ValueError, "increasing"),
    ({"times": [1.0, 1e9]}, ValueError, "stationary_density"),
]


def evolve(target=WELL, initial_density=BUMP, times=(0.5, 1.0), temperature=1.0):
    return flows.fokker_planck(target, LINE, initial_density, times, temperature=temperature)


@pytest.mark.parametrize(("change", "error", "message"), BAD_CALLS)
def test_bad_values_raise_eagerly(change, error, message):
    with pytest.raises(error, match=message):
        evolve(**change)


def test_failures_under_transformations_are_nan_and_stay_in_their_lane():
    densities = jax.jit(jax.vmap(lambda t: evolve(temperature=t)))(jnp.array([1.0, 30.0, -1.0]))
    np.testing.assert_allclose(densities[0], evolve(), atol=1e-5)
    assert np.isnan(densities[1:]).all()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"target": WELL.function}, TypeError, "lj.Potential"),
        ({"target": lj.Potential(jnp.sum, constraints=lj.positive)}, TypeError, "unconstrained"),
        (
            {"target": lj.Minibatch(jnp.dot, jnp.sum, np.ones((9, 1)), batch_size=3)},
            TypeError,
            "full",
        ),
        ({"initial_density": np.ones(7)}, ValueError, "shape"),
        ({"initial_density": WELL}, TypeError, "stationary_density"),
        ({"initial_density": PointMass([0.0, 0.0])}, ValueError, "1 axes"),
        ({"times": np.zeros(10**7)}, MemoryError, "GB"),
    ],
)
def test_bad_arguments_are_refused_before_any_work(change, error, message):
    with pytest.raises(error, match=message):
        evolve(**change)
