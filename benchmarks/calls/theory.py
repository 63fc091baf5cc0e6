"""`lj.theory`. Each argument is found by its name, and the size is the number of steps."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.calls.inputs import LARGE, USUAL, Call, Case, ScalarOrSchedule
from langevin_jax import theory

UNTRACED = (theory.plan, theory.cheng_bartlett)
GROWING = (theory.kl_to_diffusion, theory.kl_to_target)


def _arguments(function: Callable[..., Any], setting: ScalarOrSchedule) -> dict[str, Any]:
    constants = theory.Constants(20, 1.5, 0.5, strong_convexity=1.0, drift_at_origin=1.6)
    start = theory.InitialLaw.gaussian(
        np.zeros(20), 1.0, mean_potential=30.0, mean_square_potential=1000.0, kl=5.0
    )
    law = theory.Gaussian.of(setting.normal(20), 0.5)
    is_linear = "matrix" in inspect.signature(function).parameters
    return {
        "constants": constants.completed(),
        "start": law if is_linear else start,
        "law": law,
        "matrix": np.eye(20) + 0.1 * setting.normal(20, 20),
        "statistics": theory.StepStatistics(20.0, 30.0, 1000.0),
        "step_size": 0.01,
        "num_steps": setting.pick(20, 1000),
        "tolerance": 0.1,
        **dict.fromkeys(("time", "kl", "log_sobolev", "weights", "diagonal"), 1.0),
        **dict.fromkeys(("fisher", "second_moment", "square"), 20.0),
        "fourth_moment": 440.0,
    }


def _case(function: Callable[..., Any]) -> Case:
    def build(setting: ScalarOrSchedule) -> Call:
        known = _arguments(function, setting)
        parameters = inspect.signature(function).parameters.values()
        given = {p.name: known[p.name] for p in parameters if p.default is p.empty}
        fixed = {name: given.pop(name) for name in {"num_steps"} & given.keys()}
        return Call(lambda given: function(**given, **fixed), (given,), None, traces)

    traces = function not in UNTRACED
    return Case(build, (USUAL, LARGE) if function in GROWING else (USUAL,), takes_pytrees=False)


CASES = {
    f"theory.{name}": _case(function)
    for name in theory.__all__
    if inspect.isfunction(function := getattr(theory, name))
}
