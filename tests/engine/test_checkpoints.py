import dataclasses
import json
import shutil
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh

import langevin_jax as lj
from benchmarks import kills
from langevin_jax.engine.io import checkpointer

FIXTURES = Path(__file__).parent / "checkpoints"
KEY = jax.random.key(0)
START = {"a": np.zeros(2, np.float32), "b": np.float32(1)}
TRACKERS = {"moments": lj.Moments(), "average": lj.TimeAverage(), "draws": lj.Draws()}


def compute_potential(x, centre):
    return jnp.sum((x["a"] - centre) ** 2) / 2 + x["b"] - 2 * jnp.log(x["b"])


def get_step_size(step):
    return 0.3 / (1 + step / 100)


TARGET = lj.Potential(compute_potential, 1.0, constraints={"b": lj.positive})
CALL = {"key": KEY, "target": TARGET, "integrator": lj.baoab(get_step_size), "start": START}
CALL |= {"num_steps": 200, "num_chains": 9, "record_every": 3, "trackers": TRACKERS}


def run_simulation(**changes):
    return lj.simulate(**CALL | changes)


def assert_close(actual, expected):
    chex.assert_trees_all_close(*jax.device_get((actual, expected)), rtol=1e-4, atol=1e-4)


@pytest.fixture(scope="module")
def uninterrupted():
    return run_simulation()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    directory = tmp_path_factory.mktemp("saved")
    lj.checkpoints.save(directory, run_simulation(num_steps=81).state)
    return directory


def assert_resumes(directory, uninterrupted, **options):
    resumed = run_simulation(
        key=None, start=lj.checkpoints.load(directory, START), num_steps=119, **options
    )
    assert_close(resumed.state, uninterrupted.state)
    assert_close(
        resumed.tracked["average"], jax.tree.map(lambda x: x[27:], uninterrupted.tracked["average"])
    )
    assert_close(
        resumed.tracked["moments"], jax.tree.map(lambda x: x[27:], uninterrupted.tracked["moments"])
    )


def test_a_saved_state_resumes_over_other_devices(saved, uninterrupted):
    assert_resumes(saved, uninterrupted, mesh=Mesh(jax.devices("cpu")[:2], "chains"))


@pytest.mark.smoke
def test_format_1_from_another_process_still_opens(uninterrupted):
    assert_resumes(FIXTURES / "1" / "state", uninterrupted)


def test_format_1_of_a_stopped_call_still_opens(uninterrupted, tmp_path):
    shutil.copytree(FIXTURES / "1" / "call", tmp_path / "call")
    assert 0 < lj.checkpoints.load(tmp_path / "call", START).step < 200
    assert_close(run_simulation(checkpoint=lj.Checkpoint(tmp_path / "call")), uninterrupted)


def test_tuning_is_saved(tmp_path):
    first = lj.sample(KEY, TARGET, START, num_chains=8, target_ess=100)
    lj.checkpoints.save(tmp_path, first.state)
    from_disk, from_memory, from_fixture = (
        lj.sample(KEY, TARGET, state, target_ess=100)
        for state in (
            lj.checkpoints.load(tmp_path, START),
            first.state,
            lj.checkpoints.load(FIXTURES / "1" / "tuning", START),
        )
    )
    chex.assert_trees_all_equal(from_disk.draws, from_memory.draws)
    assert from_fixture.converged
    with pytest.raises(lj.CheckpointError, match=r"from sample, not baoab"):
        run_simulation(start=lj.checkpoints.load(tmp_path, START), num_chains=None)


def run_until_step(monkeypatch, directory, step, **options):
    """Exit immediately after the save at this step, with chunks of 11 records."""
    save = checkpointer.Checkpointer.save

    def save_and_exit(self, state):
        save(self, state)
        if state.step >= step:
            raise SystemExit

    with monkeypatch.context() as patch:
        patch.setattr("langevin_jax.engine.planning.step_plan.MAX_CHUNK_SEGMENTS", 11)
        patch.setattr(checkpointer.Checkpointer, "save", save_and_exit)
        with pytest.raises(SystemExit):
            run_simulation(checkpoint=lj.Checkpoint(directory, 0), **options)


def test_a_checkpoint_writes_only_to_its_own_store(monkeypatch, tmp_path):
    checkpoint, other = lj.Checkpoint(tmp_path / "saves"), tmp_path / "other.zarr"
    run_simulation(key=jax.random.key(1), stream_to=other)
    for step in (0, 30):
        run_until_step(monkeypatch, checkpoint.folder, step, stream_to=tmp_path / "own.zarr")
        with pytest.raises(lj.CheckpointError, match="does not hold"):
            run_simulation(checkpoint=checkpoint, stream_to=other)
    with pytest.raises(lj.CheckpointError, match="does not hold"):
        run_simulation(checkpoint=checkpoint, stream_to=tmp_path / "new.zarr")
    with pytest.raises(ValueError, match="URL"):
        run_simulation(stream_to="file://draws.zarr")


def test_saving_adds_no_check_of_its_own(tmp_path):
    """Chains that cross the support boundary and return are not detected, with or without saves."""

    def create_bounded_target(boundary):
        return lj.Potential(lambda x: x**2 / 2 + jnp.where(x > boundary, jnp.inf, 0))

    call = {"integrator": lj.ula(0.5), "start": 0.0, "num_chains": 1}
    path = run_simulation(**call, target=create_bounded_target(np.inf), record_every=1)
    boundary = max(float(path.position[0]), 0) + 0.01
    assert path.tracked["draws"].max() > boundary
    saved = run_simulation(
        **call,
        target=create_bounded_target(boundary),
        record_every=None,
        checkpoint=lj.Checkpoint(tmp_path, 0),
    )
    assert_close(saved.position, path.position)


