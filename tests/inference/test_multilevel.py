import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import langevin_jax as lj
from langevin_jax.inference import extrapolate, orders
from langevin_jax.inference.multilevel.richardson import Differences

pytestmark = pytest.mark.usefixtures("optimised")
KEY = jax.random.key(0)
KEYS = [jax.random.key(seed) for seed in range(12)]
SMALL = {"num_chains": 1024}


def potential(x, p):
    """One function for every target, so that all share compiled programs."""
    return p[0] * x**2 / 2 + p[1] * jnp.cos(x) + p[2] * (x**2 - 1) ** 2 + p[3] * x


def drift(x, p):
    return -jax.grad(potential)(x, p)


def moments(x):
    return {"mean": x, "square": x**2}


def wells(quadratic=0.0, cosine=0.0, quartic=0.0, tilt=0.0, kind=lj.Drift):
    return kind(drift if kind is lj.Drift else potential, (quadratic, cosine, quartic, tilt))


def stationary(target):
    x = np.linspace(-12, 12, 9601)
    weights = np.exp(-np.asarray(potential(x, target.arguments[0].value), float))
    return {name: np.average(value, weights=weights) for name, value in moments(x).items()}


def scores(found, wanted):
    return np.array([(found.value[name] - x) / found.error[name] for name, x in wanted.items()])


NORMAL, COSINE = wells(1.0), wells(1.0, 2.0)


@pytest.mark.parametrize("order", [1, 2])
def test_extrapolation_is_exact_for_two_terms_and_sizes_up_a_third(order):
    def measured(third):
        def bias(s):
            return s**order * (3 - 5 * s + third * s**2)

        steps = 0.2 * 0.5 ** np.arange(4)[:, None]
        return bias, Differences(0.2, order, bias(steps) - bias(steps / 2), 0 * steps)

    bias, levels = measured(0)
    for step in (0.001, 0.03, 0.2, 0.4):
        assert levels.bias_at(step).value == pytest.approx(bias(step))
        assert levels.bias_at(step).error < 1e-12
    bias, levels = measured(7)
    found = levels.bias_at(0.2)
    assert found.error == pytest.approx(2 * abs(found.value - bias(0.2)))


def test_bias_covers_the_exact_value_and_suggests_a_step():
    found = [lj.bias(key, NORMAL, lj.ula(0.2), moments, 1.0, **SMALL) for key in KEYS]
    wanted = {"mean": 0.0, "square": 0.2 / 1.8}
    assert 0.6 < np.sqrt(np.mean([scores(x, wanted) ** 2 for x in found])) < 1.5
    assert (
        sum(a["square"] < wanted["square"] < b["square"] for a, b in (x.interval() for x in found))
        >= 10
    )
    for tolerance in (0.001, 0.05, 0.15):
        ratios = [x.step_size_for(tolerance) * (1 + tolerance) / (2 * tolerance) for x in found]
        assert 1 / 1.5 < min(ratios) <= max(ratios) < 1.5
    step_for = found[0].step_size_for
    assert step_for({"mean": 9.0, "square": 0.05}) == step_for(0.05)
    assert step_for({"mean": 0.05, "square": 9.0}) > 2 * step_for(0.05)
    assert re.fullmatch(r"Bias\(\n  mean: .*\n  square: 0.1\d+ \+- 0.00\d+\n\)", repr(found[0]))


def test_bias_in_the_cosine_well():
    found = lj.bias(KEY, COSINE, lj.ula(0.01), moments, 1.0, max_gradients=3e8, **SMALL)
    assert found.num_gradients <= 3e8
    assert np.abs(scores(found, {"mean": 0.0, "square": 3.30167515 - 3.30453994})).max() < 3
    assert found.error["square"] < 0.2 * abs(found.value["square"])


@pytest.mark.parametrize("h", [0.25, 0.01])
def test_bias_at_a_finite_time(h):
    found = lj.bias(KEY, NORMAL, lj.ula(h), moments, 2.0, time=1.0, **SMALL)
    kept = (1 - h) ** round(1 / h)
    square = 4 * kept**2 + (1 - kept**2) / (1 - h / 2) - (1 + 3 / math.e**2)
    assert np.abs(scores(found, {"mean": 2 * (kept - 1 / math.e), "square": square})).max() < 3
    assert found.error["mean"] < 0.05 * abs(found.value["mean"])


def test_bias_at_an_unstable_step_diverges():
    with pytest.raises(lj.DivergenceError):
        lj.bias(KEY, wells(quartic=1.0), lj.ula(0.3), moments, 1.0, **SMALL)


def test_estimate_at_a_finite_time_meets_its_tolerance():
    start = lj.Chains(1 + 0.5 * jax.scipy.special.ndtri((np.arange(1024) + 0.5) / 1024))
    found = [
        lj.estimate(key, COSINE, moments, start, tolerance=0.015, time=1.0, **SMALL) for key in KEYS
    ]
    errors = np.array([x.value["square"] for x in found]) - 2.83293258
    assert all(x.converged and x.error["square"] <= 0.015 for x in found)
    assert 0.3 < np.sqrt(np.mean(errors**2)) / 0.015 < 1.3


def test_each_entry_may_have_its_own_tolerance():
    tolerance = {"mean": 0.005, "square": 1.0}
    found = lj.estimate(KEY, COSINE, moments, 1.0, tolerance=tolerance, time=1.0, **SMALL)
    assert found.converged
    assert found.error["mean"] <= 0.005 < found.error["square"]


