"""Results follow the current values that a function reads, and equal programs compile once."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import langevin_jax as lj
from langevin_jax.core.pytree import pytree_dataclass
from langevin_jax.core.target import Target
from langevin_jax.core.traced_function import trace_function
from langevin_jax.core.tracing import trace_target
from tests.compilations import record_compilations

KEY = jax.random.key(0)
ENVIRONMENT = types.SimpleNamespace(y=None)


def compute_potential(x):
    return jnp.mean((ENVIRONMENT.y - x) ** 2) / 2


class Model:
    def compute_potential(self, x):
        return compute_potential(x)


@pytree_dataclass
class GlobalTarget(Target):
    def potential(self, position):
        return compute_potential(position)


def descend(target, **options):
    """With h = 1 and T = 0, one step reaches the minimum of a unit quadratic."""
    integrator = options.pop("integrator", lj.ula(1.0, temperature=0.0))
    return lj.simulate(KEY, target, integrator, 1.0, 1, num_chains=2, **options)


def make_numpyro_target():
    numpyro = pytest.importorskip("numpyro")

    def model():
        x = numpyro.sample("x", numpyro.distributions.ImproperUniform(real, (), ()))
        numpyro.factor("likelihood", -compute_potential(x))

    real = numpyro.distributions.constraints.real
    return lj.from_numpyro(model)


def shift(x):
    return x + ENVIRONMENT.y.mean()


def unshift(x):
    return x - ENVIRONMENT.y.mean()


@jax.custom_jvp
def zero_with_jvp(x):
    return 0 * x


zero_with_jvp.defjvps(lambda tangent, _, x: unshift(x) * tangent)


@jax.custom_vjp
def zero_with_vjp(x):
    return 0 * x


zero_with_vjp.defvjp(lambda x: (0 * x, x), lambda x, cotangent: (unshift(x) * cotangent,))


def close_rule_over_data(x, y):
    @jax.custom_vjp
    def inner(x):
        return 0 * x

    inner.defvjp(lambda x: (0 * x, x), lambda x, cotangent: ((x - y.mean()) * cotangent,))
    return inner(x)


MODEL = Model()
FLAT = lj.Potential(lambda x: 0 * x)
TARGETS = {
    "global": lambda: lj.Potential(compute_potential),
    "new lambda": lambda: lj.LogDensity(lambda x: -compute_potential(x)),
    "drift": lambda: lj.Drift(lambda x: -unshift(x)),
    "bound method": lambda: lj.Potential(MODEL.compute_potential),
    "plain object": lambda: lj.Potential(
        lambda x, data: jnp.mean((data.y - x) ** 2) / 2, ENVIRONMENT
    ),
    "subclass": GlobalTarget,
    "gradient": lambda: lj.Potential(lambda x: 0 * x, gradient=unshift),
    "minibatch": lambda: lj.Minibatch(
        lambda x, row: -row * compute_potential(x), None, [0.5, 0.5], 1
    ),
    "prior": lambda: lj.Minibatch(lambda x, row: 0 * x, lambda x: -compute_potential(x), [0.0], 1),
    "annealed": lambda: lj.targets.annealed(
        lj.Drift(lambda x, y: y - x), lambda step: shift(0 * step)
    ),
    "prox": lambda: lj.targets.moreau_yosida(FLAT, lambda x, t: shift(0 * x), 1.0),
    "rule that closes over data": lambda: lj.Potential(close_rule_over_data, ENVIRONMENT.y),
}


@pytest.mark.parametrize("name", TARGETS)
def test_a_target_reads_current_values_without_recompiling(name):
    ENVIRONMENT.y = np.zeros(20, np.float32)
    np.testing.assert_allclose(descend(TARGETS[name]()).position, 0, atol=1e-6)
    ENVIRONMENT.y = np.full(20, 5, np.float32)
    np.testing.assert_allclose(descend(TARGETS[name]()).position, 5, atol=1e-6)
    with record_compilations() as compilations:
        descend(TARGETS[name]())
    assert not compilations


@pytest.mark.parametrize("function", [zero_with_jvp, zero_with_vjp])
@pytest.mark.parametrize("array_module", [np, jnp])
def test_custom_derivative_rules_are_part_of_the_key(function, array_module):
    for value in (0.0, 5.0):
        ENVIRONMENT.y = array_module.full(20, value, np.float32)
        np.testing.assert_allclose(descend(lj.Potential(function)).position, value, atol=1e-6)
    with record_compilations() as compilations:
        descend(lj.Potential(lambda x: function(x)))
    assert not compilations


def test_closed_over_arrays_are_data():
    def run(value):
        y = np.full(1000, value, np.float32)
        return descend(lj.Potential(lambda x: jnp.mean(jax.nn.relu(y - x + 9) ** 2) / 2)).position

    run(0.0)
    with record_compilations() as compilations:
        actual = run(5.0)
    np.testing.assert_allclose(actual, 14, rtol=1e-4)
    assert not compilations


def test_numpyro_model_reads_current_globals():
    integrator = lj.ula(1.0, temperature=0.0)
    for value in (0.0, 5.0):
        ENVIRONMENT.y = np.full(20, value, np.float32)
        with record_compilations() as compilations:
            target, start = make_numpyro_target()
            run = lj.simulate(KEY, target, integrator, start, 1, num_chains=2)
        np.testing.assert_allclose(run.position["x"], value, atol=1e-5)
    assert not compilations


def test_trackers_schedules_constraints_and_chain_data_read_current_values():
    constraint = lj.Bijection(shift, unshift)
    target = lj.Potential(lambda x, centre: (unshift(x) - centre) ** 2 / 2, constraints=constraint)
    integrator = lj.ula(lambda step: 1 / shift(0 * step), temperature=0.0)
    options = {"chain_data": jnp.array([0.0, 2.0]), "trackers": {"draws": lj.Draws(shift)}}
    for value in (2.0, 4.0):
        ENVIRONMENT.y = jnp.full(20, value)
        run = descend(target, integrator=integrator, **options)
        expected = 1 - (1 - value - np.array([0, 2])) / value
        np.testing.assert_allclose(run.position, expected, rtol=1e-6)
        np.testing.assert_allclose(run.tracked["draws"][:, 0], expected + value, rtol=1e-6)


def test_projection_reads_current_values():
    integrator = lj.integrators.projected(lj.ula(0.1), lambda x: shift(0 * x))
    for value in (1.0, 4.0):
        ENVIRONMENT.y = jnp.full(20, value)
        run = lj.simulate(KEY, FLAT, integrator, value, 2, num_chains=2)
        np.testing.assert_allclose(run.position, value)


def test_sample_compiles_once_for_new_lambdas():
    for index, value in enumerate((0.0, 5.0, -3.0)):
        y = np.full(20, value, np.float32)
        with record_compilations() as compilations:
            posterior = lj.sample(
                KEY, lj.LogDensity(lambda m, y=y: -jnp.sum((y - m) ** 2) / 2), 0.0
            )
        assert posterior.converged
        assert abs(posterior.draws.mean() - value) < 0.03
        assert index == 0 or not compilations


def test_estimate_reads_the_current_threshold():
    def exceeds_threshold(x):
        return x > ENVIRONMENT.y

    for ENVIRONMENT.y, expected in ((-50.0, 1), (50.0, 0)):
        target = lj.Drift(lambda x: -x)
        result = lj.estimate(KEY, target, exceeds_threshold, 0.0, time=0.5, tolerance=0.1)
        assert result.value == expected


def test_stationary_density_reads_current_values():
    grid, target = lj.flows.Grid(-10, 15, 128), lj.Potential(compute_potential)
    for value in (0.0, 5.0):
        ENVIRONMENT.y = np.full(20, value, np.float32)
        actual = grid.mean(lj.flows.stationary_density(target, grid))
        np.testing.assert_allclose(actual, value, atol=1e-3)


def test_each_function_is_traced_once_per_call():
    calls = []
    target = lj.Potential(lambda x: calls.append("target") or x**2)
    trackers = {"average": lj.TimeAverage(lambda x: calls.append("tracker") or x)}
    descend(target, integrator=lj.mala(0.1), trackers=trackers)
    assert sorted(calls) == ["target", "tracker"]


def test_closed_over_tracers_become_leaves():
    def run(centre):
        target = lj.Potential(lambda x: (x - centre) ** 2 / 2)
        assert any(leaf is centre for leaf in jax.tree.leaves(trace_target(target, 0.0)))
        return descend(target).position.mean()

    values, gradients = jax.jit(jax.vmap(jax.value_and_grad(run)))(jnp.array([2.0, 3.0]))
    np.testing.assert_allclose([values, gradients], [[2, 3], [1, 1]])


def test_programs_differ_in_literals_and_in_nested_constants():
    def trace(scale, table):
        return trace_function(lambda x: jax.jit(lambda x: x * table)(x) * scale, np.ones(2)).program

    expected = trace(2.0, np.ones(2))
    assert trace(2.0, np.ones(2)) == expected
    assert trace(3.0, np.ones(2)) != expected
    assert trace(2.0, np.zeros(2)) != expected


def test_another_argument_shape_raises():
    with pytest.raises(TypeError, match=r"traced for arguments of shapes \(\(2,\),\)"):
        trace_function(jnp.sum, np.ones(2))(np.ones(3))


def test_closed_over_arrays_are_data_on_a_mesh():
    def run(value):
        y = np.full(20, value, np.float32)
        mesh = jax.make_mesh((2,), ("chains",), devices=jax.devices()[:2])
        return descend(lj.Potential(lambda x: jnp.mean((y - x) ** 2) / 2), mesh=mesh).position

    run(0.0)
    with record_compilations() as compilations:
        actual = run(5.0)
    np.testing.assert_allclose(actual, 5, rtol=1e-6)
    assert not compilations
