"""The fastest other samplers in JAX, each as one compiled call from a key to draws.

They are given every advantage that we know of: no progress bar, no tracing on a second call, all
cores, a short warm-up, and the compiler option that our eager calls use.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
import optax
from jax import Array
from numpyro.infer import MCMC, NUTS
from numpyro.infer.hmc import hmc

from benchmarks.harness import if_installed
from benchmarks.problems import Problem
from langevin_jax.engine.planning.platform import find_platform

blackjax = if_installed("blackjax")

WARMUP = 500
"""Half of NumPyro's customary 1,000."""
ENSEMBLE_SIZE = 64
DENSE_SIZE = 250
"""Beyond it, warm-up has too few draws to fit a dense mass matrix."""

Sampler = Callable[[Array], Any]


def _compiled(run: Sampler) -> Sampler:
    return (
        jax.jit(run, compiler_options=find_platform().compiler_options)
        .lower(jax.random.key(0))
        .compile()
    )


def _start(key: Array, *shape: int) -> Array:
    return jax.random.uniform(key, shape, minval=-2, maxval=2)


def nuts(problem: Problem, num_draws: int, dense: bool, chain_count: int = 4) -> Sampler:
    """NumPyro's NUTS: on threads on a CPU, and vectorised on an accelerator."""
    initialise, step = hmc(problem.potential, algo="NUTS")

    def chain(key: Array) -> Array:
        start_key, key = jax.random.split(key)
        state = initialise(_start(start_key, problem.size), WARMUP, dense_mass=dense, rng_key=key)

        def advance(state: Any, _: None) -> tuple[Any, Array]:
            state = step(state)
            return state, state.z

        return jax.lax.scan(advance, state, length=WARMUP + num_draws)[1][WARMUP:]

    if not find_platform().is_cpu:
        return _compiled(lambda key: jax.vmap(chain)(jax.random.split(key, chain_count)))
    compiled = _compiled(chain)

    def run(key: Array) -> np.ndarray:
        keys = list(jax.random.split(key, chain_count))
        with ThreadPoolExecutor(chain_count) as pool:
            return np.stack(list(pool.map(lambda key: np.asarray(compiled(key)), keys)))

    return run


def nuts_as_users_call_it(problem: Problem) -> Any:
    """Four chains through `MCMC`, vectorised, so that they compile once."""
    mcmc = MCMC(
        NUTS(potential_fn=problem.potential, dense_mass=problem.size <= DENSE_SIZE),
        num_warmup=WARMUP,
        num_samples=1000,
        num_chains=4,
        chain_method="vectorized",
        progress_bar=False,
    )
    mcmc.run(jax.random.key(0), init_params=_start(jax.random.key(1), 4, problem.size))
    return mcmc.get_samples()


def _draw(
    key: Array, step: Callable[..., Any], states: Any, num_draws: int, thinning: int = 1
) -> Array:
    def take_step(states: Any, key: Array) -> tuple[Any, None]:
        return jax.vmap(step)(jax.random.split(key, len(states.position)), states)[0], None

    def take_draw(states: Any, keys: Array) -> tuple[Any, Array]:
        states = jax.lax.scan(take_step, states, keys)[0]
        return states, states.position

    keys = jax.random.split(key, (num_draws, thinning))
    return jax.lax.scan(take_draw, states, keys)[1].swapaxes(0, 1)


def chees(problem: Problem, num_draws: int, chain_count: int = ENSEMBLE_SIZE) -> Sampler:
    def log_density(x: Array) -> Array:
        return -problem.potential(x)

    def run(key: Array) -> Array:
        start_key, warm_key, key = jax.random.split(key, 3)
        adaptation = blackjax.chees_adaptation(
            log_density,
            chain_count,
            mass_matrix_estimation="diagonal",
            adaptation_info_fn=lambda *_: None,
        )
        starts = _start(start_key, chain_count, problem.size)
        (states, tuned), _ = adaptation.run(warm_key, starts, 0.1, optax.adam(0.25), WARMUP // 2)
        return _draw(key, blackjax.dynamic_hmc(log_density, **tuned).step, states, num_draws)

    return _compiled(run)


def meads(
    problem: Problem, num_draws: int, chain_count: int = ENSEMBLE_SIZE, thinning: int = 1
) -> Sampler:
    def log_density(x: Array) -> Array:
        return -problem.potential(x)

    def run(key: Array) -> Array:
        start_key, warm_key, key = jax.random.split(key, 3)
        adaptation = blackjax.meads_adaptation(
            log_density, chain_count, adaptation_info_fn=lambda *_: None
        )
        starts = _start(start_key, chain_count, problem.size)
        (states, tuned), _ = adaptation.run(warm_key, starts, 2 * WARMUP)
        return _draw(key, blackjax.ghmc(log_density, **tuned).step, states, num_draws, thinning)

    return _compiled(run)


PEERS: dict[str, tuple[Callable[[Problem, int], Sampler], int]] = {
    "nuts_diagonal": (lambda problem, draws: nuts(problem, draws, dense=False), 1000),
    "nuts_dense": (lambda problem, draws: nuts(problem, draws, dense=True), 1000),
    **({"chees": (chees, 100), "meads": (meads, 500)} if blackjax else {}),
}
"""Each with a first guess at the draws it needs for each chain."""
