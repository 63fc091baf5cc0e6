"""Runs a function of one chain through the host build of its kernel, and compares it with JAX."""

import jax
import numpy as np

from langevin_jax.engine.backends.fused.compiler import ChainGraph
from langevin_jax.engine.backends.fused.kernel import Kernel

TOLERANCES = {"float32": 2e-5, "float64": 1e-11}


def lower_function(function, inputs):
    """`inputs` is a tuple of arguments, each with a leading chain axis."""
    return ChainGraph.lower(lambda arguments, recorder: (function(*arguments), recorder), inputs)


def run_kernels(graph, kernels):
    """The results of each kernel. A graph caches its shared inputs, so it runs in one trace."""
    return jax.device_get(jax.jit(lambda: [graph.run(x, None, {})[0] for x in kernels])())


def run_reference(function, inputs):
    """One chain at a time, since `vmap` would turn branches into selections."""
    compiled = jax.jit(function)
    chain_count = len(jax.tree.leaves(inputs)[0])
    results = [compiled(*jax.tree.map(lambda x, i=i: x[i], inputs)) for i in range(chain_count)]
    return jax.tree.map(lambda *leaves: np.stack(leaves), *results)


def find_mismatches(actual, expected, *, is_elementwise=False):
    """A description of each leaf that differs by more than rounding error.

    The error of a float is relative to its own magnitude if `is_elementwise`. Otherwise it is
    relative to the leaf's largest finite magnitude, or to 1 if that is more, since sums cancel.
    """
    mismatches = []
    pairs = zip(jax.tree.leaves_with_path(expected), jax.tree.leaves(actual), strict=True)
    for (path, reference), value in pairs:
        name = jax.tree_util.keystr(path)
        if (value.shape, value.dtype) != (reference.shape, reference.dtype):
            mismatches.append(f"{name}: {jax.typeof(value)}, expected {jax.typeof(reference)}")
            continue
        if tolerance := TOLERANCES.get(reference.dtype.name):
            scale = np.abs(reference[np.isfinite(reference)]).max(initial=1)
            floor = np.finfo(reference.dtype).tiny if is_elementwise else tolerance * scale
            with np.errstate(over="ignore"):
                is_equal = np.isclose(value, reference, tolerance, floor, equal_nan=True)
        else:
            is_equal = value == reference
        if not is_equal.all():
            indices = np.argwhere(~is_equal)[:4].tolist()
            values = f"{value[~is_equal][:4]}, expected {reference[~is_equal][:4]}"
            mismatches.append(f"{name} at {indices}: {values}")
    return mismatches


def assert_matches_jax(function, inputs, group_sizes, *, is_elementwise=False):
    expected, graph = run_reference(function, inputs), lower_function(function, inputs)
    kernels = [Kernel.generate(graph.block, group_size) for group_size in group_sizes]
    for group_size, actual in zip(group_sizes, run_kernels(graph, kernels), strict=True):
        mismatches = find_mismatches(actual, expected, is_elementwise=is_elementwise)
        assert not mismatches, "\n".join([f"group_size={group_size}", *mismatches])
