"""A `while` loop that `jax.grad` can go through, for solvers that pick their own steps."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

State = TypeVar("State")
Leaves = list[Any]


def without_closure(function: Callable[..., Any], *example: Any) -> tuple[Any, Leaves]:
    """Trace `function` once. Returns `pure(constants, *arguments)` and those constants.

    Custom derivatives may not close over tracers, and `jax.closure_convert` leaves integer ones.
    """
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*example)

    def pure(constants: Leaves, *arguments: Any) -> Any:
        leaves = jax.core.eval_jaxpr(traced.jaxpr, constants, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(shapes), leaves)

    return pure, list(traced.consts)


def while_loop[State](
    go_on: Callable[[State], Array], body: Callable[[State], State], state: State, typical: int
) -> State:
    """`lax.while_loop` with a reverse-mode derivative (and no forward-mode one).

    The backward pass recomputes states by bisection from log2(`typical`) + 1 checkpoints. For n
    rounds up to `typical` it costs about n log2(n) / 2 more; longer loops are slower but right.

    >>> def first_power_above_ten(x):
    ...     return while_loop(lambda power: power <= 10, lambda power: power * x, 1.0, typical=8)
    >>> float(jax.grad(first_power_above_ten)(2.0))  # the derivative of x^4
    32.0
    """
    leaves, treedef = jax.tree.flatten(state)
    leaves = [jnp.asarray(leaf, jnp.result_type(leaf)) for leaf in leaves]
    test, test_constants = without_closure(
        lambda xs: go_on(jax.tree.unflatten(treedef, xs)), leaves
    )
    step, constants = without_closure(
        lambda xs: jax.tree.leaves(body(jax.tree.unflatten(treedef, xs))), leaves
    )
    slots = max(typical, 2).bit_length() + 1
    return jax.tree.unflatten(treedef, _loop(test, step, slots, test_constants, constants, leaves))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _loop(
    test: Any, step: Any, slots: int, test_constants: Leaves, constants: Leaves, state: Leaves
) -> Leaves:
    return lax.while_loop(lambda x: test(test_constants, x), lambda x: step(constants, x), state)


def _forward(
    test: Any, step: Any, slots: int, test_constants: Leaves, constants: Leaves, state: Leaves
) -> tuple[Leaves, Any]:
    count, final = lax.while_loop(
        lambda carry: test(test_constants, carry[1]),
        lambda carry: (carry[0] + 1, step(constants, carry[1])),
        (jnp.int32(0), state),
    )
    return final, (count, constants, state)


def _floats(values: Sequence[Any], like: Leaves) -> Leaves:
    """`values`, with `None` wherever `like` holds something that has no derivative."""
    pairs = zip(values, like, strict=True)
    return [x if jnp.issubdtype(y.dtype, jnp.inexact) else None for x, y in pairs]


def _filled(values: Leaves, others: Leaves) -> Leaves:
    return [other if x is None else x for x, other in zip(values, others, strict=True)]


def _backward(test: Any, step: Any, slots: int, saved: Any, cotangent: Leaves) -> Any:
    count, constants, first = jax.tree.map(jnp.asarray, saved)  # literals come back as numbers

    def push_halfway(wanted: Array, checkpoints: Any) -> Any:
        stack, rounds, top = checkpoints
        stop = jnp.where(top == slots - 2, wanted, (rounds[top] + wanted + 1) // 2)
        state = [x[top] for x in stack]
        state = lax.fori_loop(rounds[top], stop, lambda _, x: step(constants, x), state)
        stack = [x.at[top + 1].set(y) for x, y in zip(stack, state, strict=True)]
        return stack, rounds.at[top + 1].set(stop), top + 1

    def undo_round(done: Array, carry: Any) -> Any:
        checkpoints, total, cotangent = carry
        wanted = count - 1 - done
        stack, rounds, top = lax.while_loop(
            lambda c: c[1][c[2]] < wanted, functools.partial(push_halfway, wanted), checkpoints
        )
        state = [x[top] for x in stack]
        _, pull_back = jax.vjp(
            lambda c, x: _floats(step(_filled(c, constants), _filled(x, state)), state),
            _floats(constants, constants),
            _floats(state, state),
        )
        share, cotangent = pull_back(cotangent)
        return (stack, rounds, top - 1), jax.tree.map(jnp.add, total, share), cotangent

    stack = [jnp.broadcast_to(x, (slots, *x.shape)) for x in first]
    carry = (
        (stack, jnp.zeros(slots, jnp.int32), jnp.int32(0)),
        jax.tree.map(jnp.zeros_like, _floats(constants, constants)),
        _floats(cotangent, first),
    )
    _, total, cotangent = lax.fori_loop(jnp.int32(0), count, undo_round, carry)
    return None, total, cotangent


_loop.defvjp(_forward, _backward)
