import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

from langevin_jax import flows
from langevin_jax.flows import Gaussian, Grid, GridError

PLANE = Grid((-6, -6), (6, 7), (40, 44))


def pair():
    return (
        Gaussian.of([0.6, -0.2], [[0.8, 0.3], [0.3, 0.6]]),
        Gaussian.of([0.0, 0.4], [[1.0, -0.2], [-0.2, 1.2]]),
    )


@pytest.mark.parametrize(
    ("distance", "tolerance"),
    [
        (flows.kl, 1e-9),
        (flows.chi_square, 1e-9),
        (flows.relative_fisher, 1e-9),
        (flows.total_variation, 1e-4),
        (flows.wasserstein1, 1e-4),
        (flows.wasserstein2, 1e-4),
    ],
)
def test_closed_forms_and_grids_agree_with_their_derivatives(x64, distance, tolerance):
    def both(parameters):
        p, q = Gaussian.of(*parameters), Gaussian.of(-0.2, 1.3)
        return jnp.stack([distance(p, q), distance(p, q, Grid(-12, 12, 2000))])

    values, slopes = jax.jit(lambda x: (both(x), jax.jacrev(both)(x)))(jnp.array([0.4, 0.6]))
    np.testing.assert_allclose(values[0], values[1], rtol=tolerance)
    np.testing.assert_allclose(slopes[0], slopes[1], rtol=100 * tolerance)


def test_two_dimensions_in_float32():
    p, q = pair()
    for distance in (flows.kl, flows.chi_square, flows.relative_fisher, flows.total_variation):
        np.testing.assert_allclose(distance(p, q, PLANE), distance(p, q), rtol=2e-3)
    with pytest.raises(ValueError, match="no closed form"):
        flows.wasserstein1(p, q)
    with pytest.raises(TypeError, match="pass the grid"):
        flows.kl(np.ones(8), np.ones(8))


def test_empty_cells_and_bad_densities():
    grid, half = Grid(0, 1, 8), np.repeat([1.0, 0.0], 4)
    assert flows.kl(half, np.ones(8), grid) == pytest.approx(np.log(2))
    assert flows.kl(np.ones(8), half, grid) == np.inf
    assert flows.kl(half, half, grid) == 0
    assert flows.wasserstein2(half, half[::-1], grid) == pytest.approx(0.5)
    with pytest.raises(ValueError, match="q is negative"):
        flows.kl(half, half - 0.1, grid)


def test_far_tails_leave_the_derivative_of_kl_finite_in_float32():
    def divergence(mean):
        return flows.kl(Gaussian.of(mean), Gaussian.of(0.0), Grid(-14, 14, 101))

    assert jax.jit(jax.grad(divergence))(0.02) == pytest.approx(0.02, rel=1e-3)


def test_noise_in_the_tails_is_left_out_and_tails_that_matter_are_reported():
    grid = Grid(-10, 10, 200)
    p, q = (np.exp(-((np.asarray(grid.axes[0]) - mean) ** 2) / 2) for mean in (0.5, 0))
    assert flows.chi_square(p + 1e-7, q, grid) == pytest.approx(np.expm1(0.25), rel=1e-3)
    with pytest.raises(ValueError, match="float64"):
        flows.chi_square(np.roll(q, 40), q, grid)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # from the extras' own dependencies
@pytest.mark.smoke
def test_transport_on_a_plane(x64):
    pytest.importorskip("ot")
    pytest.importorskip("ott")
    p, q = pair()
    np.testing.assert_allclose(flows.wasserstein2(p, q, PLANE), flows.wasserstein2(p, q), rtol=2e-3)

    def shifted(distance, shift):
        return distance(Gaussian(p.mean + shift * jnp.array([0.6, 0.8]), p.covariance), p, PLANE)

    both = jax.jit(jax.value_and_grad(shifted, 1), static_argnums=0)
    assert both(flows.wasserstein2, 0.02) == pytest.approx((0.02, 1), rel=2e-3)
    assert both(flows.wasserstein1, 1.0) == pytest.approx((1, 1), rel=0.01)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ot", None)
    with pytest.raises(ImportError, match=r"\[transport\]"):
        flows.wasserstein1(np.ones((8, 8)), np.ones((8, 8)), Grid(0, 1, (8, 8)))


def test_exact_distances_between_samples(x64):
    random = np.random.default_rng(0)
    x, y = random.normal(size=30), np.round(random.exponential(size=21), 1)  # with ties
    assert flows.wasserstein_1d(x, y, order=1) == pytest.approx(
        scipy.stats.wasserstein_distance(x, y)
    )
    assert flows.wasserstein_1d(x[:21], y, order=1) == pytest.approx(
        scipy.stats.wasserstein_distance(x[:21], y)
    )
    gaps = np.repeat(np.sort(x), 21) - np.repeat(np.sort(y), 30)
    assert flows.wasserstein_1d(x, y) == pytest.approx(np.sqrt(np.mean(gaps**2)))
    assert flows.wasserstein_1d([0.5], np.ones(8), Grid(0, 1, 8)) == pytest.approx(12**-0.5)
    with pytest.raises(ValueError, match="1 values that are not finite"):
        flows.wasserstein_1d(np.append(x[1:], np.nan), y)


def test_sliced_distance_of_a_shift():
    key, x = jax.random.key(0), np.random.default_rng(0).normal(size=(2000, 2))
    shift = np.array([0.6, 0.8])
    assert flows.sliced_wasserstein(key, x, x + shift, num_directions=8) == pytest.approx(
        0.5**0.5, rel=1e-4
    )
    to_grid = flows.sliced_wasserstein(key, x, Gaussian.of(shift), PLANE, num_directions=8)
    assert to_grid == pytest.approx(0.5**0.5, abs=4 / 2000**0.5)


def test_histogram_and_a_calibrated_goodness_of_fit():
    grid, law = Grid(-5, 5, (20, 20)), Gaussian.of([0.0, 0.0])
    draws = np.random.default_rng(0).normal(size=(50, 20_000, 2)).astype(np.float32)
    counts = np.histogram2d(*draws[0].T, 20, [(-5, 5)] * 2, density=True)[0]
    np.testing.assert_allclose(flows.histogram(draws[0], grid), counts, rtol=1e-5)
    test = jax.jit(jax.vmap(lambda x: flows.goodness_of_fit(x, law, grid).p_value))
    assert scipy.stats.kstest(test(draws), "uniform").pvalue > 0.01
    assert np.all(test(1.1 * draws) < 1e-6)
    with pytest.raises(GridError, match="cuts off"):
        flows.histogram(draws[0] - 4, grid)
    with pytest.raises(GridError, match="blind"):
        flows.goodness_of_fit(draws[0, :50], law, grid)
