"""Stored names, and the fixtures of each checkpoint format."""

import dataclasses
import shutil
from pathlib import Path

import chex
import jax
import numpy as np
import pytest

import langevin_jax as lj
from langevin_jax.core.pytree import pytree_dataclass
from langevin_jax.engine.io import schema
from langevin_jax.engine.io.call_identity import describe_call, find_changed_arguments
from langevin_jax.engine.io.storage import parse_directory, read_checkpoint
from tests.engine.checkpoints import write_fixtures as fixtures

FIXTURE_DIRECTORY = Path(__file__).parent / "checkpoints"
FORMATS = ("1", "2")


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    directory = tmp_path_factory.mktemp("fixtures")
    for archive in FIXTURE_DIRECTORY.glob("*/*.zip"):
        shutil.unpack_archive(archive, directory / archive.parent.name)
    return directory


def assert_close(actual, expected):
    chex.assert_trees_all_close(*jax.device_get((actual, expected)), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", fixtures.INTEGRATORS)
def test_a_call_is_restored_from_each_format(unpacked, name):
    expected = fixtures.run_simulation(name)
    for version in FORMATS:
        directory = unpacked / version / name
        assert lj.checkpoints.load(directory, fixtures.START).step == 6
        assert_close(fixtures.run_simulation(name, checkpoint=lj.Checkpoint(directory)), expected)


@pytest.mark.parametrize("name", ["ula", "replica_exchange", "coupled", "custom"])
def test_a_state_resumes_from_each_format(unpacked, name):
    expected = fixtures.run_simulation(name, fixtures.run_simulation(name).state)
    for version in FORMATS:
        start = lj.checkpoints.load(unpacked / version / name, fixtures.START)
        assert_close(fixtures.run_simulation(name, start), expected)


def test_sample_resumes_from_format_2(unpacked):
    directory = unpacked / "2" / "sample"
    saved = lj.checkpoints.load(directory, fixtures.START)
    posterior = fixtures.run_sampler(checkpoint=lj.Checkpoint(directory))
    assert posterior.converged
    assert_close(posterior.state.position, saved.position)


def test_the_fixtures_cover_every_public_integrator_and_tracker():
    assert set(lj.integrators.__all__) <= fixtures.INTEGRATORS.keys()
    trackers = [x for group in fixtures.TRACKERS.values() for x in group.values()]
    assert set(lj.trackers.__all__) <= {type(tracker).__name__ for tracker in trackers}
    kinds = [
        *map(schema.get_integrator_kind, fixtures.INTEGRATORS.values()),
        *map(schema.get_tracker_kind, trackers),
    ]
    assert len(set(kinds)) == len(kinds)
    custom_kinds = [kind for kind in kinds if schema.CUSTOM_PREFIX in kind]
    assert custom_kinds == ["custom:CustomIntegrator", "custom:CustomTracker"]


def test_format_1_matches_a_target_with_additional_leaves(unpacked):
    stored = read_checkpoint(parse_directory(unpacked / "1" / "ula")).metadata["call"]
    extended = describe_call((np.arange(3.0), fixtures.TARGET), {}, {}, new_entry="value")
    assert not find_changed_arguments(stored, extended, allows_additions=True)
    other_data = describe_call(lj.Potential(fixtures.compute_potential, np.ones(2)), {}, {})
    assert find_changed_arguments(stored, other_data, allows_additions=True) == ["target checksums"]


@pytest.mark.parametrize("version", FORMATS)
def test_another_call_is_rejected_in_each_format(unpacked, version, monkeypatch):
    checkpoint = lj.Checkpoint(unpacked / version / "tamed_ula")
    for integrator, message in [
        (lj.integrators.tamed_ula(0.2), "integrator checksums"),
        (lj.integrators.tamed_ula(0.1, coordinatewise=True), "integrator options"),
        (lj.ula(0.1), "from tamed_ula, not ula"),
    ]:
        monkeypatch.setitem(fixtures.INTEGRATORS, "tamed_ula", integrator)
        with pytest.raises(lj.CheckpointError, match=message):
            fixtures.run_simulation("tamed_ula", checkpoint=checkpoint)


def test_renaming_and_regrouping_fields_changes_no_stored_name():
    @pytree_dataclass
    class Flat:
        first: int
        second: dict

    @pytree_dataclass
    class Group:
        renamed: dict

    @pytree_dataclass
    class Nested:
        group: Group
        other: int

    schema.register_fields(Flat, first="a", second="b")
    schema.register_fields(Group, renamed="b")
    schema.register_fields(Nested, group=schema.INLINE, other="a")
    expected = {"state/a": 1, "state/b/key/0": 2}
    assert schema.name_leaves(Flat(1, {"key": (2, None)}), "state") == expected
    assert schema.name_leaves(Nested(Group({"key": (2, None)}), 1), "state") == expected

    schema.register_fields(Flat, first="a")
    with pytest.raises(TypeError, match=r"Flat\.second has no stored name"):
        schema.name_leaves(Flat(1, {}), "state")
    with pytest.raises(ValueError, match="Two leaves"):
        schema.name_leaves({"a/b": 1, "a": {"b": 2}}, "state")


def test_every_registered_field_exists():
    for cls, stored_names in schema._FIELD_NAMES.items():
        assert stored_names.keys() <= {field.name for field in dataclasses.fields(cls)}, cls
