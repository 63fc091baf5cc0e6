"""What every integrator and every tracker must do, on both back ends.

A new one is one more line in a table.
"""

import functools
import logging

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import langevin_jax as lj
from langevin_jax import integrators
from langevin_jax.engine.simulate import validate_integrator


def squeeze(position):
    return 1 + sum(jnp.sum(jnp.sin(leaf)) for leaf in jax.tree.leaves(position)) ** 2 / 50


def into_box(position):
    if isinstance(position, dict):
        return {"scale": jnp.maximum(position["scale"], 0.5), "w": jnp.minimum(position["w"], 1.2)}
    return jnp.clip(position, -20, 20)


def projected(step_size, temperature=1.0, metric=None):
    """It refuses a metric and constraints, so its box keeps the scale positive."""
    return integrators.projected(lj.baoab(step_size, temperature=temperature), into_box)


def replica_exchange(step_size, **options):
    return integrators.replica_exchange(lj.mala(step_size, **options), 4.0, 3, adaptation_steps=8)


def coupled(step_size, **options):
    return integrators.coupled(lj.baoab(step_size, **options))


def with_diffusion(make):
    return functools.partial(make, diffusion=squeeze)


# name: (a function of step_size, temperature= and metric=; a step size with a bias under 2% on
# N(0, 1), at which a time of 20, or 400 steps if that is less, forgets the start)
INTEGRATORS = {
    "ula": (lj.ula, 0.02),
    "mala": (lj.mala, 0.5),
    "baoab": (lj.baoab, 0.2),
    "malt": (functools.partial(lj.malt, duration=1.7), 0.5),
    "leimkuhler_matthews": (integrators.leimkuhler_matthews, 0.05),
    "randomised_midpoint": (integrators.randomised_midpoint, 0.05),
    "shark": (integrators.shark, 0.05),
    "ozaki": (integrators.ozaki, 0.05),
    "tamed_ula": (integrators.tamed_ula, 0.0125),
    "proximal_ula": (integrators.proximal_ula, 0.02),
    "position_dependent_ula": (with_diffusion(integrators.position_dependent_ula), 0.02),
    "position_dependent_mala": (with_diffusion(integrators.position_dependent_mala), 0.5),
    "obabo": (integrators.obabo, 0.2),
    "ubu": (integrators.ubu, 0.2),
    "projected": (projected, 0.2),
    "replica_exchange": (replica_exchange, 0.5),
    "coupled": (coupled, 0.2),
}


def scale_and_sum(position):
    return position["scale"], position["w"].sum()


TRACKERS = {
    "acceptance": lj.Acceptance(),
    "draws": lj.Draws(),
    "fisher": lj.FisherInformation(),
    "gradients": lj.GradientMoments(),
    "histogram": lj.Histogram(-3, 3, 6),
    "moments": lj.Moments(covariance=True, powers=(1, 4)),
    "average": lj.TimeAverage(scale_and_sum, burn_in=2),
    "best": lj.trackers.Best(),
    "exit": lj.trackers.ExitTime(lambda position: (position["w"][0, 0] - 0.5) ** 2 - 1e-4),
    "hitting": lj.trackers.HittingTime(lambda position: position["w"][1, 1] != 0),
}

SCHEMES = [pytest.param(name, marks=[pytest.mark.smoke] * (name == "mala")) for name in INTEGRATORS]
# `vmap` changes a kernel's launch and not its body, so two integrators cover the fused back end.
BATCHED_CASES = [pytest.param(*case.values, "xla", marks=case.marks) for case in SCHEMES]
BATCHED_CASES += [("baoab", "fused"), ("malt", "fused")]
UNADJUSTED = [name for name, (make, step) in INTEGRATORS.items() if not make(step).is_adjusted]
KEY, CHAINS, STEPS = jax.random.key(0), 37, 12
START = {"scale": 1.5, "w": [[0.5, -0.5], [1, 0]]}
METRIC = {"scale": 0.5, "w": [[1, 2], [1, 0.5]]}
DATA = np.float32([0.3, -0.2])


@pytest.fixture(params=["xla", "fused"])
def backend(request):
    return request.param


