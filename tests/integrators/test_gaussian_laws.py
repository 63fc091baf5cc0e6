"""On a Gaussian a step is affine, or accepts by a known ratio, so exact checks are possible."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree
from scipy import linalg, stats

import langevin_jax as lj
from langevin_jax.core.integrator import State

HESSIAN = np.array([[2.0, 0.7], [0.7, 1.0]])
METRICS = {"none": np.eye(2), "diagonal": np.diag([0.5, 2.0]), "dense": [[0.8, -0.3], [-0.3, 1.5]]}
TARGET = lj.Potential(lambda x, hessian: x @ hessian @ x / 2, HESSIAN)
STEP, TEMPERATURE = 0.3, 1.7
KEY = jax.random.key(0)


def settings(name):
    matrix = np.array(METRICS[name])
    metric = {"none": None, "diagonal": matrix.diagonal(), "dense": matrix}[name]
    return matrix, {"temperature": TEMPERATURE, "metric": metric}


@jax.jit
def jacobians(integrator, target):
    """Of (position, momentum) after a step, in the same before it and in the noise."""
    flat, origin = lj.flatten(target, jnp.zeros(2))
    state = integrator.init(flat, origin)
    vector, unravel = ravel_pytree((state.position, state.momentum))

    def step(vector, noise):
        position, momentum = unravel(vector)
        before = integrator.refresh(flat, State(position, momentum=momentum))
        after, _ = integrator.step(flat, before, noise)
        return ravel_pytree((after.position, after.momentum))[0]

    return jax.jacfwd(step, (0, 1))(vector, origin)


def stationary_covariance(integrator, target=TARGET):
    transition, spread = map(np.asarray, jacobians(integrator, target))
    return linalg.solve_discrete_lyapunov(transition, spread @ spread.T)


@pytest.mark.parametrize("metric", METRICS)
def test_ula_has_its_known_bias(metric, x64):
    matrix, options = settings(metric)
    expected = TEMPERATURE * np.linalg.inv(HESSIAN - STEP / 2 * HESSIAN @ matrix @ HESSIAN)
    np.testing.assert_allclose(stationary_covariance(lj.ula(STEP, **options)), expected, 1e-12)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("friction", [0.1, 20.0])
def test_baoab_has_no_bias_in_its_positions(metric, friction, x64):
    matrix, options = settings(metric)
    factor = np.linalg.cholesky(matrix)
    momentum = np.eye(2) - STEP**2 / 4 * factor.T @ HESSIAN @ factor
    expected = TEMPERATURE * linalg.block_diag(np.linalg.inv(HESSIAN), momentum)
    actual = stationary_covariance(lj.baoab(STEP, friction, **options))
    np.testing.assert_allclose(actual, expected, atol=1e-12)


def test_ula_follows_a_drift_that_is_no_gradient(x64):
    drift = lj.Drift(lambda x: -np.array([[1.0, 2.0], [-2.0, 2.0]]) @ x)
    actual = stationary_covariance(lj.ula(1e-6), drift)
    np.testing.assert_allclose(actual, [[7 / 9, 1 / 9], [1 / 9, 11 / 18]], 1e-4)


@pytest.mark.parametrize("metric", METRICS)
def test_mala_accepts_by_the_ratio_of_densities(metric, x64):
    matrix, options = settings(metric)
    integrator = lj.mala(STEP, **options)
    flat, _ = lj.flatten(TARGET, jnp.zeros(2))
    starts, normals = 2 * np.random.default_rng(0).normal(size=(2, 20, 2))

    def step(x, normal):
        return integrator.step(flat, integrator.init(flat, x), (normal, 1e-300))

    def log_flow(x, y):
        residual = y - x + STEP * x @ HESSIAN @ matrix
        move = stats.multivariate_normal.logpdf(residual, cov=2 * STEP * TEMPERATURE * matrix)
        return move - np.sum(x @ HESSIAN * x, 1) / (2 * TEMPERATURE)

    state, info = jax.jit(jax.vmap(step))(starts, normals)
    ends = np.asarray(state.position)
    expected = np.minimum(1, np.exp(log_flow(ends, starts) - log_flow(starts, ends)))
    assert (expected < 0.9).any()
    np.testing.assert_allclose(info.probability, expected, 1e-10)


def test_malt_keeps_the_target_at_a_step_that_rejects_often():
    covariance = TEMPERATURE * np.linalg.inv(HESSIAN)
    starts = np.random.default_rng(0).multivariate_normal(np.zeros(2), covariance, 2**16)
    integrator = lj.malt(1.3, 3.5, 0.5, **settings("dense")[1])
    trackers = {"acceptance": lj.Acceptance()}
    run = lj.simulate(KEY, TARGET, integrator, lj.Chains(starts), 20, trackers=trackers)
    assert 0.3 < run.tracked["acceptance"].rate[0] < 0.85
    whitened = np.linalg.solve(np.linalg.cholesky(covariance), np.asarray(run.position).T)
    np.testing.assert_allclose(np.cov(whitened), np.eye(2), atol=4 * (2 / len(starts)) ** 0.5)


def test_ula_with_a_step_of_one_half_has_variance_four_thirds():
    target = lj.Potential(lambda x: x**2 / 2)
    run = lj.simulate(KEY, target, lj.ula(0.5), 0.0, 50, num_chains=2**17)
    assert run.position.var() == pytest.approx(4 / 3, rel=4 * (2 / 2**17) ** 0.5)


def test_schedules_are_read_at_the_count_of_steps_taken():
    steps = optax.linear_schedule(0.5, 0.1, 4)
    integrator = lj.ula(steps, temperature=lambda step: 0.0 * step)
    run = lj.simulate(KEY, lj.Potential(lambda x: x**2 / 2), integrator, 1.0, 6, num_chains=1)
    assert run.position[0] == pytest.approx(0.5 * 0.6 * 0.7 * 0.8 * 0.9 * 0.9)
