"""Time until every mean is within 0.1 standard deviations: Gaussian VI beside BlackJAX's.

    python -m benchmarks.gaussian_vi

BlackJAX's `fullrank_vi` runs Adam in one compiled loop. It gets the best of a sweep over learning
rates and sample counts, and is stopped, with hindsight, at the first step whose means are right
(the median over three keys). Ours runs with its defaults until its own test of convergence.
"""

import functools
import json
from collections.abc import Callable
from typing import Any

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import langevin_jax as lj
from benchmarks.harness import race, reference_posteriors, write_report
from langevin_jax import flows

LEARNING_RATES = 0.003, 0.01, 0.03, 0.1, 0.3, 1.0
BUDGETS = {  # the most steps for each number of samples
    "german_credit_logistic": {5: 3000, 20: 1000, 100: 400},
    "nes2000": {5: 40_000, 20: 15_000, 100: 6000},
}


def error_meter(posteriors: Any, name: str) -> Callable[[Array], Array]:
    """The worst error of a mean, in reference standard deviations, for a flat location."""
    constrain = posteriors.POSTERIORS[name]().constrain_fn
    reference = json.loads((posteriors.directory(name) / "reference.json").read_text())["params"]

    def error(location: Array) -> Array:
        scores = [
            jnp.abs(value - jnp.array(reference[key]["mean"])) / jnp.array(reference[key]["sd"])
            for key, value in constrain(location).items()
        ]
        return jnp.max(jnp.concatenate(scores))

    return error


def peer(potential: Any, dimension: int, num_samples: int) -> Any:
    """A function of a learning rate, a seed and a number of steps, that gives each step's mean."""

    @functools.partial(jax.jit, static_argnums=2)
    def run(rate: float, seed: int, num_steps: int) -> Array:
        method = blackjax.fullrank_vi(lambda x: -potential(x), optax.adam(rate), num_samples)

        def step(state: Any, key: Array) -> tuple[Any, Array]:
            state, _ = method.step(key, state)
            return state, state.mu

        keys = jax.random.split(jax.random.key(seed), num_steps)
        return jax.lax.scan(step, method.init(jnp.zeros(dimension)), keys)[1]

    return run


def compare(posteriors: Any, name: str) -> dict[str, Any]:
    potential, dimension, _ = posteriors.POSTERIORS[name]()
    error, target = error_meter(posteriors, name), lj.Potential(potential)
    errors = jax.jit(jax.vmap(error))
    start = jnp.zeros(dimension)
    calls: dict[str, Any] = {"ours": lambda: flows.gaussian_vi(target, start).gaussian.mean}
    settings: dict[str, Any] = {"ours": {}}
    for num_samples, budget in BUDGETS[name].items():
        run, arrivals = peer(potential, dimension, num_samples), []
        for rate in LEARNING_RATES:
            right = [np.asarray(errors(run(rate, seed, budget))) < 0.1 for seed in range(3)]
            firsts = [(r.argmax() + 1 if r.any() else np.inf, s) for s, r in enumerate(right)]
            arrivals.append((*sorted(firsts)[1], rate))
        steps, seed, rate = min(arrivals)
        label = f"BlackJAX, {num_samples} samples" + (", gave up" if steps > budget else "")
        steps = int(min(steps, budget))
        calls[label] = functools.partial(run, rate, seed, steps)
        settings[label] = {"learning_rate": rate, "steps": steps}
    rows = {}
    for label, timing in race(calls, repeats=10).items():
        worst = float(error(jnp.atleast_2d(timing.result)[-1]))
        rows[label] = {"seconds": timing.best, "first": timing.first, "error": worst}
        rows[label] |= settings[label]
    rows["ours"]["steps"] = int(flows.gaussian_vi(target, start).num_steps)
    for label, row in rows.items():
        print(f"{name}: {label:30}", "  ".join(f"{key} {value:.4g}" for key, value in row.items()))
    return rows


def main() -> None:
    if (posteriors := reference_posteriors()) is None:
        raise SystemExit("No reference posteriors: set LANGEVIN_JAX_POSTERIORS to their folder.")
    print(write_report("gaussian_vi", {name: compare(posteriors, name) for name in BUDGETS}))


if __name__ == "__main__":
    main()
