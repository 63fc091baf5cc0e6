"""SGLD with control variates on a large logistic regression: accuracy, scaling, and BlackJAX.

python -m benchmarks.minibatch
"""

import functools
from collections.abc import Callable
from typing import Any

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
from blackjax.sgmcmc import gradients
from jax import Array

import langevin_jax as lj
from benchmarks.harness import race, write_report
from benchmarks.logistic import laplace, log_likelihood, log_prior

CHAINS, BATCH, DIMENSION, STEPS = 256, 100, 10, 500
ROWS = (10**4, 10**5, 10**6, 10**7)
KEY = jax.random.key(0)


def peer(data: Any, centre: Array, shared: bool) -> Callable[[], Array]:
    rows = len(data[1])
    plain = gradients.grad_estimator(log_prior, log_likelihood, rows)
    sgld = blackjax.sgld(gradients.control_variates(plain, centre, data))

    @jax.jit
    def run(key: Array, data: Any) -> Array:
        def step(positions: Array, key: Array) -> tuple[Array, None]:
            batch_key, noise_key = jax.random.split(key)
            index = jax.random.randint(batch_key, (BATCH,) if shared else (CHAINS, BATCH), 0, rows)
            batch = jax.tree.map(lambda x: x[index], data)
            move = jax.vmap(sgld.step, (0, 0, None if shared else 0, None))
            return move(jax.random.split(noise_key, CHAINS), positions, batch, 0.2 / rows), None

        return jax.lax.scan(step, jnp.tile(centre, (CHAINS, 1)), jax.random.split(key, STEPS))[0]

    return functools.partial(run, KEY, data)


def ours(key: Array, target: lj.Minibatch) -> Array:
    scheme = lj.ula(0.2 / target.num_rows)
    return lj.simulate(key, target, scheme, target.centre, STEPS, num_chains=CHAINS).position


def accuracy(target: lj.Minibatch, mode: np.ndarray, covariance: np.ndarray) -> dict[str, float]:
    """The worst errors over the weights, in the reference's standard deviations."""
    scale = np.sqrt(covariance.diagonal())

    def moments(weights: Array) -> tuple[Array, Array]:
        return (weights - mode) / scale, ((weights - mode) / scale) ** 2

    trackers = {"average": lj.TimeAverage(moments, burn_in=1000)}
    scheme = lj.ula(0.1 / target.num_rows)
    run = lj.simulate(KEY, target, scheme, mode, 6000, num_chains=CHAINS, trackers=trackers)
    (mean, square), errors = run.tracked["average"].mean, run.tracked["average"].standard_error
    return {
        "mean": float(abs(mean).max()),
        "mean_standard_error": float(errors[0].max()),
        "standard_deviation": float(abs(np.sqrt(square - mean**2) - 1).max()),
    }


def measure(rows: int) -> dict[str, Any]:
    data = lj.examples.synthetic_classification(jax.random.key(1), rows, DIMENSION)
    mode, covariance = laplace(jax.tree.map(lambda x: x[: 10**6], data))
    centre, calls = jnp.asarray(mode), {}
    for shared in (False, True):
        target = lj.Minibatch(log_likelihood, log_prior, data, BATCH, centre=centre, shared=shared)
        suffix = ", shared" * shared
        calls["eager" + suffix] = functools.partial(ours, KEY, target)
        if rows == 10**6:
            calls["jit" + suffix] = functools.partial(jax.jit(ours), KEY, target)
        calls["blackjax" + suffix] = peer(data, centre, shared)
    result: dict[str, Any] = {
        "microseconds_per_step": {
            name: round(1e6 * time.best / STEPS, 1) for name, time in race(calls, 3).items()
        }
    }
    if rows == 10**6:
        target = lj.Minibatch(log_likelihood, log_prior, data, BATCH, centre=centre)
        result["error"] = accuracy(target, mode, covariance)
    return result


def main() -> None:
    results = {}
    for rows in ROWS:
        results[rows] = measure(rows)
        print(f"{rows:>10,} rows: {results[rows]}", flush=True)
    write_report("minibatch", results)


if __name__ == "__main__":
    main()
