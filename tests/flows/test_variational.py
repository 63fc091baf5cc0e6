import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import gammaln

import langevin_jax as lj
from langevin_jax import flows

COSINE = lj.Potential(lambda x: jnp.sum(x**2 / 2 + 2 * jnp.cos(x)))


@pytest.mark.parametrize("method", ["newton", "gradient_descent", "forward_backward"])
def test_every_method_ends_at_the_rest_point_of_the_cosine_well(x64, method):
    fit = flows.gaussian_vi(COSINE, 1.0, method=method, initial_scale=0.5, tolerance=1e-8)
    assert fit.mean == pytest.approx(0, abs=1e-6)
    assert fit.variance == pytest.approx(2.440640, abs=1e-6)
    assert fit.num_steps < 100


@pytest.mark.smoke
def test_a_constrained_pytree_with_very_different_scales():
    scales = np.array([0.01, 1.0, 100.0])

    def log_density(x):
        log_normal = -((jnp.log(x["rate"]) - 1) ** 2) / (2 * 0.09) - jnp.log(x["rate"])
        return log_normal - jnp.sum(((x["w"] - 5) / scales) ** 2) / 2

    target = lj.LogDensity(log_density, constraints={"rate": lj.positive})
    fit = flows.gaussian_vi(target, {"rate": 1, "w": [0, 0, 0]})
    assert fit.converged
    assert np.all(np.abs(fit.mean["w"] - 5) < 2e-3 * scales)
    np.testing.assert_allclose(fit.variance["w"], scales**2, rtol=2e-3)
    assert fit.mean["rate"] == pytest.approx(np.exp(1.045), rel=2e-3)
    assert fit.elbo == pytest.approx(2 * np.log(2 * np.pi) + np.log(0.3), abs=1e-3)  # log Z
    rates = fit.sample(jax.random.key(0), 10_000)["rate"]
    assert np.log(rates).std() == pytest.approx(0.3, abs=4 * 0.3 / np.sqrt(20_000))


def test_derivative_in_the_data_even_from_a_start_at_rest(x64):
    # For Gamma(a) in log coordinates, the best Gaussian is N(log a - 1/(2a), 1/a).
    def summary(shape):
        target = lj.Potential(lambda u: jnp.sum(jnp.exp(u) - shape * u))
        fit = flows.gaussian_vi(target, jnp.full(3, np.log(4) - 1 / 8), initial_scale=0.5)
        return jnp.stack([fit.mean[0], fit.variance[1], fit.elbo / 3]), fit

    slopes, fit = jax.jit(jax.jacrev(summary, has_aux=True))(4.0)
    assert fit.num_steps == 1
    assert fit.elbo / 3 < gammaln(4.0)
    np.testing.assert_allclose(slopes, [1 / 4 + 1 / 32, -1 / 16, np.log(4) - 1 / 8], rtol=1e-6)


@pytest.mark.parametrize("name", ["german_credit_logistic", "nes2000"])
def test_means_of_real_posteriors(posteriors, name):
    potential, dimension, constrain = posteriors.POSTERIORS[name]()
    fit = flows.gaussian_vi(lj.Potential(potential), jnp.zeros(dimension))
    draws = jax.jit(lambda f: jax.vmap(constrain)(f.sample(jax.random.key(0), 20_000)))(fit)
    reference = json.loads((posteriors.directory(name) / "reference.json").read_text())
    for key, values in draws.items():
        truth = reference["params"][key]
        assert np.all(
            np.abs(np.mean(values, 0) - np.array(truth["mean"])) < 0.1 * np.array(truth["sd"])
        )
        np.testing.assert_allclose(np.std(values, 0), truth["sd"], rtol=0.15)


def test_a_potential_with_kinks():
    fit = flows.gaussian_vi(lj.Potential(lambda x: jnp.sum(jnp.abs(x))), jnp.ones(5))
    # E |Z| from 128 draws of fixed variance errs by 2.4%, and the variance by twice that.
    np.testing.assert_allclose(fit.variance, np.pi / 2, rtol=3 * 0.048)
    np.testing.assert_allclose(fit.mean, 0, atol=0.05)


def test_failures():
    def fit(sign, start):
        return flows.gaussian_vi(lj.Potential(signed, sign), start)

    def signed(x, sign):
        return sign * x**2 + 0 * jnp.log(x + 50)

    with pytest.raises(flows.NotConvergedError, match="sign is reversed"):
        fit(-1.0, 1.0)
    with pytest.raises(ValueError, match="not finite at or near the start"):
        fit(1.0, -60.0)
    fits = jax.vmap(fit)(jnp.array([1.0, -1.0]), jnp.ones(2))
    assert fits.status.tolist() == [lj.Status.OK, lj.Status.NOT_CONVERGED]
    assert np.isnan(fits.mean).tolist() == [False, True]
    with pytest.raises(TypeError, match="no density"):
        flows.gaussian_vi(lj.Drift(jnp.negative), 0.0)
    with pytest.raises(ValueError, match="method must be"):
        flows.gaussian_vi(COSINE, 0.0, method="adam")
    with pytest.raises(ValueError, match="at most 2,048"):
        flows.gaussian_vi(COSINE, np.zeros(5000))
