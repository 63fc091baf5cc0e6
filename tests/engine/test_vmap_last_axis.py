"""`vmap_last_axis` must give what `jax.vmap` gives, whichever rule it takes."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from langevin_jax.engine.backends.xla import batching_rules
from langevin_jax.engine.backends.xla.vmap_last_axis import vmap_last_axis

RANDOM = np.random.default_rng(0)
# As many lanes as entries on an axis, so that a misplaced axis is not caught by its shape alone.
X = RANDOM.normal(size=(3, 4, 4)).astype(np.float32)
SHARED = RANDOM.normal(size=(4, 3)).astype(np.float32)
ROWS = np.array([2, 0, 2])


@jax.custom_jvp
def doubled_slope(x):
    return jnp.sin(x)


doubled_slope.defjvp(lambda x, t: (doubled_slope(*x), 2 * t[0]))


@jax.custom_vjp
def reversed_slope(x):
    return x * x


reversed_slope.defvjp(lambda x: (x * x, x), lambda x, g: (-g * x,))


def elementwise(x, s):
    return (
        jnp.where(x > 0, x, s.T) * x + x[:1] / 3,
        jnp.clip(x, -0.5, s[0, 0] + 2) ** 3,
        lax.clamp(x[0, 0], s, np.float32(2)),
        lax.select(x[0, 0] > 0, s.T, x),
        jnp.abs(x) ** s[0, 0] + 2.0 ** x[0],
        jax.nn.softplus(x) + jax.scipy.special.gammaln(x * x + 1),
        x * x - x,
    )


def reductions(x, s):
    return (
        (x.sum(), x[0].sum(), x.sum(0), x[:0].sum(), x.max(1), x.prod(0), x.var()),
        (x.argmax(1), (x > 0).any(0), (x[0] > 0).sum(), jnp.cumsum(x, 1), jnp.cumprod(x, 0)),
        (jax.nn.logsumexp(x, 1), jnp.sort(x, 1), lax.top_k(x, 2), lax.cumsum(x, 0, reverse=True)),
    )


def shapes(x, s):
    return (
        (x.T, x.reshape(2, 6), lax.reshape(x, (12,), (1, 0)), x[::-1, 1::2], x[None, :, None]),
        (jnp.concatenate([x, s.T, x]), jnp.stack([x[0], s[:, 0]], -1), jnp.split(x, 2, 1)),
        (jnp.roll(x, 1, 1), jnp.tile(x, (2, 1)), jnp.triu(x), jnp.unstack(x), jnp.diag(x[0])),
        (lax.pad(x, s[0, 0], [(1, -1, 1), (0, 2, 0)]), lax.pad(s, x[0, 0], [(1, 1, 0)] * 2)),
    )


def indexing(x, s):
    own, shared = x[0, :3].argmax(), s[0].argmax()
    return (
        (x[ROWS], x[:, ROWS], x[ROWS, ROWS], x[own], x[shared], x[shared, shared], s[own]),
        jnp.take_along_axis(x, np.stack([ROWS, ROWS[::-1]], 1), 1),
        x.at[ROWS + 1].get(mode="fill", fill_value=7.0),
        (x.at[ROWS].add(s.T), s.at[ROWS].add(x[:, :3]), x.at[ROWS, ROWS].add(x[:, 0])),
        (x.at[1].set(x[0]), x.at[own].add(1.0), x.at[:, ROWS].max(0.0), x.at[1, 2].add(x[0, 0])),
        lax.dynamic_update_slice(x, s[:2, :2], (own, shared)),
        jax.ops.segment_sum(x, ROWS, 3),
    )


def products(x, s):
    whole = (3 * jnp.tile(x, 3)).astype(np.int8)
    cube, wide = jnp.stack([x, x * x]), jnp.tile(x, (4, 3))
    return (
        (x @ s, s @ x, x[0] @ s, s.T @ x[0], x @ s[:, 0], x[0] @ x[1], x @ x.T, x.T @ x),
        (jnp.einsum("ij,ji->i", x, s), jnp.einsum("ji,ij->i", s, x), jnp.einsum("ij,ji", x, s)),
        (jnp.einsum("bij,jk->kbi", cube, s), jnp.einsum("bij,bkj->bki", cube, cube)),
        (jnp.einsum("jik,bij->ibk", jnp.stack([s, -s], -1), cube), jnp.vdot(x, x)),
        lax.dot_general(x[0], x[:, 0], (((), ()), ((), ()))),
        (wide @ wide, x[:, :0] @ x[:, :0].T, whole[0] @ whole[1], jnp.convolve(x[0], s[0])),
    )


def control_flow(x, s):
    def swap(_, pair):  # the shared half becomes a chain's own only in the second turn
        return pair[1] + 1, pair[2] * s[0, 0], jnp.sin(pair[2])

    return (
        lax.fori_loop(0, s[0].argmax() + 2, swap, (s.T, s.T, x)),
        lax.fori_loop(0, s[0].argmax() + 2, lambda i, both: (both[0] + x, s), (s.T, x.T)),
        lax.while_loop(lambda y: jnp.abs(y).sum() < 40, lambda y: 2 * y, x),
        lax.scan(lambda total, row: (total + row, total @ s), s[:, 0], x),
        lax.cond(x[0, 0] > 0, jnp.sin, jnp.cos, x),
        lax.switch(s[0].argmax(), [jnp.sin, jnp.cos, jnp.exp], x),
        jax.jit(lambda a, b, c: (a + b, c, a, 1.0))(x, x, s),
    )


def linear_algebra(x, s):
    matrix = x @ x.T + jnp.eye(3)
    factor = jnp.linalg.cholesky(matrix)
    solved = jax.scipy.linalg.solve_triangular(factor, s[0], lower=True)
    return solved, jnp.linalg.slogdet(matrix)[1], jnp.fft.fft(x).imag


def custom_rules(x, s):
    return doubled_slope(x), reversed_slope(x), jax.checkpoint(jnp.tanh)(x), lax.stop_gradient(x)


def keys_and_constants(x, s):
    key = jax.random.fold_in(jax.random.key(0), x[0].argmax())
    keys = jax.random.split(key)[::-1]
    return jax.random.key_data(keys), jax.random.bits(keys[0], (2,)), s, 2.0, jnp.arange(3)


def total(function):
    def scalar(x, s):
        leaves = jax.tree.leaves(function(x, s))
        return sum(jnp.sum(jnp.sin(y)) for y in leaves if jnp.issubdtype(y.dtype, jnp.floating))

    return scalar


def assert_matches(function, transform=lambda mapped: mapped):
    ours, theirs = vmap_last_axis(function, (-1, None)), jax.vmap(function, (-1, None), -1)
    # The comparison is of programs, so the compiler's effort would be wasted.
    options = {"xla_backend_optimization_level": 0}
    actual, expected = jax.jit(
        lambda *given: (transform(ours)(*given), transform(theirs)(*given)),
        compiler_options=options,
    )(X, SHARED)
    chex.assert_trees_all_equal_shapes_and_dtypes(actual, expected)
    chex.assert_trees_all_close(actual, expected, rtol=2e-4, atol=2e-4)


@pytest.mark.smoke
@pytest.mark.parametrize(
    "function",
    [elementwise, reductions, shapes, indexing, products, control_flow, keys_and_constants],
)
def test_values(function):
    assert_matches(function)


def test_the_rules_for_large_blocks_and_long_programs(monkeypatch):
    def normalised(x, s):
        return x / jnp.sum(x * x) + jnp.where(x[0, 0] > 0, x, s.T)

    def program(function):
        return str(jax.make_jaxpr(vmap_last_axis(function, (-1, None)))(X, SHARED))

    monkeypatch.setattr(batching_rules, "uses_fusion_barriers", lambda: True)
    assert "optimization_barrier" not in program(normalised)
    monkeypatch.setattr(batching_rules, "MANY_LANES", X.shape[-1])
    assert "optimization_barrier" in program(normalised)
    assert "reduce_sum" not in program(normalised)
    assert "reduce_sum" in program(
        lambda x, s: [x.sum() for _ in range(batching_rules.MANY_SUMS + 1)]
    )
    monkeypatch.setattr(batching_rules, "LONG_SUM", 1)
    assert "split" in program(lambda x, s: jnp.tile(x, 2).ravel().sum())
    assert_matches(lambda x, s: [jnp.tile(x, 17).ravel()[:n].sum() for n in (23, 24, 204)])
    assert_matches(normalised, lambda mapped: jax.value_and_grad(total(mapped), (0, 1)))


@pytest.mark.parametrize("function", [shapes, indexing, products, linear_algebra, custom_rules])
def test_gradients_inside(function):
    assert_matches(jax.grad(total(function), (0, 1)))


@pytest.mark.smoke
def test_custom_rules_survive_an_outer_grad_and_vmap():
    def transform(mapped):
        gradient = jax.grad(total(mapped), (0, 1))
        return lambda x, s: jax.vmap(gradient)(jnp.stack([x, -x]), jnp.stack([s, 2 * s]))

    assert_matches(lambda x, s: custom_rules(x[ROWS] @ s, s), transform)


def test_python_numbers_and_integer_sums_keep_their_dtypes_under_x64(x64):
    def function(x, s):
        whole = jnp.tile(x[0], 3).astype(np.int32)
        return elementwise(x, s), jnp.where(x > 0, 1.0, 0.0) * x, whole @ whole, whole[:2].sum()

    assert_matches(function)


@pytest.mark.smoke
def test_callbacks_see_each_chain():
    seen = []

    def function(x):
        jax.debug.callback(lambda value: seen.append(float(value)), x[0, 0])
        jax.debug.print("{}", x[0, 0])
        like = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return jax.pure_callback(lambda y: np.cumsum(y, 1), like, x, vmap_method="sequential")

    np.testing.assert_allclose(jax.jit(vmap_last_axis(function, (-1,)))(X), X.cumsum(1), 1e-5)
    jax.effects_barrier()
    assert sorted(seen) == sorted(X[0, 0].tolist())
