import jax
import numpy as np
import pytest
from scipy.linalg import expm

from langevin_jax import theory
from langevin_jax.numerics import gaussian
from langevin_jax.theory import Gaussian

ROTATING = np.array([[1.0, 2.0], [-2.0, 2.0]])
MATRICES = {"stable": ROTATING, "unstable": -ROTATING / 4, "singular": np.array([[0, 3.0], [0, 0]])}
MEAN = np.array([0.5, -1.0])


def start():
    return Gaussian.of(np.array([1.0, 0.0]))


def test_non_reversible_reference_values(x64):
    p = theory.ula_law(ROTATING, start(), 0.01, 100)
    q = theory.diffusion_law(ROTATING, start(), 1.0)
    assert jax.jit(gaussian.kl)(p, q) == pytest.approx(2.248636e-4, 1e-6)
    assert jax.jit(gaussian.wasserstein2_squared)(p, q) == pytest.approx(1.821634e-4, 1e-6)
    settled = [[7 / 9, 1 / 9], [1 / 9, 11 / 18]]
    np.testing.assert_allclose(theory.stationary_law(ROTATING).covariance, settled)
    np.testing.assert_allclose(theory.diffusion_law(ROTATING, start(), 1e6).covariance, settled)


@pytest.mark.parametrize("name", MATRICES)
def test_laws_match_the_matrix_exponential_and_the_plain_recursion(x64, name):
    matrix, identity = MATRICES[name], np.eye(2)
    block = expm(1.7 * np.block([[matrix, 2 * identity], [0 * identity, -matrix.T]]))
    flow = block[2:, 2:].T
    found = theory.diffusion_law(matrix, start(), 1.7, MEAN)
    np.testing.assert_allclose(found.mean, MEAN + flow @ ([1, 0] - MEAN), 1e-11, 1e-14)
    np.testing.assert_allclose(found.covariance, flow @ flow.T + flow @ block[:2, 2:], 1e-11)

    laws, step = theory.ula_law(matrix, start(), 0.1, np.arange(14), MEAN), identity - 0.1 * matrix
    mean, covariance = np.array([1.0, 0.0]), identity
    for found in zip(np.asarray(laws.mean), np.asarray(laws.covariance), strict=True):
        np.testing.assert_allclose(found[0], mean, atol=1e-12)
        np.testing.assert_allclose(found[1], covariance, atol=1e-12)
        mean, covariance = MEAN + step @ (mean - MEAN), step @ covariance @ step.T + 0.2 * identity


def test_float32_survives_a_billion_tiny_steps():
    law = theory.ula_law(1.0, Gaussian.of(2.0, 0.0), 1e-9, 10**9)
    assert law.mean.dtype == np.float32
    found = float(law.mean[0]), float(law.covariance[0, 0])
    assert found == pytest.approx((2 / np.e, 1 - np.e**-2), 1e-5)


def test_unstable_laws_are_refused_or_nan(x64):
    with pytest.raises(ValueError, match="eigenvalue"):
        theory.stationary_law([[0.0, 1.0], [-1.0, 0.0]])
    with pytest.raises(ValueError, match="stable"):
        theory.stationary_law(ROTATING, step_size=0.6)
    laws = jax.vmap(lambda h: theory.stationary_law(ROTATING, step_size=h))(np.array([0.4, 0.6]))
    late = theory.ula_law(ROTATING, start(), 0.4, 10_000)
    np.testing.assert_allclose(laws.covariance[0], late.covariance)
    assert np.isnan(laws.covariance[1]).all()


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: theory.diffusion_law(ROTATING, start(), -1.0), "time >= 0"),
        (lambda: theory.diffusion_law(np.eye(3), start(), 1.0), "dimension 2"),
        (lambda: theory.ula_law(ROTATING, start(), 0.1, 2.5), "whole"),
        (lambda: theory.ula_law(ROTATING, start(), 0.1, 2**31), "num_steps"),
        (lambda: theory.ula_law(ROTATING, MEAN, 0.1, 2), "Gaussian"),
    ],
)
def test_bad_input_is_refused(x64, call, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        call()
