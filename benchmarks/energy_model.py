"""A jitted step of persistent contrastive divergence, beside a hand-written scan.

python -m benchmarks.energy_model

The model is a small convolutional energy with a label: 0 for horizontal stripes, 1 for vertical.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

import langevin_jax as lj
from benchmarks.harness import race, write_report

SIDE, CHANNELS, CHAINS, STEPS, STEP_SIZE = 12, 8, 64, 40, 0.05
OPTIMISER = optax.adam(1e-2)
Sampler = Callable[[Array, Any, Array, Array], Array]


def stripes(key: Array, labels: Array, side: int) -> Array:
    """Images whose rows (label 0) or columns (label 1) are nearly constant."""
    line_key, noise_key = jax.random.split(key)
    images = jnp.repeat(jax.random.normal(line_key, (len(labels), side, 1)), side, 2)
    images = jnp.where(labels[:, None, None] == 0, images, images.mT)
    return 0.8 * images + 0.6 * jax.random.normal(noise_key, images.shape)


def direction(images: Array) -> Array:
    """The label that each image looks like."""
    across, down = (jnp.sum(jnp.diff(images, axis=axis) ** 2, (1, 2)) for axis in (2, 1))
    return across > down


def energies(images: Array, weights: Any, labels: Array) -> Array:
    hidden = images[..., None]
    for kernel in weights["kernels"]:
        layout = ("NHWC", "HWIO", "NHWC")
        hidden = lax.conv_general_dilated(hidden, kernel, (1, 1), "SAME", dimension_numbers=layout)
        hidden = jnp.sqrt(1 + hidden**2) - 1
    learned = jnp.sum(hidden.sum((1, 2)) * weights["heads"][labels], 1)
    return learned + jnp.sum(images**2, (1, 2)) / 2


def energy(image: Array, weights: Any, label: Array) -> Array:
    return energies(image[None], weights, label[None])[0]


def ours(key: Array, weights: Any, images: Array, labels: Array, steps: int = STEPS) -> Array:
    target, start = lj.Potential(energy, weights), lj.Chains(images)
    return lj.simulate(key, target, lj.ula(STEP_SIZE), start, steps, chain_data=labels).position


def by_hand(key: Array, weights: Any, images: Array, labels: Array) -> Array:
    def step(images: Array, key: Array) -> tuple[Array, None]:
        gradient = jax.grad(lambda x: energies(x, weights, labels).sum())(images)
        noise = jax.random.normal(key, images.shape)
        return images - STEP_SIZE * gradient + (2 * STEP_SIZE) ** 0.5 * noise, None

    return lax.scan(step, images, jax.random.split(key, STEPS))[0]


@functools.partial(jax.jit, static_argnums=0)
def train_step(sampler: Sampler, key: Array, state: Any) -> Any:
    weights, moments, images = state
    labels, (data_key, chain_key) = jnp.arange(len(images)) % 2, jax.random.split(key)
    data = stripes(data_key, labels, images.shape[1])
    images = sampler(chain_key, weights, images, labels)

    def loss(weights: Any) -> Array:
        return jnp.mean(energies(data, weights, labels) - energies(images, weights, labels))

    updates, moments = OPTIMISER.update(jax.grad(loss)(weights), moments)
    return optax.apply_updates(weights, updates), moments, images


def untrained(side: int = SIDE) -> Any:
    keys = jax.random.split(jax.random.key(0), 4)
    weights = {
        "kernels": [
            jax.random.normal(key, (3, 3, inputs, CHANNELS)) / (9 * inputs) ** 0.5
            for key, inputs in zip(keys, (1, CHANNELS), strict=False)
        ],
        "heads": 0.1 * jax.random.normal(keys[2], (2, CHANNELS)),
    }
    return weights, OPTIMISER.init(weights), jax.random.normal(keys[3], (CHAINS, side, side))


def agreement(state: Any) -> float:
    """The share of chains that look like their label."""
    return float(jnp.mean(direction(state[2]) == jnp.arange(CHAINS) % 2))


def main() -> None:
    samplers: dict[str, Sampler] = {"ours": ours, "by_hand": by_hand}
    key, results = jax.random.key(1), {}
    calls = {n: functools.partial(train_step, s, key, untrained()) for n, s in samplers.items()}
    for name, time in race(calls, 30).items():
        state = untrained()
        for step in range(100):
            state = train_step(samplers[name], jax.random.fold_in(key, step), state)
        results[name] = {
            "milliseconds": 1e3 * time.best,
            "compile_seconds": time.first - time.best,
            "agreement_before": agreement(time.result),
            "agreement_after": agreement(state),
        }
        print(name, results[name])
    write_report("energy_model", results)


if __name__ == "__main__":
    main()
