"""The `progress=`, `checkpoint=` and `stream_to=` arguments, as callbacks of the host loop."""

import contextlib
from collections.abc import Callable
from typing import Any

from langevin_jax.core.errors import is_eager, validate_positive
from langevin_jax.engine.host_loop import Callback, HostState, run_host_loop
from langevin_jax.engine.io.checkpointer import Checkpoint, Checkpointer, SnapshotSource
from langevin_jax.engine.io.interruption import InterruptHandler
from langevin_jax.engine.io.locking import lock_directory
from langevin_jax.engine.io.progress import ProgressBar, SliceTimer
from langevin_jax.engine.io.storage import parse_directory
from langevin_jax.engine.io.zarr_writer import DrawSource, ZarrWriter, parse_store_path
from langevin_jax.engine.planning.layout import Layout


class CallOutputs(contextlib.ExitStack):
    """Enter it around the whole call, so that an error in the result marks the store as failed."""

    def __init__(
        self, progress: bool | None, checkpoint: Checkpoint | None, stream_to: Any
    ) -> None:
        super().__init__()
        if progress is not None and not isinstance(progress, bool):
            raise TypeError(f"progress must be True, False or None, not {progress!r}.")
        if not isinstance(checkpoint, Checkpoint | None):
            raise TypeError(f"checkpoint must be lj.Checkpoint(folder), not {checkpoint!r}.")
        if (checkpoint or stream_to is not None) and not is_eager():
            raise ValueError(
                "checkpoint= and stream_to= write files, so they cannot be used under a trace."
            )
        if checkpoint:
            validate_positive("A checkpoint's seconds", checkpoint.seconds, allow_zero=True)
        self._progress, self._checkpoint = progress, checkpoint
        self._store_path = None if stream_to is None else parse_store_path(stream_to)

    @property
    def is_streaming(self) -> bool:
        return self._store_path is not None

    def run_loop[S: HostState](
        self,
        advance: Callable[[S, int], None],
        state: S,
        layout: Layout,
        first_slice_steps: int,
        snapshots: SnapshotSource,
        draws: DrawSource,
    ) -> None:
        """Resume `state` from the checkpoint if there is one, and run the host loop on it."""
        devices = layout.devices
        timer = SliceTimer(devices, first_slice_steps)
        writer = ZarrWriter(self._store_path, draws, layout) if self._store_path else None
        checkpointer = None
        if self._checkpoint:
            directory = parse_directory(self._checkpoint.folder)
            self.enter_context(lock_directory(directory, devices))
            checkpointer = Checkpointer(
                directory,
                self._checkpoint.seconds,
                snapshots,
                timer,
                self._checkpoint.verify_functions,
            )
            checkpointer.resume_or_initialize(state, writer)
        elif writer:
            writer.validate_new_path()
        if writer:
            self.enter_context(writer)
        with (
            InterruptHandler(state, devices.host_count) as interrupt_handler,
            ProgressBar(self._progress, timer, devices.host_index) as bar,
        ):
            # The timer shares an interrupt among hosts. Draws are written before their checkpoint.
            callbacks: list[Callback | None] = [writer, interrupt_handler, timer, bar, checkpointer]
            run_host_loop(advance, state, [x for x in callbacks if x is not None])
