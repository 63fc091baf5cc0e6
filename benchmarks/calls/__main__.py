"""Time every public call, and print Markdown tables.

python -m benchmarks.calls [GROUP ...] [--only TEXT] [--setting LABEL] [--all-settings]
"""

import argparse
import itertools
from typing import Any

import jax

from benchmarks.calls import ecosystem, flows, inference, parts, simulation, theory
from benchmarks.calls.inputs import Case, ScalarOrSchedule
from benchmarks.calls.measure import HEADER, measure, row
from benchmarks.harness import write_report

GROUPS = {
    "simulate": simulation.CASES,
    "networks": simulation.NETWORKS,
    "schemes": parts.SCHEMES,
    "trackers": parts.TRACKERS,
    "targets": parts.TARGETS,
    "sample": inference.SAMPLE,
    "errors": inference.ERRORS,
    "diagnostics": inference.DIAGNOSTICS,
    "solvers": flows.SOLVERS,
    "measures": flows.MEASURES,
    "theory": theory.CASES,
    "ecosystem": ecosystem.CASES,
}


def all_settings(case: Case) -> list[ScalarOrSchedule]:
    forms = ("flat", "pytree") if case.takes_pytrees else ("flat",)
    choices = itertools.product(("small", "usual", "large"), ("float32", "float64"), forms)
    return list(itertools.starmap(ScalarOrSchedule, choices))


def report(name: str, case: Case, setting: ScalarOrSchedule) -> Any:
    """Measure, and print a row. A call may rightly refuse a setting that is not among its own."""
    try:
        with jax.enable_x64(setting.dtype == "float64"):
            found = measure(case.build(setting))
    except ValueError as error:
        if setting in case.settings:
            raise
        print(f"| {name} | {setting.label} | Refused: {str(error).splitlines()[0]} |", flush=True)
        return str(error)
    print(row(name, setting.label, found), flush=True)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"of {', '.join(GROUPS)}; by default, all")
    parser.add_argument("--only", default="", help="calls whose name holds this text")
    parser.add_argument("--setting", help='one alone, such as "pytree" or "small, float64"')
    parser.add_argument("--all-settings", action="store_true", help="it takes hours")
    arguments = parser.parse_args()
    if unknown := set(arguments.groups) - GROUPS.keys():
        parser.error(f"there is no group {', '.join(unknown)}")
    for group in arguments.groups or GROUPS:
        print(f"\n### {group.capitalize()}\n\n{HEADER}")
        results = {}
        for name, case in GROUPS[group].items():
            is_wide = arguments.all_settings or arguments.setting
            for setting in all_settings(case) if is_wide else case.settings:
                if arguments.only in name and arguments.setting in (None, setting.label):
                    results[f"{name}: {setting.label}"] = report(name, case, setting)
        write_report(f"calls_{group}", results)


if __name__ == "__main__":
    main()
