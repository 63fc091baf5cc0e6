import dataclasses
import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import langevin_jax as lj
from langevin_jax.engine.planning import step_plan

KEY = jax.random.key(0)
MOMENTS = {"moments": lj.Moments()}


def compute_potential(x):
    return jnp.sum(x**2 / 2 + jnp.cos(x))


def compute_shifted_potential(x, centre):
    return compute_potential(x - centre)


WELL = lj.Potential(compute_potential)


def assert_close(actual, expected, tolerance=1e-4):
    chex.assert_trees_all_close(actual, expected, rtol=tolerance, atol=tolerance)


def test_paths_and_statistics_do_not_depend_on_blocks_threads_chunks_or_jit(monkeypatch):
    def run(steps, chains=1009, **options):
        return lj.simulate(
            KEY, WELL, lj.ula(0.005), np.zeros(1), steps, num_chains=chains, **options
        )

    def run_with_records(**options):
        return run(1003, record_every=250, trackers=MOMENTS, **options)

    expected = run_with_records(threads=1)
    assert expected.position.shape == (1009, 1)
    assert expected.steps.tolist() == [250, 500, 750, 1000]
    for other in (run_with_records(block_size=100, threads=3), jax.jit(run_with_records)()):
        assert_close((other.position, other.tracked), (expected.position, expected.tracked))
    monkeypatch.setattr(step_plan, "CHUNK_WORK", 2**21)
    assert_close(run_with_records(threads=1).tracked, expected.tracked)
    assert_close(run(1003, chains=1).position, expected.position[:1])
    assert_close(jax.jit(lambda: run(7, chains=3))().position[:1], run(7, chains=1).position)


def test_remaining_steps_are_taken_but_not_recorded():
    def run(steps, record_every):
        trackers = MOMENTS | {"draws": lj.Draws()}
        return lj.simulate(
            KEY, WELL, lj.mala(0.1), 0.5, steps, num_chains=1, record_every=record_every,
            trackers=trackers,
        )  # fmt: skip

    thinned, every = run(10, 3), run(10, 1).tracked["draws"]
    assert thinned.steps.tolist() == [3, 6, 9]
    assert_close(thinned.tracked["draws"], every[:, 2::3])
    assert_close(thinned.position, every[:, -1])
    assert_close(thinned.tracked["moments"].mean, every[0, 2::3])
    assert thinned.tracked["moments"].variance.tolist() == [0, 0, 0]
    for nothing in (run(0, None), jax.jit(lambda: run(0, None))()):
        assert (nothing.steps.tolist(), nothing.position.tolist()) == ([0], [0.5])
        assert nothing.tracked["draws"].tolist() == [[0.5]]


def test_integers_and_lists_become_float_arrays():
    target = lj.LogDensity(lambda x: -compute_potential(x["w"] - x["mu"]) - x["mu"] ** 2)
    run = lj.simulate(KEY, target, lj.ula(0.1), {"mu": 0, "w": [1, 2]}, 3, num_chains=2)
    assert jax.tree.map(jnp.shape, run.position) == {"mu": (2,), "w": (2, 2)}
    assert run.position["mu"].dtype == run.position["w"].dtype == np.float32
    assert (run.position["w"] % 1 != 0).all()


def test_each_chain_has_its_own_start_and_data():
    centres = np.linspace(-50, 50, 21, dtype=np.float32)
    options = {"block_size": 4, "threads": 2}
    target = lj.Potential(lambda x, scale, centre: scale * (x - centre) ** 2, 0.5)
    descent = lj.ula(0.5, temperature=0.0)
    run = lj.simulate(KEY, target, descent, lj.Chains(-centres), 2, chain_data=centres, **options)
    assert_close(run.position, centres / 2)


def test_a_run_in_two_parts_is_the_uninterrupted_run():
    integrator = lj.baoab(optax.exponential_decay(0.3, 100, 0.5))
    trackers = MOMENTS | {"average": lj.TimeAverage(burn_in=50), "accepted": lj.Acceptance()}

    def run(start, steps, key=KEY):
        return lj.simulate(
            key, WELL, integrator, start, steps, num_chains=20, record_every=3, trackers=trackers
        )

    uninterrupted, first = run(np.ones(2), 200), run(np.ones(2), 81)
    second = run(pickle.loads(pickle.dumps(jax.device_get(first.state))), 119)
    assert_close(second.position, uninterrupted.position)
    joined = jax.tree.map(
        lambda a, b: np.concatenate([a, b]), *((x.steps, x.tracked) for x in (first, second))
    )
    assert_close(joined, (uninterrupted.steps, uninterrupted.tracked))
    assert not np.allclose(
        run(first.state, 119, jax.random.key(1)).position, uninterrupted.position
    )

    moved = dataclasses.replace(first.state, position=first.position + 100)
    other_scheme = lj.simulate(KEY, WELL, lj.ula(1e-12), moved, 1)
    assert_close(other_scheme.position, moved.position)
    assert other_scheme.state.step == 82
    with pytest.raises(ValueError, match="Give it another name"):
        lj.simulate(
            KEY,
            WELL,
            integrator,
            first.state,
            1,
            trackers={"average": lj.TimeAverage(compute_potential)},
        )


