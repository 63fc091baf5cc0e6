"""Each lowering rule against JAX. All cases of a table share one kernel."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import scipy.special
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import langevin_jax as lj
from langevin_jax.engine.backends.fused.graph import UnsupportedProgramError
from langevin_jax.engine.backends.fused.kernel import Kernel
from langevin_jax.engine.backends.fused.runtime.compilers import compile_for_gpu
from tests.engine.fused.comparison import (
    assert_matches_jax,
    find_mismatches,
    lower_function,
    run_kernels,
)

SPECIAL_VALUES = [0.0, -0.0, 1, -1, 0.5, -0.5, 2.5, -3, 1e-10, 40.25, np.inf, -np.inf, np.nan]
UNARY_FLOAT = """abs acos acosh acospi asin asinh asinpi atan atanh atanpi bessel_i0e bessel_i1e
    cbrt ceil cos cosh cospi erf erf_inv erfc exp exp2 exp2m1 expm1 floor is_finite log log1p
    log2 log2p1 logistic neg rsqrt sign sin sinh sinpi sqrt square tan tanh tanpi"""
BINARY_FLOAT = "add sub mul div rem pow max min atan2 atan2pi nextafter eq ne lt le gt ge"
UNARY_INTEGER = "neg bitwise_not clz population_count sign square"
BINARY_INTEGER = """add sub mul mulhi div rem max min bitwise_and bitwise_or bitwise_xor shift_left
    shift_right_logical shift_right_arithmetic lt ge"""
INTEGER_TYPES = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    if request.param == "float64":
        request.getfixturevalue("x64")
    return np.dtype(request.param)


def apply_functions(names, *operands):
    """Some of the functions are newer than the oldest supported JAX."""
    return {name: getattr(lax, name)(*operands) for name in names.split() if hasattr(lax, name)}


def make_grid(*axes, dtype):
    """One chain for each combination of values."""
    return tuple(x.ravel() for x in np.meshgrid(*(np.array(x, dtype) for x in axes)))


def compute_float_cases(x, y):
    cases = apply_functions(UNARY_FLOAT, x) | apply_functions(BINARY_FLOAT, x, y)
    cases |= apply_functions("fma fmuladd clamp", x, y, x + 1)
    cases |= apply_functions("polynomial", x, [y, 2.0, -0.25])
    cases |= {f"power {n}": lax.integer_pow(x, n) for n in (-3, 0, 1, 2, 7)}
    cases |= {f"round {method}": lax.round(x, method) for method in lax.RoundingMethod}
    for name in ("eq_to", "lt_to", "le_to"):
        cases[name] = getattr(lax, f"{name}_p").bind(x, y)
    for name in ("bool", "int8", "uint8", "int32", "uint32"):
        cases[f"convert {name}"] = (x * 1e8).astype(name), x.astype(name)
    for bits in [(5, 10), (8, 7), (3, 0), (11, 52)]:
        cases[f"precision {bits}"] = lax.reduce_precision(x * 2000, *bits)
    return cases | {
        "integer exponent": lax.pow(x, jnp.clip(y, -3, 3).astype(jnp.int32)),
        "bitcast": lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}"),
        "select": lax.select_n((x > 0).astype(jnp.int8) + (y > 0), x, y, -x),
        "tanh derivative": jax.grad(jnp.tanh)(jnp.clip(x, -1, 1)),
    }


def test_float_operations_match_jax(dtype):
    values = [*SPECIAL_VALUES, *np.random.default_rng(0).normal(size=12), 0.999, 9.9, -19.9]
    inputs = make_grid(values, values, dtype=dtype)
    assert_matches_jax(compute_float_cases, inputs, [1], is_elementwise=True)


@pytest.mark.usefixtures("x64")
def test_integer_operations_match_jax():
    def compute_cases(*pairs):
        cases = {}
        for x, y in pairs:
            cases[x.dtype.name] = (
                apply_functions(UNARY_INTEGER, x) | apply_functions(BINARY_INTEGER, x, y),
                [x.astype(name) for name in ("bool", "int8", "uint32", "int64", "float32")],
                [jnp.abs(x), x**3, lax.mul(x, y, out_dtype=jnp.int64)],
                [~(x > y), (x > y) ^ (x > 1), jnp.maximum(x > y, x > 1)],
            )
        return cases

    def make_pair(name):
        limits = np.iinfo(name)
        values = [0, 1, 2, 7, limits.bits - 1, limits.bits, limits.max, limits.min, limits.max // 3]
        values += [-1, -7] if limits.min else [limits.max - 1, limits.max // 2 + 1]
        return make_grid(values, values, dtype=name)

    assert_matches_jax(compute_cases, tuple(map(make_pair, INTEGER_TYPES)), [1])


def compute_special_cases(a, x, order, fraction):
    return {
        "lgamma": [lax.lgamma(a), lax.lgamma(-x)],
        "digamma": lax.digamma(x),
        "digamma of negative": lax.digamma(-x),
        "polygamma": lax.polygamma(order, x),
        "zeta": lax.zeta(a + 1, x),
        "zeta of negative": lax.zeta(2 * order + 2, -x),
        "igamma": lax.igamma(a, x),
        "igammac": lax.igammac(a, x),
        "igamma_grad_a": lax.igamma_grad_a(a, x),
        "betainc": lax.betainc(a, x, fraction),
        "erf_inv": lax.erf_inv(fraction),
    }


def test_special_functions_match_scipy(dtype):
    """XLA's `zeta` is inaccurate for negative arguments, and its `lgamma` near 1."""
    axes = [0.125, 1, 3, 12.5], [2**-6, 0.75, 3.375, 14.25], [0, 1, 2, 5], [2**-9, 0.5, 1 - 2**-20]
    a, x, order, fraction = make_grid(*axes, dtype=np.float64)
    step = 1e-3 * a
    tail = np.where(x < a, scipy.special.gammainc, scipy.special.gammaincc)
    differences = [
        np.array(
            [f(p + k * h, q) - f(p - k * h, q) for f, p, q, h in zip(tail, a, x, step, strict=True)]
        )
        for k in (1, 2, 3, 4)
    ]
    derivative = np.dot([4 / 5, -1 / 5, 4 / 105, -1 / 280], differences) / step
    expected = {
        "lgamma": [scipy.special.gammaln(a), scipy.special.gammaln(-x)],
        "digamma": scipy.special.digamma(x),
        "digamma of negative": scipy.special.digamma(-x),
        "polygamma": scipy.special.polygamma(order, x),
        "zeta": scipy.special.zeta(a + 1, x),
        "zeta of negative": scipy.special.zeta(2 * order + 2, -x),
        "igamma": scipy.special.gammainc(a, x),
        "igammac": scipy.special.gammaincc(a, x),
        "igamma_grad_a": np.where(x < a, derivative, -derivative),
        "betainc": scipy.special.betainc(a, x, fraction),
        "erf_inv": scipy.special.erfinv(fraction),
    }
    graph = lower_function(compute_special_cases, make_grid(*axes, dtype=dtype))
    (actual,) = run_kernels(graph, [Kernel.generate(graph.block, 1)])
    expected = jax.tree.map(lambda x: x.astype(dtype), expected)
    assert not find_mismatches(actual, expected, is_elementwise=True)


