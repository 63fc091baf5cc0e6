import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from langevin_jax import Status, theory
from langevin_jax.core.constants import compute_linear_dissipativity
from langevin_jax.numerics import gaussian
from langevin_jax.theory import Constants, Gaussian, InitialLaw, StepStatistics, theorems

COSINE = Constants(5, 3.0, 2.0, 0.5, 10.0, 0.0, log_sobolev=0.018)
SPREAD = InitialLaw.gaussian(np.full(5, 4.0), 0.1, kl=50.0)
STEPS = np.arange(65)
EXACT_WITH_ROUNDING = 1 - 1e-9


@jax.jit
def linear_truth(matrix, mean, start, h):
    """For each of `STEPS`: KL to the diffusion and to the target, statistics, and moments."""
    laws = theory.ula_law(matrix, start, h, STEPS, mean)
    exact = theory.diffusion_law(matrix, start, h * STEPS, mean)
    target = theory.stationary_law(matrix, mean)
    both = jax.tree.map(lambda q, pi: jnp.stack(jnp.broadcast_arrays(q, pi)), exact, target)
    kl = jax.vmap(jax.vmap(gaussian.kl), (None, 0))(laws, both)
    moments = jax.vmap(gaussian.second_moment)(laws), jax.vmap(gaussian.fourth_moment)(laws)
    return kl, theory.linear_statistics(matrix, laws, mean), moments, target.covariance


def assert_bounds(bound, exact):
    assert np.all(bound >= exact * EXACT_WITH_ROUNDING)


