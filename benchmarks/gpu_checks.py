"""The kernel checks, as jobs for `benchmarks.accelerator`. A job raises if its check fails."""

import functools
from typing import Any

import chex
import jax
import numpy as np

import langevin_jax as lj
from benchmarks import numpyro_models
from benchmarks.parallel import Job, Measurement
from benchmarks.problems import published
from benchmarks.workloads import HEADLINE, OTHERS
from langevin_jax.engine.backends.fused.backend import FusedBackend
from langevin_jax.engine.planning.platform import find_platform

PATH_CASES = {
    "funnel, 10-D, 4096 chains": (1, 4, 32, 128),
    "logistic 1000 x 25, 2048 chains": (8, 32, 128),
    "lattice 32 x 32, 256 chains": (32, 256),
    "network, 369 weights, 256 chains": (128,),
}
"""Workloads, each with the threads per chain at which its paths are compared with XLA's."""
CHAIN_COUNT = 37
TRACKERS = {
    "moments": lj.Moments(),
    "fisher": lj.FisherInformation(),
    "average": lj.TimeAverage(),
    "draws": lj.Draws(),
}


def list_jobs() -> dict[str, Job]:
    jobs: dict[str, Job] = {
        f"NumPyro {name}": functools.partial(check_numpyro_model, name)
        for name in ("hierarchical", "simplex", "correlation", "scan", "masked")
    }
    if "gp_pois_regr" in published():
        jobs["float64 posterior"] = check_float64_posterior
    for name, group_sizes in PATH_CASES.items():
        jobs[f"paths, {name}"] = functools.partial(check_paths, name, group_sizes)
    return jobs


def summarize(results: dict[str, Any]) -> list[str]:
    return [f"{name}: {result}" for name, result in results.items()]


def check_paths(name: str, group_sizes: tuple[int, ...]) -> Measurement:
    work = (HEADLINE | OTHERS)[name]()
    starts = lj.Chains(jax.tree.map(lambda x: x[:CHAIN_COUNT], work.starts))

    def run(backend: Any, key: jax.Array) -> Any:
        target, integrator = lj.Potential(work.potential), lj.ula(work.step_size)
        options = {"record_every": 3, "trackers": TRACKERS, "backend": backend}
        result = lj.simulate(key, target, integrator, starts, 7, **options)
        # The lower bound's least-squares fit amplifies rounding, so only the upper is compared.
        return result.position, result.tracked | {"fisher": result.tracked["fisher"].upper}

    keys = jax.random.split(jax.random.key(0))
    expected = run("xla", keys[1])
    for size in group_sizes:
        fused = functools.partial(run, FusedBackend(find_platform(), "fused", size))
        actual = jax.tree.map(lambda x: x[1], jax.jit(jax.vmap(fused))(keys))
        chex.assert_trees_all_close(actual, expected, rtol=1e-3, atol=1e-4)
    return lambda _: f"agree with XLA at {group_sizes} threads per chain"


def check_numpyro_model(name: str) -> Measurement:
    """Against the hand-written density, sampled by XLA on the CPU."""
    case = numpyro_models.cases()[name]
    target, start = lj.from_numpyro(case.model, case.args)
    posterior = lj.sample(jax.random.key(0), target, start, backend="fused")
    with jax.default_device(jax.devices("cpu")[0]):
        reference = lj.sample(jax.random.key(1), case.hand_written(), jax.device_get(start))
    actual, expected = jax.device_get((posterior.diagnostics, reference.diagnostics))
    for site in start:
        is_free = expected.sd[site] > 1e-5
        scale = np.where(is_free, expected.sd[site], 1)
        np.testing.assert_array_less(abs(actual.mean[site] - expected.mean[site]) / scale, 0.1)
        np.testing.assert_array_less(abs(actual.sd[site] - expected.sd[site]) / scale, 0.15)
    return _describe_posterior(posterior)


def check_float64_posterior() -> Measurement:
    with jax.enable_x64(True):
        problem = published()["gp_pois_regr"]()
        target, start = lj.Potential(problem.potential), np.zeros(problem.size)
        posterior = lj.sample(jax.random.key(0), target, start, backend="fused")
        if not problem.is_right(problem.values(posterior.draws)):
            raise AssertionError("The draws differ from the published means or deviations.")
    return _describe_posterior(posterior)


def _describe_posterior(posterior: lj.Posterior) -> Measurement:
    if not posterior.converged:
        raise AssertionError(posterior.message)
    return lambda _: f"right and converged ({posterior.backend})"
