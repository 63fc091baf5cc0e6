"""Deferring Ctrl-C until an eager call has a state to return."""

import signal
import threading
from typing import Any, Self

from langevin_jax.engine.host_loop import Callback, HostState


class InterruptHandler(Callback):
    """While it is entered, one SIGINT requests a stop and a second raises `KeyboardInterrupt`.

    It is inactive outside the main thread, and if the user has installed a handler.
    """

    def __init__(self, state: HostState, host_count: int) -> None:
        self._state, self._is_single_host = state, host_count == 1
        self._signal_count = 0

    def __enter__(self) -> Self:
        self._is_installed = (
            threading.current_thread() is threading.main_thread()
            and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        )
        if self._is_installed:
            signal.signal(signal.SIGINT, self._handle_signal)
        return self

    def __exit__(self, *exception: Any) -> None:
        if self._is_installed:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        # Other hosts cannot learn of a signal that arrived after the last step.
        if self._is_single_host:
            self.after_advance(self._state)

    def after_advance(self, state: HostState) -> None:
        state.is_interrupted |= self._signal_count > 0

    def _handle_signal(self, *_: Any) -> None:
        self._signal_count += 1
        if self._signal_count > 1 or (self._state.is_interruptible and self._is_single_host):
            raise KeyboardInterrupt
