"""Inputs of any shape, tree, dtype and size give the answer of plain NumPy, or a clear error."""

import collections
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

import langevin_jax as lj
from langevin_jax.core.noise import Normal
from tests.test_contract import INTEGRATORS

KEY = jax.random.key(0)
Pair = collections.namedtuple("Pair", ["first", "second"])
SHAPES = st.lists(st.sampled_from([2, 1, 3, 5, 0]), max_size=3).map(tuple)
few = settings(max_examples=settings().max_examples // 5)
"""For tests in which every example compiles."""


def trees(leaves):
    def branches(children):
        return st.one_of(
            st.dictionaries(st.sampled_from("zab"), children, min_size=1),
            st.tuples(children, st.none(), children),
            st.builds(Pair, children, children),
        )

    return st.recursive(leaves, branches, max_leaves=4)


def counting(shape, dtype):
    return (np.arange(math.prod(shape)).reshape(shape) % 7 - 2).astype(dtype)


ARRAYS = st.builds(counting, SHAPES, st.sampled_from([np.float32, np.float64, np.int32, bool]))
AWKWARD = {
    "z": Pair(counting((2, 0), np.float64), counting((3, 1, 2), np.float32)),
    "a": (1, None, counting((2,), bool)),
}


def flat(tree, batch_axes=0):
    leaves = [np.asarray(x, float) for x in jax.tree.leaves(tree)]
    shapes = [(*x.shape[:batch_axes], math.prod(x.shape[batch_axes:])) for x in leaves]
    return np.concatenate(list(map(np.reshape, leaves, shapes)), -1)


def bowl(position, centres):
    """Every coordinate has its own centre, so a mix-up of coordinates shows."""
    vector = jnp.concatenate([jnp.ravel(x) for x in jax.tree.leaves(position)])
    return jnp.sum((vector - centres) ** 2) / 2


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def normals(steps, chains, size):
    """(step, chain, coordinate), as `simulate` is documented to draw them."""

    def one(step, chain):
        specs = {"integrator": Normal((size,))}
        return lj.draw_noise(KEY, specs, step, np.float32, chain)["integrator"]

    return jax.vmap(jax.vmap(one, (None, 0)), (0, None))(jnp.arange(steps), jnp.arange(chains))


def plain_ula(starts, centres, steps, step_size, temperature=1.0, precision=1.0):
    """(step, chain, coordinate) in float64, from the start on."""
    path = [starts]
    for normal in np.asarray(normals(steps, *starts.shape), float):
        slope = precision * (path[-1] - centres)
        path.append(path[-1] - step_size * slope + (2 * step_size * temperature) ** 0.5 * normal)
    return np.stack(path)


@few
@given(
    start=trees(ARRAYS | st.sampled_from([1, -0.5])),
    chains=st.sampled_from([3, 1, 2, 16, 33, 130, 1009]),
    steps=st.integers(1, 12),
    block_size=st.none() | st.integers(1, 40),
    x64=st.booleans(),
    is_batch=st.booleans(),
    is_traced=st.booleans(),
    every=st.integers(1, 12),
)
@example(
    start=AWKWARD,
    chains=33,
    steps=7,
    block_size=5,
    x64=True,
    is_batch=True,
    is_traced=False,
    every=3,
)
def test_any_position_takes_the_path_of_numpy(
    start, chains, steps, block_size, x64, is_batch, is_traced, every
):
    every, size = min(every, steps), flat(start).size
    shapes, starts = jax.tree.map(np.shape, start), np.tile(flat(start), (chains, 1))
    widest = np.float64 if x64 else np.float32
    is_single = jax.tree.map(lambda x: np.result_type(x) == np.float32, start)
    if is_batch:
        start = jax.tree.map(lambda x: np.stack([x] * chains), start)
    centres = np.linspace(-3, 3, chains * size, dtype=np.float32).reshape(chains, size)
    trackers = {"draws": lj.Draws(), "moments": lj.Moments(), "average": lj.TimeAverage()}

    def simulate(start):
        return lj.simulate(
            KEY, lj.Potential(bowl), lj.ula(0.3), lj.Chains(start) if is_batch else start, steps,
            chain_data=centres, record_every=every, trackers=trackers, block_size=block_size,
        )  # fmt: skip

    with jax.enable_x64(x64):
        if not size:
            with pytest.raises(ValueError, match="holds no numbers"):
                simulate(start)
            return
        run = (jax.jit(simulate) if is_traced else simulate)(start).check()

    assert jax.tree.map(lambda x: x.shape[1:], run.position) == shapes
    dtypes = jax.tree.map(lambda single: np.float32 if single else widest, is_single)
    assert jax.tree.map(lambda x: x.dtype, run.position) == dtypes
    path = plain_ula(starts, centres, steps, 0.3)
    averages = path[1:].mean(1).cumsum(0) / np.arange(1, steps + 1)[:, None]
    records, moments = path[every::every], run.tracked["moments"]
    for actual, expected in [
        (flat(run.position, 1), path[-1]),
        (flat(run.tracked["draws"], 2), records.swapaxes(0, 1)),
        (flat(moments.mean, 1), records.mean(1)),
        (flat(moments.variance, 1), records.var(1)),
        (flat(run.tracked["average"].mean, 1), averages[every - 1 :: every]),
    ]:
        np.testing.assert_allclose(actual, expected, 1e-3, 1e-3, strict=True)


@few
@given(
    name=st.sampled_from([name for name in INTEGRATORS if name != "projected"]),
    start=trees(st.builds(counting, SHAPES, st.just(np.float32))),
    chains=st.sampled_from([3, 1, 40]),
    metric=st.sampled_from(["dense", "diagonal", "none"]),
)
def test_any_scheme_moves_a_tree_as_it_does_one_vector(name, start, chains, metric):
    size = flat(start).size
    assume(0 < size <= 16)
    make, step = INTEGRATORS[name]
    variances = np.linspace(0.5, 1.5, size)
    metric = {"dense": np.diag(variances) + 0.1, "diagonal": variances, "none": None}[metric]
    target, scheme = lj.Potential(bowl, np.float32(variances)), make(step, metric=metric)
    tree = lj.simulate(KEY, target, scheme, start, 5, num_chains=chains)
    vector = lj.simulate(KEY, target, scheme, flat(start), 5, num_chains=3)
    np.testing.assert_allclose(flat(tree.position, 1)[:3], vector.position[:chains], 1e-3, 1e-3)


def spring(x, precision):
    return precision * x * x / 2


@jax.jit
def traced_ula(step_size, temperature, precision, start):
    scheme = lj.ula(step_size, temperature=temperature)
    return lj.simulate(KEY, lj.Potential(spring, precision), scheme, start, 6, num_chains=4)


# XLA flushes subnormal numbers to zero, so no product of two of these may be one.
ANY_FLOAT = (st.floats(0, 2, width=32) | st.floats(width=32)).map(
    lambda x: 0.0 if abs(x) < 1e-15 else x
)


@settings(max_examples=10 * settings().max_examples)
@given(ANY_FLOAT, ANY_FLOAT, ANY_FLOAT, ANY_FLOAT)
def test_any_traced_numbers_give_the_path_of_numpy_or_a_status(h, temperature, precision, start):
    run = traced_ula(*np.float32([h, temperature, precision, start]))
    assert np.isnan(run.position).tolist() == run.failed.tolist()
    assert run.failed.any() == (run.status != lj.Status.OK)
    if not (0 <= h < np.inf and 0 <= temperature < np.inf):
        assert run.status == lj.Status.BAD_SETTING
    elif not np.isfinite([precision, start]).all():
        assert run.status == lj.Status.BAD_START
    else:
        with np.errstate(all="ignore"):
            path = plain_ula(np.full((4, 1), start), 0, 6, h, temperature, precision)[..., 0]
            largest = np.abs(path).max()
        if run.status == lj.Status.OK:
            np.testing.assert_allclose(run.position, path[-1], 0, 1e-4 * largest + 1e-30)
        else:  # only where float32 can overflow, or cannot hold the noise
            is_noise_lost = 0 < np.sqrt(2 * h * temperature) < 3e-7 * largest
            is_excused = is_noise_lost and run.status == lj.Status.ROUNDING
            assert is_excused or not max(largest, abs(precision), h) < 1e12
