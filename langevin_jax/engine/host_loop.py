"""The loop of an eager call. A call supplies its state and its `advance` function."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

MAX_STOP_STEP = 2**31 - 1


class HostState:
    """What the loop and its callbacks read. A subclass adds the call's device arrays.

    It is updated in place and holds the only reference to those arrays, so each is freed as soon
    as it is replaced. All attributes here are host values, so reading one never waits for a device.

    Attributes:
        step: The progress so far, in the unit of `stop_step`.
        total_steps: The value of `step` at the end, if it is known.
        description: Shown beside the progress bar.
        is_finished: Whether the call has completed or failed.
        is_resumable: Whether the chains have passed their checks at `step`. Only such a state is
            saved, or returned after an interrupt.
        is_interrupted: Whether a stop was requested. `advance` must then reach a resumable state.
        is_interruptible: Whether the caller is inside `allow_interrupt`.
    """

    step: int = 0
    total_steps: int | None = None
    description: str = ""
    is_finished: bool = False
    is_resumable: bool = True
    is_interrupted: bool = False
    is_interruptible: bool = False

    @property
    def should_stop(self) -> bool:
        return self.is_finished or (self.is_interrupted and self.is_resumable)

    @contextlib.contextmanager
    def allow_interrupt(self) -> Iterator[None]:
        """Enclose work that changes no state, so that Ctrl-C can abort it immediately."""
        self.is_interruptible = True
        try:
            yield
        except KeyboardInterrupt:
            self.is_interrupted = True
        finally:
            self.is_interruptible = False


class Callback:
    """Runs on the host around each call of `advance`. It must not change what is computed."""

    def before_advance(self, state: HostState) -> int:
        """Return the latest step at which the loop should regain control."""
        return MAX_STOP_STEP

    def after_advance(self, state: HostState) -> None:
        pass


def run_host_loop[S: HostState](
    advance: Callable[[S, int], None], state: S, callbacks: Sequence[Callback]
) -> None:
    """Call `advance(state, stop_step)` until the state is finished or interrupted.

    `advance` may stop before `stop_step`, or after it if it cannot pause there. Its results must
    not depend on `stop_step`, which depends on the clock.
    """
    while not state.should_stop:
        advance(state, min([MAX_STOP_STEP, *(x.before_advance(state) for x in callbacks)]))
        for callback in callbacks:
            callback.after_advance(state)