def test_special_functions_match_jax_at_domain_boundaries(dtype):
    def compute_cases(a, b, x):
        # JAX releases disagree on digamma(0), and igamma(0, b) is NaN in JAX for some b only.
        # XLA's zeta is NaN at infinite arguments, where the kernel returns the limit.
        nonzero = jnp.where(a == 0, -2, a)
        return {
            "zeta": lax.zeta(a.clip(max=3), b.clip(max=3)),
            "lgamma": lax.lgamma(a),
            "igammac": lax.igammac(a, b),
            "igamma": lax.igamma(nonzero, b),
            "digamma": lax.digamma(nonzero),
            "polygamma": lax.polygamma(b.clip(max=3), nonzero.clip(max=3)),
            "betainc": lax.betainc(a, b, x),
        }

    values = [-1, 0, 0.5, 1, 2, np.inf, np.nan]
    assert_matches_jax(compute_cases, make_grid(values, values, values, dtype=dtype), [1])


def compute_view_cases(x, indices):
    cube, empty = x.reshape(4, 6, 6), x[:0]
    return {
        "reshape": lax.reshape(cube, (9, 16), (2, 0, 1)),
        "broadcast": lax.broadcast_in_dim(x[:3, :1], (2, 3, 4), (1, 2)),
        "slice": cube[1:, ::-2, 1:6:3],
        "split": jnp.split(x, [0, 5], 1),
        "unstack": jnp.unstack(cube[:2, :3], axis=1),
        "stack": [jnp.stack(list(x[:count]), 1) for count in (1, 3, 6)],
        "tile": jnp.tile(x[:2, :3], (2, 1, 3)),
        "iota": lax.broadcasted_iota(jnp.uint8, (3, 100), 1) * indices[0].astype(jnp.uint8),
        "pad": [
            lax.pad(x[:4, :5], x[5, 5], config)
            for config in ([(1, -2, 0), (-3, 2, 2)], [(-6, 7, 0), (0, -1, 1)], [(5, -7, 1)] * 2)
        ],
        "empty": [
            empty,
            empty.sum(0),
            empty.prod(),
            empty.max(0, initial=-np.inf),
            empty.T @ empty,
            jnp.pad(empty, 1),
            jnp.concatenate([empty, x[:1], empty]),
            x.at[indices[:0]].add(empty),
            lax.dynamic_update_slice(x, empty, (indices[0], indices[1])),
        ],
        "identities": [
            lax.stop_gradient(x[0]),
            lax.optimization_barrier((x[0], indices)),
            checkpoint_name(x[1], "row"),
            jax.device_put(jnp.copy(x[2])),
        ],
    }