def potential(position, data):
    scale, w = position["scale"], position["w"]
    return jnp.sum((w - data) ** 2 + jnp.cos(w)) / 2 + scale * (2 + w[0, 0] ** 2) - jnp.log(scale)


def model(integrator, data=DATA):
    constraints = None if "Projected" in integrator.name else {"scale": lj.positive}
    return lj.Potential(potential, data, constraints=constraints)


def scheme(name, factor=1.0):
    make, step = INTEGRATORS[name]
    decaying = lj.schedules.polynomial_decay(step * factor / 2, delay=10)
    return make(decaying, temperature=0.8, metric=METRIC)


def start(dtype=np.float32):
    return {name: np.asarray(value, dtype) for name, value in START.items()}


def simulate(integrator, begin, steps=STEPS, key=KEY, data=DATA, **options):
    target = model(integrator, data)
    return lj.simulate(key, target, integrator, begin, steps, num_chains=CHAINS, **options)


def assert_close(actual, expected, tolerance=2e-4):
    chex.assert_trees_all_close(actual, expected, rtol=tolerance, atol=tolerance)


def float_dtypes(tree):
    return {x.dtype.name for x in jax.tree.leaves(tree) if jnp.issubdtype(x.dtype, jnp.floating)}


def compilations(caplog, call):
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        caplog.clear()
        call()
    return [record.message for record in caplog.records if "Compiling" in record.message]


@functools.cache
def reference(name, backend="xla"):
    return simulate(scheme(name), start(), backend=backend)


def test_compilations_are_seen(caplog):
    assert compilations(caplog, lambda: jax.jit(lambda x: x + 1)(1.0))


@pytest.mark.parametrize("name", SCHEMES)
def test_integrator_moves_a_pytree_inside_its_constraints(name, backend):
    run = reference(name, backend)
    assert run.backend.startswith(backend)
    assert jax.tree.map(jnp.shape, run.position) == {"scale": (CHAINS,), "w": (CHAINS, 2, 2)}
    assert float_dtypes(run) == {"float32"}
    assert len(np.unique(run.position["w"][:, 1, 1])) == CHAINS
    assert (run.position["scale"] > 0).all()
    assert run.status == lj.Status.OK
    assert not run.failed.any()


@pytest.mark.parametrize("name", SCHEMES)
def test_integrator_has_the_same_state_on_both_back_ends(name):
    assert_close(reference(name, "fused").state, reference(name, "xla").state)


@pytest.mark.parametrize("name", SCHEMES)
def test_integrator_resumes(name, backend):
    run_steps = functools.partial(simulate, scheme(name), backend=backend)
    first = run_steps(start(), 5)
    rest = run_steps(first.state, STEPS - 5, key=None)
    assert rest.state.step == STEPS
    assert_close(rest.state.chains, reference(name).state.chains)
    assert_close(run_steps(first.state, STEPS - 5).position, rest.position, 0)


@pytest.mark.parametrize("name", SCHEMES)
def test_integrator_compiles_nothing_for_new_values(name, backend, caplog):
    before = reference(name, backend)
    other, key, runs = scheme(name, np.float64(0.7)), jax.random.key(1), []
    run_other = functools.partial(simulate, other, start(), 9, key, 2 * DATA, backend=backend)
    assert not compilations(caplog, lambda: runs.append(run_other()))
    assert not np.allclose(runs[0].position["w"], before.position["w"])


@functools.cache
def in_one_batch(name, backend):
    """Two good runs; then a negative step, data that are NaN, and a step of 1e30."""

    def run(seed, factor, spoiler):
        options = {"key": jax.random.key(seed), "data": spoiler, "backend": backend}
        return simulate(scheme(name, factor), start(), **options)

    with jax.enable_x64(True):
        data = np.stack([DATA, DATA, DATA, np.nan * DATA, DATA])
        return jax.jit(jax.vmap(run))(np.arange(5), np.float64([1, 0.5, -1, 1, 1e30]), data)


