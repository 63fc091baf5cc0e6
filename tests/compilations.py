"""Counting XLA compilations."""

import contextlib

import jax


@contextlib.contextmanager
def record_compilations():
    """Yield a list that receives the duration of each compilation."""
    durations = []

    def listen(event, duration, **_):
        if event == "/jax/core/compile/backend_compile_duration":
            durations.append(duration)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield durations
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