@pytest.mark.parametrize(
    ("target", "start"),
    [
        (COSINE, 1.0),
        (wells(quartic=1.0), 50.0),
        (wells(quartic=4.0, tilt=0.3), 1.0),
        (wells(quartic=4.0, tilt=0.3, kind=lj.Potential), 1.0),
    ],
    ids=["cosine", "from afar", "slow hops", "adjusted"],
)
def test_estimate_in_the_long_run(target, start):
    found = lj.estimate(KEY, target, moments, start, tolerance=0.005, **SMALL)
    assert found.method == ("adjusted" if target.has_density else "multilevel")
    assert max(found.error.values()) <= 0.005
    assert np.abs(scores(found, stationary(target))).max() < 3


@pytest.mark.parametrize("kind", [lj.Drift, lj.Potential])
def test_a_well_that_is_never_reached_gives_no_confident_answer(kind):
    arguments, options = (
        (KEY, wells(quartic=30.0, kind=kind), moments, 1.0),
        SMALL | {"max_gradients": 1e8},
    )
    with pytest.warns(lj.ConvergenceWarning, match="wells"):
        found = lj.estimate(*arguments, tolerance=0.01, **options)
    assert not found.converged
    assert found.error["mean"] == math.inf
    # Only the scouts see it.
    assert lj.estimate(*arguments, tolerance=0.01, explore=False, **options).value["mean"] > 0.9


def test_bias_with_no_stationary_law_is_not_measured():
    with pytest.warns(lj.ConvergenceWarning, match="settled"):
        found = lj.bias(
            KEY, wells(quartic=30.0), lj.ula(0.001), moments, 1.0, max_gradients=1e8, **SMALL
        )
    assert np.isnan(found.value["mean"])
    with pytest.raises(ValueError, match="No bias"):
        found.step_size_for(0.1)


@pytest.mark.parametrize(
    ("time", "tolerance", "budget", "most_spent"),
    [(1.0, 1e-5, 1e8, 1e6), (1.0, 0.005, 2e6, 2e6), (None, 0.002, 3e7, 3e7), (None, 0.1, 100, 100)],
)
def test_a_tolerance_out_of_reach_is_said_so(time, tolerance, budget, most_spent):
    options = SMALL | {"time": time, "tolerance": tolerance, "max_gradients": budget}
    with pytest.warns(lj.ConvergenceWarning, match="not met.*max_gradients"):
        found = lj.estimate(KEY, COSINE, moments, 1.0, **options)
    assert not found.converged
    assert found.error["square"] > tolerance
    assert found.num_gradients <= most_spent


def test_a_rare_event_that_the_pilot_misses():
    found = lj.estimate(
        KEY, wells(), lambda x: x > 5, 0.0, time=1.0, tolerance=1e-4, num_chains=256
    )
    assert found.value == pytest.approx(math.erfc(2.5) / 2, abs=3e-4)
    assert found.error > 0


def test_orders_and_extrapolation_of_ula():
    h, steps = 0.1, 10
    found = orders(KEY, NORMAL, lj.ula(h), moments, 2.0, steps, **SMALL)
    assert found.strong.order == pytest.approx(1, abs=0.1)
    weak, means = (
        found.weak["mean"],
        np.array([2 * (1 - h / n) ** (steps * n) for n in 2 ** np.arange(5)]),
    )
    assert weak.order == pytest.approx(1, abs=0.1)
    assert np.all(np.abs(weak.errors + np.diff(means)) < 4 * weak.standard_errors)

    long = extrapolate(KEY, NORMAL, lj.ula(0.4), moments, 0.0, 5000, burn_in=50, **SMALL)
    assert abs(scores(long, {"square": 2 / 0.9 - 1 / 0.8})) < 3
    assert long.error["square"] < 0.002  # the fine chain alone is off by 0.11


def test_baoab_has_weak_order_two_under_jit(x64):
    def measure(key):
        kernel = lj.baoab(0.4, temperature=1e-6)
        return orders(key, NORMAL, kernel, lambda x: x, 2.0, 5, num_chains=32, num_levels=2)

    assert jax.jit(measure)(KEY).check().weak.order == pytest.approx(2, abs=0.1)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: lj.bias(KEY, NORMAL, lj.mala(0.1), moments, 0.0), TypeError, "unadjusted"),
        (
            lambda: lj.bias(KEY, NORMAL, lj.ula(lambda k: 0.1 / k), moments, 0.0),
            ValueError,
            "schedule",
        ),
        (lambda: lj.bias(KEY, NORMAL, lj.ula(0.1), moments, 0.0, time=0.01), ValueError, "longer"),
        (lambda: lj.bias(KEY, NORMAL, lj.ula(0.1), 0.0, moments), TypeError, "function"),
        (lambda: lj.estimate(KEY, NORMAL, moments, 0.0, tolerance=0), ValueError, "tolerance"),
        (
            lambda: lj.estimate(KEY, NORMAL, moments, 0.0, tolerance={"mean": 1}),
            TypeError,
            "square",
        ),
        (lambda: lj.estimate(KEY, NORMAL, moments, 0.0, tolerance=moments(-1.0)), ValueError, "-1"),
        (lambda: lj.estimate(KEY, NORMAL, moments, 0.0, tolerance=1, time=-1), ValueError, "time"),
        (
            lambda: lj.estimate(KEY, NORMAL, moments, 0.0, tolerance=1, method="adjusted"),
            ValueError,
            "density",
        ),
        (
            lambda: jax.jit(lambda x: lj.estimate(KEY, NORMAL, moments, x, tolerance=1))(0.0),
            TypeError,
            "jit",
        ),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()
