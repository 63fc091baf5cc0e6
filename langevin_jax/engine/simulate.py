"""`simulate`: validating the arguments, and running the host loop or the traced loop."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from langevin_jax.core.cores import get_core_count
from langevin_jax.core.errors import Interrupted, is_eager, validate_count
from langevin_jax.core.integrator import Integrator, validate_integrator_type
from langevin_jax.core.noise import validate_key
from langevin_jax.core.pytree import PyTree
from langevin_jax.core.structure import get_leading_size, is_number_list
from langevin_jax.core.target import Target, validate_precision, validate_target
from langevin_jax.core.tracing import trace_simulation
from langevin_jax.core.tracker import Tracker
from langevin_jax.core.user_data import parse_data
from langevin_jax.engine.backends.base import Backend
from langevin_jax.engine.backends.selection import PROBE_CHAIN_COUNT, Probe, select_backend
from langevin_jax.engine.backends.xla.backend import XlaBackend
from langevin_jax.engine.checkpoints import SavedState
from langevin_jax.engine.eager_simulation import EagerSimulation
from langevin_jax.engine.io.checkpointer import Checkpoint
from langevin_jax.engine.io.outputs import CallOutputs
from langevin_jax.engine.planning.execution_plan import RunOptions
from langevin_jax.engine.planning.memory import validate_memory
from langevin_jax.engine.planning.platform import find_platform
from langevin_jax.engine.run import Run
from langevin_jax.engine.simulation_io import SimulationDraws, SimulationSnapshots
from langevin_jax.engine.start import (
    Chains,
    RunState,
    SimulationInputs,
    get_devices,
    get_positions,
    get_structure,
    initialize_run,
    move_into_support,
    parse_start,
)
from langevin_jax.engine.state import validate_tracker_arrays
from langevin_jax.engine.step import ChainProgram, ChainState
from langevin_jax.engine.traced_loop import run_traced, scan_chunks
from langevin_jax.trackers.draws import Draws

MAX_STEPS = 10**9


def simulate(
    key: Array | None,
    target: Target,
    integrator: Integrator,
    start: Any,
    num_steps: int,
    *,
    num_chains: int | None = None,
    record_every: int | None = None,
    trackers: Mapping[str, Tracker] | None = None,
    chain_data: PyTree = None,
    mesh: Mesh | None = None,
    progress: bool | None = None,
    checkpoint: Checkpoint | None = None,
    stream_to: Any = None,
    precision: str = "highest",
    backend: str = "auto",
    block_size: int | None = None,
    threads: int | None = None,
) -> Run:
    """Run an integrator over many chains. It works under `jit`, `vmap` and, if unadjusted, `grad`.

    Args:
        key: A JAX key. When resuming from a state, the same key (or None) gives the paths of an
            uninterrupted run, and another key gives other paths.
        target: Such as `lj.Potential(U)`.
        integrator: Such as `lj.ula(0.01)`.
        start: One position (with `num_chains`), `lj.Chains(positions)`, an earlier `run.state`, or
            one from `lj.checkpoints.load`.
        num_steps: Steps for each chain, up to 10^9.
        num_chains: Needed if `start` is one position and there is no `chain_data`.
        record_every: Trackers record at this interval of steps in this call. Remaining steps are
            taken but not recorded. By default there is one record, at the end.
        trackers: A dict of trackers, whose results come back in `run.tracked`.
        chain_data: Arrays with a leading chain axis. Each chain's entry is the last argument of
            the target's function.
        mesh: Shard the chains over all its devices. By default, those that the start is on.
        progress: Whether an eager call shows a bar. By default it does after two seconds, in a
            terminal or a notebook.
        checkpoint: An `lj.Checkpoint`, to save during the call and to resume after a kill.
        stream_to: A new Zarr store for the records of `lj.Draws` trackers, instead of memory.
        precision: Of the target's products on an accelerator: "highest", "high" or "default".
        backend: "fused" runs many steps in one generated kernel, and "xla" compiles batched steps
            with XLA. "auto" uses the kernel on an NVIDIA GPU where it can. See `run.backend`.
        block_size: The maximum number of chains in a block. It changes no path.
        threads: The maximum number of CPU threads in an eager call. By default, one per core.

    Raises:
        DivergenceError: If a chain diverges or leaves the support. Under a JAX transformation
            nothing is raised: see `run.status`, `run.failed` and `run.check()`.
        Interrupted: On Ctrl-C, with the run so far.

    >>> import jax, jax.numpy as jnp, langevin_jax as lj
    >>> target = lj.Potential(lambda x: jnp.sum((x - 3) ** 2) / 2)
    >>> run = simulate(jax.random.key(0), target, lj.ula(0.1), jnp.ones(2), 200, num_chains=4096,
    ...                record_every=50, trackers={"moments": lj.Moments()})
    >>> run.position.shape, run.tracked["moments"].mean.shape
    ((4096, 2), (4, 2))
    """
    if key is not None or not isinstance(start, RunState | SavedState):
        validate_key(key)
    validate_target(target)
    validate_integrator(integrator, target)
    validate_precision(precision)
    num_steps, record_every, num_records = _parse_steps(num_steps, record_every)
    saved = start if isinstance(start, SavedState) else None
    start, num_chains = parse_start(Chains(saved.position) if saved else start, num_chains)
    devices, trackers = get_devices(mesh, start), _parse_trackers(trackers)
    chain_data, num_chains = _parse_chain_data(chain_data, num_chains)
    structure = get_structure(start)
    platform = find_platform(devices.mesh, (start, chain_data, target, key))
    validate_memory(
        f"{num_chains:,} chains of {structure.size:,} numbers",
        3 * num_chains * structure.size * structure.dtype.itemsize,
        "Use fewer chains, or more devices.",
        platform,
        devices,
    )
    eager = is_eager()
    outputs = CallOutputs(progress, checkpoint, stream_to)
    threads = get_core_count() if threads is None else validate_count("threads", threads)
    block_size = None if block_size is None else validate_count("block_size", block_size)
    streamed = _find_streamed_trackers(trackers) if outputs.is_streaming else ()
    integrator = integrator.astype(structure.dtype)
    target, integrator, trackers = trace_simulation(
        target, integrator, trackers, structure, chain_data, precision
    )
    inputs = SimulationInputs(None, target, integrator, trackers, start, chain_data)
    probe = Probe(
        _build_probe,
        inputs._replace(start=Chains(start.position)) if isinstance(start, RunState) else inputs,
        (num_chains, precision),
        num_chains,
        devices,
    )
    options = RunOptions(
        num_chains,
        num_records,
        precision,
        threads if eager else None,
        block_size,
        select_backend(backend, platform, probe),
        devices,
        streamed,
    )
    static_arguments: dict[str, Any] = {
        "options": options,
        "num_steps": num_steps,
        "record_every": record_every,
    }
    if saved:
        template_options = RunOptions(
            num_chains, 1, precision, None, None, XlaBackend(platform, "xla")
        )
        template = jax.eval_shape(
            lambda x: scan_chunks(x, template_options, 0, 1).state,
            inputs._replace(key=jax.random.key(0)),
        )
        start = saved.restore_state(template)
    if isinstance(start, RunState):
        validate_tracker_arrays(start, trackers)
    shared, per_chain = (key, target, integrator, trackers), (start, chain_data)
    if not eager:
        return devices.call_traced(
            functools.partial(run_traced, **static_arguments, requested=backend),
            SimulationInputs(*shared, *per_chain),
            num_chains,
        )
    if isinstance(start, RunState) and int(start.step) + num_steps > 2 * MAX_STEPS:
        raise ValueError(
            f"A run may take {2 * MAX_STEPS:,} steps in all. Continue from lj.Chains(run.position) "
            "with a new key."
        )

    def run_on_devices(arguments: tuple[Any, ...]) -> Run:
        simulation = EagerSimulation(SimulationInputs(*arguments), **static_arguments)
        return _run_eagerly(simulation, outputs)

    with outputs:
        return devices.call_eagerly(run_on_devices, shared, per_chain, num_chains).check()


def _build_probe(
    inputs: SimulationInputs, backend: Backend, num_chains: int, precision: str
) -> tuple[ChainProgram, ChainState]:
    """The call's program with its first few chains, as one block."""
    count = min(num_chains, PROBE_CHAIN_COUNT)
    per_chain = get_positions(inputs.start, num_chains), inputs.chain_data
    positions, chain_data = jax.tree.map(lambda x: x[:count], per_chain)
    start = Chains(move_into_support(inputs.target, positions))
    inputs = inputs._replace(key=jax.random.key(0), start=start, chain_data=chain_data)
    plan, (stack,), _ = initialize_run(
        *inputs, RunOptions(count, 1, precision, None, None, backend)
    )
    return inputs.create_program(plan), jax.tree.map(lambda x: x[0], stack)


