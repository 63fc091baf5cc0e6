"""Program forms that suit XLA on one kind of device. The XLA back end selects them as it traces."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
from jax import Array, lax

LOOP_BLOCK_SIZE = 4

_is_cpu = contextvars.ContextVar[bool | None]("is_cpu", default=None)


@contextlib.contextmanager
def tune_for_device(is_cpu: bool) -> Iterator[None]:
    """The setting changes no value, and is not in the key of a `jit` that is traced inside it."""
    token = _is_cpu.set(is_cpu)
    try:
        yield
    finally:
        _is_cpu.reset(token)


def is_tuned_for_cpu() -> bool:
    return bool(_is_cpu.get())


def run_counted_loop[T](start: Array, stop: Array, body: Callable[[Array, T], T], carry: T) -> T:
    """`lax.fori_loop` for run-time limits with `start <= stop`.

    An accelerator waits for its host at each iteration of such a loop, but not in a loop of fixed
    length. There it runs in blocks of `LOOP_BLOCK_SIZE`, and then one block for the remainder.
    """
    if _is_cpu.get() is not False:
        return lax.fori_loop(start, stop, body, carry)
    step = jax.jit(lambda state, _: ((state[0] + 1, body(*state)), None))

    def run_block(length: int, state: tuple[Array, T]) -> tuple[Array, T]:
        return lax.scan(step, state, length=length)[0] if length else state

    block_count, remainder = jnp.divmod(stop - start, LOOP_BLOCK_SIZE)
    state = lax.fori_loop(
        0, block_count, lambda _, state: run_block(LOOP_BLOCK_SIZE, state), (start, carry)
    )
    blocks = [functools.partial(run_block, length) for length in range(LOOP_BLOCK_SIZE)]
    return lax.switch(remainder, blocks, state)[1]


def uses_fusion_barriers() -> bool:
    """JAX 0.11 removes a CPU program's optimization barriers before it fuses."""
    return is_tuned_for_cpu() and jax.__version_info__ >= (0, 12)


def apply_fusion_barrier[T](tree: T) -> T:
    """The same arrays, stored. XLA would recompute them in each kernel that reads them."""
    return jax.lax.optimization_barrier(tree) if uses_fusion_barriers() else tree
