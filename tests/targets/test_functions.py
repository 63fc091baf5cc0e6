import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import langevin_jax as lj

START = np.float32([0.5, 2.0])


def potential(x, rate):
    return (rate * x + x**4 / 4).sum()


def gradient(x, rate):
    return rate + x**3


def on_host(function, like):
    def call(x, rate):
        shape = jax.ShapeDtypeStruct(like(x), x.dtype)
        return jax.pure_callback(
            lambda *given: function(*map(np.asarray, given)),
            shape,
            x,
            rate,
            vmap_method="sequential",
        )

    return call


@jax.jit
def derivatives(target):
    flat, vector = lj.flatten(target, START, temperature=0.7)
    return (
        flat.potential(vector),
        flat.gradient(vector),
        flat.value_and_gradient(vector),
        jax.hessian(flat.potential)(vector),
        jax.jacrev(flat.gradient)(vector),
        jax.grad(lambda target: flat.wrapping(target).potential(vector))(target).arguments[0].value,
    )


@pytest.mark.parametrize("constraints", [None, lj.positive], ids=["free", "positive"])
def test_supplied_gradients_and_log_densities_agree_with_autodiff(constraints):
    expected = derivatives(lj.Potential(potential, 1.5, constraints=constraints))
    chex.assert_trees_all_close(expected[2], expected[:2], rtol=1e-6)
    negated = lj.LogDensity(
        lambda *given: -potential(*given),
        1.5,
        gradient=lambda *given: -gradient(*given),
        constraints=constraints,
    )
    chex.assert_trees_all_close(derivatives(negated), expected, rtol=1e-5)


def test_a_target_may_be_computed_outside_jax():
    def run(target):
        return lj.simulate(jax.random.key(0), target, lj.mala(0.1), START, 5, num_chains=3).position

    outside = lj.Potential(
        on_host(potential, lambda x: ()),
        1.5,
        gradient=on_host(gradient, jnp.shape),
        constraints=lj.positive,
    )
    inside = lj.Potential(potential, 1.5, constraints=lj.positive)
    np.testing.assert_allclose(run(outside), run(inside), 1e-4)


def test_data_may_hold_sizes_names_and_functions():
    data = {"count": 1, "name": "first", "link": jnp.sin, "weight": np.float32(3)}
    target = lj.Potential(lambda x, d: d["weight"] * d["link"](x[: d["count"]]).sum(), data)
    assert jax.tree.leaves(target) == [3]
    found = jax.jit(lambda target: target.gradient(START))(target)
    np.testing.assert_allclose(found, [3 * np.cos(0.5), 0], 1e-6)
