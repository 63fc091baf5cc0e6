"""`sample`: validating the arguments, and running the host loop or the traced loop."""

import functools
import math
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh

from langevin_jax.core.errors import is_eager, validate_count, validate_positive
from langevin_jax.core.half_precision import validate_potential_dtype
from langevin_jax.core.noise import validate_key
from langevin_jax.core.target import Target, validate_precision, validate_target
from langevin_jax.core.tracing import trace_target
from langevin_jax.engine.backends.base import Backend
from langevin_jax.engine.backends.selection import PROBE_CHAIN_COUNT, Probe, select_backend
from langevin_jax.engine.checkpoints import SavedState
from langevin_jax.engine.io.checkpointer import Checkpoint
from langevin_jax.engine.io.outputs import CallOutputs
from langevin_jax.engine.io.progress import choose_first_slice_steps
from langevin_jax.engine.planning.memory import validate_memory
from langevin_jax.engine.planning.platform import Platform, find_platform
from langevin_jax.engine.sharding import Devices
from langevin_jax.engine.simulate import MAX_STEPS
from langevin_jax.engine.start import (
    Chains,
    RunOptions,
    get_devices,
    get_positions,
    get_structure,
    move_into_support,
    parse_start,
)
from langevin_jax.engine.step import ChainProgram, ChainState
from langevin_jax.inference.sampling.derived import add_derived_draws, validate_derived_memory
from langevin_jax.inference.sampling.draw_batches import prepare_draws
from langevin_jax.inference.sampling.driver import EagerSampling, SamplingInputs, sample_traced
from langevin_jax.inference.sampling.ensemble import Ensemble
from langevin_jax.inference.sampling.posterior import Posterior
from langevin_jax.inference.sampling.sampler import Sampler, SamplerState
from langevin_jax.inference.sampling.sampling_io import SamplingDraws, SamplingSnapshots

CPU_CHAINS = 64
ACCELERATOR_CHAINS = 2048
TARGET_ESS = 2000
DRAWS_PER_ESS = 3
MIN_DRAWS = 32
PROBE_STEP_SIZE = 1e-3
COST_SAFETY_FACTOR = 8
"""The layout's estimate of a step's work omits the metric and the adaptation."""


def sample(
    key: Array,
    target: Target,
    start: Any,
    *,
    num_chains: int | None = None,
    num_draws: int | None = None,
    target_ess: float | None = None,
    max_steps: int = 100_000,
    mesh: Mesh | None = None,
    progress: bool | None = None,
    checkpoint: Checkpoint | None = None,
    stream_to: Any = None,
    precision: str = "highest",
    backend: str = "auto",
) -> Posterior:
    """Draws from the target, with nothing to tune and no step-size bias.

    The chains tune the step size, metric and trajectory length of `lj.malt` together, then draw
    with that kernel fixed. It continues with more thinning until the draws pass every
    check. Under `jit` and `vmap`, `posterior.status` and `posterior.check()` report the outcome.

    Args:
        key: A JAX key.
        target: Such as `lj.LogDensity(logp, data)`.
        start: One position, around which the chains are spread; `lj.Chains(positions)`; a
            `run.state`; or `posterior.state`, saved or not, for more draws with no second warm-up.
        num_chains: At least 4. By default 64 on a CPU and up to 2,048 on an accelerator.
        num_draws: For each chain. By default, enough for `target_ess`.
        target_ess: The bulk and tail effective sample size required for every parameter. By default
            2,000, or a third of all the draws if `num_draws` makes that fewer.
        max_steps: The budget of gradients for each chain. If it is exhausted, `converged` is false.
        mesh: As for `simulate`.
        progress: As for `simulate`. The bar counts each chain's gradients.
        checkpoint: An `lj.Checkpoint`, to save during the call and to resume after a kill.
        stream_to: A new Zarr store, to which draws are written as they are made. They also stay in
            memory, for the diagnostics.
        precision: As for `simulate`.
        backend: As for `simulate`.

    >>> import jax, langevin_jax as lj
    >>> target = lj.Potential(lambda x: x["rate"] - 2 * jax.numpy.log(x["rate"]),
    ...                       constraints={"rate": lj.positive})
    >>> posterior = sample(jax.random.key(0), target, {"rate": 1.0})
    >>> bool(posterior.converged), round(float(posterior.draws["rate"].mean()))
    (True, 3)
    """
    validate_key(key)
    if not validate_target(target).has_density or target.is_time_dependent:
        raise ValueError(
            f"sample has a Metropolis step, which needs the fixed, exact density that a "
            f"{type(target).__name__} lacks. Use lj.simulate with an unadjusted integrator."
        )
    validate_precision(precision)
    previous = start if isinstance(start, SamplerState | SavedState) else None
    devices = get_devices(mesh, start)
    start, num_chains = parse_start(Chains(previous.position) if previous else start, num_chains)
    structure = get_structure(start)
    platform = find_platform(devices.mesh, (start, target, key))
    num_chains = (
        _choose_num_chains(structure.size, devices, platform) if num_chains is None else num_chains
    )
    if num_chains < 4:
        raise ValueError(
            f"num_chains is {num_chains}, but tuning and diagnostics need at least 4. For one "
            "chain, use lj.simulate."
        )
    num_draws, target_ess = _parse_draws(num_draws, target_ess, num_chains)
    max_steps = validate_count("max_steps", max_steps, least=2 * num_draws, most=MAX_STEPS)
    validate_memory(
        f"{num_draws:,} draws of {num_chains:,} chains in {structure.size:,} dimensions",
        5 * num_draws * num_chains * structure.size * structure.dtype.itemsize,
        "Lower num_draws or num_chains.",
        platform,
    )
    target = trace_target(target, structure.abstract(), precision=precision)
    validate_potential_dtype(target)
    validate_derived_memory(target, structure, num_draws * num_chains, platform)
    probe = Probe(_build_probe, (target, start), (num_chains, precision), num_chains, devices)
    selected = select_backend(backend, platform, probe)
    # A CPU runs its chains as one block, whose kernels XLA can split among cores.
    block_size = math.ceil(num_chains / devices.count) if selected.platform.is_cpu else None
    options = RunOptions(num_chains, 1, precision, None, block_size, selected, devices)
    if isinstance(previous, SavedState):
        template_options = RunOptions(num_chains, 1, precision, None, num_chains, selected)
        previous = previous.restore_state(
            _create_initial_state.eval_shape(key, target, start, template_options)
        )
    inputs = SamplingInputs(
        key, target, np.float32(target_ess), np.int32(max_steps), previous or start
    )
    outputs = CallOutputs(progress, checkpoint, stream_to)
    if not is_eager():
        traced = functools.partial(sample_traced, options=options, num_draws=num_draws)
        return devices.call_traced(
            lambda x: add_derived_draws(x.target, traced(x)), inputs, num_chains
        )

    def run_on_devices(arguments: tuple[Any, ...]) -> Posterior:
        sampling = EagerSampling(SamplingInputs(*arguments), options, num_draws)
        layout = sampling.ensemble.plan.layout
        outputs.run_loop(
            EagerSampling.advance,
            sampling,
            layout,
            choose_first_slice_steps(layout.work, COST_SAFETY_FACTOR),
            SamplingSnapshots(sampling, outputs.is_streaming),
            SamplingDraws(sampling),
        )
        return sampling.build_result()

    with outputs:
        return devices.call_eagerly(run_on_devices, inputs[:-1], inputs[-1:], num_chains).check()


