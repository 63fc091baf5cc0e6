"""What a call may delete, locking of checkpoint directories, and the status of a Zarr store."""

import shutil
import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray

import langevin_jax as lj
from langevin_jax.engine.io import checkpointer, zarr_writer

KEY = jax.random.key(0)
QUARTIC = lj.Potential(lambda x: x**4)


def run_simulation(start=0.0, **options):
    options |= {"num_chains": 2, "record_every": 5, "trackers": {"draws": lj.Draws()}}
    return lj.simulate(KEY, QUARTIC, lj.ula(0.01), start, 20, **options)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def read_attributes(store):
    attributes = xarray.open_zarr(store).attrs
    assert attributes == xarray.open_zarr(store, consolidated=False).attrs
    return attributes


def test_saving_deletes_only_previous_saves(tmp_path):
    directory, state = tmp_path / "saves", run_simulation().state
    for name in ("langevin_jax_20260105", "langevin_jax_2", "langevin_jax_7/manifest", "9"):
        (directory / name).mkdir(parents=True)
        (directory / name / "notes.txt").write_text("user data")
    (directory / "langevin_jax_3").write_text("user data")
    user_files = read_files(directory)
    with pytest.raises(lj.CheckpointError, match="no checkpoint"):
        lj.checkpoints.load(directory, 0.0)

    lj.checkpoints.save(directory, state)
    first_save = directory / "langevin_jax_1"
    user_files |= read_files(shutil.copytree(first_save, directory / "langevin_jax_100"))
    (first_save / "notes.txt").write_text("user data")
    for _ in range(2):
        state = run_simulation(state).state
        lj.checkpoints.save(directory, state)

    assert user_files.items() <= read_files(directory).items()
    assert [path.name for path in first_save.iterdir()] == ["notes.txt"]
    assert not (directory / "langevin_jax_4").exists()
    assert lj.checkpoints.load(directory, 0.0).step == 60


def test_a_directory_in_use_rejects_a_second_run(tmp_path, monkeypatch):
    checkpoint, state = lj.Checkpoint(tmp_path), run_simulation().state
    save, saved_steps = checkpointer.Checkpointer.save, []

    def save_and_start_other_runs(self, host_state):
        save(self, host_state)
        with pytest.raises(lj.CheckpointError, match="in use by another run"):
            run_simulation(checkpoint=checkpoint)
        with pytest.raises(lj.CheckpointError, match="in use by another run"):
            lj.checkpoints.save(tmp_path, state)
        saved_steps.append(lj.checkpoints.load(tmp_path, 0.0).step)

    with monkeypatch.context() as patch:
        patch.setattr(checkpointer.Checkpointer, "save", save_and_start_other_runs)
        run_simulation(checkpoint=checkpoint)
    assert saved_steps == [0, 20]
    np.testing.assert_array_equal(run_simulation(checkpoint=checkpoint).position, state.position)


def test_a_store_records_a_divergence(tmp_path):
    checkpoint, store = lj.Checkpoint(tmp_path / "saves"), tmp_path / "draws.zarr"
    for _ in range(2):  # The error releases the lock.
        with pytest.raises(lj.DivergenceError):
            run_simulation(100.0, checkpoint=checkpoint, stream_to=store)
        attributes = read_attributes(store)
        assert attributes["langevin_jax_status"] == "failed"
        assert attributes["langevin_jax_error"].startswith("DivergenceError: 2 of 2 chains")


def test_a_store_records_an_error_that_only_the_result_shows(tmp_path):
    target, store = lj.Potential(lambda x: 1e8 + x**2 / 2), tmp_path / "draws.zarr"
    options = {"num_chains": 2, "trackers": {"draws": lj.Draws()}, "stream_to": store}
    with pytest.raises(ValueError, match="float64"):
        lj.simulate(KEY, target, lj.mala(0.5), 0.0, 10, **options)
    assert read_attributes(store)["langevin_jax_status"] == "failed"


@pytest.mark.parametrize(
    ("error", "expected_status"), [(OSError, "failed"), (KeyboardInterrupt, "interrupted")]
)
def test_resuming_completes_a_store(tmp_path, monkeypatch, error, expected_status):
    store = tmp_path / "draws.zarr"
    options = {"checkpoint": lj.Checkpoint(tmp_path / "saves"), "stream_to": store}
    handler = signal.getsignal(signal.SIGINT)

    def raise_error(*_):
        assert read_attributes(store)["langevin_jax_status"] == "running"
        raise error

    with monkeypatch.context() as patch:
        patch.setattr(zarr_writer.ZarrWriter, "after_advance", raise_error)
        with pytest.raises(error):
            run_simulation(**options)
    assert signal.getsignal(signal.SIGINT) is handler
    assert read_attributes(store)["langevin_jax_status"] == expected_status
    run_simulation(**options)
    assert read_attributes(store)["langevin_jax_status"] == "complete"
    assert "langevin_jax_error" not in read_attributes(store)
    np.testing.assert_array_equal(xarray.open_zarr(store)["x"], run_simulation().tracked["draws"])


def test_a_file_url_is_a_local_directory(tmp_path):
    directory = tmp_path / "with space"
    run_simulation(checkpoint=lj.Checkpoint(directory.as_uri()))
    assert lj.checkpoints.load(directory, 0.0).step == 20


def test_an_empty_leaf_is_streamed(tmp_path):
    trackers = {"draws": lj.Draws(lambda x: {"value": x, "empty": jnp.zeros(0)})}
    store = tmp_path / "draws.zarr"
    lj.simulate(
        KEY, QUARTIC, lj.ula(0.01), 0.0, 5, num_chains=2, trackers=trackers, stream_to=store
    )
    assert xarray.open_zarr(store)["empty"].shape == (2, 1, 0)
