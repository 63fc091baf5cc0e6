import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import langevin_jax as lj
from benchmarks.barriers import weigh_modes
from langevin_jax.integrators import replica_exchange

KEY = jax.random.key(0)


@pytest.mark.parametrize("dimension", [2, 10])
@pytest.mark.usefixtures("optimised")
def test_it_weighs_two_distant_modes_from_a_start_in_one(dimension):
    tracked = weigh_modes(replica_exchange(lj.mala(0.5)), dimension)
    assert tracked["far"].standard_error[0] < 0.0075
    assert tracked["far"].mean[0] == pytest.approx(0.7, abs=0.03)
    assert tracked["ladder"].round_trips[0] > 10
    np.testing.assert_allclose(tracked["ladder"].temperatures[0, ::15], [1, 100], 1e-5)


@pytest.mark.usefixtures("optimised")
def test_the_ladder_evens_its_swap_rates_and_then_stops():
    """Past T = 1 the walls hold the chains, so a geometric ladder wastes its top rungs."""
    target = lj.Potential(lambda x: jnp.sum(20 * (x - 0.5) ** 2), constraints=lj.interval(0, 1))

    def go(start, steps, tuning):
        scheme = replica_exchange(lj.mala(0.2), 300.0, 5, adaptation_steps=tuning)
        trackers = {"ladder": lj.trackers.Exchanges()}
        return lj.simulate(KEY, target, scheme, start, steps, num_chains=512, trackers=trackers)

    fixed, tuned = (go(jnp.full(3, 0.5), 1000, tuning) for tuning in (0, 600))
    assert np.ptp(fixed.tracked["ladder"].swap_rates) > 0.4
    assert np.ptp(tuned.tracked["ladder"].swap_rates) < 0.1
    later = go(tuned.state, 1000, 600)
    for name in ("log_gaps", "shrink"):
        np.testing.assert_array_equal(
            *(getattr(r.state.chains.ladder, name) for r in (tuned, later))
        )
    law = stats.truncnorm(-(10**0.5), 10**0.5, 0.5, 40**-0.5)
    assert stats.kstest(later.position.ravel(), law.cdf).pvalue > 1e-3


@pytest.mark.usefixtures("optimised")
def test_momenta_and_the_jacobian_follow_the_temperature_of_their_rung():
    target = lj.Potential(lambda x: x, constraints=lj.positive)
    scheme = replica_exchange(lj.baoab(0.05), 4.0, 2, adaptation_steps=0)
    replicas = lj.simulate(KEY, target, scheme, 1.0, 600, num_chains=4096).state.chains.replicas
    for rung, temperature in enumerate((1, 4)):
        position, momentum = np.exp(replicas.position[:, rung, 0]), replicas.momentum[:, rung, 0]
        assert stats.kstest(position / temperature, stats.expon.cdf).pvalue > 1e-3
        assert stats.kstest(momentum / temperature**0.5, stats.norm.cdf).pvalue > 1e-3


def test_a_hot_replica_that_leaves_the_support_fails_the_chain():
    target = lj.Potential(lambda x: x**2 / 2 + jnp.where(jnp.abs(x) < 50, 0, jnp.inf))
    with pytest.raises(lj.DivergenceError):
        lj.simulate(KEY, target, replica_exchange(lj.ula(0.1), 1e4, 2), 0.0, 100, num_chains=2)


def test_swaps_around_an_unadjusted_scheme_are_refused_if_rounded_or_differentiated():
    def go(offset):
        target = lj.Potential(_offset_normal, offset)
        scheme = replica_exchange(lj.ula(0.02), 4.0, 2)
        return lj.simulate(KEY, target, scheme, 0.0, 300, num_chains=4096).position.var()

    assert go(1e4) == pytest.approx(1.01, abs=4 * (2 / 4096) ** 0.5)
    with pytest.raises(ValueError, match="float64"):
        go(1e8)
    with pytest.raises(TypeError, match="cannot be differentiated"):
        jax.eval_shape(jax.grad(go), 0.0)


def _offset_normal(x, offset):
    return x**2 / 2 + offset


def run(target, scheme, **options):
    return lj.simulate(KEY, target, scheme, 0.0, 1, num_chains=1, **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: replica_exchange(lj.mala(0.1), 1.0), "must exceed 1"),
        (lambda: replica_exchange(lj.mala(0.1), 10.0, 1), "num_replicas"),
        (lambda: replica_exchange(lj.ula(0.1, temperature=0)), "temperature"),
        (lambda: replica_exchange(replica_exchange(lj.ula(0.1))), "for one chain"),
        (lambda: run(lj.Drift(jnp.negative), replica_exchange(lj.ula(0.1))), "exact values"),
        (
            lambda: run(
                lj.Potential(jnp.square), lj.ula(0.1), trackers={"x": lj.trackers.Exchanges()}
            ),
            "not ULA",
        ),
    ],
)
def test_bad_input_is_refused_with_its_cause(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
