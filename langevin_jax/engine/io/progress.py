"""How many steps an eager call takes before it returns to the host, and its progress bar."""

import sys
import time
from typing import Any, Self

from langevin_jax.engine.host_loop import Callback, HostState
from langevin_jax.engine.sharding import Devices

SLICE_SECONDS = 0.4
"""The intended duration of one call of `advance`. No result depends on it."""
FIRST_SLICE_WORK = 2**31
FIRST_SLICE_STEPS = 2**14
MAX_SLICE_GROWTH = 64
MAX_SLICE_STEPS = 2**30
BAR_DELAY_SECONDS = 2.0


def choose_first_slice_steps(step_work: int, safety_factor: int) -> int:
    """`step_work` estimates one step of all chains, and may be too low by `safety_factor`."""
    return 1 + min(FIRST_SLICE_WORK // step_work, FIRST_SLICE_STEPS) // safety_factor


class SliceTimer(Callback):
    """Sizes each slice of steps from the duration of the previous one.

    All hosts must take the same branches, so one all-reduce shares the duration and any interrupt.

    Attributes:
        slice_steps: The number of steps in the next slice.
        elapsed_seconds: The duration of all slices except the first, which compiles.
    """

    def __init__(self, devices: Devices, first_slice_steps: int) -> None:
        self.slice_steps, self.elapsed_seconds = first_slice_steps, 0.0
        self._devices, self._is_first_slice = devices, True

    def before_advance(self, state: HostState) -> int:
        self._start_step, self._start_time = state.step, time.perf_counter()
        return state.step + self.slice_steps

    def after_advance(self, state: HostState) -> None:
        seconds = time.perf_counter() - self._start_time
        seconds, is_interrupted = self._devices.allreduce_max(seconds, state.is_interrupted)
        state.is_interrupted = bool(is_interrupted)
        self.elapsed_seconds += 0 if self._is_first_slice else seconds
        self._is_first_slice = False
        if step_count := state.step - self._start_step:
            ideal = step_count * SLICE_SECONDS / max(seconds, 1e-6)
            limit = min(MAX_SLICE_GROWTH * self.slice_steps, MAX_SLICE_STEPS)
            self.slice_steps = int(max(1, min(ideal, limit)))


class ProgressBar(Callback):
    """A tqdm bar on host 0. If `progress` is None, it appears after a delay and only on screen."""

    def __init__(self, progress: bool | None, timer: SliceTimer, host_index: int) -> None:
        self._delay_seconds = BAR_DELAY_SECONDS if progress is None else 0
        self._is_enabled = host_index == 0 and (_is_interactive() if progress is None else progress)
        self._timer = timer
        self._bar: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        if self._bar is not None:
            self._bar.close()

    def after_advance(self, state: HostState) -> None:
        if not self._is_enabled or self._timer.elapsed_seconds < self._delay_seconds:
            return
        if self._bar is None:
            from tqdm.auto import tqdm  # Most calls never need it.

            self._bar = tqdm(total=state.total_steps, initial=state.step, unit="step")
        self._bar.set_description(state.description, refresh=False)
        self._bar.update(state.step - self._bar.n)


def _is_interactive() -> bool:
    return sys.stderr is not None and (sys.stderr.isatty() or "ipykernel" in sys.modules)
