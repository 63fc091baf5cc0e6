"""The kernel checks and the Throughput and Time to answer races, on a GPU.

python -m benchmarks.accelerator [--only checks throughput answer]

Each part compiles in parallel processes, and then times one job at a time. The parts' timeouts add
up to less than eight minutes.
"""

import argparse
import functools
import os
import statistics
import sys
from collections.abc import Callable
from typing import Any

# The processes share one device, so none may reserve its memory. Importing BlackJAX would.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

from benchmarks import gpu_answer, gpu_checks, throughput
from benchmarks.harness import write_report
from benchmarks.parallel import Job, run_jobs
from benchmarks.workloads import HEADLINE

CHAIN_COUNTS = (4096, 65_536)


def list_throughput_jobs() -> dict[str, Job]:
    return {
        f"{count} chains, {scheme}, {name.rpartition(',')[0]}": functools.partial(
            throughput.prepare_gpu_race, name, scheme, count
        )
        for count in CHAIN_COUNTS
        for name in HEADLINE
        for scheme in throughput.SCHEMES
    }


def summarize_throughput(results: dict[str, Any]) -> list[str]:
    lines = [f"{'':44}{'BlackJAX':>12}{'eager':>8}{'jit':>8}{'XLA':>8}  kernel s  back end"]
    for name, row in results.items():
        ratios = "".join(f"{row['speedup'][x]:7.1f}x" for x in ("eager", "jit", "xla"))
        peer = row["microseconds_per_step"]["blackjax"]
        lines.append(
            f"{name:44}{peer:9.1f} us{ratios}{row['kernel_seconds']:10.1f}  {row['backend']}"
        )
    for count in CHAIN_COUNTS:
        rows = [row for name, row in results.items() if name.startswith(f"{count} ")]
        for kind in ("eager", "jit", "xla") if rows else ():
            ratios = [row["speedup"][kind] for row in rows]
            mean = statistics.geometric_mean(ratios)
            lines.append(
                f"{count} chains, {kind}: geometric mean {mean:.1f}x, least {min(ratios):.1f}x"
            )
    return lines


PARTS: dict[str, tuple[int, Callable[[], dict[str, Job]], Callable[[Any], list[str]]]] = {
    "checks": (110, gpu_checks.list_jobs, gpu_checks.summarize),
    "throughput": (90, list_throughput_jobs, summarize_throughput),
    "answer": (260, gpu_answer.list_jobs, gpu_answer.summarize),
}
"""The timeout in seconds, the jobs and the summary of each part."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", choices=PARTS, default=list(PARTS))
    failures, report = [], {}
    for part in parser.parse_args().only:
        timeout, list_jobs, summarize = PARTS[part]
        jobs = list_jobs()
        outcomes = dict(run_jobs(jobs, timeout))
        errors = {name: x for name, x in outcomes.items() if isinstance(x, Exception)}
        report[part] = {name: outcomes[name] for name in jobs if name not in errors}
        print(f"\n== {part}", *summarize(report[part]), sep="\n", flush=True)
        failures += [f"{name}: {error}" for name, error in errors.items()]
    write_report("accelerator", report)
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