def compute_reduction_cases(x, indices):
    cube, gaps = x.reshape(4, 6, 6), jnp.where(x > 1.5, jnp.nan, jnp.round(x))
    cases = {
        f"{name} {axis}": getattr(jnp, name)(cube, axis)
        for name in ("sum", "prod", "max", "min")
        for axis in (1, (0, 2))
    }
    for name in ("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"):
        function = getattr(lax, name)
        cases[name] = function(gaps[:5, :3], 0, True), function(x.ravel()[:70])
    return cases | {
        "NaN": [gaps.max(0), gaps.min(1), gaps.argmax(0), gaps.argmin(1), gaps.argmax()],
        "bool": [(x > -1).all(0), (x > 1).any(1), (x > 1).argmax(0), (x > 1) @ (x > 1)],
        "integer": [
            function(indices.astype(name), (0,))
            for name in ("int8", "uint32")
            for function in (lax.reduce_and, lax.reduce_or, lax.reduce_xor, lax.reduce_min)
        ],
        "integer cumulative": [lax.cumsum(indices), lax.cummin(indices)],
        "product": [x @ x[0], jnp.einsum("abc,dba->cad", cube, cube.T[:2])],
        "widening product": lax.dot(*[indices.astype(jnp.int8)] * 2, preferred_element_type=int),
    }


def compute_window_cases(x, _):
    image, kernel = x.reshape(2, 4, 6, 3), x.ravel()[:48].reshape(4, 2, 3, 2)
    convolve = lax.conv_general_dilated
    window = (2, 3), (2, 1), ((1, 0), (-1, 2)), (1, 2), (2, 1)
    return {
        "convolve": jax.value_and_grad(lambda x: jnp.convolve(x[0], x[1, :4]).var())(x[:2]),
        "feature groups": convolve(
            image, kernel, (2, 1), ((1, 2), (-1, 2)), (1, 2), (2, 1), feature_group_count=2
        ),
        "batch groups": convolve(
            image, kernel, (1, 2), "SAME", None, None, ("NHWC", "WHIO", "CNWH"), 1, 2
        ),
        "sum": lax.reduce_window(x, 0.0, lax.add, *window),
        "max": lax.reduce_window(x, -np.inf, lax.max, *window),
        "min": lax.reduce_window(x, np.inf, lax.min, (3, 3), (1, 2), "SAME"),
    }


