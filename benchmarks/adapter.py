"""`lj.sample` on NumPyro models through `lj.from_numpyro`, beside densities written by hand.

The target is a time for each gradient within 20% of the hand-written density's. Whole calls are
timed, diagnostics included. The gradients are counted because two equal densities round
differently, and so tune differently. Deterministic sites, which the hand-written densities do not
return, get a row of their own.

With --agreement nothing is timed, and the draws are compared with those of NumPyro's NUTS.
"""

import argparse
import functools
from typing import Any

import jax
import numpy as np
from numpyro.infer import MCMC, NUTS

import langevin_jax as lj
from benchmarks.harness import race, write_report
from benchmarks.numpyro_models import Case, cases

KEY = jax.random.key(0)


def nuts_draws(case: Case, num_draws: int) -> dict[str, Any]:
    kernel = NUTS(case.model, target_accept_prob=0.9)
    mcmc = MCMC(kernel, num_warmup=500, num_samples=num_draws, progress_bar=False)
    mcmc.run(KEY, *case.jax_args)
    return mcmc.get_samples(group_by_chain=True)


def z_scores(ours: dict[str, Any], theirs: dict[str, Any]) -> np.ndarray:
    """Gaps in standard errors, for the mean and the mean square of every entry that varies."""
    scores = []
    for name, reference in jax.device_get(theirs).items():
        varies, centre = reference.std((0, 1), float) > 1e-5, reference.mean((0, 1), float)
        for power in (1, 2):
            a, b = (
                lj.diagnostics.diagnose((np.asarray(x) - centre)[:, :, varies] ** power)
                for x in (ours[name], reference)
            )
            scores.append(np.abs(a.mean - b.mean) / np.hypot(a.mcse_mean, b.mcse_mean))
    return np.concatenate(scores)


def agreement(case: Case) -> dict[str, Any]:
    posterior = lj.sample(KEY, *lj.from_numpyro(case.model, case.args))
    scores = z_scores(posterior.draws, nuts_draws(case, 20_000))
    return {
        "converged": bool(posterior.converged),
        "scores": len(scores),
        "largest": float(scores.max()),
        "root_mean_square": float(np.mean(scores**2) ** 0.5),
    }


def speed(case: Case, repeats: int) -> dict[str, Any]:
    target, start = lj.from_numpyro(case.model, case.args)
    bare, _ = lj.from_numpyro(case.model, case.args, deterministic=False)
    targets = {"adapter": bare, "by hand": case.hand_written()}
    if target.deterministic:
        targets["with deterministic sites"] = target
    calls = {name: functools.partial(lj.sample, KEY, t, start) for name, t in targets.items()}
    rows = {
        name: {"first": first, "best": best, "gradients": int(posterior.num_steps)}
        for name, (first, best, posterior) in race(calls, repeats).items()
    }
    each = {name: row["best"] / row["gradients"] for name, row in rows.items()}
    return {name: row | {"ratio": each[name] / each["by hand"]} for name, row in rows.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(cases()))
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--agreement", action="store_true")
    options, report = parser.parse_args(), {}
    for name in options.names:
        case = cases()[name]
        report[name] = agreement(case) if options.agreement else speed(case, options.repeats)
        print(name, report[name], flush=True)
    write_report("adapter_agreement" if options.agreement else "adapter", report)


if __name__ == "__main__":
    main()
