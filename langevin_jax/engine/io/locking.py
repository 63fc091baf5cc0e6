"""An exclusive lock on a checkpoint directory. The operating system releases it on a kill."""

import contextlib
import errno
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import jax

from langevin_jax.core.errors import CheckpointError
from langevin_jax.engine.sharding import Devices

LOCK_FILE_NAME = "langevin_jax.lock"
_LOCK_HELD_ERRORS = (errno.EACCES, errno.EAGAIN)


@contextlib.contextmanager
def lock_directory(directory: Path, devices: Devices) -> Iterator[None]:
    """Create and lock `directory`. All hosts of `devices` call this, and process 0 holds the lock.

    URLs, and file systems that are read-only or have no locks, are used without one.

    Raises:
        CheckpointError: On every host, if another run holds the lock.
    """
    with contextlib.ExitStack() as stack:
        is_in_use = False
        if jax.process_index() == 0 and "://" not in str(directory):
            directory.mkdir(parents=True, exist_ok=True)
            is_in_use = _is_locked_elsewhere(directory / LOCK_FILE_NAME, stack)
        if devices.allreduce_max(is_in_use)[0]:
            raise CheckpointError(
                f"The checkpoint directory {directory} is in use by another run. Wait until that "
                "run ends, or use another directory."
            )
        yield


def _is_locked_elsewhere(path: Path, stack: contextlib.ExitStack) -> bool:
    """Try to take the lock, which `stack` then releases."""
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    except OSError:  # If the directory is not writable, the first save reports it.
        return False
    stack.callback(os.close, descriptor)
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # Closing would not release it while a forked child has the descriptor.
            stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
    except OSError as error:
        return error.errno in _LOCK_HELD_ERRORS
    return False