def compute_sorting_cases(x, indices):
    ties = jnp.where(x > 1.5, jnp.nan, jnp.round(x))
    return {
        "sort": [jnp.sort(x[:3], 1), jnp.argsort(ties, 0), jnp.argsort(-ties.ravel()[:40])],
        "keys": lax.sort((x[0] > 0, indices, x[1]), num_keys=2),
        "gradient": jax.grad(lambda x: jnp.sort(x) @ jnp.arange(5, dtype=x.dtype))(x[0, :5]),
        "top_k": [lax.top_k(ties[:3], 4), lax.top_k(indices, 12), lax.top_k(x[:5], 2, axis=0)],
        "searchsorted": jnp.interp(x[0], jnp.linspace(-1, 1, 12, dtype=x.dtype), x[1]),
    }


def compute_indexing_cases(x, indices):
    shared = np.array([3, 0, 3, 11, -20, 40, 7, 7, 7, 1, 2, 12], np.int32)
    cases = {}
    for name, at in {"chain": indices, "shared": shared}.items():
        for mode in ("clip", "fill"):
            cases[f"gather {name} {mode}"] = x.at[at, 2:5].get(mode=mode), x[at, at[::-1]]
            cases[f"scatter {name} {mode}"] = [
                getattr(x[0].at[at], method)(x[1], mode=mode)
                for method in ("add", "subtract", "multiply", "min", "max", "set")
            ]
        cases[f"window {name}"] = x.at[2:4, at[:5]].add(x[:2, :5])
    for name in ("int8", "uint8", "uint32", *["int64", "uint64"] * (x.dtype == np.float64)):
        at, numbers = indices.astype(name), lax.GatherDimensionNumbers((1,), (), (0,))
        scatter_numbers = lax.ScatterDimensionNumbers((1,), (), (0,))
        cases[f"{name} indices"] = [
            lax.dynamic_slice(x[0], [at[0]], [3]),
            lax.dynamic_update_slice(x[0], x[1, :3], [at[1]]),
            lax.gather(x[0], at[:, None], numbers, (2,), mode="clip"),
            lax.scatter_add(x.ravel(), at[:, None], x[:, :2], scatter_numbers, mode="drop"),
        ]
    return cases | {
        "batched gather": jax.vmap(lambda row, i: row[i])(x, indices),
        "batched scatter": jax.vmap(lambda row, i: row.at[i].add(1))(x, indices),
    }


def compute_linear_algebra_cases(x, _):
    cases = {}
    for order in (1, 3, 9):
        a = x[:order, :order] / 4 + 2 * jnp.eye(order, dtype=x.dtype)
        batch = jnp.stack([a, a[::-1]])
        cases[f"order {order}"] = [
            lax.linalg.cholesky(batch, symmetrize_input=False),
            jnp.linalg.cholesky(a.at[-1, -1].set(-1)),
            lax.linalg.lu(batch),
            lax.linalg.triangular_solve(jnp.stack([a, a.T]), batch, left_side=True),
        ]
    flags = ("left_side", "lower", "transpose_a", "unit_diagonal")
    for position, values in enumerate(itertools.product((False, True), repeat=4)):
        order, options = 9 if position % 5 == 0 else 3, dict(zip(flags, values, strict=True))
        b = x[:order, -2:] if options["left_side"] else x[-2:, :order]
        cases[str(options)] = lax.linalg.triangular_solve(a[:order, :order], b, **options)
    for lower, matrix in [(True, x[:1, :1]), (False, x[:6, :3].reshape(2, 3, 3)), (True, a)]:
        vectors, values = lax.linalg.eigh(matrix, lower=lower, symmetrize_input=False)
        cases[f"eigh {matrix.shape}"] = values, vectors * jnp.exp(values)[..., None, :] @ vectors.mT
    return cases | {
        "rectangular": [lax.linalg.lu(x[:2, :4]), lax.linalg.lu(x[:6, :3])],
        "singular": lax.linalg.lu(x[:3, :3].at[:, 0].set(0)),
        "solve": jax.grad(lambda a: jnp.linalg.solve(a, x[-1, :5]).sum())(a[4::-1, :5]),
        "inverse": [jnp.linalg.inv(a[:2, :2]), jnp.linalg.slogdet(a[4::-1, :5])],
    }


