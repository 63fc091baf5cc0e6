"""The calls that serve other libraries and a user's own loop, checkpoints and plots."""

import functools
import tempfile
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpyro
from jax import Array

import langevin_jax as lj
from benchmarks.calls import plain
from benchmarks.calls.inputs import (
    SMALL,
    STEP,
    TARGET,
    USUAL,
    Call,
    Case,
    ScalarOrSchedule,
    potential,
)
from langevin_jax import interop, plots


def _own_loop(setting: ScalarOrSchedule) -> Call:
    """`flatten` and `draw_noise`, for one step of one chain."""
    integrator = lj.ula(STEP)

    def ours(key: Array, position: Any) -> Any:
        flat, vector = lj.flatten(TARGET, position)
        noise = lj.draw_noise(key, integrator.noise(vector.size), dtype=vector.dtype)
        state, _ = integrator.step(flat, integrator.init(flat, vector), noise)
        return flat.position(state.position)

    def theirs(key: Array, position: Any) -> Any:
        return plain.run(
            plain.ula, potential, STEP, 1, key, jax.tree.map(lambda x: x[None], position)
        )

    return Call(ours, (jax.random.key(0), setting.position()), theirs)


def _as_blackjax(setting: ScalarOrSchedule) -> Call:
    algorithm = interop.as_blackjax(TARGET, lj.mala(STEP))

    @jax.jit
    def ours(key: Array, starts: Any) -> Any:
        def step(states: Any, key: Array) -> Any:
            return jax.vmap(algorithm.step)(jax.random.split(key, setting.chains), states)[0], None

        states = jax.vmap(algorithm.init)(starts)
        return jax.lax.scan(step, states, jax.random.split(key, setting.steps))[0].position

    theirs = functools.partial(plain.run, plain.mala, potential, STEP, setting.steps)
    return Call(ours, (jax.random.key(0), setting.position(setting.chains)), theirs)


def _update(make: Callable[..., Any], has_plain: bool, setting: ScalarOrSchedule) -> Call:
    """One update of as many weights as the chains of `simulate` hold."""
    transformation = make(jax.random.key(0), STEP, num_rows=100)
    gradients = setting.position(setting.chains)

    def theirs(gradients: Any, _: Any, key: Array) -> Any:
        leaves, treedef = jax.tree.flatten(gradients)
        return treedef.unflatten(
            (2 * STEP) ** 0.5 * jax.random.normal(own, g.shape, g.dtype) - STEP * 100 * g
            for g, own in zip(leaves, jax.random.split(key, len(leaves)), strict=True)
        )

    return Call(
        lambda gradients, state, _: transformation.update(gradients, state),
        (gradients, transformation.init(gradients), jax.random.key(0)),
        theirs if has_plain else None,
    )


def _from_numpyro(setting: ScalarOrSchedule) -> Call:
    def model(observed: Array) -> None:
        scale = numpyro.sample("scale", numpyro.distributions.HalfNormal())
        numpyro.sample("y", numpyro.distributions.StudentT(4, 0, scale), obs=observed)

    arguments = (setting.normal(setting.pick(20, 1000)),)
    return Call(lambda data: lj.from_numpyro(model, (data,))[1], arguments, traces=False)


def _run(setting: ScalarOrSchedule) -> lj.Run:
    starts, trackers = lj.Chains(setting.position(setting.chains)), {"x": lj.Draws()}
    options = {"record_every": 10, "trackers": trackers}
    return lj.simulate(jax.random.key(0), TARGET, lj.ula(STEP), starts, setting.steps, **options)


def _checkpoint(setting: ScalarOrSchedule) -> Call:
    def save_and_load(state: Any, position: Any) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            lj.checkpoints.save(folder, state)
            return lj.checkpoints.load(folder, position).position

    return Call(save_and_load, (_run(setting).state, setting.position()), traces=False)


def _plot(draw: Callable[[Any], Any], prepare: Callable[[ScalarOrSchedule], Any]) -> Case:
    def call(subject: Any) -> None:
        draw(subject)
        plt.close("all")

    return Case(lambda setting: Call(call, (prepare(setting),), traces=False), takes_pytrees=False)


def _draws(setting: ScalarOrSchedule) -> Array:
    return setting.normal(setting.chains, 20, 4)


def _certificate(setting: ScalarOrSchedule) -> Any:
    options = {"num_steps": setting.steps, "num_chains": 256, "smoothness": 1.5}
    return lj.certify(jax.random.key(0), TARGET, setting.position(), step_size=STEP, **options)


_LINE = lj.flows.Grid(-5, 5, 128)
CASES = {
    "flatten, draw_noise": Case(_own_loop),
    "as_blackjax": Case(_as_blackjax, (SMALL, USUAL)),
    "sgld": Case(functools.partial(_update, interop.sgld, True), (SMALL, USUAL)),
    "preconditioned_sgld": Case(functools.partial(_update, interop.preconditioned_sgld, False)),
    "from_numpyro": Case(_from_numpyro, takes_pytrees=False),
    "checkpoints.save, checkpoints.load": Case(_checkpoint),
    "plots.traces": _plot(plots.traces, _draws),
    "plots.marginals": _plot(plots.marginals, _draws),
    "plots.pairs": _plot(plots.pairs, _draws),
    "plots.tracked": _plot(lambda run: plots.tracked(run, run.tracked["x"][0, :, :4]), _run),
    "plots.certificate": _plot(plots.certificate, _certificate),
    "plots.density": _plot(
        functools.partial(plots.density, _LINE),
        lambda _: lj.flows.discretize(lj.flows.Gaussian.of(0.0), _LINE)[None],
    ),
    "plots.error_against_step": _plot(
        lambda steps: plots.error_against_step(steps, {"error": steps**2}),
        lambda _: 0.5 ** jnp.arange(6),
    ),
}
