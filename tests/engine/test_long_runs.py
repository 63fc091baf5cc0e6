"""The progress bar, Ctrl-C, streaming, and states that are overwritten in place."""

import dataclasses
import signal
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray
from jax.sharding import Mesh

import langevin_jax as lj
from langevin_jax.engine import eager_simulation
from langevin_jax.engine.io import interruption, progress
from langevin_jax.engine.planning import platform

pytestmark = pytest.mark.usefixtures("compiled_as_usual")

KEY = jax.random.key(0)
WELL = lj.Potential(lambda x: jnp.sum(x["a"] ** 2 / 2 + jnp.cos(x["a"])) + x["b"] ** 2)
START = {"a": np.zeros(2, np.float32), "b": np.float32(0)}
TRACKERS = {"draws": lj.Draws(), "fisher": lj.FisherInformation()}
ULA = lj.ula(0.01)


def run_simulation(steps=1003, start=START, key=KEY, **options):
    options = {"num_chains": 33, "record_every": 7, "trackers": TRACKERS} | options
    return lj.simulate(key, WELL, ULA, start, steps, **options)


@pytest.fixture(autouse=True)
def install_sigint_handler():
    """A shell starts its background jobs with the signal ignored."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


@pytest.fixture
def expected_run():
    return run_simulation(progress=False)


@pytest.fixture
def short_slices(monkeypatch):
    """Slices of 5 steps, regardless of their duration."""
    monkeypatch.setattr(
        progress.SliceTimer, "slice_steps", property(lambda _: 5, lambda *_: None), raising=False
    )


def interrupt_after(monkeypatch, steps):
    after_advance, signals = interruption.InterruptHandler.after_advance, []

    def raise_signal_once(self, state):
        if state.step >= steps and not signals:
            signals.append(signal.raise_signal(signal.SIGINT))
        after_advance(self, state)

    monkeypatch.setattr(interruption.InterruptHandler, "after_advance", raise_signal_once)


@pytest.mark.parametrize(("steps", "total"), [(7, "7/7"), (1003, "1003/1003")])
@pytest.mark.usefixtures("short_slices")
def test_one_bar_ends_at_the_total_and_changes_no_bit(expected_run, capsys, steps, total):
    draws = run_simulation(steps, progress=True).tracked["draws"]["a"]
    np.testing.assert_array_equal(draws, expected_run.tracked["draws"]["a"][:, : steps // 7])
    output = capsys.readouterr().err
    assert output.count("\n") == 1
    assert total in output.split("\r")[-1]


def test_the_default_bar_appears_only_after_a_delay_and_in_a_terminal(monkeypatch, capsys):
    for is_terminal, delay, appears in [(True, 1e9, False), (False, 0, False), (True, 0, True)]:
        monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
        monkeypatch.setattr(sys.stderr, "isatty", lambda answer=is_terminal: answer)
        monkeypatch.setattr(progress, "BAR_DELAY_SECONDS", delay)
        run_simulation()
        assert bool(capsys.readouterr().err) == appears


def test_the_same_draws_under_vmap_and_x64_with_no_bar(expected_run, capsys):
    keys = jnp.stack([KEY, jax.random.key(1)])
    batch = jax.vmap(
        lambda key: run_simulation(key=key, progress=True, trackers=None).position["a"]
    )(keys)
    assert not capsys.readouterr().err
    with jax.enable_x64(True):
        float64_position = run_simulation(trackers=None).position["a"]
    for actual in (batch[0], float64_position):
        np.testing.assert_allclose(actual, expected_run.position["a"], atol=1e-4)


@pytest.mark.smoke
@pytest.mark.usefixtures("short_slices")
def test_ctrl_c_keeps_the_work(expected_run, monkeypatch):
    interrupt_after(monkeypatch, 20)
    with pytest.raises(lj.Interrupted, match="21 of 1,003") as caught:
        run_simulation()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    partial_draws, expected = (
        caught.value.result.tracked["draws"]["b"],
        expected_run.tracked["draws"]["b"],
    )
    np.testing.assert_array_equal(partial_draws[:, :3], expected[:, :3])
    assert np.isnan(partial_draws[:, 3:]).all()
    resumed = run_simulation(1003 - 21, caught.value.state, None)
    chex.assert_trees_all_equal(resumed.state, expected_run.state)


def test_sample_pauses_change_no_draw_and_keeps_its_work_on_ctrl_c(monkeypatch, request, capsys):
    uninterrupted = lj.sample(KEY, WELL, START)
    request.getfixturevalue("short_slices")
    chex.assert_trees_all_equal(
        lj.sample(KEY, WELL, START, progress=True).draws, uninterrupted.draws
    )
    assert "96 of 96 draws" in capsys.readouterr().err
    for gradients in (3, int(uninterrupted.num_steps) - 50):
        with monkeypatch.context() as patch, pytest.raises(lj.Interrupted) as caught:  # noqa: PT012
            interrupt_after(patch, gradients)
            lj.sample(KEY, WELL, START)
        draws = caught.value.result["b"]
        assert (draws.size > 0) == (gradients > 3)
        np.testing.assert_array_equal(draws, uninterrupted.draws["b"][:, : draws.shape[1]])
        assert lj.sample(KEY, WELL, caught.value.state).converged


@pytest.mark.parametrize("devices", [None, 2])
def test_streamed_draws_open_in_xarray(expected_run, tmp_path, monkeypatch, devices):
    monkeypatch.setattr("langevin_jax.engine.io.zarr_writer.CHUNK_FILE_BYTES", 2**12)
    mesh = devices and Mesh(jax.devices("cpu")[:devices], "chains")
    streamed = run_simulation(stream_to=tmp_path / "draws.zarr", mesh=mesh)
    assert list(streamed.tracked) == ["fisher"]
    draws = xarray.open_zarr(tmp_path / "draws.zarr")
    assert draws["a"].dims == ("chain", "draw", "a_dim_0")
    np.testing.assert_array_equal(draws["draw"], expected_run.steps)
    for name in START:
        np.testing.assert_allclose(draws[name], expected_run.tracked["draws"][name], atol=1e-4)
    with pytest.raises(FileExistsError):
        run_simulation(stream_to=tmp_path / "draws.zarr", mesh=mesh)


def test_streamed_draws_are_not_held_in_memory(tmp_path, monkeypatch):
    small_platform = dataclasses.replace(platform.find_platform(), memory_bytes=50_000)
    monkeypatch.setattr(platform, "_describe_device", lambda _: small_platform)
    with pytest.raises(MemoryError, match="stream_to"):
        run_simulation(1010)
    run_simulation(1010, stream_to=tmp_path / "draws.zarr")
    with pytest.raises(ValueError, match="Draws"):
        run_simulation(trackers=None, stream_to=tmp_path / "none.zarr")


def test_a_donated_state_gives_the_same_run_and_preserves_the_start(expected_run, monkeypatch):
    monkeypatch.setattr(eager_simulation, "DONATION_THRESHOLD_BYTES", 0)
    chex.assert_trees_all_equal(run_simulation(), expected_run)
    first = run_simulation(21)
    run_simulation(982, first.state, None)
    assert np.isfinite(first.state.chains.position).all()
    with pytest.raises(lj.DivergenceError, match="by step 50"):
        lj.simulate(KEY, lj.Potential(lambda x: x**4), lj.ula(0.1), 10.0, 50, num_chains=2)
