import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from scipy.stats import norm

import langevin_jax as lj
from langevin_jax import flows
from langevin_jax.flows import Gaussian, Grid

COSINE = lj.Potential(lambda x: jnp.sum(x**2 / 2 + 2 * jnp.cos(x)))


def test_particles_follow_fokker_planck_into_two_wells():
    grid, count = Grid(-8, 8, 400), 500
    start = norm.ppf((np.arange(count) + 0.5) / count, 1, 0.5)
    times = [1.0, 10.0]
    exact = flows.fokker_planck(COSINE, grid, Gaussian.of(1.0, 0.25), times)
    for cloud, density in zip(flows.particle_flow(COSINE, start, times), exact, strict=True):
        below = np.cumsum(density) * grid.cell_volume
        independent = grid.integrate(np.sqrt(2 / np.pi * below * abs(1 - below) / count))
        distance = flows.wasserstein_1d(cloud, density, grid, order=1)
        assert distance < independent / 2  # the mean W1 of as many exact draws


def test_mean_and_covariance_are_exact_for_linear_drift_on_a_pytree():
    matrix = np.array([[1.0, 2.0], [-2.0, 2.0]])
    target = lj.Drift(lambda x: dict(zip("ab", -matrix @ jnp.stack([x["a"], x["b"]]), strict=True)))
    start = np.random.default_rng(0).exponential(size=(2, 200))

    def flow(temperature):
        particles = dict(zip("ab", start, strict=True))
        moved = flows.particle_flow(target, particles, 0.5, temperature=temperature, tolerance=1e-5)
        cloud = jnp.stack([moved["a"], moved["b"]])
        return jnp.cov(cloud, bias=True)[0, 0], cloud

    slope, cloud = jax.jit(jax.grad(flow, has_aux=True))(2.0)
    decay, final = scipy.linalg.expm(-0.5 * matrix), np.array([[14, 2], [2, 11]]) / 18
    gained = final - decay @ final @ decay.T
    np.testing.assert_allclose(np.mean(cloud, 1), decay @ start.mean(1), atol=1e-4)
    exact = decay @ np.cov(start, bias=True) @ decay.T + 2 * gained
    np.testing.assert_allclose(np.cov(cloud, bias=True), exact, atol=1e-4)
    assert slope == pytest.approx(gained[0, 0], rel=1e-3)


def test_a_cloud_with_no_spread_is_refused():
    with pytest.raises(ValueError, match="spread out"):
        flows.particle_flow(COSINE, np.ones(500), [1.0, 10.0])
    with pytest.raises(ValueError, match=r"shape \(n, d\)"):
        flows.estimate_score(np.arange(9.0))
    with pytest.raises(ValueError, match="leading axis"):
        flows.particle_flow(COSINE, {"a": np.ones(3), "b": np.ones(4)}, 1.0)


def test_proximal_langevin_has_the_stated_variance_at_a_huge_step():
    stiffness, step_size = 3.0, 10.0
    target = lj.Potential(lambda x: stiffness * x["x"] ** 2 / 2)
    gain = flows.proximal_map(target, {"x": jnp.ones(1)}, step_size).position["x"][0]
    variance = gain**2 * 2 * step_size / (1 - gain**2)
    assert variance == pytest.approx(1 / (stiffness * (1 + step_size * stiffness / 2)), rel=1e-5)
    with pytest.raises(flows.NotConvergedError, match="1 of 1"):
        flows.proximal_map(lj.Potential(lambda x: -(x**4)), jnp.ones(1), 1.0)
