"""`sample`, the error tools and the diagnostics."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array

import langevin_jax as lj
from benchmarks.calls.inputs import (
    DOUBLE,
    LARGE,
    SMALL,
    STEP,
    TARGET,
    USUAL,
    Call,
    Case,
    ScalarOrSchedule,
    first,
)
from langevin_jax import diagnostics, inference

ULA = lj.ula(STEP)


def _from_start(call: Callable[..., Any], *settings: ScalarOrSchedule, traces: bool = True) -> Case:
    """A case for `call(setting, key, start)`."""

    def build(setting: ScalarOrSchedule) -> Call:
        arguments = jax.random.key(0), setting.position()
        return Call(functools.partial(call, setting), arguments, traces=traces)

    return Case(build, settings or (USUAL,))


def _sample(setting: ScalarOrSchedule, key: Array, start: Any) -> Any:
    posterior = lj.sample(key, TARGET, start, target_ess=setting.pick(400, 2000))
    return posterior.draws, posterior.diagnostics, posterior.status


def _certify(setting: ScalarOrSchedule, key: Array, start: Any) -> Any:
    return lj.certify(
        key,
        TARGET,
        start,
        step_size=STEP,
        num_steps=setting.steps,
        num_chains=4 * setting.pick(16, 256),
        smoothness=1.5,
        hessian_lipschitz=0.5,
    )


def _square(position: Any) -> Array:
    return first(position) ** 2


def _bias(setting: ScalarOrSchedule, key: Array, start: Any) -> Any:
    error = setting.pick(0.2, 0.05, 0.05 / 10**0.5)
    return lj.bias(key, TARGET, ULA, _square, start, relative_error=error).value


def _estimate(setting: ScalarOrSchedule, key: Array, start: Any) -> Any:
    tolerance = setting.pick(0.02, 0.004, 0.004 / 10**0.5)
    return lj.estimate(key, TARGET, _square, start, time=1.0, tolerance=tolerance).value


def _fixed(function: Callable[..., Any]) -> Case:
    return _from_start(
        lambda s, key, x: function(key, TARGET, ULA, _square, x, s.steps, num_chains=s.chains)
    )


def _backward_drift(setting: ScalarOrSchedule) -> Call:
    arguments = setting.position(16 * setting.chains), setting.position(16)
    return Call(lambda cloud, at: inference.backward_drift(TARGET, cloud, 0.5, at), arguments)


def _of_draws(function: Callable[..., Any], *settings: ScalarOrSchedule) -> Case:
    def build(setting: ScalarOrSchedule) -> Call:
        return Call(function, (setting.position(setting.pick(8, 32, 32), setting.pick(20, 100)),))

    return Case(build, settings or (USUAL,))


SAMPLE = {"sample": _from_start(_sample, USUAL, LARGE)}
ERRORS = {
    "certify": _from_start(_certify, SMALL, USUAL, LARGE),
    "bias": _from_start(_bias, USUAL, LARGE, traces=False),
    "estimate": _from_start(_estimate, USUAL, LARGE, traces=False),
    "extrapolate": _fixed(inference.extrapolate),
    "orders": _fixed(inference.orders),
    "interpolate": _from_start(
        lambda s, key, x: inference.interpolate(key, TARGET, x, STEP, num_chains=s.chains).position
    ),
    "backward_drift": Case(_backward_drift),
}
DIAGNOSTICS = {
    "diagnose": _of_draws(diagnostics.diagnose, SMALL, USUAL, LARGE, DOUBLE),
    **{
        name: _of_draws(getattr(diagnostics, name))
        for name in ("ess_bulk", "ess_mean", "ess_tail", "mcse_mean", "mcse_sd", "rhat")
    },
    "nested_rhat": _of_draws(lambda draws: diagnostics.nested_rhat(draws, 4)),
    "stein_identities": _of_draws(
        functools.partial(diagnostics.stein_identities, TARGET), USUAL, LARGE
    ),
    "stein_discrepancy": _of_draws(
        functools.partial(diagnostics.stein_discrepancy, TARGET), SMALL, USUAL
    ),
}
