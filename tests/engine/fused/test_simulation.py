"""`simulate` on the fused back end, against XLA. `test_contract.py` covers each integrator."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray
from jax.sharding import Mesh

import langevin_jax as lj
from langevin_jax.engine.io import checkpointer
from langevin_jax.engine.planning import step_plan
from tests import test_contract as contract
from tests.backends import count_kernel_builds, create_fused_backend
from tests.compilations import record_compilations

KEY = jax.random.key(0)
CHAIN_COUNT = 37
CENTERS = np.linspace(-1, 1, CHAIN_COUNT, dtype=np.float32)
START = np.zeros(3, np.float32)
WELL = lj.Potential(lambda x, center: jnp.sum((x - center) ** 2 / 2 + jnp.cos(x)))
TRACKERS = {
    "average": lj.TimeAverage(),
    "draws": lj.Draws(),
    "fisher": lj.FisherInformation(),
    "moments": lj.Moments(),
}
RANDOM = np.random.default_rng(0)
FEATURES = RANDOM.normal(size=(70, 45)).astype(np.float32)
LABELS = (RANDOM.random(70) < 0.5).astype(np.float32)


def assert_runs_close(actual, expected, tolerance=2e-4):
    assert actual.backend.startswith("fused")
    assert expected.backend.startswith("xla")
    fields = [(x.state, x.tracked, x.steps, x.invalid_proposals) for x in (actual, expected)]
    chex.assert_trees_all_equal_shapes_and_dtypes(*fields)
    chex.assert_trees_all_close(*jax.device_get(fields), rtol=tolerance, atol=tolerance)


def assert_backends_agree(simulate, tolerance=2e-4):
    assert_runs_close(simulate(backend="fused"), simulate(backend="xla"), tolerance)


def simulate_wells(backend="fused", key=KEY, step_size=0.1, step_count=23, centers=CENTERS, **more):
    """With chain data, a schedule, and steps after the last record."""
    integrator = lj.ula(lj.schedules.cyclical(step_size, 10))
    options = {"record_every": 5, "trackers": TRACKERS, "chain_data": centers} | more
    return lj.simulate(key, WELL, integrator, START, step_count, backend=backend, **options)


@functools.cache
def get_reference():
    return simulate_wells("xla")


@pytest.mark.smoke
def test_chain_data_and_a_schedule():
    assert_runs_close(simulate_wells(), get_reference())


def test_chunk_boundaries_do_not_change_a_run(monkeypatch):
    monkeypatch.setattr(step_plan, "CHUNK_WORK", 1)
    assert_runs_close(simulate_wells(), get_reference())


def test_more_records_than_one_launch_holds():
    options = {"num_chains": 3, "record_every": 1, "trackers": {"draws": lj.Draws()}}
    arguments = KEY, lj.Potential(jnp.square), lj.ula(0.1), 0.0, step_plan.MAX_CHUNK_SEGMENTS + 19
    assert_backends_agree(functools.partial(lj.simulate, *arguments, **options))


def test_new_step_counts_step_sizes_keys_and_data_build_no_kernel():
    first = simulate_wells()
    build_count = count_kernel_builds()
    changes = {"key": jax.random.key(1), "step_size": 0.05, "centers": 2 * CENTERS}
    with record_compilations() as compilations:
        second = simulate_wells(step_count=22, **changes)
    assert not compilations
    assert not np.allclose(first.position, second.position)
    # XLA compiles these for their numbers of records and chains, around the same kernel.
    simulate_wells(step_count=1001, record_every=100, centers=CENTERS[:20])
    jax.jit(lambda key: simulate_wells(key=key, step_count=7).position)(KEY)
    assert count_kernel_builds() == build_count
    simulate_wells(trackers={"tail": lj.TimeAverage(lambda x: x[0] > 1.25)})
    assert count_kernel_builds() == build_count + 1


def test_new_closed_over_data_builds_no_kernel():
    def simulate(features, backend="fused"):
        target = lj.Potential(lambda x: jnp.sum(jnp.tanh(features[:, :3] @ x)))
        return lj.simulate(KEY, target, lj.ula(0.01), START, 5, num_chains=4, backend=backend)

    simulate(FEATURES)
    build_count = count_kernel_builds()
    assert_backends_agree(functools.partial(simulate, -2 * FEATURES))
    assert count_kernel_builds() == build_count


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-4), (np.float64, 1e-10)])
def test_every_constraint(dtype, tolerance):
    constraints = {
        "angle": lj.interval(-1, 3),
        "cuts": lj.ordered,
        "rate": lj.positive,
        "weights": lj.simplex,
    }
    values = {"angle": 0, "cuts": [0, 1, 3], "rate": 1, "weights": [0.2, 0.3, 0.1, 0.4]}
    start = {name: np.asarray(value, dtype) for name, value in values.items()}
    target = lj.Potential(
        lambda x: sum(jnp.sum(leaf**2) for leaf in x.values()), constraints=constraints
    )
    arguments = KEY, target, lj.mala(0.1), start, 9
    with jax.enable_x64(dtype == np.float64):
        simulate = functools.partial(lj.simulate, *arguments, num_chains=CHAIN_COUNT)
        assert_backends_agree(simulate, tolerance)


def compute_log_likelihood(weights, row):
    logit = row[0] @ weights
    return row[1] * logit - jax.nn.softplus(logit)


@pytest.mark.parametrize(
    "options", [{}, {"shared": True, "centre": START + 0.1}], ids=["per chain", "shared"]
)
def test_minibatches(options):
    data = FEATURES[:, :3], LABELS
    target = lj.Minibatch(compute_log_likelihood, lambda x: -x @ x / 2, data, 8, **options)
    arguments = KEY, target, lj.ula(0.01), START, 9
    assert_backends_agree(functools.partial(lj.simulate, *arguments, num_chains=CHAIN_COUNT))


def simulate_regression(backend):
    """Neither the 70 rows nor the 45 weights are a multiple of a group size."""

    def compute_potential(weights):
        likelihoods = jax.vmap(compute_log_likelihood, (None, 0))(weights, (FEATURES, LABELS))
        return weights @ weights / 2 - likelihoods.sum()

    arguments = KEY, lj.Potential(compute_potential), lj.malt(0.1, 0.35), np.zeros(45, np.float32)
    trackers = {"draws": lj.Draws(), "moments": lj.Moments(), "acceptance": lj.Acceptance()}
    options = {"num_chains": 5, "record_every": 2, "trackers": trackers}
    return lj.simulate(*arguments, 5, backend=backend, **options)


@pytest.mark.parametrize("group_size", [32, 128])
def test_several_threads_per_chain(group_size):
    actual = simulate_regression(create_fused_backend(group_size))
    assert_runs_close(actual, simulate_regression("xla"))


def test_trackers_with_more_threads_than_coordinates():
    assert_runs_close(simulate_wells(create_fused_backend(8)), get_reference())


def test_a_mesh_that_does_not_divide_the_chains():
    run = simulate_wells(mesh=Mesh(jax.devices("cpu")[:3], "chains"))
    assert len(run.position.sharding.device_set) == 3
    assert_runs_close(run, get_reference())


def test_a_mesh_under_jit():
    mesh = jax.make_mesh((2,), ("chains",), devices=jax.devices("cpu")[:2])
    assert_runs_close(jax.jit(lambda: simulate_wells(mesh=mesh))(), get_reference())


def test_nested_vmaps_under_jit():
    def simulate(seed, step_size):
        return simulate_wells(key=jax.random.key(seed), step_size=step_size)

    seeds, step_sizes = np.arange(2), np.float32([0.05, 0.1, 0.2])
    runs = jax.jit(jax.vmap(jax.vmap(simulate, (None, 0)), (0, None)))(seeds, step_sizes)
    for seed, index in np.ndindex(2, 3):
        actual = jax.tree.map(lambda x, i=(seed, index): np.asarray(x)[i], runs)
        expected = simulate_wells("xla", jax.random.key(seed), step_sizes[index])
        assert_runs_close(actual, expected)


def test_a_state_resumes_on_the_other_back_end():
    expected = contract.reference("baoab").state
    for first, second in [("xla", "fused"), ("fused", "xla")]:
        simulate = functools.partial(contract.simulate, contract.scheme("baoab"))
        state = simulate(contract.start(), 5, backend=first).state
        contract.assert_close(simulate(state, contract.STEPS - 5, backend=second).state, expected)


@pytest.mark.usefixtures("compiled_as_usual")
def test_an_interrupted_streamed_run_resumes_from_its_checkpoint(tmp_path, monkeypatch):
    def simulate(name):
        checkpoint = lj.Checkpoint(tmp_path / name, 0)
        return simulate_wells(checkpoint=checkpoint, stream_to=tmp_path / f"{name}.zarr")

    save = checkpointer.Checkpointer.save

    def save_and_exit(self, state):
        save(self, state)
        if state.step > 5:
            raise SystemExit

    monkeypatch.setattr(step_plan, "MAX_CHUNK_SEGMENTS", 1)  # Saves fall at the ends of chunks.
    expected = simulate("uninterrupted")
    with monkeypatch.context() as patch:
        patch.setattr(checkpointer.Checkpointer, "save", save_and_exit)
        with pytest.raises(SystemExit):
            simulate("resumed")
    assert 5 < lj.checkpoints.load(tmp_path / "resumed", START).step < 23
    resumed = simulate("resumed")
    chex.assert_trees_all_equal(resumed.state, expected.state)
    streamed = xarray.open_zarr(tmp_path / "resumed.zarr")["x"].to_numpy()
    np.testing.assert_array_equal(streamed, xarray.open_zarr(tmp_path / "uninterrupted.zarr")["x"])
    contract.assert_close(streamed, get_reference().tracked["draws"])


def simulate_unstable_chains(backend):
    """Chains 1 and 3 overflow, at different steps."""
    starts = lj.Chains(np.float32([0.1, 1e5, -0.2, 4, 0.3]))
    options = {"record_every": 2, "trackers": {"draws": lj.Draws()}, "backend": backend}
    return lj.simulate(KEY, lj.Potential(lambda x: x**4), lj.ula(0.05), starts, 12, **options)


def test_a_failure_has_the_same_chains_and_step():
    errors = {}
    for backend in ("fused", "xla"):
        with pytest.raises(lj.DivergenceError, match=r"by step \d") as caught:
            simulate_unstable_chains(backend)
        errors[backend] = caught.value
    assert str(errors["fused"]) == str(errors["xla"])
    assert_runs_close(errors["fused"].run, errors["xla"].run)


def test_a_failure_under_jit_is_dated_and_spares_the_other_chains():
    run = jax.jit(lambda: simulate_unstable_chains("fused"))()
    assert run.status == lj.Status.DIVERGED
    assert run.failed.tolist() == [False, True, False, True, False]
    assert run.state.failed_at[1] < run.state.failed_at[3]
    is_nan = np.isnan(run.tracked["draws"])
    np.testing.assert_array_equal(is_nan, run.steps >= run.state.failed_at[:, None])
    assert_runs_close(run, jax.jit(lambda: simulate_unstable_chains("xla"))())
