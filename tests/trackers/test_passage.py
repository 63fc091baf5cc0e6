import jax
import jax.numpy as jnp
import numpy as np
import pytest

import langevin_jax as lj
from benchmarks.barriers import exit_time_on_a_grid, exit_times
from langevin_jax.core.integrator import State
from langevin_jax.integrators import coupled, projected
from langevin_jax.trackers import Best, ExitTime, HittingTime

KEY = jax.random.key(0)


@pytest.mark.usefixtures("optimised")
def test_exit_times_from_a_well_approach_the_grid_solution():
    exact = exit_time_on_a_grid()
    errors = [
        [(x.mean[0] - exact) / x.standard_error[0] for x in exit_times(h, 4096).values()]
        for h in (0.016, 0.004, 0.001)
    ]
    bridged, plain = np.transpose(errors)
    assert np.abs(bridged[1:]).max() < 3
    assert plain[0] > plain[1] > plain[2]
    assert plain[1] > 3  # the crossings between steps matter


def test_the_bridge_knows_the_temperature_the_metric_and_the_constraints():
    """log x is a Brownian motion of diffusivity T M = 2, which leaves (-1, 1) in a mean of 1/4."""
    target = lj.Potential(lambda x: 4 * jnp.log(x), constraints=lj.positive)
    trackers = {"exit": ExitTime(lambda x: 7 * (jnp.abs(jnp.log(x)) - 1))}
    scheme = lj.ula(0.02, temperature=4.0, metric=0.5)
    result = lj.simulate(KEY, target, scheme, 1.0, 200, num_chains=2**14, trackers=trackers)
    record = result.tracked["exit"]
    assert abs(record.mean[0] - 0.25) < 4 * record.standard_error[0]


def test_a_wrapped_scheme_keeps_its_bridge():
    flat, x = lj.flatten(lj.Drift(jnp.negative), 1.0)
    scheme = lj.ula(0.1, temperature=3.0)
    for wrapped in (coupled(scheme), projected(scheme, jnp.abs)):
        assert wrapped.diffusivity(flat, State(x), 2 * x) == 12


def test_chains_that_still_wait_give_no_mean():
    starts, trackers = lj.Chains(jnp.array([2.0, 0.3, -0.7])), {"hit": HittingTime(lambda x: 1 - x)}
    scheme, drift = lj.ula(0.5, temperature=0), lj.Drift(jnp.ones_like)
    run = lj.simulate(KEY, drift, scheme, starts, 4, record_every=2, trackers=trackers)
    record = run.tracked["hit"]
    np.testing.assert_array_equal(record.times, [[0, 0], [0.75, 0.75], [np.inf, 1.75]])
    np.testing.assert_allclose(record.share, [2 / 3, 1])
    np.testing.assert_allclose(record.mean, [np.nan, 2.5 / 3])


def test_the_best_point_is_the_lowest_potential_of_any_step_with_no_jacobian():
    target = lj.Potential(lambda x: (x - 2) ** 2, constraints=lj.positive)
    trackers = {"best": Best(), "draws": lj.Draws()}
    run = lj.simulate(
        KEY, target, lj.mala(0.1), 4.0, 9, num_chains=5, record_every=1, trackers=trackers
    )
    best, values = run.tracked["best"], np.minimum((np.asarray(run.tracked["draws"]) - 2) ** 2, 4)
    np.testing.assert_allclose(best.chain_value, np.minimum.accumulate(values, 1), 1e-4, 1e-6)
    np.testing.assert_array_equal(best.value, best.chain_value.min(0))
    np.testing.assert_allclose((best.position - 2) ** 2, best.value, 1e-4, 1e-6)


@pytest.mark.parametrize(
    ("tracker", "message"),
    [(Best(), "function to minimise"), (Best(jnp.abs), "scalar"), (ExitTime(jnp.abs), "one value")],
)
def test_bad_input_is_refused_with_its_cause(tracker, message):
    drift, start = lj.Drift(jnp.negative), lj.Chains(jnp.ones((1, 2)))
    with pytest.raises(ValueError, match=message):
        lj.simulate(KEY, drift, lj.ula(0.1), start, 1, trackers={"x": tracker})
