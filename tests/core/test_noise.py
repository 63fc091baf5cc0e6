import functools

import jax
import jax.extend.random
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import langevin_jax as lj
from langevin_jax.core.noise import (
    Normal,
    NormalSequence,
    Signs,
    Streams,
    Uniform,
    derive_key_words,
)
from langevin_jax.core.random_bits import box_muller, threefry, unit_interval

pytestmark = pytest.mark.smoke

WORDS = np.random.default_rng(0).integers(2**32, size=(4, 2**16), dtype=np.uint32)
WORDS[:, :3] = [0, 2**32 - 1, 2**31]
CHAINS, SIZE = 2**14, 8
SPECS = {"a": Normal((SIZE,)), "b": Normal((SIZE,)), "u": Uniform((SIZE,)), "s": Signs((SIZE,))}


@functools.partial(jax.jit, static_argnames=("axis", "dtype"))
def draw(steps, first_chain=0, seed=0, axis=0, dtype=np.float32):
    """Leaves (step, chain, coordinate)."""
    streams = Streams.of(derive_key_words(jax.random.key(seed)), SPECS, dtype)
    chains = jnp.asarray(first_chain, np.uint32) + jnp.arange(CHAINS, dtype=np.uint32)
    noise = jax.lax.map(lambda step: streams.draw(step, chains, axis), steps)
    return noise if axis == 0 else jax.tree.map(lambda x: x.swapaxes(1, 2), noise)


def steps(first=0):
    return first + np.arange(32, dtype=np.int32)


def assert_independent(a, b):
    """Neither the values nor their squares are correlated."""
    a, b = (np.asarray(x, float).ravel() for x in (a, b))
    for power in (1, 2):
        assert abs(np.corrcoef(a**power, b**power)[0, 1]) < 4.5 / a.size**0.5


def test_bits_are_those_of_jax():
    key = WORDS[:2, 5]
    expected = jax.extend.random.threefry_2x32(key, WORDS[2:].ravel())
    np.testing.assert_array_equal(np.concatenate(threefry(*key, *WORDS[2:])), expected)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 3e-6), (np.float64, 1e-14)])
def test_normals_follow_the_formula_to_rounding(dtype, tolerance, x64):
    count = np.dtype(dtype).itemsize // 4
    radial, angular = list(WORDS[:count]), list(WORDS[2 : 2 + count])
    radius = np.sqrt(-2 * np.log(np.asarray(unit_interval(radial, dtype), float)))
    half = np.where(angular[0] >> 31, -1, 1)
    turn = (angular[0] << 1).view(np.int32) + (count - 1) * (angular[-1] + 0.5) * 2.0**-31
    expected = half * radius * np.exp(1j * np.pi * turn * 2.0**-32)
    even, odd = box_muller(radial, angular)
    assert even.dtype == dtype
    np.testing.assert_allclose(even, expected.real, rtol=0, atol=tolerance)
    np.testing.assert_allclose(odd, expected.imag, rtol=0, atol=tolerance)
    assert np.hypot(even[0], odd[0]) > (6.7 if count == 1 else 9.4)


def test_distributions_and_tails():
    noise = jax.tree.map(lambda x: np.asarray(x, float).ravel(), draw(steps()))
    normals = np.concatenate([noise["a"], noise["b"]])
    edges = np.r_[-np.inf, np.arange(-4.5, 4.6, 0.25), np.inf]
    expected = normals.size * np.diff(stats.norm.cdf(edges))

    def fit(values):
        return stats.chisquare(np.histogram(values, edges)[0], expected).pvalue

    assert fit(normals) > 1e-3
    assert fit(1.005 * normals) < 1e-6
    assert fit(np.clip(normals, -4.4, 4.4)) < 1e-3
    assert 0 < noise["u"].min() <= noise["u"].max() <= 1
    assert stats.chisquare(np.histogram(noise["u"], 100, (0, 1))[0]).pvalue > 1e-3
    assert (np.abs(noise["s"]) == 1).all()
    assert abs(noise["s"].mean()) < 4 / noise["s"].size ** 0.5


@pytest.mark.parametrize("name", ["a", "u"])
def test_no_correlation_across_steps_chains_coordinates_streams_or_keys(name):
    noise = draw(steps())
    x = np.asarray(noise[name])[:8]
    assert_independent(x[::2], x[1::2])  # the two halves of one evaluation
    assert_independent(x[:-2], x[2:])
    assert_independent(x[:, :-1], x[:, 1:])
    assert_independent(x[..., :-1], x[..., 1:])
    assert_independent(x[2:, :-1], x[:-2, 1:])
    assert_independent(x, noise["b"][:8])
    assert_independent(x, draw(steps(), seed=1)[name][:8])


def test_no_counter_comes_round_again():
    """One 32-bit count of the numbers would repeat at each of these offsets."""
    base = draw(steps())["a"][:2]
    for step, chain in [(2**32 // (CHAINS * SIZE), 0), (2**30, 0), (0, 2**32 // SIZE), (0, 2**31)]:
        assert_independent(base, draw(steps(step), np.uint32(chain))["a"][:2])


def test_noise_depends_on_its_indices_and_not_on_the_layout():
    base, shifted = draw(steps()), draw(steps(3), 5, axis=-1)
    for name in SPECS:
        np.testing.assert_allclose(shifted[name][:-3, :-5], base[name][3:, 5:], atol=1e-6)
    one = lj.draw_noise(jax.random.key(0), SPECS, 3, chain=7)
    np.testing.assert_allclose(one["a"], base["a"][3, 7], atol=1e-6)  # one kernel, against two
    np.testing.assert_array_equal(one["u"], base["u"][3, 7])


def test_float64_has_full_resolution_and_rounds_to_float32(x64):
    fine, coarse = (draw(steps()[:2], dtype=dtype) for dtype in (np.float64, np.float32))
    for name in ("a", "u"):
        x = np.asarray(fine[name]).ravel()
        assert len(np.unique(x)) == x.size
        assert stats.kstest(x * 2.0**40 % 1, "uniform").pvalue > 1e-3
        np.testing.assert_allclose(fine[name], coarse[name], atol=1e-3)


def test_a_sequence_is_independent_across_indices_and_steps():
    @jax.jit
    def entry(step, index):
        return lj.draw_noise(jax.random.key(0), NormalSequence((2**16,)), step)[index]

    assert stats.kstest(entry(0, 1), "norm").pvalue > 1e-3
    for other in [(0, 0), (1, 0), (1, 1), (2, 1)]:
        assert_independent(entry(0, 1), entry(*other))
