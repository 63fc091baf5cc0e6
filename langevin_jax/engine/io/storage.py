"""Checkpoint files: named arrays and a JSON manifest, written atomically by Orbax."""

import dataclasses
import json
import os
import zlib
from pathlib import Path
from typing import Any

import jax
import numpy as np

from langevin_jax.core.errors import CheckpointError, format_truncated_list
from langevin_jax.core.extras import import_extra
from langevin_jax.core.pytree import PyTree
from langevin_jax.engine.io import format_1
from langevin_jax.engine.io.checksums import compute_checksum, compute_checksums
from langevin_jax.engine.io.save_directories import choose_next_save, delete_save, list_saves
from langevin_jax.engine.io.schema import FORMAT_VERSION, name_leaves


@dataclasses.dataclass(frozen=True, repr=False)
class StoredCheckpoint:
    """Arrays and metadata under the current stored names. `format_version` is that of the file."""

    directory: Path
    arrays: dict[str, np.ndarray]
    metadata: dict[str, Any]
    format_version: int

    def select_arrays(self, prefix: str) -> dict[str, np.ndarray]:
        return {
            name: array
            for name, array in self.arrays.items()
            if name == prefix or name.startswith(f"{prefix}/")
        }

    def restore_tree(self, template: PyTree, prefix: str) -> PyTree:
        """The arrays under `prefix`, which must have the template's names, shapes and dtypes."""
        expected = {name: _format_type(x) for name, x in name_leaves(template, prefix).items()}
        actual = {name: _format_type(x) for name, x in self.select_arrays(prefix).items()}
        mismatches = [
            f"{name} is {actual.get(name, 'absent')} in the checkpoint and "
            f"{expected.get(name, 'absent')} in the call"
            for name in sorted(expected | actual)
            if expected.get(name) != actual.get(name)
        ]
        if mismatches:
            raise CheckpointError(
                f"The checkpoint in {self.directory} has another shape or dtype than this call: "
                f"{format_truncated_list(mismatches, 3)}."
            )
        return jax.tree.unflatten(jax.tree.structure(template), map(self.arrays.get, expected))

    def validate_integrator_kind(self, expected: str) -> None:
        if (actual := self.metadata["integrator"]) != expected:
            raise CheckpointError(
                f"The checkpoint in {self.directory} is from {actual}, not {expected}. To start "
                "from its positions alone, use lj.Chains(lj.checkpoints.load(...).position)."
            )


def parse_directory(directory: Any) -> Path:
    if not isinstance(directory, str | os.PathLike):
        raise TypeError(f"A checkpoint's folder must be a path, not {directory!r}.")
    location = os.fsdecode(directory)
    if location.startswith("file://"):
        from urllib.request import url2pathname  # It is slow to import.

        location = url2pathname(location.removeprefix("file:"))
    path = import_extra("etils.epath", "checkpoints").Path(location)
    return path if "://" in location else path.expanduser().resolve()


def write_checkpoint(directory: Path, arrays: dict[str, Any], metadata: dict[str, Any]) -> None:
    """Previous saves are deleted once this one is complete. The caller locks `directory`."""
    checksums = compute_checksums(arrays)
    entries = [
        {"path": name, "shape": x.shape, "dtype": str(x.dtype), "checksum": checksums[name]}
        for name, x in arrays.items()
    ]
    # Orbax accepts neither empty arrays nor, among several hosts, host-local JAX arrays.
    indexed = {
        str(index): leaf if not getattr(leaf, "is_fully_addressable", True) else np.asarray(leaf)
        for index, leaf in enumerate(arrays.values())
        if leaf.size
    }
    is_multihost = any(isinstance(leaf, jax.Array) for leaf in indexed.values())
    if not is_multihost and jax.process_index() > 0:  # Orbax would omit its arrays.
        raise CheckpointError(
            "Only process 0 can save a run of its own. Run on a mesh of every process's devices."
        )
    directory.mkdir(parents=True, exist_ok=True)
    previous_saves = list_saves(directory)
    save = choose_next_save(directory, previous_saves)
    manifest = {
        "format": FORMAT_VERSION,
        "serial": save.serial,
        "arrays": entries,
        "metadata": metadata,
    }
    orbax, checkpointer = _create_checkpointer(is_multihost=is_multihost)
    with checkpointer:  # A save starts with a barrier, so all hosts have chosen the same name.
        items = orbax.args.Composite(
            arrays=orbax.args.PyTreeSave(indexed),
            manifest=orbax.args.JsonSave(manifest | {"checksum": _compute_crc(manifest)}),
        )
        checkpointer.save(save.path, args=items)
    if jax.process_index() == 0:
        for previous in previous_saves:
            delete_save(previous)


