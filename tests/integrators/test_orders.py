"""Each unadjusted scheme has the orders that its class and its docstring state."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from scipy import stats

import langevin_jax as lj
from benchmarks.orders import UNADJUSTED, bias_and_weak_orders, strong_order
from langevin_jax import integrators
from langevin_jax.core.integrator import State


def assert_documented(name, scheme):
    text = " ".join(getattr(integrators, name).__doc__.lower().split())
    orders = scheme.bias_order, scheme.weak_order, scheme.strong_order
    assert "bias order {}, weak order {}, strong order {}".format(*orders) in text


@pytest.mark.parametrize("name", UNADJUSTED)
def test_measured_orders_are_those_stated(name, x64):
    make = UNADJUSTED[name]
    scheme = make(0.1)
    assert_documented(name, scheme)
    measured = (*bias_and_weak_orders(make), strong_order(make, num_chains=1024))
    # Orders lie half a unit apart.
    stated = scheme.bias_order, scheme.weak_order, scheme.strong_order
    np.testing.assert_allclose(measured, stated, atol=0.2)


def half_line(x):
    return jnp.maximum(x, 0)


@pytest.mark.parametrize("reflect", [False, True])
def test_a_projection_has_the_bias_order_stated(reflect, x64):
    """The chain on a grid, for the exponential law."""
    flat, _ = lj.flatten(lj.Potential(lambda x: x), 1.0)
    grid, normals = np.linspace(0, 12, 601), np.linspace(-6, 6, 1201)
    weights = stats.norm.pdf(normals) / stats.norm.pdf(normals).sum()

    @jax.jit
    def ends(scheme):
        def end(x, normal):
            return scheme.step(flat, State(x[None]), normal[None])[0].position[0]

        return jax.vmap(jax.vmap(end, (None, 0)), (0, None))(grid, normals)

    def bias(scheme):
        cell, part = np.divmod(np.minimum(np.asarray(ends(scheme)) / grid[1], 599.999), 1)
        matrix = np.zeros((601, 601))
        for shift, share in enumerate((1 - part, part)):
            np.add.at(matrix, (cell.astype(int) + shift, np.arange(601)[:, None]), share * weights)
        law = np.linalg.solve(np.eye(601) - matrix + 1, np.ones(601))
        return law @ np.exp(-grid) - 0.5

    schemes = [integrators.projected(lj.ula(h), half_line, reflect=reflect) for h in (0.16, 0.04)]
    measured = np.log(bias(schemes[0]) / bias(schemes[1])) / np.log(4)
    assert measured == pytest.approx(schemes[0].bias_order, abs=0.2)


def test_a_projection_has_the_strong_order_stated():
    def make(step_size):
        return integrators.projected(lj.ula(step_size), lambda x: jnp.clip(x, 0.5, 1.5))

    assert_documented("projected", make(0.1))
    assert strong_order(make) == pytest.approx(make(0.1).strong_order, abs=0.2)


@pytest.mark.parametrize("name", ["ula", "shark", "baoab", "obabo", "ubu"])
def test_coarsened_normals_are_exactly_standard_and_independent(name, x64):
    scheme = UNADJUSTED[name](3.0)
    halves, unravel = ravel_pytree(jax.tree.map(lambda _: jnp.zeros(1), (scheme.noise(1),) * 2))
    matrix = jax.jit(jax.jacfwd(lambda x: ravel_pytree(scheme.coarsen(*unravel(x)))[0]))(halves)
    np.testing.assert_allclose(matrix @ matrix.T, np.eye(len(matrix)), atol=1e-14)


def test_the_coarse_midpoint_lies_on_the_fine_path(x64):
    scheme, rng = integrators.randomised_midpoint(1.0), np.random.default_rng(0)
    first, second = (
        (*rng.normal(size=(2, 9)), rng.uniform(size=9), rng.choice([-1.0, 1.0], 9)) for _ in "ab"
    )

    def at_midpoint(noise):
        return noise[2] * noise[0] + np.sqrt(noise[2] * (1 - noise[2])) * noise[1]

    expected = np.where(first[3] > 0, at_midpoint(first), first[0] + at_midpoint(second)) / 2**0.5
    np.testing.assert_allclose(at_midpoint(scheme.coarsen(first, second)), expected, 1e-12)
