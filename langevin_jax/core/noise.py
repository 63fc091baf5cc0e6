"""Noise as a pure function of (key, step, chain, coordinate).

Integrators, targets and trackers declare what they need as a pytree of specs and never see a key.
Each spec has a 64-bit stream key. The step is added to that key, and the chain and the coordinate
are the two words of the counter, so nothing repeats below 2^31 steps of 2^32 chains in 2^32
dimensions. One evaluation serves the two steps 2k and 2k + 1.
"""

import dataclasses
import functools
import math
import zlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from langevin_jax.core.fusion import (
    apply_fusion_barrier,
    is_tuned_for_cpu,
    tune_for_device,
    uses_fusion_barriers,
)
from langevin_jax.core.pytree import PyTree, pytree_dataclass, static
from langevin_jax.core.random_bits import box_muller, threefry, unit_interval, words_per_number

STAGED_SIZES = range(2**10, 2**19)
"""Of arrays of normals that are worth two kernels on a CPU, and stay in cache between them."""
SHORT_ROWS = frozenset(length for length in range(2, 128) if length % 16)
"""Lengths of a last axis that would leave much of the cipher's work outside whole vectors."""


@dataclasses.dataclass(frozen=True)
class Counters:
    """The cipher's input for every number of one spec, at one pair of steps."""

    key: Sequence[Array]
    chain: Array
    coordinate: Array

    def words(self, count: int, offset: ArrayLike = 0) -> tuple[Sequence[Array], Sequence[Array]]:
        """Two independent lists of `count` random words."""
        first = self.key[0] + jnp.asarray(offset, np.uint32)
        pairs = [
            threefry(first + np.uint32(index), self.key[1], self.chain, self.coordinate)
            for index in range(count)
        ]
        return [pair[0] for pair in pairs], [pair[1] for pair in pairs]


@dataclasses.dataclass(frozen=True)
class NoiseSpec:
    """An array of random numbers for one chain at one step; `shared` gives all chains the same."""

    shape: tuple[int, ...] = ()
    shared: bool = dataclasses.field(default=False, kw_only=True)

    def pair(self, counters: Counters, dtype: DTypeLike) -> tuple[Array, Array]:
        """Values for an even step and for the step after it."""
        raise NotImplementedError

    def generate(
        self, key: Array, step: Array, chains: Array, axis: int, dtype: DTypeLike
    ) -> PyTree:
        """What `select` needs at this step and its partner, with chains along `axis` (0 or -1)."""
        ids = jnp.zeros(1, np.uint32) if self.shared else chains
        size = math.prod(self.shape)
        grid = (len(ids), size) if axis == 0 else (size, len(ids))
        places = (
            lax.broadcast_in_dim(ids, grid, (axis % 2,)),
            lax.broadcasted_iota(np.uint32, grid, 1 - axis % 2),
        )
        if is_one_row := uses_fusion_barriers() and grid[0] > 1 and grid[1] in SHORT_ROWS:
            places = lax.optimization_barrier(jax.tree.map(jnp.ravel, places))
        counters = Counters((key[0], key[1] + (step >> 1).astype(np.uint32)), *places)
        both: PyTree = self.pair(counters, dtype)
        # A CPU kernel has one output: as two arrays, the pair would run the cipher twice.
        if is_tuned_for_cpu() and jnp.issubdtype(both[0].dtype, jnp.floating):
            both = lax.complex(*both)
        if is_one_row:
            both = lax.optimization_barrier(both)
        shape = (len(ids), *self.shape) if axis == 0 else (*self.shape, len(ids))
        return jax.tree.map(lambda x: x.reshape(self.shape if self.shared else shape), both)

    def select(self, generated: PyTree, step: Array) -> PyTree:
        even, odd = generated if isinstance(generated, tuple) else (generated.real, generated.imag)
        return jnp.where(step & 1 == 0, even, odd)


class Normal(NoiseSpec):
    """Standard normals. They reach 6.7 in float32 and 9.4 in float64."""

    def pair(self, counters: Counters, dtype: DTypeLike) -> tuple[Array, Array]:
        words = counters.words(words_per_number(dtype))
        if counters.chain.size in STAGED_SIZES and uses_fusion_barriers():
            return box_muller(*zip(*map(_stored, *words), strict=True))
        return box_muller(*words)


def _stored(first: Array, second: Array) -> tuple[Array, Array]:
    """The same words, from a kernel of their own. A CPU overlaps the turns of a shorter loop."""
    as_floats = (lax.bitcast_convert_type(word, np.float32) for word in (first, second))
    both = lax.optimization_barrier(lax.complex(*as_floats))
    first, second = (lax.bitcast_convert_type(x, np.uint32) for x in (both.real, both.imag))
    return first, second


class Uniform(NoiseSpec):
    """Uniform numbers in (0, 1]."""

    def pair(self, counters: Counters, dtype: DTypeLike) -> tuple[Array, Array]:
        even, odd = counters.words(words_per_number(dtype))
        return unit_interval(even, dtype), unit_interval(odd, dtype)


class Signs(NoiseSpec):
    """+1 or -1 with equal chance."""

    def pair(self, counters: Counters, dtype: DTypeLike) -> tuple[Array, Array]:
        even, odd = (1 - 2 * (word & np.uint32(1)).astype(dtype) for (word,) in counters.words(1))
        return even, odd


