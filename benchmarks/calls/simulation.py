"""`simulate`: its three main schemes in each setting, on networks, and differentiated."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import langevin_jax as lj
from benchmarks.calls import networks, plain
from benchmarks.calls.inputs import (
    DOUBLE,
    LARGE,
    SMALL,
    STEP,
    TREE,
    USUAL,
    Call,
    Case,
    ScalarOrSchedule,
    potential,
)


def wells(setting: ScalarOrSchedule) -> networks.Model:
    return potential, setting.position(setting.chains)


def simulation(
    scheme: str,
    model: Callable[[ScalarOrSchedule], networks.Model],
    step_size: float,
    setting: ScalarOrSchedule,
) -> Call:
    function, starts = model(setting)
    target, integrator = lj.Potential(function), getattr(lj, scheme)(step_size)

    def ours(key: Array, starts: Any) -> Any:
        run = lj.simulate(key, target, integrator, lj.Chains(starts), setting.steps)
        return run.position, run.status

    theirs = functools.partial(
        plain.run, getattr(plain, scheme), function, step_size, setting.steps
    )
    return Call(ours, (jax.random.key(0), starts), theirs)


def in_a_loop(scheme: str, setting: ScalarOrSchedule) -> Call:
    """100 calls in one program, as in a model's training, so that dispatch does not count."""
    once = simulation(scheme, wells, STEP, setting)

    def loop(call: Any, key: Array, starts: Any) -> Any:
        keys = jax.random.split(key, 100)
        return jax.lax.scan(lambda x, key: call(key, x), starts, keys)

    ours, theirs = (functools.partial(loop, call) for call in (once.function, once.plain))
    return Call(jax.jit(ours), once.arguments, theirs)


def gradient(setting: ScalarOrSchedule) -> Call:
    """Of the last positions' spread, in a parameter of the potential."""

    def scaled(position: Any, scale: Array) -> Array:
        return scale * potential(position)

    def ours(scale: Array, key: Array, starts: Any) -> Array:
        target = lj.Potential(scaled, scale)
        run = lj.simulate(key, target, lj.ula(STEP), lj.Chains(starts), setting.steps)
        return potential(run.position)

    def theirs(scale: Array, key: Array, starts: Any) -> Array:
        function = functools.partial(scaled, scale=scale)
        return potential(plain.run(plain.ula, function, STEP, setting.steps, key, starts)[0])

    arguments = jnp.ones((), setting.dtype), jax.random.key(0), setting.position(setting.chains)
    return Call(jax.grad(ours), arguments, jax.grad(theirs))


def _case(scheme: str, model: Any, step_size: float, *settings: ScalarOrSchedule) -> Case:
    return Case(functools.partial(simulation, scheme, model, step_size), settings, model is wells)


CASES = {
    "simulate, ula": _case("ula", wells, STEP, SMALL, USUAL, LARGE, DOUBLE, TREE),
    "simulate, mala": _case("mala", wells, STEP, SMALL, USUAL, LARGE, DOUBLE),
    "simulate, baoab": _case("baoab", wells, STEP, SMALL, USUAL),
    **{
        f"100 calls in a loop, {scheme}": Case(functools.partial(in_a_loop, scheme), (SMALL,))
        for scheme in ("ula", "mala", "baoab")
    },
    "grad of simulate": Case(gradient, (SMALL, USUAL)),
}
NETWORKS = {
    "ula on a classifier's weights": _case("ula", networks.classifier, 1e-4, SMALL, USUAL),
    "mala on a classifier's weights": _case("mala", networks.classifier, 1e-4, USUAL),
    "ula on a learned energy": _case("ula", networks.energy, 0.01, SMALL, USUAL, LARGE),
    "ula on an image's energy": _case("ula", networks.image_energy, 0.01, SMALL, USUAL),
}
