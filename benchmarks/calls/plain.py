"""The loops that a user would write in plain JAX. They check nothing."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

Scheme = Callable[[Callable[[Array], Array], float], tuple[Callable[..., Any], Callable[..., Any]]]
"""From a potential and a step size to `init(x)` and `step(key, state)`. A state leads with x."""


def ula(potential: Callable[[Array], Array], h: float) -> Any:
    def step(key: Array, state: Any) -> Any:
        (x,) = state
        noise = jax.random.normal(key, x.shape, x.dtype)
        return (x - h * jax.vmap(jax.grad(potential))(x) + (2 * h) ** 0.5 * noise,)

    return lambda x: (x,), step


def mala(potential: Callable[[Array], Array], h: float) -> Any:
    def init(x: Array) -> Any:
        return x, *jax.vmap(jax.value_and_grad(potential))(x)

    def step(key: Array, state: Any) -> Any:
        (x, u, g), (move, choice) = state, jax.random.split(key)
        noise = jax.random.normal(move, x.shape, x.dtype)
        y, v, slope = init(x - h * g + (2 * h) ** 0.5 * noise)
        log_ratio = u - v + jnp.sum(noise**2 / 2 - (x - y + h * slope) ** 2 / (4 * h), 1)
        moves = jnp.log(jax.random.uniform(choice, u.shape, u.dtype)) < log_ratio
        return (
            jnp.where(moves[:, None], y, x),
            jnp.where(moves, v, u),
            jnp.where(moves[:, None], slope, g),
        )

    return init, step


def baoab(potential: Callable[[Array], Array], h: float) -> Any:
    gradient = jax.vmap(jax.grad(potential))

    def step(key: Array, state: Any) -> Any:
        x, p, g = state
        p = p - h / 2 * g
        noise = jax.random.normal(key, x.shape, x.dtype)
        q = jnp.exp(-h) * p + jnp.sqrt(1 - jnp.exp(-2 * h)) * noise
        x = x + h / 2 * (p + q)
        g = gradient(x)
        return x, q - h / 2 * g, g

    return lambda x: (x, jnp.zeros_like(x), gradient(x)), step


def run(
    scheme: Scheme,
    potential: Callable[[Any], Array],
    h: float,
    steps: int,
    key: Array,
    starts: Any,
    record: Callable[[Array], Any] = lambda x: None,
    every: int | None = None,
) -> Any:
    """A scan over flattened positions, which gives the last ones and the records."""
    unravel = ravel_pytree(jax.tree.map(lambda x: x[0], starts))[1]
    init, step = scheme(lambda x: potential(unravel(x)), h)

    def until_record(state: Any, keys: Array) -> Any:
        state, _ = jax.lax.scan(lambda state, key: (step(key, state), None), state, keys)
        return state, record(state[0])

    keys = jax.random.split(key, steps).reshape(-1, every or steps)
    state = init(jax.vmap(lambda position: ravel_pytree(position)[0])(starts))
    state, records = jax.lax.scan(until_record, state, keys)
    return jax.vmap(unravel)(state[0]), records
