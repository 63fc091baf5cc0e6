import jax
import jax.numpy as jnp
import numpy as np
import pytest

import langevin_jax as lj
from langevin_jax.integrators.coupled import coupled

KEY = jax.random.key(0)
NORMAL = lj.Potential(lambda x: jnp.sum(x**2) / 2)


@pytest.mark.smoke
def test_each_chain_keeps_its_own_law():
    run = lj.simulate(KEY, NORMAL, coupled(lj.ula(0.5)), 0.0, 40, num_chains=2**16)
    pair = run.state.chains
    tolerance = 4 * np.sqrt(2 / 2**16)
    np.testing.assert_allclose(pair.coarse.position.var(), 1 / (1 - 0.25), rtol=tolerance)
    np.testing.assert_allclose(run.position.var(), 1 / (1 - 0.125), rtol=tolerance)
    assert np.corrcoef(pair.coarse.position[:, 0], run.position)[0, 1] > 0.97


def test_a_pair_goes_on_where_it_stopped_and_another_scheme_starts_afresh():
    scheme = coupled(lj.baoab(0.3))
    whole = lj.simulate(KEY, NORMAL, scheme, 1.0, 10, num_chains=16)
    part = lj.simulate(KEY, NORMAL, scheme, 1.0, 3, num_chains=16)
    rest = lj.simulate(KEY, NORMAL, scheme, part.state, 7)
    np.testing.assert_allclose(
        rest.state.chains.coarse.position, whole.state.chains.coarse.position, atol=1e-5
    )
    other = lj.simulate(KEY, NORMAL, coupled(lj.ula(0.3)), part.state, 0)
    np.testing.assert_array_equal(other.state.chains.coarse.position[:, 0], part.position)


def test_the_coarse_chain_alone_leaving_the_support_is_a_failure():
    # From 1 without noise, a step of 1.5 lands on -0.5 and two of 0.75 on 0.0625.
    half_normal = lj.Potential(lambda x: x**2 / 2 + jnp.where(x > 0, 0, jnp.inf))
    with pytest.raises(lj.DivergenceError):
        lj.simulate(KEY, half_normal, coupled(lj.ula(1.5, temperature=0)), 1.0, 1, num_chains=1)


def test_a_scheme_with_no_coupling_is_refused():
    with pytest.raises(TypeError, match="MALA has no rule"):
        coupled(lj.mala(0.1))
