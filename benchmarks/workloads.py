"""Potentials and sizes for the step-rate benchmarks, written as a user would write them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


class Workload(NamedTuple):
    potential: Callable[[Any], Array]
    starts: Any
    step_size: float
    num_steps: int

    @property
    def num_chains(self) -> int:
        return len(jax.tree.leaves(self.starts)[0])


def _normal(seed: int, *shape: int, scale: float = 1.0) -> Array:
    return jnp.asarray(scale * np.random.default_rng(seed).normal(size=shape), jnp.float32)


def double_wells(dimension: int, chains: int, steps: int) -> Workload:
    starts = _normal(0, chains, dimension, scale=0.5)
    return Workload(lambda x: jnp.sum((x**2 - 1) ** 2), starts, 0.01 / dimension**0.33, steps)


def funnel(chains: int, steps: int) -> Workload:
    def potential(x: Array) -> Array:
        return x[0] ** 2 / 18 + 4.5 * x[0] + jnp.sum(x[1:] ** 2) * jnp.exp(-x[0]) / 2

    return Workload(potential, _normal(0, chains, 10, scale=0.5), 2e-4, steps)


def logistic_regression(chains: int, steps: int) -> Workload:
    features = _normal(1, 1000, 25)
    labels = (features @ _normal(2, 25, scale=0.3) + _normal(3, 1000) > 0).astype(jnp.float32)

    def potential(weights: Array) -> Array:
        logits = features @ weights
        return jnp.sum(weights**2) / 2 + jnp.sum(jax.nn.softplus(logits) - labels * logits)

    return Workload(potential, _normal(0, chains, 25, scale=0.1), 1e-3, steps)


def lattice_field(chains: int, steps: int) -> Workload:
    """The phi^4 field on a periodic 32 x 32 lattice."""

    def potential(field: Array) -> Array:
        links = sum(jnp.sum((jnp.roll(field, 1, axis) - field) ** 2) for axis in (0, 1))
        return links / 2 + jnp.sum(field**2 / 2 + field**4 / 4)

    return Workload(potential, _normal(0, chains, 32, 32, scale=0.4), 0.005, steps)


def neural_network(chains: int, steps: int) -> Workload:
    """Regression on 128 points by a tanh network with layers of 4, 16, 16 and 1 units."""
    inputs = _normal(1, 128, 4)
    outputs = jnp.sin(inputs.sum(1, keepdims=True))

    def potential(layers: list[dict[str, Array]]) -> Array:
        hidden = inputs
        for layer in layers[:-1]:
            hidden = jnp.tanh(hidden @ layer["weight"] + layer["bias"])
        error = hidden @ layers[-1]["weight"] + layers[-1]["bias"] - outputs
        return (jnp.sum(error**2) + sum(jnp.sum(x**2) for x in jax.tree.leaves(layers))) / 2

    starts = [
        {
            "weight": _normal(10 + index, chains, wide, narrow, scale=0.3),
            "bias": _normal(20 + index, chains, narrow, scale=0.3),
        }
        for index, (wide, narrow) in enumerate([(4, 16), (16, 16), (16, 1)])
    ]
    return Workload(potential, starts, 1e-4, steps)


HEADLINE: dict[str, Callable[[], Workload]] = {
    "double well, 2-D, 16384 chains": lambda: double_wells(2, 16384, 1000),
    "funnel, 10-D, 4096 chains": lambda: funnel(4096, 1000),
    "double wells, 100-D, 4096 chains": lambda: double_wells(100, 4096, 400),
    "logistic 1000 x 25, 2048 chains": lambda: logistic_regression(2048, 100),
}
OTHERS: dict[str, Callable[[], Workload]] = {
    "lattice 32 x 32, 256 chains": lambda: lattice_field(256, 200),
    "network, 369 weights, 256 chains": lambda: neural_network(256, 100),
    "funnel, 10-D, 1009 chains": lambda: funnel(1009, 1000),
    "logistic 1000 x 25, 37 chains": lambda: logistic_regression(37, 1000),
    "double wells, 1000-D, 3 chains": lambda: double_wells(1000, 3, 5000),
    "double well, 2-D, 1 chain": lambda: double_wells(2, 1, 50000),
}
