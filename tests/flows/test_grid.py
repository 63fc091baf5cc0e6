import jax.numpy as jnp
import numpy as np
import pytest

from langevin_jax import flows
from langevin_jax.flows import Gaussian, Grid, GridError, PointMass


def test_points_and_moments():
    grid = Grid((-6, -7), (8, 7), (56, 28))
    assert grid.points.shape == (56, 28, 2)
    assert Grid(0, 1, 10).points[:2].tolist() == [[pytest.approx(0.05)], [pytest.approx(0.15)]]
    law = Gaussian.of([1.0, -0.5], [[1.0, 0.4], [0.4, 0.8]])
    density = flows.discretize(law, grid)
    np.testing.assert_allclose(grid.mean(density), law.mean, atol=1e-5)
    np.testing.assert_allclose(grid.covariance(density[None])[0], law.covariance, atol=1e-5)
    marginal = np.exp(-((np.asarray(grid.axes[0]) - 1) ** 2) / 2) / np.sqrt(2 * np.pi)
    np.testing.assert_allclose(grid.marginal(density, 0), marginal, atol=1e-6)
    point = flows.discretize(PointMass([0.33, -1.2]), grid)
    np.testing.assert_allclose(grid.mean(point), [0.33, -1.2], atol=1e-5)


def test_every_way_to_state_a_density_in_one_dimension():
    grid = Grid(-6, 6, 48)
    wanted = flows.discretize(Gaussian.of(0.0, 0.5), grid)
    for law in (jnp.exp(-(grid.points**2)), lambda x: jnp.exp(-(x**2)), lambda x: jnp.exp(-x @ x)):
        np.testing.assert_allclose(flows.discretize(law, grid), wanted, atol=1e-6)
    for law, message in [
        (Gaussian.of(5.0), "cuts off 0.16"),
        (Gaussian.of(0.0, 1e-3), "too coarse"),
        (Gaussian.of(0.0, 0.0), "PointMass"),
        (PointMass(7.0), "outside"),
    ]:
        with pytest.raises(GridError, match=message):
            flows.discretize(law, grid)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((1, 0, 10), ValueError, "below upper"),
        ((0, np.inf, 10), ValueError, "finite"),
        (((0, 0), (1, 1, 1), 10), ValueError, "one entry"),
        ((0, 1, (8,) * 4), ValueError, "1 to 3"),
        ((0, 1, 2), ValueError, "between 8"),
        ((0, 1, 10.5), TypeError, "integer"),
        ((0, 1, (1000,) * 3), ValueError, "fewer cells"),
    ],
)
def test_bad_grids_are_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        Grid(*arguments)