def test_the_same_call_resumes_and_any_other_is_rejected(monkeypatch, tmp_path, uninterrupted):
    (tmp_path / "7").mkdir()
    run_until_step(monkeypatch, tmp_path, 90)
    assert 90 <= lj.checkpoints.load(tmp_path, START).step < 200
    with pytest.raises(lj.CheckpointError, match="another directory"):
        lj.checkpoints.save(tmp_path, uninterrupted.state)
    checkpoint = lj.Checkpoint(tmp_path)
    steeper = lj.Potential(
        lambda x, c: 2 * compute_potential(x, c), 1.0, constraints={"b": lj.positive}
    )
    for changes, message in [
        ({"key": jax.random.key(1)}, "key"),
        (
            {"target": lj.Potential(compute_potential, 2.0, constraints={"b": lj.positive})},
            "target checksums",
        ),
        ({"target": steeper}, "gradient"),
        ({"integrator": lj.baoab(get_step_size, friction=2.0)}, "integrator checksums"),
        ({"integrator": lj.baoab(lambda step: 0.3)}, "schedules"),
        ({"start": START | {"b": np.float32(2)}}, "start"),
        ({"trackers": TRACKERS | {"moments": lj.Moments(powers=(2,))}}, "trackers options"),
        ({"num_steps": 199}, "num_steps"),
    ]:
        with pytest.raises(lj.CheckpointError, match=f"another call.*{message}"):
            run_simulation(checkpoint=checkpoint, **changes)
    assert_close(
        run_simulation(checkpoint=checkpoint, mesh=Mesh(jax.devices("cpu")[:2], "chains")),
        uninterrupted,
    )
    assert_close(run_simulation(checkpoint=checkpoint), uninterrupted)
    assert sorted(path.name[:12] for path in tmp_path.iterdir()) == [
        "7",
        "langevin_jax",
        "langevin_jax",
    ]


def test_another_shape_integrator_or_directory_is_reported(saved, tmp_path):
    with pytest.raises(
        lj.CheckpointError, match=r"position/a is float32\[9, 2\] in the checkpoint"
    ):
        lj.checkpoints.load(saved, START | {"a": np.zeros(3)})
    with pytest.raises(lj.CheckpointError, match="from baoab, not ula"):
        run_simulation(start=lj.checkpoints.load(saved, START), integrator=lj.ula(0.1))
    with pytest.raises(lj.CheckpointError, match="no checkpoint"):
        lj.checkpoints.load(tmp_path, START)
    with pytest.raises(TypeError, match=r"run\.state"):
        lj.checkpoints.save(tmp_path, START)
    with pytest.raises(ValueError, match="trace"):
        jax.jit(lambda: run_simulation(checkpoint=lj.Checkpoint(tmp_path)))()


def test_float64_is_never_silently_rounded(uninterrupted, tmp_path):
    with jax.enable_x64(True):
        float64_position = jax.tree.map(lambda x: jnp.asarray(x, float) / 3, uninterrupted.position)
        lj.checkpoints.save(
            tmp_path, dataclasses.replace(uninterrupted.state, position=float64_position)
        )
        start = jax.tree.map(np.float64, START)
        chex.assert_trees_all_equal(lj.checkpoints.load(tmp_path, start).position, float64_position)
    with pytest.raises(lj.CheckpointError, match="jax_enable_x64"):
        lj.checkpoints.load(tmp_path, START)


@pytest.mark.parametrize("corruption", ["remove", "truncate", "flip"])
def test_corruption_of_any_file_is_harmless_or_reported(saved, tmp_path, corruption):
    expected, error_count = lj.checkpoints.load(saved, START).stored, 0
    for index, path in enumerate(path for path in sorted(saved.rglob("*")) if path.is_file()):
        directory = shutil.copytree(saved, tmp_path / str(index))
        corrupt_file, content = (
            directory / path.relative_to(saved),
            bytearray(path.read_bytes() or b" "),
        )
        content[len(content) // 2] ^= 1
        corrupt_file.write_bytes(content if corruption == "flip" else content[: len(content) // 2])
        if corruption == "remove":
            corrupt_file.unlink()
        try:
            actual = lj.checkpoints.load(directory, START).stored
        except lj.CheckpointError as error:
            error_count += 1
            assert "corrupt" in str(error)  # noqa: PT017
        else:
            chex.assert_trees_all_equal(actual.arrays, expected.arrays)
            assert actual.metadata == expected.metadata
    assert error_count >= 2


def test_a_later_format_is_reported(saved, tmp_path):
    (manifest,) = shutil.copytree(saved, tmp_path / "copy").glob("*/manifest/metadata")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 3}))
    with pytest.raises(lj.CheckpointError, match="format 3"):
        lj.checkpoints.load(tmp_path / "copy", START)


@pytest.mark.usefixtures("compiled_as_usual")
def test_a_killed_run_resumes_to_the_uninterrupted_result(tmp_path):
    outcomes = kills.kill_and_resume(kills.run_simulate, tmp_path, 3)
    assert all(outcome.is_identical for outcome in outcomes)
    assert len(outcomes) == 3
