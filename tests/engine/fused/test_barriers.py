"""The host build detects a missing barrier, so the other tests also check barrier placement."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from langevin_jax.engine.backends.fused.kernel import Kernel
from langevin_jax.engine.backends.fused.statements import Compound
from tests.engine.fused.comparison import (
    find_mismatches,
    lower_function,
    run_kernels,
    run_reference,
)


def find_barriers(statements):
    """The enclosing list and the index of each barrier."""
    for index, statement in enumerate(statements):
        if isinstance(statement, Compound):
            yield from find_barriers(statement.body)
        elif statement.text.startswith("synchronize("):
            yield statements, index


def reverse_squares(x):
    """Each thread reads elements that other threads wrote."""
    return jnp.flip(x * x)


def iterate_stencil(x):
    """Each iteration also overwrites elements that other threads read."""
    return lax.fori_loop(0, 3, lambda _, x: 3 * jnp.roll(x, 1) + jnp.roll(x, -1), x)


@pytest.mark.parametrize(
    ("function", "group_size", "required_count"),
    [(reverse_squares, 4, 1), (iterate_stencil, 32, 2), (jnp.sum, 128, 1)],
)
def test_removed_barrier_changes_the_result(function, group_size, required_count):
    """Placement is conservative, so only `required_count` of the barriers must be necessary."""
    inputs = (np.random.default_rng(0).integers(1, 100, (2, 4 * group_size), np.int32),)
    graph = lower_function(function, inputs)
    kernels = [Kernel.generate(graph.block, group_size)]
    for position, _ in enumerate(find_barriers(kernels[0].statements)):
        kernels.append(Kernel.generate(graph.block, group_size))
        statements, index = list(find_barriers(kernels[-1].statements))[position]
        del statements[index]
    expected = run_reference(function, inputs)
    intact, *mutants = (find_mismatches(x, expected) for x in run_kernels(graph, kernels))
    assert not intact
    assert sum(map(bool, mutants)) >= required_count
