"""The accelerator's path: run on whatever device is here, and lowered for CUDA and TPU."""

import dataclasses
import functools
import inspect
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import langevin_jax as lj
from langevin_jax.engine.backends.xla import backend as xla_backend
from langevin_jax.engine.backends.xla.backend import LAUNCH_WORK, UNROLLED_STEP_PAIRS
from langevin_jax.engine.backends.xla.threads import Parallel
from langevin_jax.engine.planning import step_plan
from langevin_jax.engine.planning.cost_model import GradientCost
from langevin_jax.engine.planning.layout import LayoutRequest
from langevin_jax.inference.multilevel.trackers import COARSE_MINUS_FINE, FinalMean, RunningMean
from langevin_jax.integrators.coupled import coupled
from tests import test_contract as contract
from tests.backends import create_accelerator_backend

ACCELERATOR = create_accelerator_backend()
KEY = jax.random.key(0)
WELL = lj.Potential(lambda x: jnp.sum(x**2 / 2 + jnp.cos(x)))
TRACKERS = {"moments": lj.Moments(), "fisher": lj.FisherInformation(), "draws": lj.Draws()}


def run(**options):
    options = {"num_chains": 37, "record_every": 10, "trackers": TRACKERS} | options
    result = lj.simulate(KEY, WELL, lj.ula(0.01), np.zeros(3), 103, **options)
    return result.position, result.tracked


def test_it_gives_the_same_run_with_no_loop_of_unknown_length(monkeypatch):
    expected, advance, programs = run(backend="xla"), Parallel.__call__, []

    def spy(self, calls):
        programs.append(self.function.trace(*calls[0]).jaxpr)
        return advance(self, calls)

    monkeypatch.setattr(Parallel, "__call__", spy)
    monkeypatch.setattr(step_plan, "CHUNK_WORK", 32 * LAUNCH_WORK)
    chex.assert_trees_all_close(run(backend=ACCELERATOR), expected, rtol=1e-4, atol=1e-5)
    assert len(programs) > 1
    assert not re.search(r"\b(while|cond|\w*callback)\[", str(programs[0]))
    assert f"unroll={UNROLLED_STEP_PAIRS}" in str(programs[0])


def simulate_after(first_step, step_count, backend, stiffness=1.0):
    """There are two segments: one of 5 steps, and one of the rest."""
    target = lj.Potential(lambda x, k: k * jnp.sum(x**2 / 2 + jnp.cos(x)), stiffness)
    start = dataclasses.replace(get_initial_state(), step=jnp.asarray(first_step, np.int32))
    options = {"record_every": 5, "trackers": {"draws": lj.Draws()}, "backend": backend}
    result = lj.simulate(None, target, lj.ula(0.1), start, step_count, **options)
    return result.position, result.tracked


@functools.cache
def get_initial_state():
    options = {"num_chains": 5, "trackers": {"draws": lj.Draws()}, "backend": "xla"}
    return lj.simulate(KEY, WELL, lj.ula(0.1), np.zeros(3), 0, **options).state


