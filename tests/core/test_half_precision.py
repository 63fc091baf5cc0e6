import jax
import jax.numpy as jnp
import numpy as np
import pytest

import langevin_jax as lj
from langevin_jax.core.pytree import pytree_dataclass
from langevin_jax.core.target import Target

KEY = jax.random.key(0)


def compute_rounded(x, dtype=jnp.bfloat16):
    return (x**2 / 2 + 1000).astype(dtype)


@pytree_dataclass
class RoundedTarget(Target):
    def potential(self, position):
        return compute_rounded(position).astype(float)


@pytest.mark.parametrize(
    ("target", "dtype"),
    [
        (lj.Potential(compute_rounded), "bfloat16"),
        (lj.Potential(lambda x: compute_rounded(x, jnp.float16)), "float16"),
        (lj.LogDensity(lambda x: 1000 - jax.jit(compute_rounded)(x).astype(float)), "bfloat16"),
        (lj.Potential(lambda x: jnp.where(x < 5, compute_rounded(x), x)), "bfloat16"),
        (RoundedTarget(), "bfloat16"),
    ],
)
def test_an_accept_step_rejects_a_half_precision_potential(target, dtype):
    for integrator in (lj.mala(0.5), lj.integrators.replica_exchange(lj.ula(0.5), 4.0, 3)):
        with pytest.raises(ValueError, match=f"computed in {dtype}"):
            lj.simulate(KEY, target, integrator, 0.0, 10, num_chains=8)
    with pytest.raises(ValueError, match=f"computed in {dtype}"):
        lj.sample(KEY, target, 0.0)
    with pytest.raises(ValueError, match=f"computed in {dtype}"):
        lj.interop.as_blackjax(target, lj.mala(0.5)).init(0.0)


def test_half_precision_is_accepted_in_gradients_and_before_the_sum():
    def compute_mixed(x):
        return jnp.sum(x.astype(jnp.bfloat16).astype(float) ** 2) / 2

    for function, integrator, start, variance in [
        (compute_rounded, lj.ula(0.5), 0.0, 4 / 3),
        (compute_mixed, lj.mala(0.5), jnp.zeros(2), 1),
    ]:
        run = lj.simulate(KEY, lj.Potential(function), integrator, start, 50, num_chains=4096)
        np.testing.assert_allclose(run.position.var(), variance, rtol=4 * (2 / 4096) ** 0.5)
