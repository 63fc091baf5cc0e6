"""Flax and Equinox parameters as positions, on a linear layer whose posterior is known."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen

import langevin_jax as lj

KEY = jax.random.key(0)
CHAINS = 2048
INPUTS = jnp.array([[1.0], [-1.0]])
OUTPUTS = jnp.array([[4.0], [-1.0]])


def with_equinox():
    layers = [eqx.nn.Linear(1, 1, key=KEY), eqx.nn.Lambda(lambda x: x)]
    weights, rest = eqx.partition(eqx.nn.Sequential(layers), eqx.is_inexact_array)
    return weights, lambda weights, x: jax.vmap(eqx.combine(weights, rest))(x)


def with_linen():
    return linen.Dense(1).init(KEY, INPUTS), linen.Dense(1).apply


def with_nnx():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # It can lag the newest JAX.
    graph, weights = nnx.split(nnx.Linear(1, 1, rngs=nnx.Rngs(0)))
    return weights, lambda weights, x: nnx.merge(graph, weights)(x)


@pytest.mark.parametrize("build", [with_equinox, with_linen, with_nnx])
def test_parameters_are_positions(build):
    weights, apply = build()

    def potential(weights):
        prior = sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(weights))
        return (prior + jnp.sum((apply(weights, INPUTS) - OUTPUTS) ** 2)) / 2

    run = lj.simulate(KEY, lj.Potential(potential), lj.mala(0.2), weights, 100, num_chains=CHAINS)
    assert jax.tree.structure(run.position) == jax.tree.structure(weights)
    # The bias is N(1, 1/3) and the slope N(5/3, 1/3), so the output at 2 is N(13/3, 5/3).
    outputs = np.asarray(jax.vmap(apply, (0, None))(run.position, jnp.array([[2.0]])))
    assert abs(outputs.mean() - 13 / 3) < 4 * (5 / 3 / CHAINS) ** 0.5
    assert abs(outputs.var() * 3 / 5 - 1) < 4 * (2 / CHAINS) ** 0.5
