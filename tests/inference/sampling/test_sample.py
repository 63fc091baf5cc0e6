"""`sample` from end to end. Targets with one function and shape share a compiled program."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import langevin_jax as lj
from benchmarks.problems import NEEDS_FLOAT64, published
from langevin_jax.__main__ import main
from langevin_jax.inference.sampling import driver

pytestmark = pytest.mark.usefixtures("optimised")

KEY = jax.random.key(0)
SIZE = 10
START = np.zeros(SIZE, np.float32)


def compute_configurable_potential(x, options):
    """A Gaussian with an optional offset, boundary, second mode, funnel, sign and NaN gradient."""
    funnel, mode_offset, width = options["funnel"], options["mode_offset"], options["width"]
    z = options["whitening"] @ (x - options["mean"])
    gaussian = jnp.sum(z[1:] ** 2) * jnp.exp(-funnel * z[0]) / 2 + 4.5 * funnel * z[0]
    first_mode = (z[0] - mode_offset) ** 2 / 2
    second_mode = ((z[0] + mode_offset) / width) ** 2 / 2 + jnp.log(width)
    value = options["sign"] * (gaussian - jnp.logaddexp(-first_mode, -second_mode))
    threshold = options["nan_gradient_below"]
    value += jnp.where(x[1] > threshold, 0 * jnp.sqrt(x[1] - threshold), 0)
    is_outside = x[0] > options["boundary"]
    return jnp.where(is_outside, options["outside_potential"], value + options["offset"])


def make_target(**changes):
    defaults = {
        "whitening": np.eye(SIZE),
        "mean": START,
        "boundary": np.inf,
        "outside_potential": np.nan,
        "funnel": 0,
        "mode_offset": 0,
        "width": 1,
        "offset": 0,
        "sign": 1,
        "nan_gradient_below": -1e30,
    }
    options = {name: np.float32(value) for name, value in (defaults | changes).items()}
    return lj.Potential(compute_configurable_potential, options)


def assert_moments_match(posterior, mean, sd):
    draws = np.asarray(posterior.draws, float)
    assert posterior.converged, posterior.message
    assert np.all(np.abs(draws.mean((0, 1)) - mean) < 0.1 * sd)
    assert np.all(np.abs(draws.std((0, 1)) / sd - 1) < 0.15)


@pytest.mark.parametrize(
    "name",
    [
        "german_credit_logistic",
        "eight_schools_noncentered",
        "earnings_logearn_height",
        "nes2000",
        "garch11",
        "gp_pois_regr",
    ],
)
@pytest.mark.usefixtures("posteriors")
def test_matches_published_posteriors(name):
    with jax.enable_x64(name in NEEDS_FLOAT64):
        problem = published()[name]()
        target = lj.Potential(problem.potential)
        for seed in range(1 if name in NEEDS_FLOAT64 else 5):
            posterior = lj.sample(jax.random.key(seed), target, np.zeros(problem.size))
            assert posterior.converged
            assert problem.is_right(problem.values(posterior.draws))
            assert not problem.is_right(1.2 * problem.values(posterior.draws))


@pytest.mark.smoke
def test_the_command_prints_a_summary(capsys):
    main()
    output = capsys.readouterr().out
    for message in ("tau", "z[7]", "ess_tail", "Converged.", "Device: ", "Time: "):
        assert message in output


def test_constrained_draws_are_in_constrained_space():
    def log_density(x):
        dirichlet = jnp.sum((jnp.array([1.0, 2.0, 5.0]) - 1) * jnp.log(x["weights"]))
        return dirichlet + jnp.log(x["rate"]) - x["rate"] - jnp.sum(x["cuts"] ** 2) / 2

    constraints = {
        "weights": lj.simplex,
        "rate": lj.positive,
        "cuts": lj.ordered,
        "angle": lj.interval(-1, 3),
    }
    start = {"weights": [0.2, 0.3, 0.5], "rate": 1, "cuts": [0, 1], "angle": 0}
    posterior = lj.sample(KEY, lj.LogDensity(log_density, constraints=constraints), start)
    diagnostics = posterior.diagnostics
    expected = {
        "weights": np.array([1, 2, 5]) / 8,
        "rate": 2,
        "cuts": np.array([-1, 1]) / np.sqrt(np.pi),
        "angle": 1,
    }
    for name, mean in expected.items():
        assert np.all(np.abs(diagnostics.mean[name] - mean) < 4 * diagnostics.mcse_mean[name])
    assert posterior.draws["weights"].shape == (64, 96, 3)
    assert posterior.summary().names[:3] == ["angle", "cuts[0]", "cuts[1]"]


@pytest.fixture
def initial_draw_counts(monkeypatch):
    """For each round of an eager call, the number of draws that it keeps from the previous one."""
    counts, start_round = [], driver._start_round

    def record_draw_count(*arguments):
        round_state, draw_buffer = start_round(*arguments)
        counts.append(int(round_state.draw_count))
        return round_state, draw_buffer

    monkeypatch.setattr(driver, "_start_round", record_draw_count)
    return counts


def test_correct_runs_are_rarely_flagged_and_unbiased(initial_draw_counts):
    runs = [lj.sample(jax.random.key(seed), make_target(), START) for seed in range(100)]
    assert 100 <= len(initial_draw_counts) <= 105
    assert min(float(run.verdict.least_ess) for run in runs) >= 2000
    squares = np.array([np.mean(np.square(run.draws)) for run in runs])
    assert abs(squares.mean() - 1) < 4 * stats.sem(squares)
    assert 4 * stats.sem(squares) < 0.005


@pytest.mark.parametrize(
    ("scale_range", "condition", "distance"),
    [(1e4, 1, 0), (1e6, 1, 100), (1, 1e6, 100), (1e6, 1e6, 100), (1, 1, 1e4)],
)
def test_adapts_from_a_cold_start(scale_range, condition, distance):
    rng = np.random.default_rng(0)
    rotation = np.linalg.qr(rng.normal(size=(SIZE, SIZE)))[0]
    scales = np.geomspace(scale_range**-0.5, scale_range**0.5, SIZE)
    factor = scales[:, None] * rotation * np.geomspace(1, condition**-0.5, SIZE)
    sd = np.linalg.norm(factor, axis=1)
    mean = distance * sd * rng.normal(size=SIZE)
    for seed in range(3):
        target = make_target(whitening=np.linalg.inv(factor), mean=mean)
        assert_moments_match(lj.sample(jax.random.key(seed), target, START), mean, sd)


@pytest.mark.parametrize("outside_potential", [np.nan, np.inf, 1e10])
def test_a_support_boundary_is_counted_and_converges(outside_potential):
    posterior = lj.sample(KEY, make_target(boundary=1, outside_potential=outside_potential), START)
    truncated = stats.truncnorm(-np.inf, 1)
    assert_moments_match(
        posterior, np.r_[truncated.mean(), START[1:]], np.r_[truncated.std(), START[1:] + 1]
    )
    assert posterior.integrator.step_size > 0.3
    assert np.isfinite(outside_potential) or posterior.invalid_proposals.sum() > 0


def test_mass_that_has_no_gradient_is_reported():
    with pytest.warns(lj.ConvergenceWarning, match="gradient is not finite in a region"):
        assert not lj.sample(KEY, make_target(nan_gradient_below=-1), START).converged


def test_a_rare_nan_does_not_affect_adaptation():
    posterior = lj.sample(KEY, make_target(boundary=3.5), START)
    assert 0 < posterior.invalid_proposals.sum() < 20
    assert_moments_match(posterior, 0, 1)


@pytest.mark.parametrize("width", [1, 0.01])
def test_two_modes_are_never_reported_as_one(width):
    starts = np.random.default_rng(0).normal(size=(64, SIZE)).astype(np.float32)
    starts[:, 0] += np.where(np.arange(64) < 16, 10, -10)
    with pytest.warns(lj.ConvergenceWarning, match=r"disagree about x\[0\]"):
        posterior = lj.sample(
            KEY, make_target(mode_offset=10, width=width), lj.Chains(starts), max_steps=5000
        )
    assert not posterior.converged
    assert 0.1 < np.mean(posterior.draws[..., 0] > 0) < 0.9
    assert posterior.num_steps <= 5000


def test_a_funnels_missing_neck_is_reported():
    with pytest.warns(lj.ConvergenceWarning, match="diverged|disagree"):
        assert not lj.sample(KEY, make_target(funnel=3), START).converged


def test_a_large_constant_is_sampled_correctly_or_raises():
    assert_moments_match(lj.sample(KEY, make_target(offset=1e4), START), 0, 1)
    for offset in (1e6, 1e8):
        with pytest.raises(ValueError, match="float64"):
            lj.sample(KEY, make_target(offset=offset), START)


def test_a_std_below_the_floating_point_spacing_raises():
    target = make_target(whitening=1e3 * np.eye(SIZE), mean=START + 1e4)
    with pytest.raises(ValueError, match="float64"):
        lj.sample(KEY, target, START + 1e4)


def test_a_reversed_sign_is_named():
    with pytest.raises(lj.DivergenceError, match=r"lj\.LogDensity"):
        lj.sample(KEY, make_target(sign=-1), START)


def test_start_jitter_shrinks_and_then_raises():
    assert lj.sample(KEY, make_target(boundary=0.01), START).converged
    with pytest.raises(ValueError, match="not finite at the start of chains"):
        lj.sample(KEY, make_target(boundary=-10), START)


def test_a_small_budget_gives_draws_and_a_warning():
    with pytest.warns(lj.ConvergenceWarning, match="max_steps"):
        posterior = lj.sample(KEY, make_target(funnel=1), START, max_steps=200)
    assert posterior.num_steps <= 200
    assert np.isfinite(posterior.draws).all()


def test_more_draws_need_no_second_warm_up():
    first = lj.sample(KEY, make_target(), START)
    resumed = lj.sample(KEY, make_target(), first.state)
    assert_moments_match(resumed, 0, 1)
    chex.assert_trees_all_equal(resumed.integrator, first.integrator)
    assert resumed.num_steps < first.num_steps
    assert abs(np.corrcoef(first.draws.ravel(), resumed.draws.ravel())[0, 1]) < 0.03
    run = lj.simulate(KEY, make_target(), first.integrator, lj.Chains(first.draws[:, -1]), 20)
    assert abs(run.position.var() - 1) < 4 * np.sqrt(2 / run.position.size)


def test_new_data_and_keys_compile_nothing():
    traces = []

    def potential(x, centre):
        traces.append(None)
        return (x - centre) ** 2 / 2

    lj.sample(KEY, lj.Potential(potential, 1.0), 0)
    trace_count = len(traces)
    assert_moments_match(lj.sample(jax.random.key(1), lj.Potential(potential, 5.0), 2.0), 5, 1)
    assert len(traces) == trace_count + 1


@pytest.mark.usefixtures("x64")
def test_float32_stays_float32_with_x64_on():
    posterior = lj.sample(KEY, make_target(), START, num_chains=7, target_ess=1000)
    assert posterior.draws.dtype == np.float32
    assert_moments_match(posterior, 0, 1)


def test_low_rank_metric_corrects_a_few_dominant_directions():
    size = 200
    stiff, soft = np.ones(size) / size**0.5, np.resize([1, -1], size) / size**0.5

    def potential(x, stiffness):
        return (jnp.sum(x**2) + stiffness * (x @ stiff) ** 2 - 0.99 * (x @ soft) ** 2) / 2

    posterior = lj.sample(KEY, lj.Potential(potential, 1e6), np.zeros(size))
    assert_moments_match(posterior, 0, np.sqrt(1 + 98 / size))
    posterior = lj.sample(KEY, lj.Potential(potential, 1e4), np.zeros(size))
    assert_moments_match(posterior, 0, np.sqrt(1 + 98 / size))
    assert posterior.num_steps < 3000  # a diagonal metric needs 1,000 per trajectory


def compute_rank_one_potential(x, stiffness):
    return (jnp.sum(x**2) + stiffness * jnp.mean(x) ** 2 * x.size) / 2


@pytest.mark.parametrize("stiffness", [0.0, 0.5, 1e4, -0.999])
def test_the_metric_is_diagonal_unless_a_dense_one_is_faster(stiffness):
    posterior = lj.sample(KEY, lj.Potential(compute_rank_one_potential, stiffness), np.zeros(40))
    assert_moments_match(posterior, 0, np.sqrt(1 + (1 / (1 + stiffness) - 1) / 40))
    factor = posterior.integrator.metric.factor
    assert np.array_equal(factor, np.diag(factor.diagonal())) == (stiffness in (0, 0.5))


def test_a_run_that_is_only_too_short_is_extended_and_compiles_nothing(initial_draw_counts, caplog):
    target = lj.Potential(compute_rank_one_potential, 0.0)
    state = lj.sample(KEY, target, np.zeros(40)).state
    lj.sample(KEY, target, state)
    slow_state = dataclasses.replace(
        state, kernel=state.kernel.replace(duration=0.3 * state.kernel.duration)
    )
    initial_draw_counts.clear()
    with jax.log_compiles():
        posterior = lj.sample(KEY, target, slow_state)
    assert "Compiling" not in caplog.text
    assert_moments_match(posterior, 0, 1)
    assert initial_draw_counts[0] == 0 < min(initial_draw_counts[1:])
    assert posterior.integrator.duration == slow_state.kernel.duration
    assert 0.6 < posterior.acceptance_rate.mean() < 1
    # Old and new draws have the same thinning, and none is duplicated.
    squared_jumps = np.mean(np.diff(posterior.draws, axis=1) ** 2, (0, 2))
    assert squared_jumps.min() > 0.4 * squared_jumps.mean()


def test_only_a_slow_round_is_screened_and_the_last_is_fully_diagnosed(monkeypatch):
    target, coordinate_counts = lj.Potential(compute_rank_one_potential, 0.0), []

    def diagnose(draws, groups):
        coordinate_counts.append(draws.shape[-1])
        return lj.diagnostics.diagnose(draws, groups)

    monkeypatch.setattr(driver, "diagnose", diagnose)
    state = lj.sample(KEY, target, np.zeros(40)).state
    assert coordinate_counts == [40]
    kernel = state.kernel.replace(duration=0.3 * state.kernel.duration)
    assert lj.sample(KEY, target, dataclasses.replace(state, kernel=kernel)).converged
    assert set(coordinate_counts[1:-1]) == {4}
    assert coordinate_counts[-1] == 40


def test_ctrl_c_in_the_diagnostics_keeps_the_complete_round(monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    uninterrupted = lj.sample(KEY, make_target(), START)
    monkeypatch.setattr(driver, "diagnose", raise_interrupt)
    with pytest.raises(lj.Interrupted) as caught:
        lj.sample(KEY, make_target(), START)
    np.testing.assert_array_equal(caught.value.result, uninterrupted.draws)
    chex.assert_trees_all_equal(caught.value.state, uninterrupted.state)


def test_differentiation_raises():
    def compute_mean(stiffness):
        return lj.sample(
            KEY, lj.Potential(compute_rank_one_potential, stiffness), 0.0, num_chains=4
        ).draws.mean()

    with pytest.raises(TypeError, match="sample cannot be differentiated"):
        jax.eval_shape(jax.grad(compute_mean), 1.0)


def test_calibrated_over_many_data_sets_in_one_vmap():
    """Simulation-based calibration of a hierarchical model; the last data set is NaN on purpose."""
    count, groups = 201, 6
    rng = np.random.default_rng(0)
    expected = {
        "mean": rng.normal(size=count),
        "scale": np.abs(rng.normal(size=count)),
        "z": rng.normal(size=(count, groups)),
    }
    data = expected["mean"][:, None] + expected["scale"][:, None] * expected["z"]
    data += rng.normal(size=data.shape)
    data[-1] = np.nan

    def potential(x, y):
        residuals = y - x["mean"] - x["scale"] * x["z"]
        return (sum(jnp.sum(leaf**2) for leaf in x.values()) + jnp.sum(residuals**2)) / 2

    def fit(key, y):
        target = lj.Potential(potential, y, constraints={"scale": lj.positive})
        start = {"mean": 0, "scale": 1, "z": np.zeros(groups)}
        return lj.sample(key, target, start, num_chains=16, target_ess=300, max_steps=5000)

    batch = jax.jit(jax.vmap(fit))(jax.random.split(KEY, count), data)
    assert batch.status[-1] == lj.Status.BAD_START
    assert np.isnan(batch.draws["mean"][-1]).all()
    with pytest.raises(ValueError, match="entries 200 of the batch"):
        batch.check()
    assert batch.converged[:-1].mean() >= 0.95
    assert "scale" in str(batch[3].summary())
    for name, values in expected.items():
        ranks = np.mean(batch.draws[name][:-1] < values[:-1, None, None], (1, 2))
        assert stats.kstest(ranks.reshape(count - 1, -1)[:, 0], "uniform").pvalue > 0.003
    too_narrow = 0.5 * (batch.draws["mean"] + batch.diagnostics.mean["mean"][:, None, None])
    ranks = np.mean(too_narrow < expected["mean"][:, None, None], (1, 2))[:-1]
    assert stats.kstest(ranks, "uniform").pvalue < 0.003


@pytest.mark.parametrize(
    ("target", "start", "options", "error", "message"),
    [
        (jnp.sum, START, {}, TypeError, "lj.Potential"),
        (lj.Drift(jnp.negative), START, {}, ValueError, "Metropolis"),
        (lj.Potential(jnp.square), START, {}, ValueError, "must return a scalar"),
        (lj.Potential(lambda x: x[0] ** 2), np.ones((64, 2)), {}, ValueError, "lj.Chains"),
        (lj.Potential(jnp.sum), START, {"num_chains": 1}, ValueError, "at least 4"),
        (lj.Potential(jnp.sum), START, {"max_steps": 19}, ValueError, "max_steps"),
        (lj.Potential(jnp.sum), START, {"num_draws": 0}, ValueError, "num_draws"),
        (lj.Potential(jnp.sum), START, {"num_draws": 8, "target_ess": 1e4}, ValueError, "Raise"),
        (lj.Potential(jnp.sum), np.ones(10**6), {"num_draws": 10**4}, MemoryError, "GB"),
    ],
)
def test_bad_arguments_are_named(target, start, options, error, message):
    with pytest.raises(error, match=message):
        lj.sample(KEY, target, start, **options)
