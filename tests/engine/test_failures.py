import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import langevin_jax as lj
from langevin_jax.engine.planning import step_plan

KEY = jax.random.key(0)
NORMAL = lj.Potential(lambda x: jnp.sum(x**2) / 2)
QUARTIC = lj.Potential(lambda x: x**4)
GAMMA = lj.Potential(lambda x: x - jnp.log(x))
TRACKERS = {"moments": lj.Moments(), "draws": lj.Draws()}


def simulate(**changes):
    arguments = {"key": KEY, "target": NORMAL, "integrator": lj.ula(0.1), "start": np.zeros(3)}
    return lj.simulate(**arguments | {"num_steps": 10, "num_chains": 4} | changes)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"key": 0}, TypeError, "key must be one JAX key"),
        ({"key": None}, TypeError, "key must be one JAX key"),
        ({"target": jnp.sum}, TypeError, "lj.Potential.*lj.LogDensity"),
        ({"target": lj.Potential(lambda x: x**2)}, ValueError, "must return a scalar.*lj.Chains"),
        ({"target": lj.Drift(jnp.sum)}, ValueError, "drift has shape"),
        ({"target": lj.Potential(jnp.sum, gradient=jnp.sum)}, ValueError, "gradient has shape"),
        ({"target": lj.Drift(jnp.negative), "integrator": lj.mala(0.1)}, ValueError, "Metropolis"),
        ({"integrator": lj.ula}, TypeError, "integrator must be"),
        ({"integrator": lj.ula(0.1, metric=[1, 2])}, ValueError, "metric is for 2 coordinates"),
        ({"integrator": lj.ula(0.1, metric={"a": 1})}, ValueError, "metric has shapes"),
        ({"start": np.zeros((4, 3)), "num_chains": None}, ValueError, "lj.Chains"),
        ({"start": {"w": "zero"}}, TypeError, r"start\['w'\]"),
        ({"start": np.zeros(3, np.float16)}, TypeError, "cast it to float32"),
        ({"start": {}}, ValueError, "holds no numbers"),
        ({"start": lj.Chains(np.zeros((5, 3)))}, ValueError, "holds 5 chains"),
        ({"start": lj.Chains((np.zeros(4), np.zeros(3)))}, ValueError, "same leading axis"),
        ({"chain_data": np.zeros(5)}, ValueError, "chain_data is for 5 chains"),
        ({"num_chains": 0}, ValueError, "num_chains must be between"),
        ({"num_steps": -1}, ValueError, "num_steps must be between"),
        ({"num_steps": 1e3}, TypeError, "num_steps must be an integer"),
        ({"record_every": 11}, ValueError, "would give no record"),
        ({"trackers": [lj.Moments()]}, TypeError, "trackers must be a dict"),
        ({"trackers": {"average": lj.TimeAverage(100)}}, TypeError, "must be callable"),
        ({"precision": "low"}, ValueError, "precision must be one of"),
        ({"num_chains": 10**9, "start": np.zeros(10**5)}, MemoryError, "GB.*fewer chains"),
        (
            {"num_chains": 10**5, "num_steps": 10**9, "record_every": 1, "trackers": TRACKERS},
            MemoryError,
            "GB.*Raise record_every",
        ),
    ],
)
def test_bad_arguments_are_rejected_by_name(changes, error, message):
    with pytest.raises(error, match=message):
        simulate(**changes)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: lj.ula(0), "step_size must be finite and positive"),
        (lambda: lj.ula(np.ones(2)), "step_size must be a single number"),
        (lambda: lj.ula(lambda step: jnp.ones(2)), "schedule for step_size"),
        (lambda: lj.ula(0.1, temperature=np.nan), "temperature must be finite"),
        (lambda: lj.baoab(0.1, -1), "friction must be finite"),
        (lambda: lj.ula(0.1, metric=[1, 0]), "finite and positive"),
        (lambda: lj.ula(0.1, metric=[[1, 2], [2, 1]]), "positive definite"),
        (lambda: lj.ula(0.1, metric=[[1, 0.5], [0, 1]]), "symmetric"),
        (lambda: lj.Histogram(1, 0), "lower < upper"),
        (lambda: lj.Moments(powers=[-1]), "powers must be finite and positive"),
        (lambda: jax.jit(lambda steps: simulate(num_steps=steps))(5), "cannot be traced"),
    ],
)
def test_bad_settings_are_rejected_by_name(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_bad_traced_settings_show_in_the_status():
    def run(settings):
        step_size, friction, temperature, variance = settings
        return simulate(
            integrator=lj.malt(step_size, 1.0, friction, temperature=temperature, metric=variance)
        )

    runs = jax.jit(jax.vmap(run))(np.vstack([np.ones(4), 1 - np.diag([2, 2, 1, 1])]))
    assert runs.status.tolist() == [lj.Status.OK] + 4 * [lj.Status.BAD_SETTING]
    assert np.isnan(runs.position[1:]).all()
    assert runs.failed[1:].all()
    with pytest.raises(ValueError, match=r"bad setting \(in entry 1 of the batch\)"):
        runs.check()


def test_a_schedule_that_turns_negative_is_reported():
    with pytest.raises(ValueError, match="by a schedule"):
        simulate(integrator=lj.ula(lambda step: 0.1 - 0.02 * step))


def simulate_quartic(starts, steps=100, every=50, step_size=0.1):
    integrator, chains = lj.ula(step_size, temperature=0.01), lj.Chains(jnp.asarray(starts))
    return lj.simulate(
        KEY, QUARTIC, integrator, chains, steps, record_every=every, trackers=TRACKERS
    )


def test_a_divergence_names_its_chains_and_step_and_keeps_the_records_before_it():
    with pytest.raises(lj.DivergenceError, match=r"2 of 3 chains, numbered 0, 2.*step 3") as caught:
        simulate_quartic([10.0, 0.0, -10.0], every=2)
    error, run = caught.value, caught.value.run
    assert (error.chains.tolist(), error.step) == ([0, 2], 3)
    assert run.failed.tolist() == np.isnan(run.position).tolist() == [True, False, True]
    assert np.isfinite(run.tracked["moments"].mean).tolist() == [True] + 49 * [False]
    assert np.isfinite(run.tracked["draws"]).sum(1).tolist() == [1, 50, 1]
    with pytest.raises(TypeError, match=r"pass its `\.state`"):
        simulate(start=run)


def test_a_long_run_stops_soon_after_a_divergence_far_from_any_record(monkeypatch):
    monkeypatch.setattr(step_plan, "CHUNK_WORK", 2**16)
    with pytest.raises(lj.DivergenceError) as caught:
        simulate_quartic([10.0, 0.0, -10.0], steps=10**6, every=500_000)
    assert caught.value.step == 3
    assert caught.value.run.state.step < 10**4
    assert caught.value.run.steps.tolist() == [500_000, 10**6]


def test_failures_under_jit_and_vmap_show_in_the_result():
    starts = np.float32([[0, 0, 1], [0, 10, 1], [0, 0, np.inf]])
    runs = jax.jit(jax.vmap(lambda x: simulate_quartic(x, 6, 2)))(starts)
    assert runs.status.tolist() == [lj.Status.OK, lj.Status.DIVERGED, lj.Status.BAD_START]
    np.testing.assert_array_equal(runs.failed, starts > 1)
    np.testing.assert_array_equal(np.isnan(runs.position), starts > 1)
    assert np.isfinite(runs.tracked["moments"].variance).sum(1).tolist() == [3, 1, 0]
    with pytest.raises(lj.DivergenceError, match=r"entry 1 of the batch\), numbered 1,"):
        runs.check()


def test_leaving_the_support_is_detected_though_the_gradient_stays_finite():
    starts = np.full(256, 2, np.float32)
    with pytest.raises(lj.DivergenceError, match="constraints="):
        lj.simulate(KEY, GAMMA, lj.ula(0.01), lj.Chains(starts), 1000)
    with pytest.raises(ValueError, match="start of 1 of 256 chains, numbered 7"):
        lj.simulate(KEY, GAMMA, lj.ula(0.01), lj.Chains(jnp.array(starts).at[7].set(-1)), 1000)


def test_a_gradient_that_is_not_finite_at_the_start_is_rejected():
    with pytest.raises(ValueError, match="gradient is not finite at the start of 4 of 4"):
        simulate(target=lj.Potential(jnp.linalg.norm))


def test_a_reversed_sign_is_suggested():
    with pytest.raises(lj.DivergenceError, match=r"log density needs lj\.LogDensity"):
        simulate(target=lj.Potential(lambda x: -jnp.sum(x**2) / 2), num_steps=1000)


def compute_truncated_potential(x, outside_values):
    """Past 1, `outside_values` is added to the value and to the gradient."""
    return x**2 / 2 + jnp.where(x > 1, outside_values[0], 0)


def compute_truncated_gradient(x, outside_values):
    return x + jnp.where(x > 1, outside_values[1], 0)


@pytest.mark.parametrize(
    "outside_values", [(np.nan, 0), (np.inf, 0), (-np.inf, 0), (0, np.nan), (0, np.inf)]
)
@pytest.mark.parametrize("integrator", [lj.mala(0.5), lj.malt(0.5, 1.2)], ids=["mala", "malt"])
def test_a_proposal_that_is_not_finite_is_a_counted_rejection(integrator, outside_values):
    target = lj.Potential(
        compute_truncated_potential, np.float32(outside_values), gradient=compute_truncated_gradient
    )
    trackers = {"acceptance": lj.Acceptance()}
    run = lj.simulate(KEY, target, integrator, 0.0, 100, num_chains=8192, trackers=trackers)
    assert run.position.max() <= 1
    assert run.position.mean() == pytest.approx(-0.2876, abs=4 * 0.794 / 8192**0.5)
    invalid_fraction = float(run.invalid_proposals.mean()) / 100
    assert invalid_fraction > 0.05
    assert run.tracked["acceptance"].invalid_rate[0] == pytest.approx(invalid_fraction, rel=1e-4)


def compute_offset_potential(x, offset):
    return jnp.sum(x**2) / 2 + offset


@pytest.mark.parametrize("offset", [1e4, 3e5, 1e6, 1e8])
def test_a_large_potential_is_sampled_correctly_or_rejected(offset):
    def run():
        target = lj.Potential(compute_offset_potential, offset)
        return lj.simulate(KEY, target, lj.mala(0.5), np.zeros(10), 200, num_chains=16384)

    if offset < 1e6:
        assert run().position.var() == pytest.approx(1, rel=0.02)
    else:
        with pytest.raises(ValueError, match="float64"):
            run()


@pytest.mark.parametrize(("create_integrator", "step_size"), [(lj.ula, 0.1), (lj.baoab, 0.5)])
def test_noise_below_the_float_spacing_is_rejected(create_integrator, step_size):
    def potential(x, sd):
        return jnp.sum(((x - 1e4) / sd) ** 2) / 2

    def run(sd, temperature=1.0):
        integrator = create_integrator(step_size, temperature=temperature, metric=[sd**2])
        narrow = lj.Potential(potential, sd)
        return lj.simulate(KEY, narrow, integrator, np.float32([1e4]), 200, num_chains=4096)

    with pytest.raises(ValueError, match=r"too large for a step's noise.*float64"):
        run(1e-3)
    assert run(1e-3, temperature=0.0).status == lj.Status.OK
    variance = np.var(np.asarray(run(1e-2).position, float)) / 1e-4
    assert abs(variance / (1 / 0.95 if create_integrator is lj.ula else 1) - 1) < 4 * np.sqrt(
        2 / 4096
    )


@pytest.mark.parametrize(
    ("integrator", "status"),
    [
        (lj.integrators.leimkuhler_matthews(1e-3), lj.Status.OK),
        (lj.malt(2e-3, 4e-3), lj.Status.OK),
        (lj.malt(2e-4, 4e-4), lj.Status.ROUNDING),
    ],
)
def test_the_precision_check_uses_the_integrators_move_variance(integrator, status):
    """Floats are 1e-3 apart. Leimkuhler-Matthews moves by sqrt(2h), and MALT by h."""
    target = lj.Potential(lambda x: jnp.sum((x - 1e4) ** 2) / 2)
    run = jax.jit(
        lambda: lj.simulate(KEY, target, integrator, np.float32([1e4]), 5, num_chains=4)
    )()
    assert run.status == status


def test_an_interruption_survives_pickling():
    error = lj.Interrupted("after 3 of 9 steps", state=3)
    copy = pickle.loads(pickle.dumps(error))
    assert (str(copy), copy.state) == (str(error), 3)
    assert str(error).startswith("Stopped after 3 of 9 steps.")
