import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from scipy.integrate import solve_ivp

import langevin_jax as lj
from langevin_jax import flows
from langevin_jax.flows import Gaussian, Grid

pytestmark = pytest.mark.usefixtures("x64")

COSINE = lj.Potential(lambda x: jnp.sum(x**2 / 2 + 2 * jnp.cos(x)))
CONVEX = lj.Potential(lambda x: x @ x / 2 + jnp.logaddexp(0, x[0] - 2 * x[1]))  # 1 <= Hess <= 2.25
HESSIAN = np.array([[1e4, 90.0], [90.0, 1.0]])
STIFF = lj.Potential(lambda x: x @ HESSIAN @ x / 2)


def tilted():
    return Gaussian.of([1.5, -1.0], [[0.9, 0.2], [0.2, 0.5]])


def test_flow_in_the_cosine_well_lowers_kl_and_ends_at_the_stated_point():
    def velocity(_, state):
        mean, variance = state
        damping = 2 * np.exp(-variance / 2)
        return [damping * np.sin(mean) - mean, 2 - 2 * variance * (1 - damping * np.cos(mean))]

    times, grid = np.append(np.linspace(0, 10, 21), 100), Grid(-12, 12, 200)
    exact = solve_ivp(velocity, (0, 100), [1, 0.25], t_eval=times, rtol=1e-10, atol=1e-12).y
    laws = flows.gaussian_flow(COSINE, Gaussian.of(1.0, 0.25), times)
    np.testing.assert_allclose([laws.mean[:, 0], laws.covariance[:, 0, 0]], exact, atol=5e-4)
    assert laws.mean[-1, 0] == pytest.approx(0, abs=1e-6)
    assert laws.covariance[-1, 0, 0] == pytest.approx(2.440640, abs=1e-4)
    densities = jax.vmap(lambda law: law.density(grid.points))(laws)
    assert np.all(np.diff(flows.kl(densities, flows.stationary_density(COSINE, grid), grid)) < 0)


def test_flow_to_a_stiff_gaussian_is_the_diffusions_law_with_its_derivative():
    start = tilted()

    def flow(time):
        law = flows.gaussian_flow(STIFF, start, time, max_steps=20)
        return law.mean[1], law

    slope, law = jax.jit(jax.grad(flow, has_aux=True))(2.0)
    decay, final = scipy.linalg.expm(-2 * HESSIAN), np.linalg.inv(HESSIAN)
    np.testing.assert_allclose(law.mean, decay @ start.mean, rtol=1e-7)
    exact = final + decay @ (start.covariance - final) @ decay
    np.testing.assert_allclose(law.covariance, exact, rtol=1e-7)
    np.testing.assert_allclose(slope, -(HESSIAN @ decay @ start.mean)[1], rtol=1e-5)


def test_contraction_on_a_strongly_convex_target_and_shared_rest_points():
    start, best = tilted(), flows.gaussian_vi(CONVEX, np.zeros(2), tolerance=1e-10).gaussian
    times = np.linspace(0, 4, 9)
    squares = flows.wasserstein2(flows.gaussian_flow(CONVEX, start, times), best) ** 2
    assert np.all(squares[1:] <= squares[0] * np.exp(-2 * times[1:]))
    for method, step_size in [
        ("gradient_descent", 0.2),
        ("forward_backward", 0.4),
        ("newton", 0.5),
    ]:
        path = flows.gaussian_steps(CONVEX, start, step_size, 60, method=method, record_every=1)
        squares = np.asarray(flows.wasserstein2(path, best)) ** 2
        assert squares[-1] < 1e-9, method
        if method == "forward_backward":
            assert np.all(squares[1:10] <= (1 - step_size) * squares[:9])
    with pytest.raises(ValueError, match="positive definiteness"):
        flows.gaussian_steps(CONVEX, start, 5.0, 60, record_every=1)


def test_one_step_of_each_method_is_its_formula():
    start, hessian, h = tilted(), np.array([[2.0, 0.8], [0.8, 1.0]]), 0.2
    target = lj.Potential(lambda x: x @ hessian @ x / 2)
    mean, covariance, eye = np.asarray(start.mean), np.asarray(start.covariance), np.eye(2)
    push = eye - h * (hessian - np.linalg.inv(covariance))
    half = (eye - h * hessian) @ covariance @ (eye - h * hessian)
    newton = np.linalg.inv((1 - h) * np.linalg.inv(covariance) + h * hessian)
    expected = {
        "gradient_descent": (eye, push @ covariance @ push),
        "forward_backward": (
            eye,
            (half + scipy.linalg.sqrtm(half @ half + 4 * h * half)) / 2 + h * eye,
        ),
        "newton": (newton, newton),
    }
    for method, (metric, wanted) in expected.items():
        law = flows.gaussian_steps(target, start, h, 1, method=method)
        np.testing.assert_allclose(law.mean[0], mean - h * metric @ hessian @ mean, rtol=1e-10)
        np.testing.assert_allclose(law.covariance[0], wanted, rtol=1e-10)
