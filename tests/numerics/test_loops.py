import jax
import jax.numpy as jnp
import numpy as np
import pytest

from langevin_jax.numerics.loops import while_loop


@pytest.mark.parametrize("typical", [2, 64])
def test_reverse_derivative_matches_the_recurrence_for_every_length(x64, typical):
    @jax.jit
    def run(rate, start, rounds):  # the body closes over a float tracer and an integer one
        def body(state):
            return state[0] + 1, jnp.sin(rate * state[1]) + 1 / (rounds + state[0])

        return while_loop(lambda state: state[0] < rounds, body, (0, start), typical)[1]

    lengths = np.array([0, 1, 2, 7, 37])
    got = jax.vmap(jax.grad(run, (0, 1)), (None, None, 0))(0.9, 0.3, lengths)
    for rounds, by_rate, by_start in zip(lengths, *got, strict=True):
        x, slopes = 0.3, np.array([0.0, 1.0])
        for k in range(rounds):
            slopes = np.cos(0.9 * x) * (0.9 * slopes + [x, 0])
            x = np.sin(0.9 * x) + 1 / (rounds + k)
        np.testing.assert_allclose([by_rate, by_start], slopes, rtol=1e-10)
