import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import minimize_scalar

import langevin_jax as lj
from langevin_jax import flows

COSINE = lj.Potential(lambda x: jnp.sum(x**2 / 2 + 2 * jnp.cos(x)))


def square(x):
    return x @ x


def check(**changes):
    constants = {"growth": 1.0, "rate": 1.0, "offset": 4.0, "laplacian_bound": 2.0} | changes
    return flows.check_lyapunov(COSINE, square, flows.Grid(-10, 10, 101), **constants)


def test_rate_for_the_cosine_well():
    lowest = minimize_scalar(lambda x: x**2 / 2 + 2 * np.cos(x), (1, 2, 3)).fun
    oscillation = 6.5 + 2 * np.cos(13**0.5) - lowest
    result = check()
    assert not result.refuted
    assert "not proved" in str(result)
    expected = 1 / (1 + 4 * 7 * 13 * np.exp(oscillation) / np.pi**2)
    assert result.chi_square_rate == pytest.approx(expected, rel=1e-5)
    assert result.poincare < 0.20402773


@pytest.mark.parametrize(
    ("change", "condition"),
    [({"growth": 1.1}, 0), ({"offset": 1.0}, 1), ({"laplacian_bound": 1.9}, 2)],
)
def test_each_condition_can_be_refuted(change, condition):
    result = check(**change)
    assert result.refuted
    assert np.argmin(result.margins) == condition
    assert np.isnan(result.chi_square_rate)
    assert str(result).startswith("Refuted")
    if condition == 1:
        x = float(result.witnesses[1, 0])
        assert result.margins[1] == pytest.approx(x**2 - 4 * x * np.sin(x) + 1, rel=1e-5)


def test_bad_constants():
    with pytest.raises(ValueError, match="rate must be"):
        check(rate=-1.0)
    assert jax.jit(lambda rate: check(rate=rate))(-1.0).status == lj.Status.BAD_SETTING
