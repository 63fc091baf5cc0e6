"""The `checkpoint=` and `stream_to=` arguments of `sample`."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
import xarray
from jax.sharding import Mesh

import langevin_jax as lj
from benchmarks import kills
from langevin_jax.engine.io import checkpointer, progress

KEY = jax.random.key(0)
START = {"x": np.zeros(2, np.float32), "rate": np.float32(1)}


def compute_potential(position, height):
    wells = height * jnp.sum((position["x"] ** 2 - 1) ** 2)
    return wells + position["rate"] - 2 * jnp.log(position["rate"])


def create_target(height=3.0, potential=compute_potential):
    """Chains cross the barrier slowly, so that `sample` needs more than one round."""
    return lj.Potential(potential, height, constraints={"rate": lj.positive})


def run_sampler(**changes):
    arguments = {"key": KEY, "target": create_target(), "start": START}
    return lj.sample(**arguments | {"num_chains": 9, "target_ess": 150} | changes)


@pytest.fixture(scope="module")
def uninterrupted():
    return run_sampler()


def run_until(monkeypatch, should_exit, **options):
    """Exit immediately after the first save at which `should_exit(state)` is true."""
    save = checkpointer.Checkpointer.save

    def save_and_exit(self, state):
        if should_exit(state):
            save(self, state)
            raise SystemExit

    with monkeypatch.context() as patch:
        patch.setattr(progress, "FIRST_SLICE_STEPS", 8)
        patch.setattr(progress, "MAX_SLICE_STEPS", 20)
        patch.setattr(checkpointer.Checkpointer, "save", save_and_exit)
        with pytest.raises(SystemExit):
            run_sampler(**options)


@pytest.mark.usefixtures("compiled_as_usual")
def test_it_resumes_from_every_phase(uninterrupted, tmp_path, monkeypatch):
    store = tmp_path / "draws.zarr"
    options = {"checkpoint": lj.Checkpoint(tmp_path / "saves", 0), "stream_to": store}
    conditions = {
        "warm-up": lambda state: state.step > 0 and state.draw_count == 0,
        "first round": lambda state: 0 < state.draw_count < state.num_draws,
        "before the checks": lambda state: state.draw_count == state.num_draws,
        "second round": lambda state: state.draw_count < state.num_draws,
    }
    for name, should_exit in conditions.items():
        run_until(monkeypatch, should_exit, **options)
        is_drawn = np.isfinite(xarray.open_zarr(store)["rate"].to_numpy())
        assert is_drawn.all() == (name == "before the checks")
        assert is_drawn.any() == (name != "warm-up") or name == "second round"
    options["checkpoint"] = lj.Checkpoint(tmp_path / "saves")
    for _ in ("resumes", "reads its final save"):
        chex.assert_trees_all_equal(run_sampler(**options), uninterrupted)
    streamed = xarray.open_zarr(store)
    assert streamed["x"].dims == ("chain", "draw", "x_dim_0")
    assert streamed.attrs["langevin_jax_status"] == "complete"
    assert streamed.attrs["langevin_jax_converged"]
    for name, draws in uninterrupted.draws.items():
        np.testing.assert_array_equal(streamed[name], draws)
    saved = lj.checkpoints.load(tmp_path / "saves", START)
    chex.assert_trees_all_equal(saved.position, uninterrupted.state.position)


def test_it_resumes_on_other_devices(tmp_path, monkeypatch):
    store = tmp_path / "draws.zarr"
    options = {"checkpoint": lj.Checkpoint(tmp_path / "saves", 0), "stream_to": store}
    run_until(monkeypatch, lambda state: state.draw_count > 0, **options)
    posterior = run_sampler(mesh=Mesh(jax.devices("cpu")[:2], "chains"), **options)
    assert posterior.converged
    np.testing.assert_array_equal(xarray.open_zarr(store)["x"], posterior.draws["x"])


def test_another_call_is_rejected(tmp_path):
    checkpoint = lj.Checkpoint(tmp_path)
    run_sampler(checkpoint=checkpoint)
    steeper = create_target(potential=lambda *arguments: 2 * compute_potential(*arguments))
    for changes, message in [
        ({"key": jax.random.key(1)}, "key"),
        ({"target": create_target(1.0)}, "target"),
        ({"target": steeper}, "(gradient|target)"),
        ({"start": START | {"rate": np.float32(2)}}, "start"),
        ({"target_ess": 149}, "target_ess"),
        ({"max_steps": 50_000}, "max_steps"),
    ]:
        with pytest.raises(lj.CheckpointError, match=f"another call.*{message}"):
            run_sampler(checkpoint=checkpoint, **changes)
    with pytest.raises(ValueError, match="trace"):
        jax.jit(lambda: run_sampler(checkpoint=checkpoint))()


def test_a_store_records_an_exhausted_budget_and_an_error(tmp_path):
    with pytest.warns(lj.ConvergenceWarning):
        run_sampler(max_steps=200, stream_to=tmp_path / "short.zarr")
    assert not xarray.open_zarr(tmp_path / "short.zarr").attrs["langevin_jax_converged"]
    with pytest.raises(ValueError, match="finite"):
        run_sampler(target=create_target(float("nan")), stream_to=tmp_path / "failed.zarr")
    assert xarray.open_zarr(tmp_path / "failed.zarr").attrs["langevin_jax_status"] == "failed"


def test_deterministic_sites_are_streamed(tmp_path):
    def model():
        numpyro.deterministic("double", 2 * numpyro.sample("x", numpyro.distributions.Normal()))

    store = tmp_path / "draws.zarr"
    posterior = lj.sample(KEY, *lj.from_numpyro(model), stream_to=store)
    np.testing.assert_array_equal(xarray.open_zarr(store)["double"], posterior.draws["double"])


@pytest.mark.usefixtures("compiled_as_usual")
def test_a_killed_call_resumes_to_the_uninterrupted_result(tmp_path):
    outcomes = kills.kill_and_resume(kills.run_sample, tmp_path, 3)
    assert [outcome.is_identical for outcome in outcomes] == [True] * 3
    assert outcomes[-1].step > 0
