"""`backend=` reaches every run of the error tools."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import langevin_jax as lj
from langevin_jax import inference
from langevin_jax.inference.multilevel import adjusted
from tests.backends import has_kernel_launch

KEY = jax.random.key(0)
NORMAL = lj.Potential(lambda x: x**2 / 2)
ULA = lj.ula(0.1)


def certify(backend):
    options = {"step_size": 0.01, "num_steps": 20, "num_chains": 64, "backend": backend}
    return lj.certify(KEY, NORMAL, 2.0, smoothness=1.0, hessian_lipschitz=0.0, **options)


def measure_bias(backend):
    return lj.bias(KEY, NORMAL, ULA, jnp.square, 2.0, time=1.0, num_chains=256, backend=backend)


def estimate(backend, **options):
    options = {"time": 1.0, "tolerance": 0.02, "num_chains": 256} | options
    return lj.estimate(KEY, NORMAL, jnp.square, 2.0, backend=backend, **options)


def extrapolate(backend):
    arguments = KEY, NORMAL, ULA, jnp.square, 2.0, 4
    return inference.extrapolate(*arguments, num_chains=8, backend=backend)


def measure_orders(backend):
    arguments = KEY, NORMAL, ULA, jnp.square, 2.0, 4
    return inference.orders(*arguments, num_chains=8, num_levels=2, backend=backend)


def interpolate(backend):
    return inference.interpolate(KEY, NORMAL, 2.0, 0.1, num_chains=8, backend=backend)


def test_certify_gives_the_same_bounds_on_both_back_ends():
    actual, expected = certify("fused"), certify("xla")
    assert actual.backend.startswith("fused")
    assert expected.backend == "xla: as requested"
    bounds = [(x.kl, x.kl_mou, x.kl_girsanov, x.fisher_information) for x in (actual, expected)]
    chex.assert_trees_all_close(*bounds, rtol=1e-4)


def test_bias_is_right_on_the_fused_back_end():
    result = measure_bias("fused")
    assert result.backend.startswith("fused")
    assert "xla" not in result.backend
    # E x^2 is stationary + (x0^2 - stationary) * decay, for ULA and for the diffusion.
    stationary = 2 / (2 - 0.1)
    expected = stationary + (4 - stationary) * 0.9**20 - (1 + 3 * np.exp(-2))
    assert abs(result.value - expected) < 4 * result.error < abs(expected)


def test_estimate_is_right_on_the_fused_back_end():
    result = estimate("fused")
    assert result.backend.startswith("fused")
    assert "xla" not in result.backend
    assert abs(result.value - (1 + 3 * np.exp(-2))) < 4 * result.error < 0.08


def test_estimate_passes_the_back_end_to_sample(monkeypatch):
    def raise_backend(*_, backend, **__):
        raise LookupError(backend)

    monkeypatch.setattr(adjusted, "sample", raise_backend)
    with pytest.raises(LookupError, match="fused"):
        estimate("fused", time=None)


def test_a_result_with_no_completed_run_names_a_back_end():
    with pytest.warns(lj.ConvergenceWarning, match="budget"):
        assert estimate("xla", max_gradients=1).backend == "xla: no run completed"


@pytest.mark.parametrize("call", [extrapolate, measure_orders, interpolate])
def test_traced_calls_launch_a_kernel_only_on_the_fused_back_end(call):
    assert has_kernel_launch(lambda: call("fused"))
    assert not has_kernel_launch(lambda: call("xla"))


@pytest.mark.parametrize(
    "call", [certify, measure_bias, estimate, extrapolate, measure_orders, interpolate]
)
def test_an_unknown_back_end_is_rejected(call):
    with pytest.raises(ValueError, match="backend must be one of"):
        call("gpu")
