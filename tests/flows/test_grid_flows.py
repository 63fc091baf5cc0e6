import jax
import jax.numpy as jnp
import numpy as np
import pytest

import langevin_jax as lj
from langevin_jax import flows
from langevin_jax.flows import Gaussian, Grid, NotConvergedError

pytestmark = pytest.mark.usefixtures("x64")

COSINE = lj.Potential(lambda x: jnp.sum(x**2 / 2 + 2 * jnp.cos(x)) + 7)


@pytest.mark.parametrize("shape", [(120,), (40, 36)])
def test_chi_square_flow_keeps_mass_and_decays_at_its_rates(shape):
    grid, times = Grid(-6, 6, shape), np.linspace(0, 2, 201)
    goal = flows.stationary_density(COSINE, grid)
    start = goal * (1 + 0.9 * jnp.tanh(grid.points[..., 0]))
    if len(shape) == 2:
        start *= grid.points[..., 1] > 0  # a front that moves into empty cells
    path = flows.chi_square_flow(COSINE, grid, start, times)
    assert path.min() >= 0
    np.testing.assert_allclose(grid.integrate(path), 1, rtol=1e-12)
    chi_square, kl = (np.asarray(f(path, goal, grid)) for f in (flows.chi_square, flows.kl))
    assert np.all(np.diff(chi_square) < 0)
    assert np.all(kl <= kl[0] * np.exp(-2 * 0.20402773 * times))
    if len(shape) == 1:
        slope = flows.wasserstein_gradient(
            lambda p: flows.chi_square(p, goal, grid), grid, path[50]
        )
        dissipation = float(grid.integrate(path[50] * slope[:, 0] ** 2))  # 4 E |grad(p/pi)|^2
        assert (chi_square[49] - chi_square[51]) / 0.02 == pytest.approx(dissipation, rel=0.01)
        with pytest.raises(NotConvergedError, match="max_steps = 2 "):
            flows.chi_square_flow(COSINE, grid, start, times, max_steps=2)


def test_chi_square_flow_near_the_target_is_the_diffusion_at_twice_the_speed():
    grid, target = Grid(-6, 6, 60), lj.Potential(lambda x: x**2 / 2)

    def mean(shift, time):
        return grid.mean(flows.chi_square_flow(target, grid, Gaussian.of(shift), time))[0]

    by_shift, by_time = jax.jit(jax.grad(mean, (0, 1)))(1e-3, 0.25)
    assert by_shift == pytest.approx(np.exp(-0.5), rel=0.01)
    assert by_time == pytest.approx(-2e-3 * np.exp(-0.5), rel=0.01)


def test_wasserstein_gradient_of_entropy_energy_and_interaction():
    grid, law = Grid((-7, -6), (8, 6), (50, 40)), Gaussian.of([0.5, 0.0], [[1.0, 0.3], [0.3, 0.8]])
    x = grid.points

    def functional(p):
        interaction = jnp.trace(grid.covariance(p))  # half of E |X - Y|^2
        return grid.integrate(p * (jnp.log(p) + x[..., 0] * x[..., 1])) + interaction

    exact = (law.mean - x) @ np.linalg.inv(law.covariance) + x[..., ::-1] + 2 * (x - law.mean)
    np.testing.assert_allclose(flows.wasserstein_gradient(functional, grid, law), exact, atol=1e-7)
    with pytest.raises(ValueError, match="logarithm"):
        flows.wasserstein_gradient(functional, grid, 1.0 * (x[..., 0] > 0))
