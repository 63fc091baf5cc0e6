import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from langevin_jax.interop import preconditioned_sgld, sgld

KEY, SIZE = jax.random.key(0), 4096


def train(sampler, steps):
    """A mean loss whose 100 rows make a normal posterior with standard deviations 1 and 0.1."""

    def loss(params):
        return (jnp.sum(params["wide"] ** 2) + jnp.sum((params["narrow"] / 0.1) ** 2)) / 200

    def step(carry, _):
        updates, state = sampler.update(jax.grad(loss)(carry[0]), carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    params = {"wide": jnp.ones(SIZE), "narrow": jnp.full(SIZE, 0.1)}
    return jax.jit(lambda: jax.lax.scan(step, (params, sampler.init(params)), length=steps))()[0][0]


def test_sgld_in_a_chain_has_the_law_of_ula():
    sampler = sgld(KEY, optax.constant_schedule(0.01), num_rows=100, temperature=2.0)
    params = train(optax.chain(optax.identity(), sampler), 600)
    variances = [params[name].var() for name in ("wide", "narrow")]
    np.testing.assert_allclose(variances, [2 / 0.995, 0.02 / 0.5], 4 * (2 / SIZE) ** 0.5)
    assert abs(np.corrcoef(params["wide"], params["narrow"])[0, 1]) < 4 / SIZE**0.5


def test_preconditioned_sgld_is_right_only_if_its_adaptation_diminishes():
    make = functools.partial(preconditioned_sgld, KEY, 6e-5, num_rows=100, decay=0.9)
    tolerance = 4 * (2 / SIZE) ** 0.5
    params = train(make(), 15_000)
    variances = [params[name].var() for name in ("wide", "narrow")]
    np.testing.assert_allclose(variances, [1, 0.01], tolerance)
    assert train(make(diminishing=False), 2000)["wide"].var() > 1 + 2 * tolerance


def test_the_preconditioner_is_rmsprop_at_temperature_zero():
    sampler = preconditioned_sgld(KEY, 0.1, num_rows=3, temperature=0, decay=0.25, floor=1.0)
    state = sampler.init(jnp.zeros(()))
    first, state = sampler.update(jnp.float32(4), state)
    second, _ = sampler.update(jnp.float32(2), state)
    np.testing.assert_allclose([first, second], [-1.2 / 5, -0.6 / (1 + 7**0.5)], 1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sgld(0, 0.1, num_rows=1), "key"),
        (lambda: sgld(KEY, -0.1, num_rows=1), "step_size"),
        (lambda: sgld(KEY, 0.1, num_rows=1).init({"w": jnp.ones(2, jnp.bfloat16)}), "float32"),
        (lambda: sgld(KEY, 0.1, num_rows=1).update(jnp.ones(2, jnp.float16), None), "gradients"),
        (lambda: preconditioned_sgld(KEY, 0.1, num_rows=1, decay=1), "decay"),
    ],
)
def test_bad_input_is_refused_with_its_cause(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize("make_sampler", [sgld, preconditioned_sgld])
def test_update_follows_the_conventions_of_optax(make_sampler):
    sampler, params = make_sampler(KEY, 0.1, num_rows=1), jnp.ones(2)
    state = sampler.init(params)
    actual, _ = sampler.update(updates=params, state=state, params=params, value=1.0)
    np.testing.assert_array_equal(actual, sampler.update(params, state)[0])


def test_the_groups_of_a_partition_have_independent_noise():
    params = {"first": jnp.zeros(SIZE), "second": jnp.zeros(SIZE)}
    samplers = {name: sgld(KEY, 0.5, num_rows=1) for name in params}
    sampler = optax.partition(samplers, {name: name for name in params})
    updates, _ = sampler.update(params, sampler.init(params))
    assert abs(np.corrcoef(updates["first"], updates["second"])[0, 1]) < 4 / SIZE**0.5
