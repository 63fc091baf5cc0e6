import dataclasses

import jax
import numpy as np
import pytest

from langevin_jax import theory
from langevin_jax.theory import Constants, InitialLaw, scaling

PRECISIONS = np.array([1.0, 2.0, 4.0])
KNOWN = Constants(3, 4.0, 0.0, strong_convexity=1.0, drift_at_origin=0.0)
START = InitialLaw.at_mode(KNOWN, np.zeros(3))


def exact_kl(found, start_variance=0.25):
    h = found.step_size
    kept = np.exp(2 * found.num_steps * np.log1p(-h * PRECISIONS))
    ratio = kept * start_variance * PRECISIONS + (1 - kept) / (1 - h * PRECISIONS / 2)
    return np.sum(ratio - 1 - np.log(ratio)) / 2


@pytest.mark.parametrize(
    ("distance", "tolerance", "kl"), [("kl", 1e-3, 1e-3), ("tv", 0.01, 2e-4), ("w2", 1e-4, 5e-9)]
)
def test_a_plan_meets_its_tolerance_and_no_shorter_run_does(distance, tolerance, kl):
    found = theory.plan(KNOWN, START, tolerance, distance)
    assert 0.98 * tolerance < found.error_bound <= tolerance
    assert exact_kl(found) <= theory.kl_to_target(KNOWN, START, *found[:2]).kl <= kl
    fewer = int(0.999 * found.num_steps)
    for h in found.step_size * np.geomspace(0.5, 2, 41):
        assert theory.kl_to_target(KNOWN, START, h, fewer).kl > kl


def test_a_plan_for_a_fixed_time_takes_the_least_steps():
    start = InitialLaw.point(np.ones(3))
    step_size, num_steps, bound = theory.plan(KNOWN, start, 0.05, "tv", time=2.0)
    assert step_size * num_steps == pytest.approx(2.0)
    shorter = theory.kl_to_diffusion(KNOWN, start, 2 / (num_steps - 1), num_steps - 1)
    assert bound <= 0.05 < shorter.total_variation


def test_a_plan_from_a_poincare_constant():
    known = Constants(3, 4.0, 0.0, poincare=1.0)
    ratio = PRECISIONS / 4
    mean = ratio.sum() / 2
    start = InitialLaw(12.0, None, None, mean, mean**2 + (ratio**2).sum() / 2)
    start = dataclasses.replace(start, chi_square=np.prod(ratio * (2 - ratio)) ** -0.5 - 1)
    found = theory.plan(known, start, 0.05, "tv")
    assert theory.total_variation(exact_kl(found)) < found.error_bound <= 0.05


def test_a_start_that_is_close_enough_needs_no_steps():
    assert theory.plan(KNOWN, START, 10.0).num_steps == 0


def test_cheng_bartlett_is_right_but_long():
    found = theory.cheng_bartlett(KNOWN, 0.1)
    assert found.step_size == pytest.approx(0.1 / (16 * 3 * 16))
    assert found.num_steps == np.ceil(16 * 16 * 30 * np.log(120))
    assert exact_kl(found, 1.0) < found.error_bound < 0.1
    assert found.num_steps > theory.plan(KNOWN, START, 0.1).num_steps


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: theory.plan(KNOWN, START, 1e-40), r"2\^53"),
        (lambda: theory.plan(KNOWN, START, 0.0), "tolerance"),
        (lambda: theory.plan(KNOWN, START, 0.1, "hellinger"), "distance"),
        (lambda: theory.plan(KNOWN, START, 0.1, "w2", time=1.0), "time="),
        (lambda: theory.plan(Constants(3, 4.0), START, 0.1), "log_sobolev"),
        (lambda: theory.plan(KNOWN, InitialLaw.point(np.ones(3)), 0.1), "start's kl"),
        (lambda: jax.jit(lambda e: theory.plan(KNOWN, START, e))(0.1), "traced"),
        (lambda: theory.cheng_bartlett(KNOWN, 2.0), "below 1"),
        (lambda: scaling.corollary1(4, 0.1), "one of"),
        (lambda: scaling.corollary1(4, 0.1, tail_exponent=2.0), "tail_exponent"),
        (lambda: scaling.theorem1(KNOWN, START, 0.1, 10), "dissipativity /"),
    ],
)
def test_impossible_plans_are_refused(call, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        call()


def canonical(d):
    known = Constants(d, 1.0, 1.0, 1.0, float(d), d**0.5, log_sobolev=1.0)
    facts = {"mean_potential": float(d), "mean_square_potential": float(d) ** 2}
    return known, InitialLaw.gaussian(np.zeros(d), **facts)


@pytest.mark.parametrize(
    ("law", "power"),
    [
        (lambda s: scaling.theorem1(*canonical(10), 1e-4 / s, 10**4 * s), -2),
        (lambda s: scaling.theorem1(*canonical(10), 1e-4, 10**8 * s), 1),
        (lambda s: scaling.theorem1(*canonical(1000 * s), 1e-4, 10**4), 2),
        (lambda s: scaling.theorem2(*canonical(10), 0.1, 10**5 * s), 5),
        (lambda s: scaling.theorem3(canonical(1000 * s)[0], 1.0, 1e-4, 10**7), 2),
        (lambda s: scaling.moment(canonical(1000 * s)[0], 4, 0.0), 0.5),
        (lambda s: scaling.mixing_time(10, 0.01 / s, 1.0), 0.5),
        (lambda s: scaling.mixing_time(10 * s, 0.01, 1.0, "w1"), 1.5),
        (lambda s: scaling.mixing_time(10, 0.01, 1 / s, "w2"), 2.5),
        (lambda s: scaling.corollary1(10**4 * s, 1e-3, time=1.0).num_steps, 1),
        (lambda s: scaling.corollary1(10, 0.1, log_sobolev=1e-8 / s).num_steps, 2),
        (lambda s: scaling.corollary1(10 * s, 1e-8, poincare=1.0).num_steps, 2.5),
        (lambda s: scaling.corollary1(2, 1e-4 / s, tail_exponent=1.5).num_steps, 4.5),
        (lambda s: scaling.corollary2(1, 10**9 * s, s * 1.0).step_size, -1 / 3),
        (lambda s: scaling.corollary2(1, 10**9 * s, s * 1.0).mean_squared_error, -5 / 3),
        (lambda s: scaling.corollary2(s, 10**9, s * 1.0, lipschitz=True).burn_in, -1),
    ],
)
def test_scaling_laws_have_their_exponents(law, power):
    assert np.log2(law(2).ratio(law(1))) == pytest.approx(power, abs=0.02)


def test_a_scaling_law_cannot_pass_for_a_bound():
    law = scaling.theorem1(KNOWN, START, 0.01, 10)
    for misuse in (float, np.asarray, theory.total_variation, lambda law: law < 1):
        with pytest.raises(TypeError):
            misuse(law)
    with pytest.raises(ValueError, match="different constants"):
        law.ratio(scaling.mixing_time(3, 0.1, 1.0))
