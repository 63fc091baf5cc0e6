import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import langevin_jax as lj
from benchmarks import energy_model
from langevin_jax.targets import annealed, clipped, moreau_yosida
from tests.compilations import record_compilations

KEY = jax.random.key(0)


def test_annealing_on_a_score_weighs_distant_modes():
    def score(x, sigma):
        def log_density(x):
            terms = jnp.log(jnp.array([0.3, 0.7])) - (x - jnp.array([-5, 5])) ** 2 / (2 * sigma**2)
            return jax.nn.logsumexp(terms)

        return jax.grad(log_density)(x)

    target = annealed(lj.Drift(score), lj.schedules.geometric(20.0, 0.5, 20, hold=100))
    scheme = lj.integrators.leimkuhler_matthews(lj.schedules.geometric(80.0, 0.05, 20, hold=100))
    x = np.asarray(lj.simulate(KEY, target, scheme, -5.0, 2000, num_chains=4096).position)
    assert (x > 0).mean() == pytest.approx(0.7, abs=4 * (0.21 / 4096) ** 0.5)
    assert np.std(np.abs(x)) == pytest.approx(0.5, rel=4 / 8192**0.5)


def test_the_schedule_comes_after_the_data_and_is_read_at_each_step():
    drift = lj.Drift(lambda x, data, own, level: data * own + level, 10.0)
    target = clipped(annealed(drift, lambda step: 1.0 * step), 21.0)
    run = lj.simulate(KEY, target, lj.ula(1.0, temperature=0), 0.0, 3, chain_data=[1.0, 2.0])
    assert run.position.tolist() == [10 + 11 + 12, 20 + 21 + 21]


def test_an_adjusted_scheme_follows_an_annealed_potential():
    potential = lj.Potential(lambda x, rate: rate * x, constraints=lj.positive)
    target = annealed(potential, lj.schedules.geometric(1.0, 2.0, 2, hold=20))
    run = lj.simulate(KEY, target, lj.mala(0.3), 1.0, 200, num_chains=4096)
    assert stats.kstest(2 * run.position, stats.expon.cdf).pvalue > 1e-3


def test_clipping_spans_the_whole_position_and_hides_no_failure():
    target = lj.Potential(lambda p: 30 * p["a"] - 40 * p["b"] + jnp.log(p["a"]) * 0)
    position = {"a": jnp.float32(1), "b": jnp.float32(1)}
    assert clipped(target, 5.0).gradient(position) == {"a": 3, "b": -4}
    assert clipped(target, 35.0, coordinatewise=True).gradient(position) == {"a": 30, "b": -35}
    assert not clipped(target, 5.0).is_in_support(position | {"a": -1.0})
    assert jnp.isnan(clipped(lj.Drift(jnp.reciprocal), 5.0).gradient(jnp.zeros(())))


def shrink(x, time):
    return jnp.sign(x) * jnp.maximum(jnp.abs(x) - time, 0)


def test_myula_samples_a_lasso_posterior():
    target = moreau_yosida(lj.Potential(lambda x: (x - 1) ** 2 / 2), shrink, 0.02)
    x = lj.simulate(KEY, target, lj.ula(0.005), 0.0, 1000, num_chains=2**14).position
    grid = np.linspace(-8, 8, 16001)
    law = special.softmax(-((grid - 1) ** 2) / 2 - np.abs(grid)).cumsum()
    assert stats.kstest(x, functools.partial(np.interp, xp=grid, fp=law)).pvalue > 1e-3


def equinox_network():
    equinox = pytest.importorskip("equinox")
    return equinox.nn.MLP(3, 1, 4, 1, jnp.tanh, key=KEY)


def nnx_network():
    nnx = pytest.importorskip("flax.nnx")
    rngs = nnx.Rngs(0)
    return nnx.Sequential(nnx.Linear(3, 4, rngs=rngs), jnp.tanh, nnx.Linear(4, 1, rngs=rngs))


@pytest.mark.parametrize("build", [equinox_network, nnx_network])
def test_a_module_is_traced_data(build):
    def energy(x, network):
        return network(x)[0] + x @ x / 2

    def descend(network):
        scheme = lj.ula(0.1, temperature=0)
        run = lj.simulate(KEY, lj.Potential(energy, network), scheme, jnp.ones(3), 1, num_chains=2)
        return run.position[0]

    network = build()
    other = jax.tree.map(lambda x: 2 * x if isinstance(x, jax.Array) else x, network)
    descend(network)
    with record_compilations() as compilations:
        moved = descend(other)
    assert not compilations
    np.testing.assert_allclose(moved, 1 - 0.1 * jax.grad(energy)(jnp.ones(3), other), 1e-5)


@pytest.mark.usefixtures("optimised")
def test_persistent_contrastive_divergence_learns_the_labels():
    state, sampler = energy_model.untrained(6), functools.partial(energy_model.ours, steps=10)
    assert energy_model.agreement(state) < 0.7
    for step in range(80):
        state = energy_model.train_step(sampler, jax.random.fold_in(KEY, step), state)
    assert energy_model.agreement(state) > 0.9


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: annealed(jnp.add, jnp.exp), "Wrap a function"),
        (lambda: annealed(lj.Drift(jnp.add), [1.0, 0.5]), "function of the step"),
        (lambda: annealed(lj.Potential(jnp.add), jnp.exp).potential(1.0), "changes with the step"),
        (lambda: clipped(lj.Drift(jnp.exp), 0.0), "limit"),
        (lambda: moreau_yosida(lj.Drift(jnp.exp), shrink, -1.0), "smoothing"),
        (
            lambda: moreau_yosida(lj.Drift(jnp.exp), lambda x, t: t, 1.0).gradient(np.ones(2)),
            "prox",
        ),
    ],
)
def test_bad_input_is_refused_with_its_cause(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
