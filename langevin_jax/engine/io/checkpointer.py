"""Saving a call as it runs, so that the same call can resume after a kill."""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, Protocol

from langevin_jax.core.errors import CheckpointError, format_truncated_list
from langevin_jax.core.pytree import PyTree
from langevin_jax.engine.host_loop import Callback, HostState
from langevin_jax.engine.io.call_identity import (
    find_changed_arguments,
    find_changed_fingerprints,
    find_changed_functions,
)
from langevin_jax.engine.io.progress import SliceTimer
from langevin_jax.engine.io.schema import name_leaves
from langevin_jax.engine.io.storage import StoredCheckpoint, read_checkpoint, write_checkpoint
from langevin_jax.engine.io.zarr_writer import ZarrWriter
from langevin_jax.engine.state import Resumable, RunState


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """The `checkpoint=` of `simulate` and `sample`: a directory, and the interval between saves.

    If `folder` holds a save of the same call, the call resumes from it.

    Attributes:
        verify_functions: Whether to require the same traced programs as the saved call. Turn it off
            after a rewrite or a JAX upgrade that changes no values. All other checks still apply.
    """

    folder: Any
    seconds: float = 600
    verify_functions: bool = dataclasses.field(default=True, kw_only=True)


class Snapshot(NamedTuple):
    """A call in progress, independent of how its chains are laid out on devices.

    Attributes:
        state: What `lj.checkpoints.load` returns.
        call: The rest of what the call needs to resume. Its keys are stored names.
        fingerprints: Values of the user's functions. Its keys are stored names.
    """

    state: Resumable
    call: dict[str, PyTree]
    fingerprints: dict[str, PyTree]


class SnapshotSource(Protocol):
    """Converts the host state of one kind of call to and from snapshots."""

    def describe_call(self) -> dict[str, Any]:
        """See `call_identity.describe_call`."""

    def create_snapshot(self) -> Snapshot: ...

    def restore_snapshot(self, state: Any, call: dict[str, PyTree]) -> None:
        """The arguments are those of a `Snapshot`, with NumPy arrays."""


class Checkpointer(Callback):
    """Saves at the start, at the end, on an interrupt, and every `interval_seconds` of `timer`."""

    def __init__(
        self,
        directory: Path,
        interval_seconds: float,
        source: SnapshotSource,
        timer: SliceTimer,
        verify_functions: bool,
    ) -> None:
        self._verify_functions = verify_functions
        self._directory, self._interval_seconds = directory, interval_seconds
        self._source, self._timer = source, timer
        self._description = source.describe_call()
        self._last_save_seconds = 0.0
        self._store_id: str | None = None

    def resume_or_initialize(self, state: HostState, writer: ZarrWriter | None) -> None:
        """Restore the saved call. Without one, save now, so that a bad directory fails early."""
        initial_step = state.step
        if stored := read_checkpoint(self._directory):
            self._restore(stored)
            self._store_id = stored.metadata["store_id"]
            # A kill can fall between the first save and the creation of the store.
            if writer is None or writer.exists() or state.step != initial_step:
                if writer:
                    writer.validate_store_id(self._store_id)
                return
        if writer:
            writer.validate_new_path()
            self._store_id = writer.store_id
        self.save(state)

    def after_advance(self, state: HostState) -> None:
        seconds = self._timer.elapsed_seconds
        is_due = state.should_stop or seconds - self._last_save_seconds >= self._interval_seconds
        if is_due and state.is_resumable:
            self.save(state)
            self._last_save_seconds = seconds

    def save(self, state: HostState) -> None:
        snapshot = self._source.create_snapshot()
        arrays = (
            name_leaves(snapshot.state, "state")
            | name_leaves(snapshot.call, "call")
            | name_leaves(snapshot.fingerprints, "fingerprints")
        )
        metadata = {"call": self._description, "store_id": self._store_id}
        write_checkpoint(self._directory, arrays, snapshot.state.get_metadata() | metadata)

    def _restore(self, stored: StoredCheckpoint) -> None:
        state, call = self._validate_same_call(stored)
        self._source.restore_snapshot(state, call)
        fingerprints = name_leaves(self._source.create_snapshot().fingerprints, "fingerprints")
        if changed := find_changed_fingerprints(
            stored.select_arrays("fingerprints"), fingerprints, stored.format_version == 1
        ):
            self._raise_mismatch(changed)
        changed = find_changed_functions(stored.metadata["call"], self._description)
        if changed and self._verify_functions:
            raise CheckpointError(
                f"The checkpoint in {self._directory} is from another call, which differs in the "
                f"functions of its {format_truncated_list(changed)}: an operation or a constant "
                "changed. Give this call its own directory. If they compute the same values, as "
                "after a JAX upgrade, resume with lj.Checkpoint(..., verify_functions=False)."
            )

    def _validate_same_call(self, stored: StoredCheckpoint) -> tuple[Any, dict[str, PyTree]]:
        """Return the stored state and call, in the structures of this call's."""
        template = self._source.create_snapshot()
        stored.validate_integrator_kind(template.state.integrator_kind)
        if "call" not in stored.metadata:
            raise CheckpointError(
                f"{self._directory} holds a state from lj.checkpoints.save, not a call. Pass "
                "lj.checkpoints.load(...) as the start, and give lj.Checkpoint another directory."
            )
        changed = find_changed_arguments(
            stored.metadata["call"], self._description, stored.format_version == 1
        )
        if stored.metadata["trackers"] != template.state.get_metadata()["trackers"]:
            changed.append("tracker kinds")
        if changed:
            self._raise_mismatch(changed)
        state = template.state
        if isinstance(state, RunState) and stored.format_version == 1:
            state = dataclasses.replace(state, tracker_checksums={})
        return (
            stored.restore_tree(state, "state"),
            stored.restore_tree(template.call, "call"),
        )

    def _raise_mismatch(self, changed: list[str]) -> NoReturn:
        raise CheckpointError(
            f"The checkpoint in {self._directory} is from another call, which differs in its "
            f"{format_truncated_list(changed)}. Give this call its own directory. To continue from "
            "the saved state, start from lj.checkpoints.load(folder, x0)."
        )