@pytest.mark.parametrize("reversible", [True, False])
@pytest.mark.parametrize("from_point", [True, False])
@settings(max_examples=100, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(seed=st.integers(0, 2**32 - 1))
def test_no_bound_is_below_the_truth_for_a_random_linear_drift(x64, reversible, from_point, seed):
    random = np.random.default_rng(seed)
    root, skew = random.normal(size=(2, 3, 3)) * 10 ** random.uniform(-1.5, 0.5, (2, 1, 1))
    symmetric = root @ root.T + 10 ** random.uniform(-1.5, 0.5) * np.eye(3)
    matrix = symmetric if reversible else symmetric + skew - skew.T
    mean, centre = random.normal(size=(2, 3)) * random.choice([0.0, 1.0, 5.0], (2, 1))
    variance = 10 ** random.uniform(-2, 1, 3) * (not from_point)
    L, least = np.linalg.norm(matrix, 2), np.linalg.eigvalsh(symmetric)[0]
    h = 10 ** random.uniform(-2.5, 0) / L
    found = linear_truth(matrix, mean, Gaussian(centre, np.diag(variance)), h)
    (kl, kl_to_target), statistics, (second, fourth), settled = jax.device_get(found)
    kl = np.r_[0, kl[1:]]  # at the start the laws are equal, though from a point both are singular

    pull, rho = np.linalg.norm(matrix @ mean), 1 / np.linalg.eigvalsh(settled)[-1]
    known = Constants(3, L, 0.0, drift_at_origin=pull, log_sobolev=rho, is_gradient=reversible)
    known = dataclasses.replace(known, **compute_linear_dissipativity(least, pull))
    start = InitialLaw.gaussian(centre, variance, kl=np.inf if from_point else kl_to_target[0])

    for step in (theory.girsanov_step, theory.mou_step, theory.sharpened_step, theory.best_step):
        assert_bounds(np.cumsum(step(known, h, statistics))[:-1], kl[1:])
    assert_bounds(theory.kl_to_diffusion(known, start, h, STEPS).kl, kl)
    assert_bounds(theory.kl_to_target(known, start, h, STEPS).kl[1:], kl_to_target[1:])
    fisher = theory.fisher_lipschitz(known, h, start.fisher_information, STEPS)
    assert_bounds(fisher, statistics.fisher_information)
    drift = np.array([statistics.drift_square, statistics.drift_fourth])
    assert_bounds(theory.dissipative_moments(known, start, h, STEPS), np.array([second, fourth]))
    assert_bounds(theory.drift_moments(known, second, fourth), drift)
    if h * L <= 1 / 8 and 2 * h * L**2 <= known.dissipativity:
        assert_bounds(theory.moment_radius(known, start, h) ** 4, fourth)
        assert_bounds(theory.kl_to_diffusion_closed_form(known, start, h, STEPS[1:]).kl, kl[1:])
    if not reversible:
        return

    offset, weighted = centre - mean, matrix * variance
    potential = (offset @ matrix @ offset + np.trace(weighted)) / 2
    square = potential**2 + np.trace(weighted @ weighted) / 2 + offset @ weighted @ matrix @ offset
    start = dataclasses.replace(start, mean_potential=potential, mean_square_potential=square)
    assert_bounds(theory.kl_to_diffusion(Constants(3, L, 0.0), start, h, STEPS).kl, kl)
    assert_bounds(theory.nonnegative_drift_moments(known, start, h, STEPS), drift)
    if h * L <= 1 / 2:
        assert_bounds(theory.gradient_sum_moments(known, start, h, STEPS)[0], h * drift[0].cumsum())
        assert_bounds(theory.nonnegative_fourth_moment(known, start, h, STEPS), fourth)
    if 4 * h * L**2 <= rho:
        assert_bounds(theory.kl_to_target_first_order(known, start, h, 64).kl, kl_to_target[-1])


def test_bounds_follow_ula_as_it_diverges_on_a_dissipative_rotation(x64):
    matrix, law = np.array([[0.01, 1], [-1, 0.01]]), Gaussian.of(np.zeros(2))
    p, q = theory.ula_law(matrix, law, 0.1, 1000), theory.diffusion_law(matrix, law, 100.0)
    kl = float(jax.jit(gaussian.kl)(p, q))
    known = Constants(2, np.linalg.norm(matrix, 2), 0.0, 0.01, 0.0, 0.0, is_gradient=False)
    run = known, InitialLaw.gaussian(np.zeros(2)), 0.1, 1000
    assert 855 < kl < 865 < theory.kl_to_diffusion(*run).kl
    with pytest.raises(ValueError, match="dissipativity /"):
        theory.kl_to_diffusion_closed_form(*run)


def iterate(h, num_steps):
    """The recursions for `COSINE` from `SPREAD`, one step at a time."""
    a, c, d = 1 - h + 18 * h**2, 20 * h, 5
    rows = [(SPREAD.fisher_information, SPREAD.second_moment, SPREAD.fourth_moment)]
    for _ in range(num_steps - 1):
        fisher, m2, m4 = rows[-1]
        m4 = a**2 * m4 + 2 * a * c * m2 + c**2 + 4 * h * (d + 2) * (a * m2 + c + h * d)
        rows.append((1 / ((1 - 3 * h) ** 2 / fisher + 2 * h / d), a * m2 + c + 2 * h * d, m4))
    fisher, m2, m4 = np.array(rows).T
    each = theory.best_step(COSINE, h, StepStatistics(fisher, 9 * m2, 81 * m4))
    kl = SPREAD.kl
    for added in each:
        kl = np.exp(-0.018 * h) * kl + 2 * added
    return np.array([each.sum(), kl])


@pytest.mark.parametrize(
    ("h", "num_steps", "slack"),
    [(0.01, 700, 0), (1 / 18, 50, 0), (1 / 3, 9, 0), (1e-4, 50_000, 5e-3), (0.01, 50_000, 5e-3)],
)
def test_closed_forms_equal_the_recursions_or_just_exceed_them(h, num_steps, slack):
    run = COSINE, SPREAD, h, num_steps
    ratio = [theory.kl_to_diffusion(*run).kl, theory.kl_to_target(*run).kl] / iterate(h, num_steps)
    assert np.all((ratio > 1 - 1e-10) & (ratio < 1 + 1e-10 + slack))
    assert (num_steps > theorems.NUM_STRETCHES) == (slack > 0)


@pytest.mark.smoke
def test_under_jit_float32_is_accurate_and_a_failed_assumption_is_nan():
    compiled = jax.jit(theory.kl_to_diffusion)
    for h, num_steps in ((0.01, 100), (1e-9, 10**9)):
        bound = compiled(COSINE, SPREAD, h, num_steps).check()
        expected = theory.kl_to_diffusion(COSINE, SPREAD, h, num_steps)
        np.testing.assert_allclose(bound.kl, expected.kl, 1e-4)
        assert bound.status == expected.status == Status.OK
    failed = compiled(COSINE, SPREAD, 0.5, 10)
    assert np.isnan([failed.kl, failed.total_variation]).all()
    assert failed.status == Status.ASSUMPTION_FAILED
    with pytest.raises(ValueError, match="smoothness <= 1"):
        failed.check()


def test_steps_fold_in_a_scan_and_keep_float32(x64):
    def fold(fisher, square):
        added = theory.best_step(COSINE, 0.01, StepStatistics(fisher, square, 2 * square**2, -1.0))
        return theory.fisher_lipschitz(COSINE, 0.01, fisher), added

    squares = np.float32([1, 2, 3, np.nan])
    fisher, added = jax.lax.scan(fold, np.float32(np.inf), squares)
    assert fisher.dtype == added.dtype == np.float32
    np.testing.assert_allclose(fisher, theory.fisher_lipschitz(COSINE, 0.01, np.inf, 4), 1e-6)
    np.testing.assert_allclose(added[0], 9e-4 * (5 / 4 + 0.01 / 12), 1e-6)
    assert np.isnan(added).tolist() == [False, False, False, True]


def test_a_constant_drift_has_no_error_even_from_a_point():
    flat, statistics = Constants(2, 0.0, 0.0), StepStatistics(np.inf, 1.0, 1.0)
    for step in (theory.girsanov_step, theory.mou_step, theory.sharpened_step, theory.best_step):
        assert step(flat, 0.1, statistics) == 0
    assert theory.kl_to_diffusion(flat, InitialLaw.point([0, 0], 0.0), 0.1, [0, 10]).kl.max() == 0


def test_formulas_at_values_worked_by_hand():
    known, start = Constants(2, 1.0, 0.5), InitialLaw(1.0, 1.0, 1.0, 1.0, 2.0)
    assert theory.fisher_after_drift(known, 0.1, 10.0) == pytest.approx(15.6)
    assert theory.fisher_stam_step(known, 0.1, 10.0) == pytest.approx(1 / (1 / 15.6 + 0.1))
    assert theory.fisher_envelope(known, 0.01, 300.0, [0, 2, 100]).tolist() == [300, 200, 64]
    assert theory.gradient_sum_moments(known, start, 0.1, 10) == pytest.approx((6, 312))
    assert theory.nonnegative_drift_moments(known, start, 0.1, 10) == pytest.approx((6, 72))
    fourth = theory.nonnegative_fourth_moment(known, start, 0.1, 10)
    assert fourth == pytest.approx((1 + 312**0.25 + 32**0.25) ** 4)
    assert theory.total_variation(np.inf) == 1
    assert theory.wasserstein(3**2 / 8, log_sobolev=1 / 4) == 3  # N(3, 4) and N(0, 4) attain it


def test_a_start_at_the_mode_bounds_its_kl():
    known = Constants(2, smoothness=4.0, strong_convexity=1.0)  # precisions 1 and 4
    exact = (1 / 4 - 1 + np.log(4)) / 2
    with_density = InitialLaw.at_mode(known, np.zeros(2), np.log(2 / (2 * np.pi)))
    assert exact < with_density.kl == pytest.approx(np.log(2))
    assert InitialLaw.at_mode(known, np.zeros(2)).kl == pytest.approx(np.log(4))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: theory.kl_to_diffusion(Constants(5), SPREAD, 0.1, 5), "smoothness"),
        (lambda: theory.kl_to_diffusion(Constants(5, 1.0), SPREAD, 0.1, 5), "needs moments"),
        (lambda: theory.kl_to_diffusion(COSINE, SPREAD, 0.5, 5), "smoothness <= 1"),
        (lambda: theory.kl_to_diffusion(COSINE, SPREAD, -0.1, 5), "step_size"),
        (lambda: theory.kl_to_diffusion(COSINE, SPREAD, 0.1, 2.5), "whole"),
        (lambda: theory.kl_to_diffusion(COSINE, InitialLaw.point(0.0), 0.1, 5), "dimension"),
        (lambda: theory.kl_to_diffusion(COSINE, np.zeros(5), 0.1, 5), "InitialLaw"),
        (lambda: theory.kl_to_diffusion(COSINE, InitialLaw.point([0] * 5, -1), 0.1, 5), "negative"),
        (lambda: theory.kl_to_target(COSINE, InitialLaw.point([0] * 5), 0.1, 5), "start's kl"),
        (lambda: theory.fisher_stam_step(COSINE, 0.1, 1.0), "0.125"),
        (lambda: theory.best_step(COSINE, 0.1, StepStatistics(1, -1, 1)), "drift_square"),
        (lambda: theory.wasserstein(0.1, None), "log_sobolev"),
    ],
)
def test_what_a_bound_does_not_cover_is_refused(call, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        call()
