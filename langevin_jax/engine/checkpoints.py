"""Saving a state, and resuming from it in another process. It needs the `checkpoints` extra."""

import contextlib
import dataclasses
from typing import Any

import jax

from langevin_jax.core.errors import CheckpointError, is_concrete
from langevin_jax.core.pytree import PyTree
from langevin_jax.core.structure import as_position
from langevin_jax.engine.io.locking import lock_directory
from langevin_jax.engine.io.schema import name_leaves
from langevin_jax.engine.io.storage import (
    StoredCheckpoint,
    parse_directory,
    read_checkpoint,
    write_checkpoint,
)
from langevin_jax.engine.sharding import Devices
from langevin_jax.engine.state import Resumable, RunState

__all__ = ["SavedState", "load", "save"]


@dataclasses.dataclass(frozen=True)
class SavedState:
    """A start for the kind of call that was saved. That call supplies the state's structure.

    Attributes:
        position: With a leading chain axis.
        step: Steps taken so far.
    """

    position: PyTree
    step: int
    stored: StoredCheckpoint = dataclasses.field(repr=False)
    verify_functions: bool = dataclasses.field(repr=False)

    def restore_state(self, template: Any) -> Any:
        """The state with the structure of `template`, which is the state of a new call."""
        stored = self.stored
        stored.validate_integrator_kind(template.integrator_kind)
        if not isinstance(template, RunState):
            return stored.restore_tree(template, "state")
        # As for a state in memory, a tracker resumes only if it has the same name and kind.
        stored_kinds = stored.metadata["trackers"]
        template = template.select_trackers(stored_kinds)
        template = dataclasses.replace(template, tracker_checksums={}, tracker_digests=())
        used, kinds = name_leaves(template, "state"), dict(template.tracker_kinds)
        checksums = stored.select_arrays("state/tracker_checksums")
        unused = checksums.keys() | {
            array_name
            for name in stored_kinds.keys() - kinds.keys()
            for group in ("tracker_states", "tracker_carries")
            for array_name in stored.select_arrays(f"state/{group}/{name}")
            if array_name not in used
        }
        arrays = {name: x for name, x in stored.arrays.items() if name not in unused}
        state = dataclasses.replace(stored, arrays=arrays).restore_tree(template, "state")
        if not self.verify_functions:
            return state
        return dataclasses.replace(
            state,
            tracker_checksums={name.split("/", 2)[2]: x for name, x in checksums.items()},
            tracker_digests=tuple(stored.metadata.get("tracker_digests", {}).items()),
        ).select_trackers(kinds)


def save(folder: Any, state: Resumable) -> None:
    """Write `run.state` or `posterior.state`. It atomically replaces the previous save in `folder`.

    For a state on several hosts, each of them calls this with the same shared directory.

    Raises:
        CheckpointError: If `folder` is in use by another run, or belongs to an `lj.Checkpoint`.
    """
    if not isinstance(state, Resumable):
        raise TypeError(f"Save `run.state` or `posterior.state`, not a {type(state).__name__}.")
    if not is_concrete(state) or state.step.ndim:
        raise ValueError("Save one state at a time, outside `jit` and `vmap`.")
    directory, previous = parse_directory(folder), None
    with lock_directory(directory, Devices.of(None, state.position, include_replicated=True)):
        with contextlib.suppress(CheckpointError):  # A corrupt save may be superseded.
            previous = read_checkpoint(directory, with_arrays=False)
        if previous and "call" in previous.metadata:
            raise CheckpointError(
                f"{directory} holds the records of an lj.Checkpoint. Use another directory."
            )
        write_checkpoint(directory, name_leaves(state, "state"), state.get_metadata())


def load(folder: Any, position: PyTree, *, verify_functions: bool = True) -> SavedState:
    """Read the latest complete save, to pass as the start of `simulate` or `sample` on any devices.

    Args:
        folder: As given to `save` or to `lj.Checkpoint`.
        position: Any one position of the target, for its structure. No code is stored.
        verify_functions: Whether a resumed tracker must have the function that it was saved with.

    Raises:
        CheckpointError: If there is no save, it is corrupt, or its positions have another shape.
    """
    directory = parse_directory(folder)
    if (stored := read_checkpoint(directory)) is None:
        raise CheckpointError(f"There is no checkpoint in {directory}.")
    num_chains = stored.metadata["num_chains"]
    template = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((num_chains, *x.shape), x.dtype),
        as_position(position, "position"),
    )
    positions = stored.restore_tree(template, "state/position")
    return SavedState(positions, int(stored.arrays["state/step"]), stored, verify_functions)
