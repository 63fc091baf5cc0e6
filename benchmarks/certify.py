"""The time and memory of `certify` beside plain ULA: python -m benchmarks.certify"""

import functools
import resource

import jax

import langevin_jax as lj
from benchmarks.harness import race, write_report
from benchmarks.workloads import HEADLINE

KEY = jax.random.key(0)


def main() -> None:
    well, results = lj.examples.cosine_well(1000), {}
    lj.certify(KEY, well, well.position, num_chains=4096, step_size=0.001, num_steps=200)
    results["peak GB, 4096 chains in 1000-D"] = (
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    )
    print(results)

    cases = {}
    for size, steps in ((1, 100), (1, 10_000), (10, 1000), (1000, 100)):
        well = lj.examples.cosine_well(size)
        start = lj.Chains(jax.random.normal(KEY, (4096, size)))
        cases[f"cosine wells, {size}-D, {steps} steps"] = well.target, start, 0.001, steps
    for name, build in HEADLINE.items():
        work = build()
        cases[name] = lj.Potential(work.potential), lj.Chains(work.starts), *work[2:]
    for name, (target, start, h, steps) in cases.items():
        certify = functools.partial(lj.certify, KEY, target, start, step_size=h, num_steps=steps)
        calls = {
            "plain": functools.partial(lj.simulate, KEY, target, lj.ula(h), start, steps),
            # The cost does not depend on the constants, and these are too large to be refuted.
            "given": functools.partial(certify, smoothness=1e6, hessian_lipschitz=1e6),
            "estimated": certify,
        }
        times = race(calls)
        plain = times.pop("plain").best
        results[name] = {"plain seconds": plain} | {n: t.best / plain for n, t in times.items()}
        print(
            f"{name:36}", *(f"{label}: {x:.3g} " for label, x in results[name].items()), flush=True
        )
    write_report("certify", results)


if __name__ == "__main__":
    main()
