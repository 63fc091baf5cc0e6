import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import langevin_jax as lj
from benchmarks.logistic import laplace
from benchmarks.logistic import log_likelihood as logistic
from langevin_jax.targets.rows import Rows

KEY = jax.random.key(0)
POINTS = np.sort(np.random.default_rng(0).normal(size=1000))
POINTS = 3 + (POINTS - POINTS.mean()) / POINTS.std()


def unit_normal(mean, point):
    return -((point - mean) ** 2) / 2


def normal_prior(weights):
    return -jnp.sum(weights**2) / 2


@given(st.integers(1, 2**31 - 1), st.integers(0, 2**64 - 1))
def test_rows_are_the_floor_of_a_uniform_number_times_their_count(count, bits):
    rows, (high, low) = Rows(count=count), map(jnp.uint32, divmod(bits, 2**32))
    assert rows.scale(high, low) == bits * count >> 64
    assert rows.scale(high) == (bits >> 32) * count >> 32


@pytest.mark.smoke
@pytest.mark.parametrize("centre", [None, np.array([0.5, 1.0])])
def test_the_gradient_is_unbiased_over_all_batches_and_the_prior_is_not_scaled(centre):
    features, labels = np.array([[1.0, 2], [-1, 0.5], [0.3, -2]]), np.array([1.0, 0, 0])
    target = lj.Minibatch(logistic, normal_prior, (features, labels), 2, centre=centre)
    weights, batches = np.float32([0.2, -0.7]), np.array([*itertools.product(range(3), repeat=2)])
    estimate = jax.jit(jax.vmap(lambda x, rows: target.at(0, rows).gradient(x), (None, 0)))
    expected = weights + (1 / (1 + np.exp(-features @ weights)) - labels) @ features
    np.testing.assert_allclose(estimate(weights, batches).mean(0), expected, 1e-5)
    np.testing.assert_allclose(jax.jit(target.full.gradient)(weights), expected, 1e-5)
    if centre is not None:
        assert np.ptp(estimate(np.float32(centre), batches), axis=0).max() < 1e-5


@pytest.mark.parametrize("batch_size", [100, 300])
@pytest.mark.usefixtures("optimised")
def test_sgld_on_sorted_points_has_its_exact_law(batch_size):
    target, h = lj.Minibatch(unit_normal, None, POINTS, batch_size), 1e-5
    trackers = {"moments": lj.TimeAverage(lambda x: (x - 3, (x - 3) ** 2), burn_in=500)}
    run = lj.simulate(KEY, target, lj.ula(h), 3.1, 4000, num_chains=320, trackers=trackers)
    (mean, variance), errors = run.tracked["moments"].mean, run.tracked["moments"].standard_error
    expected = (2 * h + h**2 * 1000**2 / batch_size) / (1 - (1 - 1000 * h) ** 2)
    assert batch_size != 100 or expected == pytest.approx(1.055e-3, 1e-3)
    assert abs(mean[0]) < 4 * errors[0][0]
    assert abs(variance[0] - expected) < 4 * errors[1][0] < 0.055 * expected


def test_chains_share_a_batch_only_when_asked():
    def ends(shared):
        target = lj.Minibatch(unit_normal, None, POINTS, 10, shared=shared)
        return lj.simulate(KEY, target, lj.ula(1e-4, temperature=0), 3.0, 3, num_chains=20).position

    assert len(np.unique(ends(False))) == 20
    assert len(np.unique(ends(True))) == 1


@pytest.mark.usefixtures("optimised")
def test_sgld_and_sghmc_with_control_variates_match_the_full_posterior_of_a_million_rows():
    data = lj.examples.synthetic_classification(KEY, 10**6, 3)
    mode, covariance = laplace(data)
    scale = np.sqrt(covariance.diagonal())
    target = lj.Minibatch(logistic, normal_prior, data, 16, centre=mode + scale)
    for scheme in (lj.ula(0.02, metric=covariance), lj.integrators.ubu(0.05, metric=covariance)):
        run = lj.simulate(KEY, target, scheme, target.centre, 300, num_chains=1024)
        whitened = (np.asarray(run.position, float) - mode) / scale
        assert np.abs(whitened.mean(0)).max() < 4 / 1024**0.5
        assert np.abs(whitened.std(0) - 1).max() < 4 / 2048**0.5


def test_the_work_of_a_step_does_not_depend_on_the_rows():
    def operations(rows):
        target = lj.Minibatch(unit_normal, None, np.ones(rows, np.float32), 10)
        step = jax.jit(lambda t: t.at(0, lj.draw_noise(KEY, t.noise())).gradient(1.0))
        return step.lower(target).cost_analysis()["flops"]

    # Under 2^17 rows, picking one takes a few operations fewer.
    assert operations(200_000) == operations(2_000_000)


def test_constraints_and_data_for_each_chain_reach_the_posterior():
    def poisson(rate, count, exposure):
        return count * jnp.log(rate) - exposure * rate

    target = lj.Minibatch(poisson, None, np.full(50, 2.0), 5, constraints=lj.positive)
    exposures = np.repeat([1.0, 4.0], 2048)
    run = lj.simulate(KEY, target, lj.ula(1e-3), 1.0, 300, chain_data=exposures)
    np.testing.assert_allclose((run.position * 50 * exposures).mean(), 101, atol=4 * 10.4 / 64)


@pytest.mark.parametrize(
    ("likelihood", "prior"),
    [
        (unit_normal, lambda x: jnp.where(x > 3, 0, -jnp.inf)),
        (lambda x, point: jnp.where(x > point - 3, -x, -jnp.inf), None),  # few rows can tell
    ],
)
def test_leaving_the_support_is_a_failure(likelihood, prior):
    target = lj.Minibatch(likelihood, prior, POINTS, 10)
    with pytest.raises(lj.DivergenceError, match="left the support"):
        lj.simulate(KEY, target, lj.ula(1e-5), 3.3, 300, num_chains=4)


def run(scheme, likelihood=unit_normal, start=3.0, **options):
    target = lj.Minibatch(likelihood, None, POINTS, 10, **options)
    return lj.simulate(KEY, target, scheme, start, 1, num_chains=1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lj.Minibatch(unit_normal, None, POINTS, 1001), "batch_size"),
        (lambda: lj.Minibatch(unit_normal, None, (POINTS, POINTS[1:]), 1), "same leading axis"),
        (lambda: lj.Minibatch(unit_normal, POINTS, POINTS, 1), "log_prior must be"),
        (lambda: lj.Minibatch(unit_normal, None, [1.0, np.nan], 1, centre=0.0), "not finite"),
        (lambda: run(lj.mala(0.1)), "Metropolis"),
        (lambda: run(lj.integrators.coupled(lj.ula(0.1))), "noise of its own"),
        (lambda: run(lj.ula(0.1), start=jnp.ones(2)), "must return a scalar"),
        (lambda: run(lj.ula(0.1), lambda x, y: x.sum(), centre=jnp.ones(2)), "centre has shape"),
    ],
)
def test_bad_input_is_refused_with_its_cause(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
