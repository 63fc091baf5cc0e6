"""The engine's gradients are those of `jax.vmap(jax.grad(U))`, also beyond the batching rules."""

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optimistix
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import langevin_jax as lj
from langevin_jax.engine.backends.xla import vmap_last_axis

POSITIONS = np.random.default_rng(0).uniform(0.5, 1.5, (64, 2)).astype(np.float32)


def check_with_equinox(x):
    return jnp.sum(eqx.error_if(x, x[0] > 100, "x[0] is too large") ** 2)


def solve_ode(x):
    term = diffrax.ODETerm(lambda t, y, rate: -rate * y)
    return diffrax.diffeqsolve(term, diffrax.Heun(), 0, 1, 0.25, x[0], x[1], max_steps=8).ys[0]


def find_root(x):
    solver = optimistix.Newton(1e-4, 1e-4)
    return optimistix.root_find(lambda y, c: y**3 + y - c, solver, jnp.ones(()), x @ x).value


def accumulate_in_ref(x):
    total = jax.new_ref(jnp.zeros(2))
    total[...] += x**2
    return jnp.sum(total[...])


def multiply_in_float16(x):
    """Each product overflows float16, and their sum does not."""
    left = (400 + x).astype(jnp.float16)
    right = (jnp.array([400, -400]) + x).astype(jnp.float16)
    return jnp.sin(jnp.dot(left, right).astype(float) / 1000)


def assert_matches_vmap(function, *data):
    descent, target = lj.ula(1.0, temperature=0), lj.Potential(function, *data)
    run = lj.simulate(jax.random.key(0), target, descent, lj.Chains(POSITIONS), 1)
    expected = jax.jit(jax.vmap(jax.grad(lambda x: function(x, *data))))(POSITIONS)
    np.testing.assert_allclose(POSITIONS - run.position, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "function", [check_with_equinox, solve_ode, find_root, accumulate_in_ref, multiply_in_float16]
)
def test_gradients_match(function):
    assert_matches_vmap(function)


@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
def test_row_sharded_data(axis_type):
    mesh = jax.make_mesh((2,), ("rows",), (axis_type,), devices=jax.devices("cpu")[:2])
    with jax.set_mesh(mesh):
        rows = jax.device_put(POSITIONS[:16], NamedSharding(mesh, PartitionSpec("rows")))
        assert_matches_vmap(lambda x, rows: jnp.sum(jnp.tanh(rows @ x)), rows)


@pytest.mark.parametrize("integrator", [lj.ula(0.1), lj.malt(0.1, duration=0.3)])
def test_the_integrators_are_replayed(monkeypatch, integrator):
    results, is_replayable = [], vmap_last_axis._is_replayable

    def record_result(jaxpr):
        results.append(is_replayable(jaxpr))
        return results[-1]

    monkeypatch.setattr(vmap_last_axis, "_is_replayable", record_result)
    target = lj.Potential(
        lambda x: jax.nn.logsumexp(x[jnp.nonzero(x, size=2)]), constraints=lj.positive
    )
    jax.eval_shape(
        lambda x: lj.simulate(jax.random.key(0), target, integrator, lj.Chains(x), 2), POSITIONS
    )
    assert set(results) == {True}