@pytest.mark.parametrize(("name", "backend"), BATCHED_CASES)
def test_integrator_gives_the_same_float32_paths_under_jit_vmap_and_x64(name, backend):
    second = simulate(scheme(name, 0.5), start(), key=jax.random.key(1), backend="xla")
    expected, runs = (reference(name), second), in_one_batch(name, backend)
    assert runs.backend.startswith(backend)
    assert float_dtypes(runs) == {"float32"}
    for index, run in enumerate(expected):
        assert_close(jax.tree.map(lambda x, i=index: np.asarray(x)[i], runs.position), run.position)


@pytest.mark.parametrize(("name", "backend"), BATCHED_CASES)
def test_integrator_shows_its_failures_under_jit_and_vmap(name, backend):
    runs, status = jax.device_get(in_one_batch(name, backend)), lj.Status
    huge = status.DIVERGED if name in UNADJUSTED else status.OK
    assert runs.status.tolist() == [0, 0, status.BAD_SETTING, status.BAD_START, huge]
    np.testing.assert_array_equal(runs.failed.all(1), runs.status != status.OK)
    np.testing.assert_array_equal(np.isnan(runs.position["scale"]), runs.failed)
    with pytest.raises(ValueError, match=r"bad setting \(in entry 2"):
        runs.check()


@pytest.mark.parametrize("name", INTEGRATORS)
def test_integrator_takes_the_same_path_in_a_loop_of_ones_own(name):
    integrator, chain = scheme(name), 3

    @jax.jit
    def own_loop():
        flat, vector = lj.flatten(model(integrator), start(), temperature=integrator.temperature)
        initial = {"initial": integrator.initial_noise(vector.size)}
        first = lj.draw_noise(KEY, initial, chain=chain)["initial"]
        state = integrator.at(0).init(flat, vector, first)

        def step(state, index):
            specs = {"integrator": integrator.noise(vector.size)}
            noise = lj.draw_noise(KEY, specs, index, chain=chain)["integrator"]
            return integrator.at(index).step(flat, state, noise)

        return flat.position(jax.lax.scan(step, state, jnp.arange(STEPS))[0].position)

    assert_close(own_loop(), jax.tree.map(lambda x: x[chain], reference(name).position))


@pytest.mark.parametrize("name", INTEGRATORS)
def test_integrator_knows_a_bad_setting_that_it_could_not_refuse(name):
    """Each number in turn is made negative, as a traced one may be."""
    leaves, treedef = jax.tree.flatten(scheme(name).astype(np.float32).at(0))
    is_valid = jax.jit(lambda leaves: treedef.unflatten(leaves).is_valid())
    assert is_valid(leaves)
    for index, leaf in enumerate(leaves):
        if jnp.issubdtype(leaf.dtype, jnp.floating):
            assert not is_valid([*leaves[:index], np.asarray(-leaf), *leaves[index + 1 :]])


@pytest.mark.parametrize("name", INTEGRATORS)
def test_integrator_takes_a_target_with_no_density_only_if_it_needs_none(name):
    minibatch = lj.Minibatch(jnp.multiply, None, np.ones(4), 2)
    for target in (lj.Drift(jnp.negative), minibatch):
        if name not in UNADJUSTED or (name == "coupled" and target is minibatch):
            with pytest.raises(ValueError, match=type(target).__name__):
                validate_integrator(scheme(name), target)
        else:
            validate_integrator(scheme(name), target)


def normal(x, data):
    """Past the edge the potential is `beyond`, though its gradient stays finite."""
    precision, offset, edge, beyond = data
    return precision * x**2 / 2 + offset + jnp.where(x > edge, beyond, 0)


def on_a_normal(
    name, backend, temperature=1.0, factor=1.0, precision=1.0, begin=1.0, *, steps=None,
    chains=8192, offset=0.0, edge=np.inf, beyond=np.nan,
):  # fmt: skip
    """In float64, on two threads, which must both keep the caller's x64."""
    make, step = INTEGRATORS[name]
    steps = min(round(20 / step), 400) if steps is None else steps
    integrator = make(step * factor, temperature=temperature)
    target = lj.Potential(normal, (precision, offset, edge, beyond))
    options = {"num_chains": chains, "threads": 2, "backend": backend}
    return lj.simulate(KEY, target, integrator, begin, steps, **options)


