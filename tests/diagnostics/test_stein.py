import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import signal

import langevin_jax as lj
from langevin_jax.diagnostics import stein, stein_discrepancy, stein_identities

NORMAL = lj.Potential(lambda x: jnp.sum(x**2) / 2)


def sticky_normals(seed, shape=(64, 32, 2)):
    """Exact draws, each correlated 0.8 with the one before."""
    noise = np.random.default_rng(seed).normal(size=shape)
    noise[:, 0] /= 0.6
    return signal.lfilter([0.6], [1, -0.8], noise, 1)


def test_errors_are_calibrated_on_correlated_draws():
    runs = [sticky_normals(seed) for seed in range(40)]
    identities = [stein_identities(NORMAL, draws) for draws in runs]
    discrepancies = [stein_discrepancy(NORMAL, draws) for draws in runs]
    assert np.std([x.gradient / x.gradient_error for x in identities]) == pytest.approx(1, abs=0.25)
    gaps = [(x.product - np.eye(2)) / x.product_error for x in identities]
    assert np.std(gaps) == pytest.approx(1, abs=0.25)
    squares = np.array([x.squared for x in discrepancies])
    assert abs(squares.mean()) < 3 * squares.std() / 40**0.5
    assert 0.6 < np.mean([x.error for x in discrepancies]) / squares.std() < 1.8
    assert all(x.passed for x in identities + discrepancies)


@pytest.mark.smoke
@pytest.mark.parametrize("spoil", [lambda x: x + 0.5, lambda x: 1.5 * x, lambda x: x * np.nan])
def test_wrong_draws_fail(spoil):
    draws = spoil(sticky_normals(0))
    assert not stein_identities(NORMAL, draws).passed
    assert not stein_discrepancy(NORMAL, draws).passed


def test_the_discrepancy_matches_its_definition(x64, monkeypatch):
    monkeypatch.setattr(stein, "TILE", 2)
    draws, target = sticky_normals(1, (17, 3, 2)), lj.examples.cosine_well(2).target

    def kernel(x, y):
        return (1 + jnp.sum((x - y) ** 2) / 0.7**2) ** -0.5

    def stein_kernel(x, y):
        s, t = target.drift(x) / 2, target.drift(y) / 2
        slopes, mixed = jax.grad(kernel, (0, 1))(x, y), jax.jacfwd(jax.grad(kernel), 1)(x, y)
        return s @ t * kernel(x, y) + s @ slopes[1] + t @ slopes[0] + jnp.trace(mixed)

    pairwise = jax.jit(jnp.vectorize(stein_kernel, signature="(d),(d)->()"))
    means = pairwise(draws[:, :, None, None], draws).mean((1, 3))
    found = stein_discrepancy(target, draws, temperature=2.0, length_scale=0.7)
    assert found.squared == pytest.approx(float(means[~np.eye(17, dtype=bool)].mean()), rel=1e-9)


def test_one_chain_with_constraints_and_a_temperature():
    target = lj.Potential(lambda x: x["rate"], constraints={"rate": lj.positive})
    draws = {"rate": np.random.default_rng(0).exponential(3.0, (1, 5003))}
    found = stein_identities(target, draws, temperature=3.0, diagonal=True)
    assert found.passed
    assert found.product == pytest.approx([3], abs=0.5)
    assert not stein_identities(target, draws, temperature=2.0, diagonal=True).passed


def test_a_run_of_a_non_reversible_drift_shows_its_step_size_bias():
    example = lj.examples.linear_drift()

    def check(h):
        run = lj.simulate(
            jax.random.key(0),
            example.target,
            lj.ula(h),
            example.position,
            round(5 / h),
            num_chains=4099,
        )
        return stein_identities(example.target, run).passed

    assert check(0.005)
    assert not check(0.1)
    with pytest.raises(ValueError, match="stein_identities"):
        stein_discrepancy(example.target, sticky_normals(0))
    with pytest.raises(ValueError, match="16 draws"):
        stein_identities(NORMAL, np.zeros((2, 5)))
