from langevin_jax.engine.host_loop import Callback, HostState, run_host_loop

CHECK_INTERVAL = 4


class RecordingCallback(Callback):
    def __init__(self, slice_steps, interrupt_step=None):
        self.slice_steps, self.interrupt_step, self.steps = slice_steps, interrupt_step, []

    def before_advance(self, state):
        return state.step + self.slice_steps

    def after_advance(self, state):
        self.steps.append(state.step)
        state.is_interrupted |= state.step == self.interrupt_step


def advance_counter(state, stop_step):
    state.step = min(stop_step, 10)
    state.is_finished, state.is_resumable = state.step == 10, state.step % CHECK_INTERVAL == 0


def test_the_earliest_stop_step_applies():
    callbacks = [RecordingCallback(5), RecordingCallback(3)]
    run_host_loop(advance_counter, HostState(), callbacks)
    assert [callback.steps for callback in callbacks] == [[3, 6, 9, 10]] * 2


def test_an_interrupt_stops_at_the_next_resumable_state():
    state = HostState()
    run_host_loop(advance_counter, state, [RecordingCallback(1, interrupt_step=5)])
    assert (state.step, state.is_finished) == (8, False)