@pytest.mark.parametrize("name", INTEGRATORS)
@pytest.mark.parametrize("temperature", [0.25, 4.0])
def test_integrator_has_the_variance_of_its_temperature_in_float64(name, temperature, backend, x64):
    run = on_a_normal(name, backend, temperature)
    assert float_dtypes(run) == {"float64"}
    x = np.asarray(run.position) / temperature**0.5
    assert abs(x.mean()) < 4 / x.size**0.5
    assert abs(x.var() - 1) < 0.02 + 4 * (2 / x.size) ** 0.5


@pytest.mark.parametrize("name", INTEGRATORS)
def test_integrator_descends_at_temperature_zero_or_refuses_it(name, backend, x64):
    if name in UNADJUSTED:
        assert np.abs(on_a_normal(name, backend, temperature=0.0).position).max() < 0.01
    else:
        with pytest.raises(ValueError, match="temperature must be finite and positive"):
            on_a_normal(name, backend, temperature=0.0)


@pytest.mark.parametrize("name", INTEGRATORS)
def test_integrator_takes_no_step_or_one_from_an_integer_start(name, backend, x64):
    assert (on_a_normal(name, backend, begin=1, steps=0).position == 1).all()
    assert (on_a_normal(name, backend, begin=1, steps=1).position != 1).mean() > 0.5


@pytest.mark.parametrize("name", INTEGRATORS)
def test_integrator_refuses_a_start_outside_the_support(name, backend, x64):
    for bad in ({"begin": np.nan}, {"begin": np.inf}, {"edge": 0.0}, {"precision": np.nan}):
        with pytest.raises(ValueError, match="not finite at the start of 8,192 of 8,192 chains"):
            on_a_normal(name, backend, steps=1, **bad)


@pytest.mark.parametrize("name", INTEGRATORS)
@pytest.mark.parametrize("beyond", [np.nan, np.inf, -np.inf])
def test_integrator_rejects_moves_over_an_edge_or_says_that_it_went_over(
    name, beyond, backend, x64
):
    cut = {"begin": 0.9, "edge": 1.0, "beyond": beyond}
    if name in UNADJUSTED:
        with pytest.raises(lj.DivergenceError, match=r"by step 1\..*constraints="):
            on_a_normal(name, backend, steps=2, **cut)
    else:
        run, law = on_a_normal(name, backend, **cut), stats.truncnorm(-np.inf, 1)
        assert run.position.max() <= 1
        assert run.position.mean() == pytest.approx(law.mean(), abs=4 * law.std() / 8192**0.5)
        assert run.invalid_proposals.mean() > 1


@pytest.mark.parametrize("name", INTEGRATORS)
def test_integrator_ignores_a_large_constant_or_refuses_it(name, backend, x64):
    expected = on_a_normal(name, backend, steps=3).position
    np.testing.assert_allclose(
        on_a_normal(name, backend, steps=3, offset=1e6).position, expected, 0, 1e-9
    )
    if name in UNADJUSTED:
        spoiled = on_a_normal(name, backend, steps=3, offset=1e17)
        np.testing.assert_allclose(spoiled.position, expected, 0, 1e-9)
    else:
        with pytest.raises(ValueError, match="too large for the accept step"):
            on_a_normal(name, backend, steps=3, offset=1e17)


@pytest.mark.parametrize("name", INTEGRATORS)
def test_integrator_has_the_gradient_of_finite_differences_or_refuses_it(name, x64):
    def loss(values, edge=np.inf):
        return jnp.mean(
            on_a_normal(name, "auto", *values, steps=4, chains=16, edge=edge).position ** 2
        )

    values = np.array([0.9, 1.1, 1.3, 0.7])  # temperature, step size, data and start
    if name in UNADJUSTED:
        both = functools.partial(jax.jit(jax.value_and_grad(loss)), edge=np.inf)
        steps = 1e-6 * np.eye(4)
        differences = [(both(values + e)[0] - both(values - e)[0]) / 2e-6 for e in steps]
        np.testing.assert_allclose(both(values)[1], differences, 1e-6, 1e-9)
        # A gradient from the chains that are left would train a model on a failed run.
        assert np.isnan(both(values, edge=0.71)[1]).all()
    else:
        with pytest.raises(TypeError, match="cannot be differentiated"):
            jax.eval_shape(jax.grad(loss), values)


