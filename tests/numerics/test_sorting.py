import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export

from langevin_jax.numerics.sorting import argsort, sort


def awkward(shape, dtype):
    """Ties, neighbouring floats, all magnitudes, infinities, and NaN of both signs."""
    random, kind = np.random.default_rng(0), np.finfo(dtype)
    special = [0, np.inf, -np.inf, np.nan, -np.nan, kind.max, kind.min, kind.tiny, -kind.tiny]
    close = 1 + kind.eps * np.arange(4000)
    wide = np.exp(random.uniform(-80, 80, 4000))
    pool = np.concatenate([special * 300, close, -close, wide, -wide], dtype=dtype)
    return random.choice(pool, shape)


def assert_sorts(values):
    ordered, order = jax.jit(lambda x: (sort(x), argsort(x)))(values)
    assert ordered.dtype == values.dtype
    np.testing.assert_array_equal(ordered, np.sort(values))
    np.testing.assert_array_equal(order, np.argsort(values, stable=True))


@pytest.mark.smoke
@pytest.mark.parametrize("shape", [(2, 1), (2, 3, 1024), (2**16 + 1,)])  # one to three digits
def test_float32_sorts_as_in_numpy(shape):
    assert_sorts(awkward(shape, np.float32))


def test_float64_sorts_as_in_numpy(x64):
    assert_sorts(awkward((2, 1500), np.float64))


def test_derivatives_follow_the_entries_under_vmap():
    values = np.random.default_rng(0).standard_normal((3, 50), np.float32)
    ranks = jax.jit(jax.vmap(jax.grad(lambda x: sort(x) @ jnp.arange(50.0))))(values)
    np.testing.assert_array_equal(ranks, values.argsort().argsort())


def test_an_export_sorts_on_a_cpu_and_takes_one_sort_elsewhere():
    values = awkward((2, 1024), np.float32)

    def exported(*platforms):
        return export.export(jax.jit(argsort), platforms=platforms)(values)

    order = exported("cpu", "cuda", "tpu").call(values)
    np.testing.assert_array_equal(order, np.argsort(values, stable=True))
    assert exported("cuda").mlir_module().count('"stablehlo.sort"') == 1
