import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import langevin_jax as lj
from langevin_jax import integrators
from langevin_jax.interop import as_blackjax

KEY = jax.random.key(0)
GAMMA = lj.Potential(lambda x: x["rate"] - 2 * jnp.log(x["rate"]), constraints=lj.positive)
NORMAL = lj.Potential(lambda x: jnp.sum(x**2) / 2)
CHAINS = 4096


def run_chains(algorithm, start, num_steps):
    def run(key):
        return blackjax.util.run_inference_algorithm(
            key, algorithm, num_steps, initial_position=start, transform=lambda _, info: info
        )

    return jax.jit(jax.vmap(run))(jax.random.split(KEY, CHAINS))


@pytest.mark.smoke
def test_blackjaxs_driver_samples_a_constrained_target():
    algorithm = as_blackjax(GAMMA, lj.mala(0.3))
    assert isinstance(algorithm, blackjax.base.SamplingAlgorithm)
    state, info = run_chains(algorithm, {"rate": 1.0}, 100)
    assert abs(state.position["rate"].mean() - 3) < 4 * (3 / CHAINS) ** 0.5
    assert 0.5 < info.is_accepted.mean() < 0.95
    assert abs(info.is_accepted.mean() - info.acceptance_rate.mean()) < 0.005


def test_step_sizes_mean_what_blackjaxs_do():
    def run_blackjax(key):
        sgld = blackjax.sgld(lambda x, _: -x)
        keys = jax.random.split(key, 30)
        return jax.lax.scan(lambda x, key: (sgld.step(key, x, None, 0.5), None), 0.0, keys)[0]

    positions = run_chains(as_blackjax(NORMAL, lj.ula(0.5)), 0.0, 30)[0].position
    for draws in (positions, jax.vmap(run_blackjax)(jax.random.split(KEY, CHAINS))):
        assert abs(draws.var() * 3 / 4 - 1) < 4 * (2 / CHAINS) ** 0.5


def test_one_key_at_every_step_gives_the_path_of_simulate():
    """With momentum, a schedule and a target that has noise of its own."""
    target = lj.Minibatch(lambda x, y: -((y - x) ** 2) / 2, None, jnp.linspace(2, 4, 20), 5)
    integrator = lj.baoab(lj.schedules.polynomial_decay(0.1))
    algorithm = as_blackjax(target, integrator)
    state, step = jax.jit(algorithm.init)(0.0, KEY), jax.jit(algorithm.step)
    for _ in range(7):
        state, _ = step(KEY, state)
    run = lj.simulate(KEY, target, integrator, 0.0, 7, num_chains=1)
    np.testing.assert_allclose(state.position, run.position[0], rtol=1e-4)


INTEGRATORS = {
    name: getattr(integrators, name)(0.1)
    for name in (
        *("ula", "mala", "baoab", "obabo", "ubu", "ozaki", "shark", "tamed_ula", "proximal_ula"),
        *("leimkuhler_matthews", "randomised_midpoint"),
    )
} | {
    "malt": lj.malt(0.1, 1.0),
    "coupled": integrators.coupled(lj.ula(0.1)),
    "replica_exchange": integrators.replica_exchange(lj.mala(0.1), num_replicas=3),
    "position_dependent": integrators.position_dependent_mala(0.1, lambda x: 1 + x**2),
    "projected": integrators.projected(lj.ula(0.1), jnp.abs),
}


@pytest.mark.parametrize("name", INTEGRATORS)
def test_every_integrator_can_be_scanned(name):
    def run():
        return blackjax.util.run_inference_algorithm(
            KEY, as_blackjax(NORMAL, INTEGRATORS[name]), 3, initial_position=jnp.ones(2)
        )

    _, (states, info) = jax.eval_shape(run)
    assert (states.position.shape, info.acceptance_rate.shape) == ((3, 2), (3,))


def test_a_chain_that_leaves_the_support_stays_failed():
    unconstrained = lj.Potential(lambda x: x - jnp.log(x))
    state, _ = run_chains(as_blackjax(unconstrained, lj.ula(0.05)), 1.0, 100)
    assert 0 < state.failed.mean() < 1
    np.testing.assert_array_equal(np.isnan(state.position), state.failed)
    assert (state.position[~state.failed] > 0).all()


def test_an_accept_step_that_rounding_invalidates_fails_the_chain():
    algorithm = as_blackjax(lj.Potential(lambda x: 1e8 + x**2 / 2), lj.mala(0.5))
    state, _ = jax.jit(algorithm.step)(KEY, jax.jit(algorithm.init)(0.0))
    assert state.failed
    assert np.isnan(state.position)


def test_invalid_arguments_raise():
    with pytest.raises(ValueError, match="Metropolis"):
        as_blackjax(lj.Drift(lambda x: -x), lj.mala(0.1))
    with pytest.raises(TypeError, match="rng_key"):
        as_blackjax(NORMAL, lj.baoab(0.1)).init(0.0)