def compute_control_flow_cases(x, indices):
    def rotate(carries, row):
        return (carries[1], carries[2][::-1], carries[0] + row), carries[0]

    def accumulate(total, row):
        return total + jnp.cumsum(row[::-1])[::-1], jnp.roll(total, 1) * row.sum()

    custom = jax.custom_batching.sequential_vmap(jnp.sin)
    sine = jax.custom_vjp(lambda x: jnp.sin(x))
    sine.defvjp(lambda x: (jnp.sin(x), x), lambda x, y: (jnp.cos(x) * y,), optimize_remat=True)
    return {
        "exchanged carries": lax.scan(rotate, (x[0], x[1], x[1]), x, reverse=True),
        "equal carries": lax.fori_loop(0, indices[0] % 4, lambda _, c: (c[1], c[1]), (x[0], x[1])),
        "stacked rows": lax.scan(accumulate, x[0], x),
        "no iterations": lax.scan(rotate, (x[0], x[1], x[2]), x[:0]),
        "no carry": lax.map(lambda row: lax.map(jnp.sin, row), x[:3, :2]),
        "switch": lax.switch(indices[1], [jnp.sin, jnp.flip, lambda x: x], x[0]),
        "batched while": jax.vmap(lambda x: lax.while_loop(lambda x: x < 3, jnp.exp, x))(x[0]),
        "platform": lax.platform_dependent(x[0], tpu=jnp.cos, default=jnp.sin),
        "composite": lax.composite(jnp.cos, "test.cosine")(x[0]),
        "linear call": jax.custom_derivatives.linear_call(jnp.multiply, jnp.multiply, x[0], x[1]),
        "custom derivative": [sine(x[0]), jax.value_and_grad(sine)(x[0, 0])],
        "calls": [jax.grad(jax.checkpoint(jax.nn.softplus))(x[0, 0]), custom(x[0])],
    }


TABLES = {
    "views": compute_view_cases,
    "reductions": compute_reduction_cases,
    "windows": compute_window_cases,
    "sorting": compute_sorting_cases,
    "indexing": compute_indexing_cases,
    "linear_algebra": compute_linear_algebra_cases,
    "control_flow": compute_control_flow_cases,
}


def make_table_inputs(dtype):
    rng = np.random.default_rng(0)
    indices = rng.integers(-15, 16, (6, 12), np.int32)
    indices[:2, :3] = [[-(2**31), 2**31 - 1, 0], [2**31 - 1, -1, -(2**31)]]
    return rng.normal(size=(6, 12, 12)).astype(dtype), indices


@pytest.mark.parametrize("name", TABLES)
def test_array_operations_match_jax(name, dtype):
    group_size = 1 if dtype == np.float32 else 32
    assert_matches_jax(TABLES[name], make_table_inputs(dtype), [group_size])


def test_every_operator_compiles_for_a_gpu(dtype):
    pytest.importorskip("cuda.core")

    def compute_cases(x, y, i):
        integer_cases = apply_functions(UNARY_INTEGER, i), apply_functions(BINARY_INTEGER, i, i + 1)
        return compute_float_cases(x, y), compute_special_cases(x, y, x, y), integer_cases

    inputs = np.ones(1, dtype), np.ones(1, dtype), np.ones(1, f"int{8 * dtype.itemsize}")
    source = Kernel.generate(lower_function(compute_cases, inputs).block, 1).format_source()
    assert compile_for_gpu(source, 75)


