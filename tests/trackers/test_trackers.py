"""Each tracker against NumPy on the draws of the same run."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import langevin_jax as lj

KEY = jax.random.key(0)
CHAINS, STEPS = 45, 20


def step_size(step):
    return 0.9 / (1 + 0.1 * step)


def observable(x):
    return {"square": x**2, "is_positive": x[0] > 0}


def potential(x):
    return jnp.sum(x**2) / 2 + x[0] * x[1] / 3


@functools.cache
def tracked():
    trackers = {
        "draws": lj.Draws(),
        "values": lj.Draws(potential),
        "moments": lj.Moments(covariance=True, powers=(1, 2.5, 4)),
        "gradients": lj.GradientMoments(),
        "acceptance": lj.Acceptance(),
        "histogram": lj.Histogram(-1, 1.5, 5),
        "roots": lj.Histogram(0, 1, 2, lambda x: jnp.sqrt(jnp.stack([x[0], x[1] ** 2]))),
        "average": lj.TimeAverage(observable, burn_in=4),
    }
    run = lj.simulate(
        KEY, lj.Potential(potential), lj.mala(step_size), np.ones(2), STEPS, num_chains=CHAINS,
        record_every=1, trackers=trackers, block_size=8, threads=2,
    )  # fmt: skip
    return np.asarray(run.tracked["draws"], float), run.tracked


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


def test_moments():
    draws, results = tracked()
    moments = results["moments"]
    assert_close(moments.mean, draws.mean(0))
    assert_close(moments.variance, draws.var(0))
    assert_close(moments.covariance, [np.cov(x.T, ddof=0) for x in draws.swapaxes(0, 1)])
    for power in (1, 2.5, 4):
        assert_close(moments.norm_moments[power], (np.linalg.norm(draws, axis=2) ** power).mean(0))


def test_gradient_moments_and_draws_of_a_function():
    draws, results = tracked()
    gradients = draws + draws[..., ::-1] / 3
    for power in (2, 4):
        expected = (np.linalg.norm(gradients, axis=2) ** power).mean(0)
        assert_close(results["gradients"][power], expected)
    assert_close(results["values"], (gradients * draws).sum(2) / 2)


def test_acceptance():
    draws, results = tracked()
    moved = np.diff(draws[..., 0], prepend=1) != 0
    assert not moved.all()
    assert_close(results["acceptance"].rate, moved.mean(0).cumsum() / np.arange(1, STEPS + 1))


def test_histogram():
    draws, results = tracked()
    histogram = results["histogram"]
    assert_close(histogram.edges, np.linspace(-1, 1.5, 6))
    counts = np.apply_along_axis(lambda x: np.histogram(x, histogram.edges)[0], 0, draws)
    assert_close(histogram.density, np.moveaxis(counts, 0, -1) / (CHAINS * 0.5))
    assert_close(histogram.below, (draws < -1).mean(0))
    assert_close(histogram.above, (draws >= 1.5).mean(0))
    assert np.isnan(results["roots"].above[-1]).tolist() == [True, False]


def test_time_average_weights_steps_by_their_size():
    draws, results = tracked()
    average, weights = results["average"], step_size(np.arange(4, STEPS))
    for name, values in [("square", draws**2), ("is_positive", draws[..., 0] > 0)]:
        own = np.average(values[:, 4:], 1, weights)
        assert_close(average.mean[name][-1], own.mean(0))
        assert_close(average.standard_error[name][-1], own.std(0, ddof=1) / CHAINS**0.5)
        assert np.isnan(average.mean[name][:4]).all()


def test_the_error_of_one_chain_is_that_of_its_autocorrelated_mean():
    """Each of the 400 coordinates is an independent trial."""
    target, trackers = lj.Potential(lambda x: jnp.sum(x**2) / 2), {"average": lj.TimeAverage()}

    def average(steps):
        run = lj.simulate(
            KEY, target, lj.ula(0.2), np.zeros(400), steps, num_chains=1, trackers=trackers
        )
        return run.tracked["average"]

    exact = (2 / (0.2 * 10_000)) ** 0.5
    found = average(10_000)
    assert np.mean(found.standard_error**2) ** 0.5 == pytest.approx(exact, rel=0.04)
    assert np.std(found.mean) == pytest.approx(exact, rel=4 / 800**0.5)
    assert np.isnan(average(1).standard_error).all()


FAR = lj.Potential(lambda x: ((x - 1e4) / 0.1) ** 2 / 2)


def value_and_square(x):
    return x, (x - 1e4) ** 2


def test_float32_moments_far_from_zero():
    run = lj.simulate(
        KEY, FAR, lj.baoab(0.1, 10), 1e4, 129, num_chains=2**17, trackers={"m": lj.Moments()}
    )
    assert run.tracked["m"].variance[0] == pytest.approx(0.01, rel=0.02)
    assert run.tracked["m"].variance[0] == pytest.approx(np.var(run.position.tolist()), rel=1e-3)
    assert run.tracked["m"].mean[0] == pytest.approx(1e4, abs=0.003)


@pytest.mark.usefixtures("optimised")
def test_a_float32_average_of_more_than_two_to_the_24_steps():
    trackers = {"average": lj.TimeAverage(value_and_square)}
    run = lj.simulate(
        KEY, FAR, lj.baoab(0.1, 10), 1e4, 2**24 + 2**22, num_chains=1, trackers=trackers
    )
    mean, variance = run.tracked["average"].mean
    assert mean[0] == pytest.approx(1e4, abs=0.003)
    assert variance[0] == pytest.approx(0.01, rel=0.02)
    assert run.tracked["average"].standard_error[0][0] < 0.005
