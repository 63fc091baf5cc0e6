import functools
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import signal, stats

from langevin_jax import diagnostics
from langevin_jax.diagnostics import diagnose, dispatch, nested_rhat
from langevin_jax.diagnostics.ranks import sort_and_score

NAMES = ("rhat", "ess_bulk", "ess_tail", "ess_mean", "mcse_mean", "mcse_sd")
compiled = jax.jit(diagnose, static_argnums=1)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def autoregressive(correlation, chains, length, seed=0):
    noise = normal(chains, length + 200, seed=seed) * np.sqrt(1 - correlation**2)
    return signal.lfilter([1], [1, -correlation], noise)[:, 200:]


def with_rejections(draws, rate):
    moves = np.random.default_rng(1).random(draws.shape) > rate
    latest = np.maximum.accumulate(np.where(moves, np.arange(draws.shape[1]), 0), 1)
    return np.take_along_axis(draws, latest, 1)


def varied(chains, length):
    """Independent, slow, antithetic, tied, heavy-tailed, shifted and rescaled chains."""
    odd = np.arange(chains)[:, None] % 2
    series = [autoregressive(c, chains, length, seed) for seed, c in enumerate((0, 0.9, -0.6))]
    base = series[0]
    series += [with_rejections(base, 0.3), np.exp(2 * series[1]), base + odd, base * (1 + 2 * odd)]
    return np.stack(series, -1)


def assert_same(first, second, rtol):
    close = functools.partial(np.testing.assert_allclose, rtol=rtol, atol=1e-6)
    jax.tree.map(close, first, second)


@pytest.mark.parametrize("shape", [(64, 64), (4, 501), (2, 40), (8, 11)])
def test_every_statistic_matches_arviz(shape):
    arviz = pytest.importorskip("arviz")
    references = {
        "rhat": arviz.rhat,
        "ess_bulk": functools.partial(arviz.ess, method="bulk"),
        "ess_tail": functools.partial(arviz.ess, method="tail", prob=(0.05, 0.95)),
        "ess_mean": functools.partial(arviz.ess, method="mean"),
        "mcse_mean": functools.partial(arviz.mcse, method="mean"),
        "mcse_sd": functools.partial(arviz.mcse, method="sd"),
    }
    # Values on a binary grid keep ArviZ's quantiles and folds of tied values free of rounding.
    draws = np.round(varied(*shape) * 2**16) / 2**16
    fused = diagnose(draws)
    for name, reference in references.items():
        expected = [float(reference(draws[..., i])) for i in range(draws.shape[-1])]
        np.testing.assert_allclose(getattr(diagnostics, name)(draws), expected, 1e-9, err_msg=name)
        if hasattr(fused, name):
            np.testing.assert_allclose(getattr(fused, name), expected, 1e-9, err_msg=name)
    quantiles = fused.quantile_5, fused.median, fused.quantile_95
    np.testing.assert_allclose(quantiles, np.quantile(draws, [0.05, 0.5, 0.95], (0, 1)))
    np.testing.assert_allclose(fused.mean, draws.mean((0, 1)), atol=1e-12)
    np.testing.assert_allclose(fused.sd, draws.std((0, 1), ddof=1))


