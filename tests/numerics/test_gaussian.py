import decimal

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from jax.test_util import check_grads

from langevin_jax.numerics import gaussian
from langevin_jax.numerics.gaussian import Gaussian
from langevin_jax.numerics.matrices import matrix_inverse_sqrt, matrix_sqrt

pytestmark = pytest.mark.usefixtures("x64")


def pair():
    return (
        Gaussian.of([0.3, -0.2], [[0.8, 0.3], [0.3, 0.6]]),
        Gaussian.of([0.0, 0.1], [[1.0, -0.2], [-0.2, 1.5]]),
    )


@jax.jit
def summary(p, q):
    return {
        "kl": gaussian.kl(p, q),
        "chi_square": gaussian.chi_square(p, q),
        "relative_fisher": gaussian.relative_fisher(p, q),
        "fisher": gaussian.fisher_information(p),
        "second": gaussian.second_moment(p),
        "fourth": gaussian.fourth_moment(p),
        "w2": gaussian.wasserstein2(p, q),
    }


def test_closed_forms_match_quadrature():
    p, q = pair()
    axis = np.linspace(-12, 12, 241)
    x = np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)
    log_p, log_q = (np.asarray(jax.jit(Gaussian.log_density)(law, x)) for law in (p, q))
    score_p, score_q = (
        (np.asarray(law.mean) - x) @ np.linalg.inv(law.covariance) for law in (p, q)
    )
    integrands = {
        "kl": log_p - log_q,
        "chi_square": np.expm1(log_p - log_q),
        "relative_fisher": np.sum((score_p - score_q) ** 2, -1),
        "fisher": np.sum(score_p**2, -1),
        "second": np.sum(x**2, -1),
        "fourth": np.sum(x**2, -1) ** 2,
    }
    got = summary(p, q)
    for name, values in integrands.items():
        assert got[name] == pytest.approx(0.01 * np.exp(log_p) @ values, rel=1e-9), name
    cross = np.sqrt(np.linalg.eigvals(np.asarray(p.covariance) @ np.asarray(q.covariance))).sum()
    assert got["w2"] ** 2 == pytest.approx(0.18 + 1.4 + 2.5 - 2 * cross, rel=1e-12)


def test_close_and_singular_laws_keep_their_digits():
    unit, gap = Gaussian.of([0.0, 0.0]), 2.0**-33
    close = summary(Gaussian.of([0.0, 0.0], 1 + gap), unit)
    expected = {"kl": 1 / 2, "chi_square": 1, "relative_fisher": 2}
    for name, factor in expected.items():
        assert close[name] / gap**2 == pytest.approx(factor, rel=1e-8), name
    assert close["w2"] / gap == pytest.approx(0.5**0.5, rel=1e-5)
    narrow = summary(Gaussian.of([0.0, 0.0], 1e-30), unit)
    assert narrow["kl"] == pytest.approx(30 * np.log(10) - 1)
    point = summary(Gaussian.of([1.0, 0.0], 0.0), unit)
    assert all(point[name] == np.inf for name in [*expected, "fisher"])
    assert point["w2"] == pytest.approx(3**0.5)
    assert summary(Gaussian.of([0.0, 0.0], [1.0, 2.5]), unit)["chi_square"] == np.inf


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_excess_over_a_logarithm_keeps_its_digits_throughout(dtype, x64):
    points = np.array([-0.9, -0.501, -0.499, -0.1, -1e-6, 1e-12, 0.11, 0.499, 0.501, 3], dtype)
    with decimal.localcontext(prec=60):
        exact = [float(x - (1 + x).ln()) for x in map(decimal.Decimal, points.tolist())]
    found = jax.jit(gaussian.excess_over_log1p)(points)
    np.testing.assert_allclose(found, exact, 8 * np.finfo(dtype).eps)


def test_derivatives_survive_repeated_eigenvalues():
    def total(matrix):
        p = Gaussian(jnp.ones(2), (matrix + matrix.T) / 2)
        values = summary(p, Gaussian(jnp.zeros(2), 1.5 * jnp.eye(2)))
        return sum(values.values()) + jnp.sum(matrix_inverse_sqrt(p.covariance))

    check_grads(jax.jit(total), (jnp.eye(2),), order=1, modes=["rev"])
    covariance = pair()[0].covariance
    np.testing.assert_allclose(matrix_sqrt(covariance), scipy.linalg.sqrtm(np.array(covariance)))


@pytest.mark.parametrize(
    ("covariance", "message"),
    [
        ([1.0, 1.0, 1.0], "shape"),
        ([1.0, np.nan], "finite"),
        ([[1.0, 0.5], [0.0, 1.0]], "symmetric"),
        ([[1.0, 2.0], [2.0, 1.0]], "negative eigenvalue"),
    ],
)
def test_bad_covariances_are_refused(covariance, message):
    with pytest.raises(ValueError, match=message):
        Gaussian.of([0.0, 0.0], covariance)


def test_points_that_would_only_broadcast_are_refused():
    with pytest.raises(ValueError, match=r"\(\.\.\., 2\)"):
        Gaussian.of([0.0, 0.0]).density(np.zeros((5, 1)))
    with pytest.raises(TypeError, match="sequence"):
        Gaussian(np.zeros((2, 2)), np.stack([np.eye(2)] * 2)).density(np.zeros(2))