def test_functions_may_close_over_tracers():
    def mean(centre):
        target = lj.Potential(lambda x: (x - centre) ** 2 / 2)
        return lj.simulate(KEY, target, lj.ula(0.1), 0.0, 10, num_chains=20).position.mean()

    assert_close(jax.vmap(jax.grad(mean))(jnp.arange(2.0)), np.full(2, 1 - 0.9**10))


def test_a_metropolis_run_may_be_inside_a_gradient_that_does_not_pass_through_it():
    def loss(centre):
        target = lj.Potential(compute_shifted_potential, jax.lax.stop_gradient(centre))
        run = lj.simulate(KEY, target, lj.mala(0.1), 0.0, 3, num_chains=2)
        return compute_shifted_potential(run.position, centre)

    assert jax.eval_shape(jax.grad(loss), 1.0).shape == ()


def test_gradients_pass_through_trackers_blocks_and_leftover_steps(x64):
    trackers = MOMENTS | {"fisher": lj.FisherInformation(), "average": lj.TimeAverage(burn_in=12)}

    def loss(precision):
        target = lj.Potential(lambda x, precision: precision * x**2 / 2, precision)
        run = lj.simulate(
            KEY, target, lj.ula(0.1), 1.0, 23, num_chains=33, block_size=20, record_every=11,
            trackers=trackers,
        )  # fmt: skip
        moments, fisher, average = (run.tracked[name] for name in trackers)
        parts = moments.variance, fisher.lower, fisher.upper, average.mean, average.standard_error
        # The error of `upper` is the root of zero here, and the average has not begun at step 11.
        return sum(part[-1] for part in parts) + 0 * fisher.upper_error[-1] + run.position[0]

    both = jax.jit(jax.value_and_grad(loss))
    difference = float(both(1 + 1e-6)[0] - both(1 - 1e-6)[0]) / 2e-6
    assert both(1.0)[1] == pytest.approx(difference, rel=1e-6)


def test_data_is_not_a_constant_of_the_program(monkeypatch):
    def text(rows):
        def run(data):
            target = lj.Potential(lambda w, d: jax.nn.softplus(-d[1] * (d[0] @ w)).sum(), data)
            return lj.simulate(KEY, target, lj.ula(0.1), np.zeros(5), 10, num_chains=16).position

        data = tuple(jax.ShapeDtypeStruct(shape, np.float32) for shape in [(rows, 5), (rows,)])
        return jax.jit(run).lower(data).as_text()

    # A CPU splits a long sum into stages, whose number grows with the logarithm of its length.
    assert len(text(2 * 10**6)) < 2 * len(text(2 * 10**3))
    monkeypatch.setattr("langevin_jax.engine.backends.xla.batching_rules.LONG_SUM", np.inf)
    small, large = text(10**3), text(10**6)
    assert len(large.splitlines()) == len(small.splitlines())
    assert len(large) < 1.01 * len(small)


def test_the_compiled_program_grows_no_faster_than_the_leaves():
    target = lj.Potential(lambda leaves: sum(jnp.sum(x**2 + jnp.cos(x)) for x in leaves))

    def lines(count):
        def run(start):
            return lj.simulate(KEY, target, lj.ula(0.1), start, 2, num_chains=8).position

        quick = jax.jit(run, compiler_options={"xla_backend_optimization_level": 0})
        return quick.lower((np.zeros(1),) * count).compile().as_text().count("\n")

    assert lines(32) < 2 * lines(16)


def measure_memory(function):
    quick = jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})
    analysis = quick.lower(np.float32(0.01)).compile().memory_analysis()
    return analysis.temp_size_in_bytes + analysis.output_size_in_bytes


def run_large(step_size, steps, **options):
    integrator = lj.ula(step_size)
    return lj.simulate(KEY, WELL, integrator, np.zeros(100), steps, num_chains=4096, **options)


STATE_BYTES = 4096 * 100 * 4


def test_memory_does_not_grow_with_the_steps():
    short, long = (
        measure_memory(lambda h, n=n: run_large(h, n, trackers=MOMENTS)) for n in (10**3, 10**6)
    )
    assert long == pytest.approx(short, rel=0.01)
    thinned = measure_memory(
        lambda h: run_large(h, 10**6, record_every=10**5, trackers={"x": lj.Draws()})
    )
    assert 10 * STATE_BYTES < thinned < long + 4 * 10 * STATE_BYTES


@pytest.mark.parametrize(("steps", "record_every"), [(10**6, None), (1003, 300)])
def test_memory_is_a_few_states_times_the_root_of_the_steps_under_grad(steps, record_every):
    gradient = jax.grad(lambda h: run_large(h, steps, record_every=record_every).position.sum())
    assert steps**0.5 < measure_memory(gradient) / STATE_BYTES < 20 * steps**0.5