def _build_probe(
    inputs: tuple[Target, Any], backend: Backend, num_chains: int, precision: str
) -> tuple[ChainProgram, ChainState]:
    """The call's program with its first few chains, as one block."""
    target, start = inputs
    start = Chains(move_into_support(target, get_positions(start, num_chains)))
    options = RunOptions(num_chains, 1, precision, None, None, backend)
    ensemble = Ensemble.create(jax.random.key(0), target, start, options)
    # Several short leapfrog steps exercise the whole trajectory, and are stable on most targets.
    kernel = ensemble.kernel
    kernel = kernel.replace(
        step_size=kernel.step_size * PROBE_STEP_SIZE, duration=kernel.duration * 3 * PROBE_STEP_SIZE
    )
    program, stack = prepare_draws(ensemble.replace(kernel=kernel), target)
    return program, jax.tree.map(lambda x: x[0, :PROBE_CHAIN_COUNT], stack)


def _choose_num_chains(size: int, devices: Devices, platform: Platform) -> int:
    if platform.is_cpu:
        return devices.count * math.ceil(CPU_CHAINS / devices.count)
    per_device = np.clip(2 ** math.floor(math.log2(2**21 / size)), CPU_CHAINS, ACCELERATOR_CHAINS)
    return devices.count * max(math.ceil(per_device / devices.count), CPU_CHAINS)


def _parse_draws(num_draws: int | None, target_ess: Any, num_chains: int) -> tuple[int, float]:
    if target_ess is not None:
        validate_positive("target_ess", target_ess)
    required_ess = float(TARGET_ESS if target_ess is None else target_ess)
    if num_draws is None:
        return max(
            MIN_DRAWS, 16 * math.ceil(DRAWS_PER_ESS * required_ess / num_chains / 16)
        ), required_ess
    num_draws = validate_count("num_draws", num_draws, least=4)
    if target_ess is None:
        return num_draws, min(required_ess, num_chains * num_draws / DRAWS_PER_ESS)
    if 1.5 * required_ess > num_chains * num_draws:
        raise ValueError(
            f"{num_chains} chains of {num_draws} draws cannot reach an ESS of "
            f"{required_ess:,.0f} for every parameter. Raise num_draws, or leave it out."
        )
    return num_draws, required_ess


@functools.partial(jax.jit, static_argnames="options")
def _create_initial_state(
    key: Array, target: Target, start: Chains, options: RunOptions
) -> SamplerState:
    return Sampler.create(key, target, start, options).get_state(target)