@pytest.mark.parametrize(("method", "ranks"), [("rank", True), ("identity", False)])
def test_nested_rhat_matches_arviz(method, ranks):
    reference = pytest.importorskip("arviz_stats.base").array_stats.rhat_nested
    draws = np.round(varied(12, 21) * 2**16) / 2**16
    expected = reference(draws, np.arange(12) // 3, chain_axis=0, draw_axis=1, method=method)
    np.testing.assert_allclose(nested_rhat(draws, 4, rank_normalise=ranks), expected)


@pytest.mark.parametrize("array", [np.float32, np.float64, jnp.asarray])
def test_ties_share_their_average_rank(array):
    rows = np.round(normal(4, 50) * [[1], [5], [1e3], [0]])  # with zeros of both signs
    ordered, scores = (jax.jit(sort_and_score) if array is jnp.asarray else sort_and_score)(
        array(rows)
    )
    np.testing.assert_array_equal(ordered, np.sort(rows))
    expected = stats.norm.ppf((stats.rankdata(rows, axis=1) - 3 / 8) / 50.25)
    np.testing.assert_allclose(scores, expected, atol=1e-6)


@pytest.mark.smoke
def test_jit_agrees_with_numpy_on_good_and_bad_draws():
    draws = np.float32(np.concatenate([varied(16, 40), normal(16, 40, 3)], -1))
    draws[..., -1], draws[0, :, -2], draws[3, 5, -3] = 1.0, 0.5, np.nan
    assert_same(compiled(draws, 4), diagnose(jnp.asarray(draws), 4), 1e-3)


def test_single_statistics_under_vmap_in_float64_and_in_blocks(x64, monkeypatch):
    monkeypatch.setattr(dispatch, "DEVICE_BLOCK", 3 * 2 * 101)
    batch = np.stack([varied(2, 101), varied(2, 101)[:, ::-1] * 3])

    def several(draws):
        plain = nested_rhat(draws, 2, rank_normalise=False)
        return diagnostics.ess_tail(draws), diagnostics.mcse_sd(draws), plain

    found = jax.jit(jax.vmap(several))(batch)
    assert found[0].dtype == np.float64
    np.testing.assert_allclose(np.stack(found, 1), [several(draws) for draws in batch], 1e-9)


@pytest.mark.parametrize(("correlation", "shape"), [(0.8, (64, 1000)), (0.8, (4000, 6))])
def test_standard_error_is_right_for_long_and_for_very_short_chains(correlation, shape):
    lags = np.arange(shape[1])
    exact = np.sqrt((correlation ** abs(lags - lags[:, None])).mean() / shape[0])
    # Either estimate of the error has a relative standard deviation below 2%.
    found = diagnostics.mcse_mean(autoregressive(correlation, *shape))
    assert found == pytest.approx(exact, rel=0.08)


def test_stuck_and_broken_draws_are_flagged():
    draws = normal(4, 100, 5)
    draws[..., 0] = 3.0
    draws[..., 1] = np.arange(4)[:, None]
    draws[2, :, 2] = 0.1
    draws[1, 7, 3:] = np.nan, np.inf
    found = diagnose(draws, 2)
    assert found.stuck.tolist() == [True, True, True, False, False]
    for name in NAMES[1:]:
        assert np.isnan(getattr(diagnostics, name)(draws)).all()
    assert np.isnan([found.ess_bulk, found.ess_tail, found.mcse_mean]).all()
    for value in (found.rhat, found.nested_rhat, diagnostics.rhat(draws)):
        np.testing.assert_array_equal(value, [np.inf] * 3 + [np.nan] * 2)
    assert (found.mean[0], found.sd[0], found.median[0]) == (3, 0, 3)
    assert np.isnan([found.mean[3:], found.median[3:]]).all()


def test_short_chains_that_rest_by_chance_are_not_stuck():
    draws = with_rejections(normal(4096, 4), 0.4)
    assert (np.ptp(draws, axis=1) == 0).sum() > 100
    assert not diagnose(draws).stuck
    draws[:1024] = draws[:1024, :1]
    assert diagnose(draws).stuck
    assert not diagnose(normal(64, 64) > 2.3).stuck  # a rare event, which many chains never see


@pytest.mark.parametrize(("shift", "scale"), [(0, 1e-10), (0, 1e-30), (0, 1e30), (1e4, 0.1)])
def test_float32_is_accurate_at_any_location_and_scale(shift, scale):
    draws = np.float32(shift + scale * normal(16, 40, 10))
    exact = diagnose(np.float64(draws), 4)
    assert exact.ess_bulk.min() > 400
    for found in (diagnose(draws, 4), compiled(draws, 4)):
        assert found.sd.dtype == np.float32
        for name in ("sd", "mcse_mean", "ess_bulk", "ess_tail", "rhat", "nested_rhat"):
            np.testing.assert_allclose(getattr(found, name), getattr(exact, name), 1e-3)
        np.testing.assert_allclose(found.mean, exact.mean, 1e-7, 1e-6 * scale)


@pytest.mark.smoke
def test_nested_rhat_of_one_draw_a_chain():
    draws = normal(16 * 64, 1, 200)  # 200 repetitions, which leave errors of 0.0002 and 0.002
    assert nested_rhat(draws, 16, rank_normalise=False).mean() == pytest.approx(1.008, abs=1e-3)
    draws[:64] += 3
    assert nested_rhat(draws, 16, rank_normalise=False).mean() == pytest.approx(1.256, abs=8e-3)
    assert nested_rhat(draws, 16).mean() == pytest.approx(1.16, abs=0.01)


@pytest.mark.parametrize("shape", [(1, 1), (1, 50), (6, 1), (6, 3), (6, 5)])
def test_pytrees_and_tiny_runs_keep_their_shapes(shape):
    draws = {"a": normal(*shape), "b": np.float32(normal(*shape, 2, 3)), "c": normal(*shape, 0)}
    found = diagnose(draws)
    assert jax.tree.map(np.shape, found.ess_tail) == {"a": (), "b": (2, 3), "c": (0,)}
    assert found.mean["a"] == pytest.approx(draws["a"].mean())
    np.testing.assert_array_equal(found.rhat["a"], diagnose(draws["a"]).rhat)
    assert np.isfinite(found.rhat["a"]) == (shape[1] >= 4)
    assert found.nested_rhat is None


def test_many_parameters_take_bounded_memory_and_match_one_at_a_time(monkeypatch):
    monkeypatch.setattr(dispatch, "get_core_count", lambda: 2)  # each has its own workspace
    draws = np.random.default_rng(0).standard_normal((64, 64, 2000), np.float32)
    tracemalloc.start()
    found = diagnose(draws, 8)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < draws.nbytes * 0.6
    assert_same(jax.tree.map(lambda x: x[-3], found), diagnose(draws[..., -3], 8), 1e-4)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: nested_rhat(normal(64, 1), 1), "num_groups"),
        (lambda: nested_rhat(normal(64, 1), 64), "two chains"),
        (lambda: diagnose(normal(10, 8), 4), "divide"),
        (lambda: diagnose(normal(100)), "single chain"),
        (lambda: diagnose({"a": normal(4, 8), "b": normal(4, 9)}), "every leaf"),
        (lambda: diagnose(normal(0, 8)), "draws"),
        (lambda: diagnostics.rhat(normal(4, 3)), "4 or more"),
        (lambda: diagnose(normal(4, 8) * 1j), "real"),
    ],
)
def test_bad_input_is_refused(call, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        call()


def test_a_batch_needs_little_more_memory_than_its_draws():
    batch = jax.ShapeDtypeStruct((50, 16, 64, 40), np.float32)
    compiled = jax.jit(jax.vmap(diagnostics.diagnose)).lower(batch).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 5 * 4 * batch.size
