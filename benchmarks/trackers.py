"""What trackers add to the time of a plain ULA run: python -m benchmarks.trackers"""

import functools

import jax

import langevin_jax as lj
from benchmarks.harness import race, write_report
from benchmarks.workloads import HEADLINE

VARIANTS = {
    "plain": {},
    "moments every 10": {"trackers": {"moments": lj.Moments()}, "record_every": 10},
    "fisher": {"trackers": {"fisher": lj.FisherInformation()}},
    "fisher every 10": {"trackers": {"fisher": lj.FisherInformation()}, "record_every": 10},
}


def main() -> None:
    results = {}
    for name, build in HEADLINE.items():
        work = build()
        run = functools.partial(
            lj.simulate,
            jax.random.key(0),
            lj.Potential(work.potential),
            lj.ula(work.step_size),
            lj.Chains(work.starts),
            work.num_steps,
        )
        calls = {label: functools.partial(run, **options) for label, options in VARIANTS.items()}
        times = race(calls, repeats=7)
        results[name] = {label: time.best / times["plain"].best for label, time in times.items()}
        print(f"{name:36}", *(f"{label}: {x:.2f}x " for label, x in results[name].items()))
    write_report("trackers", results)


if __name__ == "__main__":
    main()