@pytree_dataclass
class LazyNormals:
    """As many independent normal arrays as a step turns out to need: `noise[0]`, `noise[1]`, ..."""

    key: tuple[Array, Array]
    chain: Array
    shape: tuple[int, ...] = static()
    dtype: Any = static()

    def __getitem__(self, index: ArrayLike) -> Array:
        counters = Counters(self.key, self.chain, lax.iota(np.uint32, math.prod(self.shape)))
        count = words_per_number(self.dtype)
        return box_muller(*counters.words(count, count * index))[0].reshape(self.shape)


class NormalSequence(NoiseSpec):
    """Gives `LazyNormals`, for a step with an inner loop whose length is traced."""

    def generate(
        self, key: Array, step: Array, chains: Array, axis: int, dtype: DTypeLike
    ) -> LazyNormals:
        ids = jnp.zeros((), np.uint32) if self.shared else chains
        words = jnp.full_like(ids, key[0]), jnp.full_like(ids, key[1])
        return LazyNormals(words, ids, self.shape, np.dtype(dtype))

    def select(self, generated: LazyNormals, step: Array) -> LazyNormals:
        key = (generated.key[0], generated.key[1] + step.astype(np.uint32))
        return dataclasses.replace(generated, key=key)


def derive_key_words(key: Any) -> Array:
    """The two words that all streams derive from, for a JAX key of any kind."""
    return jax.random.bits(key, (2,), np.uint32)


def validate_key(key: Any) -> Array:
    dtype, shape = getattr(key, "dtype", None), getattr(key, "shape", None)
    typed = dtype is not None and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)
    if (typed and shape == ()) or (not typed and dtype == np.uint32 and shape in ((2,), (4,))):
        return key
    raise TypeError(f"key must be one JAX key, such as jax.random.key(0), not {key!r}.")


@pytree_dataclass
class Streams:
    """The noise of a pytree of specs. A stream depends only on the key and its path."""

    keys: Array
    specs: tuple[NoiseSpec, ...] = static()
    treedef: Any = static()
    dtype: Any = static()

    @classmethod
    def of(cls, words: Array, specs: PyTree, dtype: DTypeLike) -> "Streams":
        leaves, treedef = jax.tree.flatten_with_path(specs)
        labels = np.array(
            [zlib.crc32(jax.tree_util.keystr(path).encode()) for path, _ in leaves], np.uint32
        )
        keys = jnp.stack(threefry(words[0], words[1], labels, np.zeros_like(labels)), -1)
        return cls(keys, tuple(spec for _, spec in leaves), treedef, np.dtype(dtype))

    def generate(self, step: Array, chains: Array, axis: int) -> list[PyTree]:
        """The costly half of `draw`. It is the same for steps 2k and 2k + 1."""
        return [
            spec.generate(self.keys[index], step, chains, axis, self.dtype)
            for index, spec in enumerate(self.specs)
        ]

    def select(self, generated: list[PyTree], step: Array) -> PyTree:
        pairs = zip(self.specs, generated, strict=True)
        return self.treedef.unflatten(spec.select(value, step) for spec, value in pairs)

    def draw(self, step: Array, chains: Array, axis: int) -> PyTree:
        """The noise at one step for the chains with these uint32 indices."""
        return self.select(self.generate(step, chains, axis), step)

    def draw_one(self, step: Array, chain: Array) -> PyTree:
        """The same for one chain, with no chain axis."""
        return self.drop_chain_axis(self.draw(step, chain[None], 0))

    def drop_chain_axis(self, noise: PyTree) -> PyTree:
        """The noise of a batch of one chain, as that chain's."""
        values = self.treedef.flatten_up_to(noise)
        return self.treedef.unflatten(
            value if spec.shared else jax.tree.map(lambda x: x[0], value)
            for spec, value in zip(self.specs, values, strict=True)
        )

    def axes(self, axis: int) -> PyTree:
        """`in_axes` for a `vmap` over the chains of a draw."""
        return self.treedef.unflatten(None if spec.shared else axis for spec in self.specs)


def draw_noise(
    key: Array, specs: PyTree, step: ArrayLike = 0, dtype: DTypeLike = float, chain: ArrayLike = 0
) -> PyTree:
    """One chain's noise at one step, for calling an integrator in a loop of your own.

    Specs at different paths of the pytree are independent; equal paths repeat the same numbers.
    Under the names "initial" and "integrator", the numbers are those that `simulate` uses.
    """
    leaves, treedef = jax.tree.flatten(specs)
    chain = np.uint32(chain) if isinstance(chain, int) else chain
    return _draw_one(validate_key(key), step, chain, tuple(leaves), treedef, jnp.result_type(dtype))


@functools.partial(jax.jit, static_argnames=("specs", "treedef", "dtype"))
def _draw_one(
    key: Array, step: ArrayLike, chain: ArrayLike, specs: Any, treedef: Any, dtype: DTypeLike
) -> PyTree:
    streams = Streams.of(derive_key_words(key), treedef.unflatten(specs), dtype)

    def draw(is_cpu: bool) -> PyTree:
        with tune_for_device(is_cpu):
            noise = streams.draw_one(jnp.asarray(step, np.int32), jnp.asarray(chain, np.uint32))
            return apply_fusion_barrier(noise)

    return lax.platform_dependent(cpu=lambda: draw(True), default=lambda: draw(False))
