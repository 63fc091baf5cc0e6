import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import norm

import langevin_jax as lj
from langevin_jax import flows
from langevin_jax.flows import Gaussian, Grid, GridError, NotConvergedError

pytestmark = pytest.mark.usefixtures("x64")

COSINE = lj.Potential(lambda x: jnp.sum(x**2 / 2 + 2 * jnp.cos(x)))
HESSIAN = np.array([[2.0, 0.8], [0.8, 1.0]])
QUADRATIC = lj.Potential(lambda x: (x - 0.5) @ HESSIAN @ (x - 0.5) / 2)


def gaussians():
    goal = Gaussian.of([0.5, 0.5], np.linalg.inv(HESSIAN))
    return Gaussian.of([1.5, -1.0], [[0.4, 0.2], [0.2, 0.9]]), goal


def test_gaussian_step_minimises_the_jko_objective_and_fixes_the_target():
    start, goal = gaussians()
    laws = flows.jko_gaussian(QUADRATIC, start, 0.7, 1)

    def objective(law):
        law = Gaussian(law.mean, (law.covariance + law.covariance.T) / 2)
        return flows.kl(law, goal) + flows.wasserstein2(law, start) ** 2 / 1.4

    value, slopes = jax.jit(jax.value_and_grad(objective))(laws[0])
    assert max(abs(leaf).max() for leaf in jax.tree.leaves(slopes)) < 1e-10
    assert value < flows.kl(start, goal)
    for step_size in (0.01, 50.0):
        assert flows.kl(flows.jko_gaussian(goal, goal, step_size, 1)[0], goal) < 1e-20
    with pytest.raises(ValueError, match="quadratic"):
        flows.jko_gaussian(COSINE, start, 0.7, 1)


def test_gaussian_steps_converge_in_l1_at_order_one():
    start, goal = gaussians()
    exact = flows.gaussian_flow(QUADRATIC, start, 1.0)
    errors = [
        flows.total_variation(flows.jko_gaussian(goal, start, 1 / n, n)[0], exact) for n in (40, 80)
    ]
    assert np.log2(errors[0] / errors[1]) == pytest.approx(1, abs=0.03)


def test_quantiles_lower_the_free_energy_and_converge_in_l1_at_order_one():
    grid, count = Grid(-8, 8, 160), 20_000
    start = norm.ppf((np.arange(count) + 0.5) / count, 1, 0.5)
    fine = Grid(-8, 8, 800)  # five to a cell, to turn values at centres into cell averages
    exact = flows.fokker_planck(COSINE, fine, Gaussian.of(1.0, 0.25), 1.0).reshape(-1, 5).mean(1)
    errors = []
    for n in (10, 20):
        path = flows.jko_quantiles(COSINE, start, 1 / n, n, record_every=1)
        errors.append(flows.total_variation(flows.from_quantiles(path[-1], grid), exact, grid))
        x = np.vstack([start, path])
        energy = (np.sum(x**2 / 2 + 2 * np.cos(x), 1) - np.sum(np.log(np.diff(x)), 1)) / count
        assert np.all(energy[1:] + n * np.mean(np.diff(x, axis=0) ** 2, 1) / 2 <= energy[:-1])
    assert np.log2(errors[0] / errors[1]) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_quantiles_have_the_stated_fixed_point_for_every_step_size(dtype):
    start = np.linspace(-1, 1, 500, dtype=dtype)
    x = flows.jko_quantiles(COSINE, start, 0.9, 100)[0]
    tolerance = 300 * float(np.finfo(dtype).eps) ** 0.9
    assert x.dtype == dtype
    assert np.mean(x * (x - 2 * np.sin(x))) == pytest.approx(1 - 1 / 500, abs=tolerance)
    for step_size in (0.01, 100.0):
        np.testing.assert_allclose(
            flows.jko_quantiles(COSINE, x, step_size, 100)[0], x, atol=tolerance
        )
    with pytest.raises(ValueError, match="strictly increasing"):
        flows.jko_quantiles(COSINE, start[::-1], 0.9, 100)


def test_quantile_derivative_and_a_step_without_a_minimum():
    def mean(stiffness):
        target = lj.Potential(lambda x, a: a * x**2 / 2, stiffness)
        return flows.jko_quantiles(target, np.linspace(0, 2, 50), 0.5, 2).mean()

    assert jax.jit(jax.grad(mean))(1.0) == pytest.approx(-1 / 1.5**3)
    with pytest.raises(NotConvergedError, match="bounded below"):
        mean(-5.0)


def test_entropic_steps_lower_the_free_energy_and_converge_in_l1_at_order_one(optimised):
    grid, start = Grid(-5.5, 5.5, (56, 56)), Gaussian.of([1.0, 0.0], [0.5, 0.8])
    exact = flows.fokker_planck(COSINE, grid, start, 0.8, order=8)
    goal, errors = flows.stationary_density(COSINE, grid), []
    for n in (5, 10):
        path = flows.jko_entropic(COSINE, grid, start, 0.8 / n, n, record_every=1)
        assert np.all(np.diff(flows.kl(path, goal, grid)) < 0)
        errors.append(flows.total_variation(path[-1], exact, grid))
    assert np.log2(errors[0] / errors[1]) == pytest.approx(1, abs=0.15)


def test_entropic_steps_fix_the_target_and_report_failure():
    grid = Grid(-6, 6, (32, 40))
    goal = flows.stationary_density(COSINE, grid).astype(np.float32)
    for step_size in (0.1, 5.0):
        assert (
            grid.integrate(abs(flows.jko_entropic(COSINE, grid, goal, step_size, 1) - goal)) < 2e-4
        )
    with pytest.raises(NotConvergedError, match="max_iterations = 3"):
        flows.jko_entropic(COSINE, grid, goal, 0.1, 1, max_iterations=3)
    with pytest.raises(GridError, match="too coarse"):
        flows.jko_entropic(COSINE, grid, goal, 0.001, 1)


def test_entropic_derivative_in_the_step_size():
    grid, target = Grid(-8, 8, 48), lj.Potential(lambda x: x**2 / 2)

    def mean(step_size):
        return grid.mean(flows.jko_entropic(target, grid, Gaussian.of(1.0), step_size, 2))[0, 0]

    assert jax.jit(jax.grad(mean))(0.5) == pytest.approx(-2 / 1.5**3, rel=1e-5)
