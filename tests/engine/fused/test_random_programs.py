"""Generated code against JAX, on random programs and under `vmap`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from langevin_jax.engine.backends.fused.kernel import Kernel
from tests.engine.fused.comparison import assert_matches_jax, find_mismatches, lower_function
from tests.engine.fused.random_programs import (
    differentiate_program,
    generate_programs,
    make_inputs,
    run_program,
)

CHAIN_COUNT = 4
GROUP_SIZES = [1, 4, 32, 128]


@pytest.mark.parametrize("group_size", GROUP_SIZES)
@settings(max_examples=6, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_integer_program_matches_jax(group_size, data):
    program = data.draw(generate_programs(group_size))
    inputs = make_inputs(program, np.int32, CHAIN_COUNT)
    assert_matches_jax(functools.partial(run_program, program), inputs, [group_size])


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("group_size", GROUP_SIZES)
@settings(max_examples=4, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_derivative_of_float_program_matches_jax(group_size, data):
    program = data.draw(generate_programs(group_size, 4, 8))
    inputs = make_inputs(program, np.float64, CHAIN_COUNT)
    assert_matches_jax(functools.partial(differentiate_program, program), inputs, [group_size])


@pytest.mark.parametrize("group_size", [1, 32])
def test_vmap_over_launch_matches_jax(group_size):
    """The outer axis maps the shared matrix, the inner axis the chains, and neither the offset."""

    def compute_chain(matrix, offset, x):
        return jnp.tanh(matrix @ x + offset), x.sum()

    def launch_chains(matrix, offset, x):
        graph = lower_function(functools.partial(compute_chain, matrix, offset), (x,))
        return graph.run(Kernel.generate(graph.block, group_size), None, {})[0]

    def map_batches(function):
        inner = jax.vmap(function, (None, None, 1))
        return jax.device_get(jax.jit(jax.vmap(inner, (0, None, None)))(*inputs))

    rng = np.random.default_rng(0)
    inputs = [rng.normal(size=shape).astype(np.float32) for shape in [(2, 75, 7), 75, (5, 3, 7)]]
    expected = map_batches(jax.vmap(compute_chain, (None, None, 0)))
    assert not find_mismatches(map_batches(launch_chains), expected)
