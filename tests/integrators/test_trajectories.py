import jax
import jax.numpy as jnp
import pytest

import langevin_jax as lj
from langevin_jax.core.noise import draw_noise
from langevin_jax.core.target import flatten


@pytest.mark.parametrize(
    ("potential", "start", "cause"),
    [
        (lambda x: x**4, 3.0, "divergent"),
        (lambda x: x**2 / 2 + jnp.exp(300 * x), -0.5, "divergent"),
        (lambda x: x**2 / 2 + 0 * jnp.sqrt(1 - x), 0.0, "left_support"),
    ],
)
def test_divergence_is_distinguished_from_a_support_boundary(potential, start, cause):
    target, vector = flatten(lj.Potential(potential), jnp.asarray(start))
    integrator = lj.malt(0.8, 5.0).astype(vector.dtype)

    def run_step(chain):
        noise = draw_noise(jax.random.key(0), integrator.noise(1), chain=chain)
        return integrator.step(target, integrator.init(target, vector), noise)[1]

    info = jax.jit(jax.vmap(run_step))(jnp.arange(500))
    failed = info.divergent | info.left_support
    assert failed.sum() > 20
    assert getattr(info, cause).sum() == failed.sum()
