import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import langevin_jax as lj
from langevin_jax.schedules import cyclical, geometric, polynomial_decay
from tests.compilations import record_compilations


def test_a_decaying_step_gives_weighted_averages_and_compiles_once():
    target, trackers = lj.Drift(lambda x: -x), {"average": lj.TimeAverage()}
    for first, delay in ((0.5, 1), (0.3, 4.0)):
        scheme = lj.ula(polynomial_decay(first, delay), temperature=0)
        with record_compilations() as compilations:
            run = lj.simulate(
                jax.random.key(0), target, scheme, 1.0, 9, num_chains=8, trackers=trackers
            )
        steps = first * (1 + np.arange(9) / delay) ** (-1 / 3)
        expected = np.average(np.cumprod(1 - steps), weights=steps)
        assert run.tracked["average"].mean[0] == pytest.approx(expected, 1e-5)
    assert not compilations


def test_a_long_cycle_ends_above_zero_and_starts_again():
    schedule = jax.jit(lambda schedule, step: schedule(step))
    assert schedule(cyclical(2.0, 10**6), 10**9 - 1) == pytest.approx(np.pi**2 / 2e12, 1e-5, 0)
    assert schedule(cyclical(2.0, 10**6), 10**9) == pytest.approx(2)


@pytest.mark.usefixtures("compiled_as_usual")
def test_a_learned_schedule_may_end_at_zero():
    """Compiled, this schedule ends a rounding error below 0, where a root has no finite slope."""

    def spread(first):
        cooling = optax.linear_schedule(first, 0.0, 3)
        scheme = lj.ula(0.5, temperature=cooling)
        flat = lj.Drift(jnp.zeros_like)
        return lj.simulate(jax.random.key(0), flat, scheme, 0.0, 5, num_chains=4096).position.var()

    variance, slope = jax.jit(jax.value_and_grad(spread))(0.02)
    assert float(variance) == pytest.approx(0.02 * (1 + 2 / 3 + 1 / 3), rel=4 * (2 / 4096) ** 0.5)
    assert float(slope) == pytest.approx(float(variance) / 0.02, rel=1e-3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: polynomial_decay(0.1, power=2), "finite time"),
        (lambda: cyclical(0.1, 2.5), "period"),
        (lambda: geometric(1.0, 0.0, 10), "last"),
    ],
)
def test_bad_input_is_refused_with_its_cause(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
