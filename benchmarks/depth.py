"""Gradients in sequence that 4,096 chains need from a cold start, beside BlackJAX's LAPS.

python -m benchmarks.depth [--only NAME ...] [--no-peer]

Depth is the count after which the worst (E x^2 - truth)^2 / Var x^2 over parameters, with the mean
taken across chains, is below 0.01 and stays there. An accelerator's time follows it. Both samplers
start from standard normal draws.
"""

import argparse
import functools
import math
from collections.abc import Callable
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from blackjax.adaptation.laps import laps
from jax import Array

import langevin_jax as lj
from benchmarks.harness import write_report
from benchmarks.problems import OTHERS, Problem, published
from langevin_jax.core.branching import select, update_if
from langevin_jax.engine.backends.xla.backend import XlaBackend
from langevin_jax.engine.planning.execution_plan import RunOptions
from langevin_jax.engine.planning.platform import find_platform
from langevin_jax.inference.sampling.sampler import Sampler

CHAINS = 4096
THRESHOLD = 0.01
BUDGET = 1500
TOO_SLOW_ON_A_CPU = {"gp_pois_regr", "item_response_theory", "field"}


def make_max_bias_fn(problem: Problem) -> Callable[[Array], Array]:
    """Where fourth moments are not published, those of a Gaussian scale the error."""
    mean, sd = problem.mean, problem.sd
    published_variance = problem.variance_of_square
    scale = 4 * mean**2 * sd**2 + 2 * sd**4 if published_variance is None else published_variance
    return lambda squares: jnp.max((squares - (mean**2 + sd**2)) ** 2 / scale)


def compute_depth(gradients: np.ndarray, biases: np.ndarray) -> float:
    biased_indices = np.flatnonzero(~(biases < THRESHOLD))
    first = biased_indices[-1] + 1 if biased_indices.size else 0
    return float(gradients[first]) if first < len(gradients) else math.inf


def measure_sample_depth(problem: Problem, key: Array) -> float:
    target, bias = lj.Potential(problem.potential), make_max_bias_fn(problem)

    @jax.jit
    def run_iteration(state: Sampler) -> tuple[Sampler, Array]:
        state = update_if(state.adaptation.is_running, Sampler.adapt_kernel, state)
        state = select(state.adaptation.is_running, state, state.freeze_kernel()).advance(target)
        values = jax.vmap(problem.parameters)(state.ensemble.chains.position)
        return state, bias(jnp.mean(values**2, 0))

    options = RunOptions(CHAINS, 1, "highest", None, CHAINS, XlaBackend(find_platform(), "xla"))
    state = jax.jit(lambda: Sampler.create(key, target, jnp.zeros(problem.size), options))()
    history, draw_count = [], 0
    while state.gradient_count < BUDGET and draw_count < 32:
        state, value = run_iteration(state)
        history.append((int(state.gradient_count), float(value)))
        draw_count += not state.adaptation.is_running and value < THRESHOLD
    return compute_depth(*np.transpose(history))


# LAPS maps over devices with a type check that rejects a target that has a scan.
@mock.patch("blackjax.eca.shard_map", functools.partial(jax.shard_map, check_vma=False))
def measure_laps_depth(problem: Problem, key: Array) -> float:
    info, per_step, *_ = laps(
        lambda x: -problem.potential(x),
        lambda key: jax.random.normal(key, (problem.size,)),
        problem.size,
        num_steps1=BUDGET * 2 // 3,
        num_steps2=BUDGET // 3,
        num_chains=CHAINS,
        mesh=jax.sharding.Mesh(jax.devices()[:1], "chains"),
        rng_key=key,
        observables_for_bias=lambda x: problem.parameters(x) ** 2,
        contract=make_max_bias_fn(problem),
    )
    first, second = (np.asarray(info[phase]["bias"]) for phase in ("phase_1", "phase_2"))
    costs = np.concatenate([np.ones_like(first), np.full_like(second, 15 * per_step)])
    return compute_depth(1 + np.cumsum(costs), np.concatenate([first, second]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*")
    parser.add_argument("--no-peer", action="store_true")
    arguments = parser.parse_args()
    problems, results = published() | OTHERS, {}
    for name in arguments.only or [name for name in problems if name not in TOO_SLOW_ON_A_CPU]:
        problem, key = problems[name](), jax.random.key(0)
        results[name] = {"ours": measure_sample_depth(problem, key)}
        if not arguments.no_peer:
            results[name]["laps"] = measure_laps_depth(problem, key)
        print(name, results[name], flush=True)
    if not arguments.no_peer:
        ratios = [row["ours"] / min(row["laps"], BUDGET) for row in results.values()]
        mean = np.exp(np.mean(np.log(ratios)))
        print(f"Ours over LAPS's, a miss of its counted as {BUDGET}: geometric mean {mean:.2f}")
    write_report("depth", results)


if __name__ == "__main__":
    main()