def _run_eagerly(simulation: EagerSimulation, outputs: CallOutputs) -> Run:
    if not simulation.has_failed:
        outputs.run_loop(
            EagerSimulation.advance,
            simulation,
            simulation.program.plan.layout,
            simulation.first_slice_steps,
            SimulationSnapshots(simulation),
            SimulationDraws(simulation),
        )
    run = simulation.build_result()
    if simulation.is_interrupted and not simulation.has_failed:
        progress = f"after {simulation.step:,} of {simulation.total_steps:,} steps"
        raise Interrupted(progress, run.state, run)
    return run


def validate_integrator(integrator: Integrator, target: Target) -> None:
    """Raise unless `integrator` is an integrator that is compatible with `target`."""
    if validate_integrator_type(integrator).is_adjusted and not target.has_density:
        raise ValueError(
            f"{type(integrator).__name__} has a Metropolis step, which needs the exact density "
            f"that a {type(target).__name__} lacks. Use an unadjusted integrator, such as lj.ula."
        )
    integrator.validate_compatibility(target)


def _find_streamed_trackers(trackers: dict[str, Tracker]) -> tuple[str, ...]:
    if names := tuple(sorted(name for name, t in trackers.items() if isinstance(t, Draws))):
        return names
    raise ValueError('stream_to= needs something to write: add trackers={"draws": lj.Draws()}.')


