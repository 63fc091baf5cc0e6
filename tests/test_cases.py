"""Faults that users of samplers meet, in every call that each can touch.

One function serves as every target, so each call compiles once.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import langevin_jax as lj
from langevin_jax import flows, theory
from tests.test_contract import compilations

pytestmark = pytest.mark.usefixtures("optimised")
KEY = jax.random.key(0)
START = np.float32([0.5, 0])
SMALL = {"num_chains": 256, "max_gradients": 2e7}
MANY = {"num_chains": 10**9}
GRID = flows.Grid((-6, -6), (6, 6), (48, 48))
CLOUD = 0.1 * np.random.default_rng(0).normal(size=(64, 2)).astype(np.float32)


def _normal(x, p):
    """Past the edge it is NaN, though its gradient stays finite."""
    value = p["sign"] * jnp.sum(((x - p["mean"]) / p["sd"]) ** 2) / 2 + p["offset"]
    return value + jnp.where(x[0] > p["edge"], jnp.nan, 0)


def normal(mean=(0, 0), sd=(1, 1), sign=1, offset=0, edge=np.inf):
    return lj.Potential(_normal, {name: np.float32(x) for name, x in locals().items()})


def first(x):
    return x[0]


def simulate(target, start):
    return lj.simulate(KEY, target, lj.ula(0.1), start, 2000, num_chains=256).position[:, 0].mean()


def sample(target, start):
    return lj.sample(KEY, target, start, num_chains=32).draws[..., 0].mean()


def certify(target, start):
    return lj.certify(KEY, target, start, num_chains=64, step_size=0.1, num_steps=30).kl[0]


def bias(target, start):
    return lj.bias(KEY, target, lj.ula(0.1), first, start, **SMALL).value


def estimate(target, start):
    return lj.estimate(KEY, target, first, start, tolerance=0.02, **SMALL).value


def multilevel(target, start):
    options = SMALL | {"method": "multilevel"}
    return lj.estimate(KEY, target, first, start, tolerance=0.02, **options).value


def gaussian_vi(target, start):
    return flows.gaussian_vi(target, start).mean[0]


def gaussian_flow(target, start):
    law = flows.Gaussian(jnp.asarray(start, float), 0.01 * jnp.eye(2))
    return flows.gaussian_flow(target, law, [8.0]).mean[0, 0]


def particle_flow(target, start):
    return flows.particle_flow(target, np.float32(start) + CLOUD, [8.0])[0, :, 0].mean()


def fokker_planck(target, start):
    return GRID.mean(flows.fokker_planck(target, GRID, flows.PointMass(start), 8.0))[0]


EXACT = [sample, estimate]
UNADJUSTED = [simulate, certify, bias, multilevel]
FLOWS = [gaussian_vi, gaussian_flow, particle_flow, fokker_planck]
CALLS = EXACT + UNADJUSTED + FLOWS


def each(calls):
    return pytest.mark.parametrize("call", calls, ids=lambda call: call.__name__)


@each([call for call in CALLS if call not in (certify, bias)])
def test_new_data_move_the_mean_and_compile_nothing(call, caplog):
    assert call(normal(), START) == pytest.approx(0, abs=0.25)
    found = []
    assert not compilations(caplog, lambda: found.append(call(normal(mean=(0.7, 0)), START)))
    assert found[0] == pytest.approx(0.7, abs=0.25)


@each(CALLS)
def test_a_list_of_integers_is_a_start(call):
    assert call(normal(), [1, 0]) == call(normal(), np.float32([1, 0]))


@each(CALLS)
def test_a_function_that_is_no_potential_is_refused(call):
    with pytest.raises(TypeError, match=r"lj\.Potential.*lj\.LogDensity"):
        call(jnp.sum, START)
    with pytest.raises(ValueError, match="must return a scalar"):
        call(lj.Potential(jnp.square), START)


@each(CALLS)
def test_a_start_outside_the_support_is_refused(call):
    for target, start in [
        (normal(), np.nan * START),
        (normal(edge=-5), START),
        (normal(mean=(np.nan, 0)), START),
    ]:
        with pytest.raises(ValueError, match=r"finite|support"):
            call(target, start)


@each(EXACT)
def test_exact_chains_respect_an_edge(call):
    assert call(normal(edge=1), START) == pytest.approx(stats.truncnorm.mean(-np.inf, 1), abs=0.06)


@each(UNADJUSTED + FLOWS)
def test_going_over_an_edge_is_an_error(call):
    error = (ValueError, flows.NotConvergedError) if call in FLOWS else lj.DivergenceError
    with pytest.raises(error, match=r"constraint|support"):
        call(normal(edge=1), START)


@each(CALLS)
def test_a_large_constant_changes_nothing_or_is_refused(call):
    if call in (*EXACT, fokker_planck):
        with pytest.raises(ValueError, match="float64"):
            call(normal(offset=1e8), START)
    else:
        np.testing.assert_allclose(call(normal(offset=1e8), START), call(normal(), START), 0, 1e-4)


@each([*EXACT, simulate, bias, multilevel, gaussian_vi, fokker_planck])
def test_a_reversed_sign_is_suggested_for_the_long_run(call):
    errors = lj.DivergenceError, lj.ConvergenceWarning, flows.NotConvergedError, flows.GridError
    with pytest.raises(errors, match=r"\bsign\b"):
        call(normal(sign=-1), START)


@each([*EXACT, gaussian_vi])
def test_scales_of_a_hundredth_and_a_hundred_need_no_tuning(call):
    assert call(normal(mean=(0.3, 50), sd=(0.01, 100)), START) == pytest.approx(0.3, abs=1e-3)


@each([*EXACT, bias, gaussian_vi])
def test_a_spread_that_float32_cannot_hold_is_refused(call):
    """It is one unit in the last place of the mean."""
    far = np.float32([1e7, 0])
    with pytest.raises(ValueError, match="float64"):
        call(normal(mean=far), far)


@pytest.mark.parametrize(
    "call",
    [
        lambda target, start: lj.certify(KEY, target, start, step_size=0.1, num_steps=1, **MANY),
        lambda target, start: lj.bias(KEY, target, lj.ula(0.1), first, start, **MANY),
        lambda target, start: lj.estimate(KEY, target, first, start, tolerance=0.1, **MANY),
    ],
    ids=["certify", "bias", "estimate"],
)
def test_what_cannot_fit_in_memory_is_refused_with_its_size(call):
    with pytest.raises(MemoryError, match=r"\d [GT]B"):
        call(lj.Potential(jnp.sum), np.zeros(1000, np.float32))


def test_a_certificate_is_the_sum_of_its_formula_and_knows_its_own_spread():
    found = [
        lj.certify(key, normal(), START, num_chains=64, step_size=0.1, num_steps=30)
        for key in jax.random.split(KEY, 60)
    ]
    kl, error, mou = np.array([(x.kl, x.kl_error, x.kl_mou) for x in found], float)[..., 0].T
    assert kl.std() / np.mean(error**2) ** 0.5 == pytest.approx(1, abs=4 / (2 * len(kl)) ** 0.5)
    laws = theory.ula_law(np.eye(2), theory.Gaussian.of(START, 0.0), 0.1, np.arange(30))
    known = theory.Constants(2, smoothness=1.0, hessian_lipschitz=0.0)
    exact = theory.mou_step(known, 0.1, theory.linear_statistics(np.eye(2), laws)).sum()
    assert mou.mean() == pytest.approx(float(exact), abs=4 * stats.sem(mou))


POWERS = st.lists(st.integers(-6, 6), min_size=2, max_size=2).map(lambda p: 10.0 ** np.array(p))


@given(distance=POWERS, sd=POWERS, side=st.sampled_from([1, -1]))
def test_a_normal_of_any_place_and_scale_is_sampled_rightly_or_refused(distance, sd, side):
    mean, sd = np.float32([side * distance, sd])
    try:
        posterior, refusal = lj.sample(KEY, normal(mean, sd), START, num_chains=32), None
    except ValueError as error:
        refusal = str(error)
    if refusal:
        assert "float64" in refusal
        assert np.max(distance / sd) > 2e5
    else:
        z = (np.asarray(posterior.draws, float) - mean) / sd
        np.testing.assert_allclose([z.mean((0, 1)), z.std((0, 1)) - 1], 0, atol=0.1)
