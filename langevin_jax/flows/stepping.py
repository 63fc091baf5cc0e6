"""The two loops that flows run on: steps that a solver picks, and steps that the user counts."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from langevin_jax.core.branching import select
from langevin_jax.core.errors import validate_count
from langevin_jax.core.pytree import PyTree
from langevin_jax.flows.faults import Fault, any_fault
from langevin_jax.numerics.loops import while_loop
from langevin_jax.numerics.roots import NotConvergedError

State = TypeVar("State")


def read_times(times: ArrayLike) -> Array:
    array = jnp.asarray(times)
    if array.ndim > 1 or not array.size or jnp.iscomplexobj(array):
        raise ValueError(f"times must be a number or a vector of them, not shape {array.shape}.")
    return array


def read_steps(num_steps: int, record_every: int | None) -> tuple[int, int]:
    """The number of records and the steps in each, as `lj.simulate` counts them."""
    num_steps = validate_count("num_steps", num_steps)
    if record_every is None:
        return 1, num_steps
    record_every = validate_count("record_every", record_every, most=num_steps)
    return num_steps // record_every, record_every


def repeat(
    step: Callable[[Any], PyTree], state: PyTree, records: tuple[int, int]
) -> tuple[PyTree, PyTree]:
    """The last state, and the state after each of `records[0]` runs of `records[1]` steps."""

    def run(state: PyTree, _: None) -> tuple[PyTree, PyTree]:
        state, _ = lax.scan(lambda x, _: (step(x), None), state, length=records[1])
        return state, state

    return lax.scan(run, state, length=records[0])


class _March(NamedTuple):
    state: Any
    remaining: Array
    lost: Array  # what rounding took from `remaining`; many short steps would otherwise drift
    step: Array
    tried: Array
    arrived: Array


def march[State](
    attempt: Callable[[State, Array], tuple[State, Array, Array]],
    state: State,
    first_step: Array,
    times: Array,
    max_steps: ArrayLike,
    faults: list[Fault],
    record: Callable[[State], PyTree] = lambda state: state,
) -> tuple[State, PyTree, list[Fault]]:
    """Advance from time 0 through `times`. No work is done if one of `faults` has happened.

    Args:
        attempt: From a state and a step: the next state, whether to accept it, and the step to
            try next.

    Returns:
        The last state; its record at each time, with the shape of `times` in front; the faults.
    """
    intervals = jnp.diff(jnp.atleast_1d(times).astype(first_step.dtype), prepend=0)
    in_order = jnp.all(jnp.isfinite(intervals) & (intervals >= 0))
    faults = [*faults, Fault(~in_order, "times must be finite, at least 0, and increasing.")]
    budget = jnp.where(any_fault(faults), 0, max_steps)

    def advance(now: _March) -> _March:
        last = now.remaining <= now.step
        step = jnp.where(last, now.remaining, now.step)
        moved, accepted, proposal = attempt(now.state, step)
        taken = jnp.where(accepted, step, 0) + now.lost
        remaining = now.remaining - taken
        proposal = jnp.where(jnp.isnan(proposal), step / 4, jnp.minimum(proposal, 4 * now.step))
        proposal = jnp.where(accepted & (step == 0), now.step, proposal)  # a repeated time
        return _March(
            select(accepted, moved, now.state),
            remaining,
            lax.stop_gradient(taken - (now.remaining - remaining)),
            lax.stop_gradient(proposal),
            now.tried + 1,
            last & accepted,
        )

    def go_on(now: _March) -> Array:
        return ~now.arrived & (now.tried < budget) & (now.step > 0)

    def cross(before: _March, interval: Array) -> tuple[_March, PyTree]:
        count = jnp.where(before.arrived, 0, budget).astype(before.tried.dtype)
        start = _March(before.state, interval, zero, before.step, count, jnp.array(False))
        after = while_loop(go_on, advance, start, typical=1024)
        return after, record(after.state)

    zero = jnp.zeros_like(first_step)
    start = _March(state, zero, zero, lax.stop_gradient(first_step), jnp.int32(0), jnp.array(True))
    end, records = lax.scan(cross, start, intervals)
    stalled = Fault(
        ~end.arrived,
        "The solver did not get from one time to the next within max_steps = {:,.0f} steps. "
        "The flow is too stiff, or has left the region where the target is finite. Raise "
        "max_steps, or shorten the time.",
        max_steps,
        NotConvergedError,
    )
    records = jax.tree.map(lambda x: x.reshape(times.shape + x.shape[1:]), records)
    return end.state, records, [*faults, stalled]
