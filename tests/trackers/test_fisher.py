import jax
import jax.numpy as jnp
import numpy as np
import pytest

import langevin_jax as lj

KEY = jax.random.key(0)
CHAINS, COPIES = 2**14, 4


def well(x, amplitude):
    return jnp.sum(x**2 / 2 + amplitude * jnp.cos(x))


def fisher(target, integrator, starts, steps, variance=0.0):
    trackers = {"fisher": lj.FisherInformation(variance)}
    run = lj.simulate(KEY, target, integrator, lj.Chains(starts), steps, trackers=trackers)
    return jax.tree.map(lambda x: float(x[0]), run.tracked["fisher"])


@pytest.mark.parametrize(
    ("amplitude", "mean", "variance", "step_size", "exact"),
    [
        (0.0, 1, 0.25, 0.1, 1.047065),
        (0.0, 1, 0.25, 0.01, 1.106357),
        (0.0, 2, 0.0, 0.01, 1.148934),
        (2.0, 0, 1.0, 0.02, 0.827568),
        (2.0, 0, 1.0, 0.01, 0.840045),
        (2.0, 1, 0.0, 0.01, 1.082211),
    ],
)
def test_the_exact_information_at_time_one_lies_between(
    amplitude, mean, variance, step_size, exact
):
    """The exact values are of one coordinate's law, propagated on a grid."""
    starts = np.random.default_rng(0).normal(mean, variance**0.5, (CHAINS, COPIES))
    target = lj.Potential(well, amplitude)
    found = fisher(target, lj.ula(step_size), starts, round(1 / step_size), variance)
    exact *= COPIES
    assert found.lower - 4 * found.lower_error < exact < found.upper + 4 * found.upper_error + 1e-4
    assert 0.8 * exact < found.lower
    assert found.upper < 1.4 * exact
    assert 0 < found.lower_error < 0.02 * exact
    if not amplitude:
        assert found.upper == pytest.approx(exact, rel=1e-5)
        assert found.lower == pytest.approx(exact, abs=4 * found.lower_error)


def linear(x, matrix):
    return -matrix @ x


@pytest.mark.parametrize("matrix", [[[1, 0], [0, 3]], [[1, 2], [-1, 2]]], ids=["axes", "rotating"])
def test_temperature_and_a_diagonal_metric(matrix):
    matrix, metric, covariance = np.float32(matrix), np.diag([0.5, 2]), np.zeros((2, 2))
    transition = np.eye(2) - 0.02 * metric @ matrix
    for _ in range(50):
        covariance = transition @ covariance @ transition.T + 2 * 0.02 * 3 * metric
    exact = np.trace(np.linalg.inv(covariance))
    integrator = lj.ula(0.02, temperature=3.0, metric=metric.diagonal())
    found = fisher(lj.Drift(linear, matrix), integrator, np.ones((CHAINS, 2)), 50)
    assert found.lower - 4 * found.lower_error < exact < found.upper + 4 * found.upper_error + 1e-5
    assert found.upper < exact * (2 if matrix[0, 1] else 1 + 1e-4)


def test_bounds_are_trivial_without_a_recursion_or_enough_chains():
    found = fisher(lj.Potential(well, 0.0), lj.baoab(0.1), np.ones((31, 1)), 5)
    assert (found.lower, found.upper) == (0, np.inf)
