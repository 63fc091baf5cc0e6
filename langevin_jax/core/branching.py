"""Selecting between pytrees on a traced condition."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike


def select[T](condition: ArrayLike, on_true: T, on_false: T) -> T:
    """`jnp.where` over two pytrees. A leaf that is the same object in both is returned as is."""
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), on_true, on_false)


def cond_or_select[T](condition: Array, compute: Callable[[], T], on_false: T, branches: bool) -> T:
    """`compute()` if `condition`, else `on_false`. It uses `lax.cond` only if `branches`."""
    if branches:
        return lax.cond(condition, compute, lambda: on_false)
    return select(condition, compute(), on_false)


def update_if[T](condition: Array, update: Callable[[T], T], value: T) -> T:
    """`update(value)` if `condition`, else `value`.

    Under `vmap`, `lax.cond` always runs its branch; a loop runs only if some condition is true.
    """
    false = jnp.zeros_like(condition)
    return lax.while_loop(lambda x: x[0], lambda x: (false, update(x[1])), (condition, value))[1]
