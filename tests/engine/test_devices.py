"""Chains on several devices. conftest.py creates eight CPU devices."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

import langevin_jax as lj
from benchmarks import traffic

KEY = jax.random.key(0)
WELL = lj.Potential(lambda x, centre: jnp.sum((x - centre) ** 2 / 2 + jnp.cos(x)))
NORMAL = lj.Potential(lambda x: jnp.sum(x**2) / 2)
TRACKERS = {
    "moments": lj.Moments(covariance=True),
    "fisher": lj.FisherInformation(),
    "draws": lj.Draws(),
    "histogram": lj.Histogram(-4, 4, 4),
}


def create_mesh(count):
    return jax.make_mesh((count,), ("chains",), devices=jax.devices("cpu")[:count])


def assert_close(actual, expected):
    chex.assert_trees_all_close(*jax.device_get((actual, expected)), rtol=2e-4, atol=2e-5)


def run_simulation(start=np.zeros(2), steps=7, key=KEY, **options):  # noqa: B008
    centres = np.linspace(-1, 1, 37)
    options |= {"record_every": 3, "trackers": TRACKERS, "chain_data": centres}
    return lj.simulate(key, WELL, lj.ula(0.1), start, steps, **options)


@pytest.fixture(scope="module")
def single_device_run():
    return run_simulation()


@pytest.mark.parametrize("count", [1, 2, pytest.param(8, marks=pytest.mark.smoke)])
def test_paths_and_statistics_do_not_depend_on_the_devices(single_device_run, count):
    run = run_simulation(mesh=create_mesh(count), block_size=7 if count == 2 else None)
    assert len(run.position.sharding.device_set) == count
    assert_close(
        (run.position, run.tracked), (single_device_run.position, single_device_run.tracked)
    )


def test_a_run_resumes_on_other_devices(single_device_run):
    first = run_simulation(steps=3, mesh=create_mesh(8))
    second = run_simulation(first.state, 4, None, mesh=create_mesh(2))
    assert_close(second.position, single_device_run.position)
    assert_close(second.tracked["fisher"].upper, single_device_run.tracked["fisher"].upper[1:])


def test_devices_may_outnumber_the_chains_and_a_large_offset_costs_no_accuracy():
    starts = 1e4 + np.float32([0, 0.125, 0.25])
    trackers = {"moments": lj.Moments()}
    run = lj.simulate(
        KEY, NORMAL, lj.ula(0.1), lj.Chains(starts), 0, trackers=trackers, mesh=create_mesh(8)
    )
    assert_close(run.tracked["moments"].variance[0], starts.var())


@pytest.mark.parametrize(
    "kind", [AxisType.Auto, pytest.param(AxisType.Explicit, marks=pytest.mark.smoke)]
)
def test_a_sharded_start_is_followed_eagerly_and_under_jit_and_grad(kind):
    mesh = Mesh(np.reshape(jax.devices("cpu")[:4], (2, 2)), ("a", "b"), axis_types=(kind,) * 2)
    sharding = NamedSharding(mesh, PartitionSpec(("a", "b")))
    starts = np.linspace(-1, 1, 24, dtype=np.float32).reshape(12, 2)
    sharded = jax.device_put(starts, sharding)

    def compute_variance(step_size, starts):
        trackers = {"moments": lj.Moments()}
        run = lj.simulate(KEY, NORMAL, lj.ula(step_size), lj.Chains(starts), 5, trackers=trackers)
        return run.tracked["moments"].variance.sum(), run.position - starts

    value_and_gradient = jax.jit(jax.value_and_grad(compute_variance, has_aux=True))
    expected, actual = value_and_gradient(0.1, starts), value_and_gradient(0.1, sharded)
    with jax.set_mesh(mesh):
        eager = compute_variance(0.1, sharded)
    assert_close((actual, eager), (expected, expected[0]))
    for displacement in (actual[0][1], eager[1]):
        assert displacement.sharding.is_equivalent_to(sharding, 2)


def test_a_failure_on_one_device_reports_its_chain_and_step():
    starts = lj.Chains(np.where(np.arange(16) == 13, 10.0, 0))
    with pytest.raises(lj.DivergenceError) as caught:
        lj.simulate(
            KEY, lj.Potential(lambda x: x**4), lj.ula(0.01), starts, 50, mesh=create_mesh(8)
        )
    with pytest.raises(lj.DivergenceError) as expected:
        lj.simulate(KEY, lj.Potential(lambda x: x**4), lj.ula(0.01), starts, 50)
    assert (list(caught.value.chains), caught.value.step) == ([13], expected.value.step)


def test_a_list_of_devices_is_rejected_as_a_mesh():
    with pytest.raises(TypeError, match="make_mesh"):
        run_simulation(mesh=jax.devices())


@pytest.mark.parametrize(("count", "chains"), [(1, None), (2, 67), (8, 128)])
def test_sample_has_correct_moments(count, chains):
    scales = np.float32([0.01, 1, 100])
    target = lj.Potential(lambda x: jnp.sum(x / scales - 2 * jnp.log(x)), constraints=lj.positive)
    posterior = lj.sample(KEY, target, np.ones(3), num_chains=chains, mesh=create_mesh(count))
    draws = np.asarray(posterior.draws) / scales
    assert posterior.converged
    assert len(draws) == (chains or 64)
    assert len(posterior.state.position.sharding.device_set) == count
    assert np.all(np.abs(draws.mean((0, 1)) - 3) < 0.1 * 3**0.5)
    assert np.all(np.abs(draws.std((0, 1)) / 3**0.5 - 1) < 0.1)


def test_certify_and_estimate_match_their_results_on_one_device():
    starts = np.linspace(-1, 1, 64, dtype=np.float32)
    sharded = jax.device_put(starts, NamedSharding(create_mesh(2), PartitionSpec("chains")))
    options = {"step_size": 0.01, "num_steps": 15, "smoothness": 1.0, "hessian_lipschitz": 0.0}
    expected, actual = (lj.certify(KEY, NORMAL, lj.Chains(x), **options) for x in (starts, sharded))
    np.testing.assert_allclose(actual.kl, expected.kl, rtol=1e-3)
    assert len(actual.failed_at.sharding.device_set) == 2
    options = {"time": 1.0, "tolerance": 0.02, "num_chains": 1001, "mesh": create_mesh(2)}
    actual = lj.estimate(KEY, NORMAL, jnp.square, 0.0, **options)
    assert abs(actual.value - (1 - np.exp(-2))) < 3 * 0.02


def test_collectives_do_not_grow_with_the_chains():
    mesh = create_mesh(8)
    small_run, large_run = (
        traffic.of_record(mesh, chains, 3, TRACKERS) for chains in (40_001, 640_000)
    )
    assert small_run == large_run
    assert small_run.bytes > 0
    small_run, large_run = (traffic.of_tuning(mesh, chains, 3) for chains in (512, 8192))
    assert small_run == large_run
    assert small_run.bytes > 0
