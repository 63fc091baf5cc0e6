"""Neural networks as targets: their weights, or the input of a learned energy."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.calls.inputs import ScalarOrSchedule

Model = tuple[Callable[[Any], Array], Any]
"""A potential, and a start for each chain."""


def _prior(weights: Any) -> Array:
    return sum(jnp.sum(x**2) for x in jax.tree.leaves(weights)) / 2


def _weights(setting: ScalarOrSchedule, shapes: list[tuple[int, ...]], *batch: int) -> list[Array]:
    return [0.2 * setting.normal(*batch, *shape, seed=i) for i, shape in enumerate(shapes)]


def classifier(setting: ScalarOrSchedule) -> Model:
    """The weights of a GELU network with layers of 10, 32, 32 and 3 units, on 64 rows."""
    inputs = setting.normal(64, 10)
    labels = jax.nn.one_hot(inputs[:, :3].argmax(1), 3, dtype=setting.dtype)

    def potential(weights: list[Array]) -> Array:
        hidden = jax.nn.gelu(inputs @ weights[0] + weights[1])
        hidden = jax.nn.gelu(hidden @ weights[2] + weights[3])
        return _prior(weights) - jnp.sum(labels * jax.nn.log_softmax(hidden @ weights[4]))

    shapes = [(10, 32), (32,), (32, 32), (32,), (32, 3)]
    return potential, _weights(setting, shapes, setting.pick(8, 32))


def energy(setting: ScalarOrSchedule) -> Model:
    """The 16 inputs of a fixed network with two layers of 64 units."""
    weights = _weights(setting, [(16, 64), (64, 64), (64,)])

    def potential(x: Array) -> Array:
        return _prior(x) + jax.nn.silu(jax.nn.silu(x @ weights[0]) @ weights[1]) @ weights[2]

    return potential, setting.normal(setting.chains, 16)


def image_energy(setting: ScalarOrSchedule) -> Model:
    """The 12 x 12 input of a fixed network with two convolutions of 8 channels."""
    kernels = _weights(setting, [(3, 3, 1, 8), (3, 3, 8, 8)])

    def potential(image: Array) -> Array:
        hidden = image[None, :, :, None]
        for kernel in kernels:
            hidden = jax.lax.conv_general_dilated(
                hidden, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
            )
            hidden = jnp.tanh(hidden)
        return _prior(image) + jnp.sum(hidden)

    return potential, setting.normal(setting.pick(8, 32), 12, 12)
