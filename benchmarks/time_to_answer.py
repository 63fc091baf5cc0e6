"""Effective samples per second of `sample`, warm-up included, beside the best peer.

python -m benchmarks.time_to_answer [--others] [--only NAME ...] [--peers NAME ...] [--seeds N]

The score is the least bulk or tail ESS over parameters, by ArviZ, in runs sized for an ESS of 2,000
to 5,000. A run that is not right scores nothing. Samplers take turns, a seed at a time, and each
gets its median over seeds.
"""

import argparse
import functools
import statistics
from typing import Any

import jax
import numpy as np
from jax import Array

import langevin_jax as lj
from benchmarks.harness import if_installed, timed, write_report
from benchmarks.peers import DENSE_SIZE, PEERS, Sampler, nuts_as_users_call_it
from benchmarks.problems import HELD_OUT, NEEDS_FLOAT64, OTHERS, Problem, published

arviz = if_installed("arviz")

MOST_NUMBERS = 2e8


def least_ess(values: np.ndarray) -> float:
    if not np.isfinite(values).all():
        return 0.0
    # ArviZ is slow, so it checks the parameters that our estimator finds worst.
    screen = lj.diagnostics.diagnose(values)
    least = np.nan_to_num(np.minimum(screen.ess_bulk, screen.ess_tail))
    if arviz is None:
        return float(least.min())
    worst = np.argsort(least)[:5]
    return min(
        min(
            float(arviz.ess(x, method="bulk")),
            float(arviz.ess(x, method="tail", prob=(0.05, 0.95))),
        )
        for x in np.moveaxis(values[..., worst], -1, 0)
    )


def score(problem: Problem, sampler: Sampler, seed: int) -> dict[str, Any]:
    key = jax.random.key(seed)
    seconds, draws = timed(lambda: sampler(key))
    return score_draws(problem, draws, seconds)


def score_draws(problem: Problem, draws: Any, seconds: float) -> dict[str, Any]:
    values = problem.values(draws)
    ess, is_right = least_ess(values), problem.is_right(values)
    rate = is_right * ess / seconds
    return {"seconds": seconds, "ess": ess, "right": is_right, "rate": rate, "size": values.size}


def sized_peer(problem: Problem, name: str) -> tuple[Sampler | None, dict[str, Any]]:
    """The peer with enough draws, unless it does not mix, and the result of its trial run."""
    build, draws = PEERS[name]
    compiling, sampler = timed(lambda: build(problem, draws))
    trial = score(problem, sampler, 0)
    result = {"first_call": compiling + trial["seconds"], "trial": trial, "runs": []}
    factor = 3500 / max(trial["ess"], 1)
    if not trial["ess"] > 150 or factor * trial["size"] > MOST_NUMBERS:
        return None, result
    return sampler if 2000 <= trial["ess"] <= 5000 else build(
        problem, round(factor * draws)
    ), result


def measure(problem: Problem, peers: list[str], seeds: int, seconds: float) -> dict[str, Any]:
    target, verdicts = lj.Potential(problem.potential), []

    def ours(key: Array) -> Array:
        posterior = lj.sample(key, target, np.zeros(problem.size))
        verdicts.append(posterior.status)
        return posterior.draws

    samplers: dict[str, Sampler] = {"ours": ours}
    results = {"ours": {"first_call": score(problem, ours, 0)["seconds"], "runs": []}}
    for name in peers:
        if name != "nuts_dense" or problem.size <= DENSE_SIZE:
            sampler, results[name] = sized_peer(problem, name)
            samplers |= {name: sampler} if sampler else {}
    for seed in range(1, seeds + 1):
        for name, sampler in samplers.items():
            runs = results[name]["runs"]
            if name == "ours" or sum(run["seconds"] for run in runs) < seconds:
                runs.append(score(problem, sampler, seed))
    for run, status in zip(results["ours"]["runs"], verdicts[1:], strict=True):
        run["converged"] = not status
    for result in results.values():
        result["rate"] = statistics.median([run["rate"] for run in result["runs"]] or [0])
    return results


def describe(name: str, row: dict[str, Any]) -> str:
    runs = row["ours"]["runs"]
    right, converged = (sum(run[flag] for run in runs) for flag in ("right", "converged"))
    fooled = sum(run["converged"] and not run["right"] for run in runs)
    cells = (f"{key} {x['rate']:,.0f} ({x['first_call']:.1f} s)" for key, x in row.items())
    return (
        f"{name}: ESS/s (first call): {', '.join(cells)}. Of our {len(runs)} runs, {right} right, "
        f"{converged} converged, {fooled} converged but wrong."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--others", action="store_true", help="targets of other kinds")
    parser.add_argument("--only", nargs="*")
    parser.add_argument("--peers", nargs="*", default=list(PEERS))
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--seconds", type=float, default=3, help="after which a peer takes no turn")
    parser.add_argument("--first-call", action="store_true", help="also time NumPyro's MCMC class")
    arguments = parser.parse_args()
    problems = OTHERS | HELD_OUT if arguments.others else published()
    if not problems:
        parser.exit(0, "No reference posteriors: set LANGEVIN_JAX_POSTERIORS, or use --others.\n")
    results, ratios, peers = {}, [], [name for name in arguments.peers if name in PEERS]
    print(f"Peers: {', '.join(peers)}")
    for name in arguments.only or problems:
        with jax.enable_x64(name in NEEDS_FLOAT64):
            problem = problems[name]()
            row = measure(problem, peers, arguments.seeds, arguments.seconds)
            print(describe(name, row), flush=True)
            if best := max(x["rate"] * (key != "ours") for key, x in row.items()):
                ratios.append(row["ours"]["rate"] / best)
                print(f"  {ratios[-1]:.1f}x the best peer")
            if arguments.first_call:
                row["mcmc_first_call"] = timed(functools.partial(nuts_as_users_call_it, problem))[0]
                print(f"  first call of NumPyro's MCMC: {row['mcmc_first_call']:.1f} s")
        results[name] = row
        jax.clear_caches()
    if ratios:
        print(f"Geometric mean {np.exp(np.mean(np.log(ratios))):.2f}x, least {min(ratios):.2f}x")
    write_report("time_to_answer_others" if arguments.others else "time_to_answer", results)


if __name__ == "__main__":
    main()