# All trackers share each compiled run.


def track(begin, steps=STEPS, step_size=0.02, name="ula", **options):
    integrator = INTEGRATORS[name][0](step_size, temperature=0.8, metric=METRIC)
    return simulate(integrator, begin, steps, record_every=3, trackers=TRACKERS, **options)


@functools.cache
def tracked_in_two_calls(backend):
    """The second call has blocks, threads and padding of its own."""
    first = track(start(), 6, backend=backend)
    return first.tracked, track(first.state, 6, block_size=5, threads=2, backend=backend).tracked


@functools.cache
def tracked_in_a_batch(backend):
    """Under x64, with a float64 step size; the second run blows up in its first step."""
    with jax.enable_x64(True):
        run_batch = jax.jit(jax.vmap(lambda h: track(start(), step_size=h, backend=backend)))
        return run_batch(np.float64([0.02, 1e30]))


@functools.cache
def tracked_in_float64(backend):
    with jax.enable_x64(True):
        return track(start(np.float64), name="mala", backend=backend).tracked


def by_record(name, result):
    """The leaves that have a record axis, with that axis first."""
    leaves = [np.asarray(x) for x in jax.tree.leaves(result)]
    leaves = [x.swapaxes(0, 1) if x.shape[:1] == (CHAINS,) else x for x in leaves]
    leaves = [x for x in leaves if x.shape[:1] in ((2,), (4,))]
    assert leaves, f"{name} records nothing"
    return leaves


def in_batch(name, index, backend):
    return jax.tree.map(lambda x: np.asarray(x)[index], tracked_in_a_batch(backend).tracked[name])


@pytest.mark.parametrize("name", TRACKERS)
def test_tracker_records_finite_numbers_in_the_dtype_of_the_position(name, backend):
    single, double = tracked_in_two_calls(backend)[0][name], tracked_in_float64(backend)[name]
    assert float_dtypes(single) == float_dtypes(in_batch(name, 0, backend)) == {"float32"}
    assert all(len(x) == 2 and np.isfinite(x).all() for x in by_record(name, single))
    assert float_dtypes(double) == {"float64"}
    assert not any(np.isnan(x).any() for x in by_record(name, double))


@pytest.mark.parametrize("name", TRACKERS)
def test_tracker_resumed_in_another_layout_matches_one_run_under_jit_vmap_and_x64(name, backend):
    first, second = (by_record(name, part[name]) for part in tracked_in_two_calls(backend))
    joined = [np.concatenate(pair) for pair in zip(first, second, strict=True)]
    assert all(np.isfinite(x).all() for x in joined)
    assert_close(joined, by_record(name, in_batch(name, 0, backend)), 1e-3)


@pytest.mark.parametrize("name", TRACKERS)
def test_tracker_gives_the_same_result_on_both_back_ends(name):
    single = ([part[name] for part in tracked_in_two_calls(x)] for x in ("fused", "xla"))
    assert_close(*single)
    double = (jax.device_get(tracked_in_float64(x)[name]) for x in ("fused", "xla"))
    assert_close(*double, 1e-10)


@pytest.mark.parametrize("name", TRACKERS)
def test_tracker_is_blank_after_a_failure(name, backend):
    assert tracked_in_a_batch(backend).status.tolist() == [lj.Status.OK, lj.Status.DIVERGED]
    assert all(np.isnan(x).all() for x in by_record(name, in_batch(name, 1, backend)))


def test_trackers_compile_nothing_for_new_values(backend, caplog):
    tracked_in_two_calls(backend)
    options = {"key": jax.random.key(1), "data": 2 * DATA, "backend": backend}
    assert not compilations(caplog, lambda: track(start(), 6, 0.01, **options))


def test_trackers_leave_paths_alone(backend):
    last = jax.tree.map(lambda x: x[:, -1], tracked_in_two_calls(backend)[1]["draws"])
    assert_close(last, simulate(lj.ula(0.02, temperature=0.8, metric=METRIC), start()).position)