@pytest.mark.parametrize("first_step", [4, 7])
@pytest.mark.parametrize("step_count", [7, 8])
def test_noise_pairs_give_the_cpu_paths(first_step, step_count):
    actual, expected = (simulate_after(first_step, step_count, x) for x in (ACCELERATOR, "xla"))
    chex.assert_trees_all_close(actual, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("step_count", [7, 8])
def test_noise_pairs_give_the_cpu_gradients(step_count):
    def compute_loss(stiffness, first_step, backend):
        results = simulate_after(first_step, step_count, backend, stiffness)
        return sum(jnp.sum(jnp.sin(x)) for x in jax.tree.leaves(results))

    get_initial_state()  # It must be cached outside the trace.
    differentiate = jax.jit(jax.value_and_grad(compute_loss), static_argnums=2)
    for first_step in (4, 7):
        actual, expected = (differentiate(1.0, first_step, x) for x in (ACCELERATOR, "xla"))
        chex.assert_trees_all_close(actual, expected, rtol=1e-4)


@pytest.mark.parametrize("is_traced", [False, True])
def test_the_generator_runs_once_for_two_steps(is_traced, monkeypatch):
    steps, generate_noise = [], xla_backend.generate_noise

    def record_step(program, streams, step, chain_ids):
        jax.debug.callback(steps.append, step)
        return generate_noise(program, streams, step, chain_ids)

    def simulate():
        options = {"num_chains": 2, "backend": ACCELERATOR}
        return lj.simulate(KEY, WELL, lj.ula(0.1), 0.0, 64, **options).position

    monkeypatch.setattr(xla_backend, "generate_noise", record_step)
    (jax.jit(simulate) if is_traced else simulate)()
    jax.effects_barrier()
    # One more evaluation serves a segment that starts at an odd step.
    assert 32 <= len(steps) <= 33


def test_it_dates_a_failure():
    quartic = lj.Potential(lambda x: x**4)
    with pytest.raises(lj.DivergenceError, match="by step 3"):
        lj.simulate(KEY, quartic, lj.ula(0.1), 10.0, 100, num_chains=2, backend=ACCELERATOR)


def test_chains_go_in_one_block_or_in_blocks_that_fit():
    row_count = 10**6
    regression_cost = GradientCost.of(
        jax.grad(lambda w: jnp.tanh(w * jnp.ones(row_count)).sum()), (jnp.ones(()),)
    )
    small_cost = GradientCost(100, 1000, total_array_size=1000)
    assert ACCELERATOR.plan_layout(LayoutRequest(10**6), small_cost, 4).blocks == 1
    layout = ACCELERATOR.plan_layout(LayoutRequest(10**5), regression_cost, 4)
    assert layout.capacity >= 10**5
    assert 10**8 < 4 * row_count * layout.block_size < 4e9


def test_sample_is_right_in_several_blocks(monkeypatch):
    backend, layouts = create_accelerator_backend(memory_bytes=50_000), []
    plan_layout = type(backend).plan_layout

    def spy(*arguments):
        layouts.append(plan_layout(*arguments))
        return layouts[-1]

    monkeypatch.setattr(type(backend), "plan_layout", spy)
    target = lj.Potential(lambda x: jnp.sum((x - 2) ** 2) / 2)
    posterior = lj.sample(KEY, target, np.zeros(3), num_chains=2048, backend=backend)
    assert layouts[-1].blocks > 1
    assert posterior.converged
    np.testing.assert_allclose(posterior.draws.mean((0, 1)), 2, atol=0.03)
    np.testing.assert_allclose(posterior.draws.std((0, 1)), 1, atol=0.03)


def assert_lowers(call):
    def leaves():
        return jax.tree.leaves(call())

    exported = jax.export.export(jax.jit(leaves), platforms=["cuda", "tpu"])()
    assert exported.platforms == ("cuda", "tpu")
    assert exported.out_avals


@pytest.mark.parametrize("name", contract.INTEGRATORS)
def test_every_integrator_and_tracker_lowers(name):
    trackers = contract.TRACKERS if name == "mala" else None
    assert_lowers(
        lambda: contract.simulate(
            contract.scheme(name), contract.start(), trackers=trackers, backend=ACCELERATOR
        )
    )


def over_mesh():
    return run(mesh=jax.sharding.AbstractMesh((4,), ("chains",)), backend=ACCELERATOR)


def coupled_runs():
    """`bias` and `estimate` decide on the host, and compile these."""
    trackers = {
        "final": FinalMean(jnp.square, COARSE_MINUS_FINE),
        "running": RunningMean(jnp.square, 2, COARSE_MINUS_FINE),
    }
    return lj.simulate(
        KEY,
        WELL,
        coupled(lj.ula(0.1)),
        0.0,
        8,
        num_chains=64,
        trackers=trackers,
        backend=ACCELERATOR,
    )


def minibatches():
    target = lj.Minibatch(lambda x, y: -((x - y) ** 2), jnp.negative, jnp.ones(99), batch_size=9)
    return lj.simulate(KEY, target, lj.ula(0.01), 0.0, 8, num_chains=64, backend=ACCELERATOR)


CALLS = {
    "mesh": over_mesh,
    "coupled": coupled_runs,
    "minibatch": minibatches,
    "sample, dense, with diagnostics": lambda: lj.sample(
        KEY, WELL, np.zeros(3), backend=ACCELERATOR
    ),
    "sample, low rank": lambda: lj.sample(
        KEY, WELL, np.zeros(600), num_chains=64, backend=ACCELERATOR
    ),
    "interpolate": lambda: lj.inference.interpolate(KEY, WELL, lj.Chains(jnp.ones(64)), 0.1),
    "certify": lambda: lj.certify(KEY, WELL, 0.0, step_size=0.1, num_steps=9, num_chains=64),
}


@pytest.mark.parametrize("name", CALLS)
def test_calls_lower(name):
    assert_lowers(CALLS[name])


GRID, TIMES = lj.flows.Grid((-9,), (9,), (128,)), (0.1, 0.2)


def argument(function, name):
    """A fair value, as a tracer, for each required argument of `flows` and `diagnostics`."""
    points = jax.random.normal(KEY, (64, 1))
    gaussian = lj.flows.Gaussian(points[0] / 9, jnp.eye(1))
    density = gaussian.density(GRID.points)
    values = {
        **dict.fromkeys(["initial_density", "density", "law", "p", "q"], density),
        **dict.fromkeys(["points", "particles", "samples", "other"], points),
        **dict.fromkeys(["step_size", "rate", "offset", "growth", "laplacian_bound"], 0.1),
        **dict.fromkeys(["num_steps", "num_groups"], 2),
        **dict.fromkeys(["function", "functional"], lambda x: 1 + jnp.sum(x**2)),
        "target": lj.Potential(lambda x: jnp.sum(x**2) / 2),
        "start": points[0] if function is lj.flows.gaussian_vi else gaussian,
        "quantiles": jnp.sort(points[:, 0]),
        "draws": jax.random.normal(KEY, (32, 16, 1)),
    }
    return (values | {"grid": GRID, "times": TIMES, "key": KEY, "count": 16})[name]


FUNCTIONS = {
    name: function
    for module in (lj.flows, lj.diagnostics)
    for name in module.__all__
    if not inspect.isclass(function := getattr(module, name))
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_flows_and_diagnostics_lower(name):
    function = FUNCTIONS[name]
    parameters = inspect.signature(function).parameters
    required = [name for name, x in parameters.items() if x.default is x.empty]
    required += ["grid"] * ("p" in required)

    def call():
        return function(**{name: argument(function, name) for name in required})

    if name in ("mean_exit_time", "spectral_gap"):
        # They solve on the host, and JAX lowers a callback only for a device that is present.
        assert "pure_callback" in str(jax.make_jaxpr(call)())
    else:
        assert_lowers(call)
