"""Where a kernel cannot run, "fused" raises an error with the cause and "auto" reports it."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import langevin_jax as lj
from langevin_jax.engine.backends import selection
from langevin_jax.engine.planning import platform
from tests.backends import has_kernel_launch

KEY = jax.random.key(0)


def simulate(backend, stiffness=1.0, potential=lambda x, k: k * jnp.sum(x**2)):
    target = lj.Potential(potential, stiffness)
    return lj.simulate(KEY, target, lj.ula(0.1), jnp.ones(4), 5, num_chains=8, backend=backend)


def compute_loss(stiffness, backend):
    run = simulate(backend, stiffness)
    return jnp.mean(run.position**2), run


def compute_jitted_loss(stiffness, backend):
    return jax.jit(lambda x: compute_loss(x, backend))(stiffness)


def compute_spectral_potential(x, stiffness):
    return stiffness * jnp.sum(jnp.abs(jnp.fft.rfft(x)) ** 2) / 8


@pytest.mark.parametrize("backend", ["cuda", "", None, 1])
def test_an_unknown_name_is_rejected(backend):
    with pytest.raises(ValueError, match=r"backend must be one of \('auto', 'xla', 'fused'\)"):
        simulate(backend)


def test_auto_uses_xla_on_a_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        assert simulate("auto").backend == "xla: the run is on a CPU"


@pytest.mark.parametrize("loss", [compute_loss, compute_jitted_loss])
def test_fused_cannot_be_differentiated(loss):
    with pytest.raises(ValueError, match=r'"fused" cannot run .* is differentiated.*"auto"'):
        jax.grad(loss, has_aux=True)(1.0, "fused")


@pytest.mark.parametrize("loss", [compute_loss, compute_jitted_loss])
@pytest.mark.usefixtures("auto_selects_kernels")
def test_auto_differentiates_with_xla(loss):
    differentiate = jax.grad(loss, has_aux=True)
    gradient, run = differentiate(1.0, "auto")
    assert run.backend.startswith("xla: ")
    assert "differentiated" in run.backend
    np.testing.assert_allclose(gradient, differentiate(1.0, "xla")[0], rtol=1e-5)
    assert has_kernel_launch(lambda x: loss(x, "auto")[0], 1.0)
    assert not has_kernel_launch(lambda x: differentiate(x, "auto")[0], 1.0)


def test_fused_runs_behind_stop_gradient():
    """As in contrastive divergence, whose loss does not differentiate its samples."""

    def compute_energy(stiffness, backend):
        return stiffness * compute_loss(jax.lax.stop_gradient(stiffness), backend)[0]

    expected = compute_loss(1.0, "xla")[0]
    for function in (compute_energy, jax.jit(compute_energy, static_argnums=1)):
        np.testing.assert_allclose(jax.grad(function)(1.0, "fused"), expected, rtol=1e-5)


@pytest.mark.usefixtures("auto_selects_kernels")
def test_auto_reports_xla_if_the_enclosing_jit_runs_on_a_cpu():
    stiffness = jax.device_put(np.float32(1), jax.devices("cpu")[0])
    run = compute_jitted_loss(stiffness, "auto")[1]
    assert run.backend.startswith("xla: ")
    assert "another platform" in run.backend
    np.testing.assert_allclose(run.position, simulate("xla").position, atol=1e-5)


@pytest.mark.parametrize(
    ("changes", "has_extra", "reason"),
    [
        ({"name": "tpu"}, True, "the platform is tpu"),
        ({"name": "cuda", "architecture": 70}, True, "the GPU is sm_70"),
        ({"name": "cuda", "architecture": 90}, False, "the `cuda` extra is not installed"),
    ],
)
def test_a_platform_without_kernels(changes, has_extra, reason, monkeypatch):
    described = dataclasses.replace(platform.find_platform(), **changes)
    monkeypatch.setattr(platform, "_describe_device", lambda _: described)
    monkeypatch.setattr(selection, "_has_cuda_extra", lambda: has_extra)
    assert jax.eval_shape(lambda: simulate("auto")).backend.startswith(f"xla: {reason}")
    with pytest.raises(ValueError, match=reason):
        simulate("fused")
    with pytest.raises(ValueError, match=reason):
        lj.sample(KEY, lj.Potential(jnp.square), 0.0, backend="fused")


@pytest.mark.usefixtures("auto_selects_kernels")
def test_an_unsupported_program():
    run = simulate("auto", potential=compute_spectral_potential)
    assert run.backend.startswith("xla: the program is not supported")
    assert "complex64" in run.backend
    assert np.isfinite(run.position).all()
    with pytest.raises(ValueError, match=r"not supported.*complex64"):
        simulate("fused", potential=compute_spectral_potential)
    with pytest.raises(ValueError, match=r"not supported.*complex64"):
        lj.sample(KEY, lj.Potential(compute_spectral_potential, 1.0), np.ones(4), backend="fused")