def _parse_steps(num_steps: int, record_every: int | None) -> tuple[int, int, int]:
    num_steps = validate_count("num_steps", num_steps, least=0, most=MAX_STEPS)
    if record_every is None:
        return num_steps, max(num_steps, 1), 1
    record_every = validate_count("record_every", record_every)
    if record_every > num_steps:
        raise ValueError(
            f"record_every is {record_every}, so {num_steps} steps would give no record. Lower it, "
            "or leave it out for one record at the end."
        )
    return num_steps, record_every, num_steps // record_every


def _parse_chain_data(chain_data: PyTree, num_chains: int | None) -> tuple[PyTree, int]:
    if chain_data is not None:
        chain_data = parse_data(chain_data, "chain_data")
        chain_data = jax.tree.map(jnp.asarray, chain_data, is_leaf=is_number_list)
        count = get_leading_size(chain_data, "chain_data")
        if num_chains not in (None, count):
            raise ValueError(f"chain_data is for {count} chains, but there are {num_chains}.")
        num_chains = validate_count("The length of chain_data", count)
    if num_chains is None:
        raise ValueError(
            "The start is taken as ONE position, so num_chains= is needed. If it is a batch of "
            "starts, wrap it as lj.Chains(start)."
        )
    return chain_data, num_chains


def _parse_trackers(trackers: Any) -> dict[str, Tracker]:
    trackers = {} if trackers is None else trackers
    if isinstance(trackers, Mapping) and all(
        isinstance(name, str) and isinstance(tracker, Tracker) for name, tracker in trackers.items()
    ):
        return dict(trackers)
    raise TypeError(
        f'trackers must be a dict such as {{"moments": lj.Moments()}}, not {trackers!r}.'
    )