def read_checkpoint(directory: Path, *, with_arrays: bool = True) -> StoredCheckpoint | None:
    """The latest complete save, or None if there is none."""
    while (path := _find_latest_save(directory)) is not None:
        try:
            return _read_save(directory, path, with_arrays)
        except (MemoryError, PermissionError):
            raise
        except Exception as error:  # Orbax and TensorStore raise many types, Exception included.
            if _find_latest_save(directory) != path:  # A running call has replaced it.
                continue
            if isinstance(error, CheckpointError):
                raise
            raise CheckpointError(f"The checkpoint in {directory} is corrupt: {error}") from error
    return None


def _find_latest_save(directory: Path) -> Path | None:
    """A file system shows a save only when it is complete. An object store has a commit file."""
    orbax = import_extra("orbax.checkpoint", "checkpoints")
    for save in reversed(list_saves(directory)):
        if "://" not in str(directory) or orbax.utils.is_checkpoint_finalized(save.path):
            return save.path
    return None


def _read_save(directory: Path, path: Path, with_arrays: bool) -> StoredCheckpoint:
    orbax, _ = _create_checkpointer(is_multihost=False)
    manifest = _restore_item(path, "manifest", orbax.args.JsonRestore())
    if (version := manifest["format"]) not in (1, FORMAT_VERSION):
        raise CheckpointError(
            f"The checkpoint in {directory} has format {version}, and this version of langevin_jax "
            f"reads formats up to {FORMAT_VERSION}. Upgrade it."
        )
    if manifest.pop("checksum") != _compute_crc(manifest):
        raise CheckpointError(
            f"The checkpoint in {directory} is corrupt: its manifest does not match its checksum."
        )
    arrays = _read_arrays(directory, path, manifest["arrays"]) if with_arrays else {}
    if version == FORMAT_VERSION:
        return StoredCheckpoint(directory, arrays, manifest["metadata"], version)
    metadata = format_1.upgrade_metadata(manifest["facts"])
    arrays = arrays and format_1.upgrade_arrays(arrays, metadata)
    return StoredCheckpoint(directory, arrays, metadata, version)


def _read_arrays(directory: Path, path: Path, entries: list[Any]) -> dict[str, np.ndarray]:
    orbax = import_extra("orbax.checkpoint", "checkpoints")
    on_host = orbax.RestoreArgs(restore_type=np.ndarray)
    nonempty = {str(index): on_host for index, entry in enumerate(entries) if all(entry["shape"])}
    indexed = _restore_item(path, "arrays", orbax.args.PyTreeRestore(restore_args=nonempty))
    arrays = {
        entry["path"]: np.asarray(
            indexed[str(index)] if str(index) in nonempty else (), entry["dtype"]
        ).reshape(entry["shape"])
        for index, entry in enumerate(entries)
    }
    if any(x.dtype != jax.dtypes.canonicalize_dtype(x.dtype) for x in arrays.values()):
        raise CheckpointError(
            f"The checkpoint in {directory} holds 64-bit arrays. Enable them first, with "
            "jax.config.update('jax_enable_x64', True)."
        )
    corrupt = [x["path"] for x in entries if compute_checksum(arrays[x["path"]]) != x["checksum"]]
    if corrupt:
        raise CheckpointError(
            f"The checkpoint in {directory} is corrupt: checksum mismatch in "
            f"{format_truncated_list(corrupt)}."
        )
    return arrays


def _restore_item(path: Path, name: str, arguments: Any) -> Any:
    orbax, checkpointer = _create_checkpointer(is_multihost=False)
    with checkpointer:
        return checkpointer.restore(path, args=orbax.args.Composite(**{name: arguments}))[name]


def _create_checkpointer(*, is_multihost: bool) -> tuple[Any, Any]:
    """Orbax, and a checkpointer that waits for other processes only if `is_multihost`."""
    orbax, process = import_extra("orbax.checkpoint", "checkpoints"), jax.process_index()
    options = orbax.options.MultiprocessingOptions()
    if not is_multihost and jax.process_count() > 1:
        options = orbax.options.MultiprocessingOptions(
            primary_host=process,
            active_processes={process},
            barrier_sync_key_prefix=f"process{process}",
        )
    handler = orbax.CompositeCheckpointHandler(
        composite_options=orbax.CompositeOptions(multiprocessing_options=options),
        arrays=orbax.PyTreeCheckpointHandler(multiprocessing_options=options),
        manifest=orbax.JsonCheckpointHandler(multiprocessing_options=options),
    )
    return orbax, orbax.Checkpointer(handler, multiprocessing_options=options)


def _format_type(leaf: Any) -> str:
    return f"{leaf.dtype}{list(leaf.shape)}"


def _compute_crc(manifest: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True).encode())