@pytest.mark.parametrize("function", [jax.grad(jnp.max), jnp.argmax, jnp.sort])
def test_compared_elements_are_computed_once(function):
    """A GPU's compiler may round two copies of one expression differently."""
    graph = lower_function(lambda x: function(jnp.cbrt(x)), (np.ones((1, 100), np.float32),))
    assert Kernel.generate(graph.block, 1).format_source().count("cbrt(") == 1


@pytest.mark.usefixtures("x64")
def test_gradient_of_numpyro_model_matches_jax():
    def model():
        concentration = numpyro.sample("concentration", dist.Gamma(2, 1))
        shares = numpyro.sample("shares", dist.Dirichlet(jnp.full(3, concentration)))
        correlation = numpyro.sample("correlation", dist.LKJ(3, concentration))
        location = numpyro.sample("location", dist.TruncatedNormal(0, concentration, low=-1))
        numpyro.sample("y", dist.MultivariateNormal(location, correlation), obs=jnp.arange(3.0))
        numpyro.sample("rank", dist.OrderedLogistic(location, shares.cumsum()), obs=jnp.arange(4))

    target, start = lj.flatten(*lj.from_numpyro(model))
    inputs = (np.random.default_rng(0).normal(size=(2, start.size)) / 2,)
    assert_matches_jax(target.value_and_gradient, inputs, [32])


def print_value(x):
    jax.debug.print("{}", x)


UNSUPPORTED = {
    "`svd`": lambda x: jnp.linalg.svdvals(jnp.outer(x, x)),
    "`eigh` of order 20": lambda x: jnp.linalg.eigvalsh(jnp.diag(jnp.tile(x, 5))),
    "complex64": lambda x: jnp.fft.fft(x).real,
    "bfloat16": lambda x: x.astype(jnp.bfloat16).astype(x.dtype),
    "key<fry>": lambda x: jax.random.normal(jax.random.key(x[0].astype(int))),
    "`pure_callback`": lambda x: jax.pure_callback(np.sin, jax.ShapeDtypeStruct((4,), x.dtype), x),
    "product of floats": lambda x: lax.dot(x, x, preferred_element_type=jnp.int32),
    "different widths": lambda x: lax.bitcast_convert_type(x, jnp.uint8),
    "scatter that applies a function": lambda x: x.at[1].apply(jnp.sin),
    "sorts 2000 elements": lambda x: jnp.sort(jnp.tile(x, 500)),
    "no `cuda` or `default` branch": lambda x: lax.platform_dependent(x, cpu=jnp.sin, tpu=jnp.cos),
}


@pytest.mark.filterwarnings("ignore:Input type is incompatible:DeprecationWarning")
@pytest.mark.parametrize("cause", UNSUPPORTED)
def test_unsupported_program_raises_with_its_cause(cause):
    with pytest.raises(UnsupportedProgramError, match=cause):
        lower_function(UNSUPPORTED[cause], (np.ones((2, 4), np.float32),))


@pytest.mark.parametrize(
    "function",
    [
        print_value,
        jax.jit(print_value),
        functools.partial(lax.map, print_value),
        lambda x: lax.cond(x[0] > 0, print_value, lambda _: None, x),
        lambda x: lax.while_loop(lambda x: x < 0, lambda x: print_value(x) or x, x[0]),
    ],
    ids=["direct", "jit", "scan", "cond", "while"],
)
def test_side_effect_raises_at_any_depth(function):
    with pytest.raises(UnsupportedProgramError, match="`debug_print` has a side effect"):
        lower_function(function, (np.ones((2, 4), np.float32),))


def test_chain_independent_primitive_needs_no_rule():
    matrix = jnp.asarray(np.float32([[2, 1], [1, 3]]))
    inputs = (np.float32([[1, 2], [3, 4]]),)
    assert_matches_jax(lambda x: x * lax.linalg.svd(matrix, compute_uv=False), inputs, [1])
