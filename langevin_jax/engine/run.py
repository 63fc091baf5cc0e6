"""The result of a simulation, and the errors that it raises when chains fail."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from langevin_jax.core.errors import DivergenceError, Status, format_truncated_list, mask_with_nan
from langevin_jax.core.pytree import PyTree, pytree_dataclass
from langevin_jax.core.rounding import USE_FLOAT64
from langevin_jax.engine.backends.base import BackendReport
from langevin_jax.engine.chunks import RecordBuffers
from langevin_jax.engine.io.schema import get_integrator_kind, get_tracker_kind
from langevin_jax.engine.planning.step_plan import StepPlan
from langevin_jax.engine.resolution import is_noise_below_spacing
from langevin_jax.engine.sharding import to_host
from langevin_jax.engine.state import RunState, identify_tracker_functions
from langevin_jax.engine.step import NO_FAILURE_STEP, ChainProgram, ChainState


@pytree_dataclass
class Run:
    """What `simulate` returns.

    Attributes:
        state: Pass it as a start to resume.
        tracked: Each tracker's result, under its name.
        steps: The step count at each record, (record,).
        invalid_proposals: Proposals rejected for not being finite, (chain,).
        status: A `Status`.
        backend_report: What `backend` shows.
    """

    state: RunState
    tracked: dict[str, Any]
    steps: Array
    invalid_proposals: Array
    status: Array
    backend_report: BackendReport

    @property
    def backend(self) -> str:
        """It starts with "fused" or "xla", and gives the reason for that back end."""
        return str(self.backend_report)

    @property
    def position(self) -> PyTree:
        """The last positions, each leaf (chain, ...); NaN for chains that failed."""
        return self.state.position

    @property
    def failed(self) -> Array:
        """Which chains failed, (chain,)."""
        return self.state.failed_at != NO_FAILURE_STEP

    def check(self) -> "Run":
        """Raise if the run failed. Call it on the result of a `jit` or `vmap`."""
        if np.any(np.asarray(self.status)):
            raise_failure(np.asarray(self.status), to_host(self.state.failed_at), self)
        return self


def raise_failure(status: np.ndarray, failed_at: np.ndarray, result: Any) -> None:
    """Raise the error for the first failure in a result that may be batched."""
    index = tuple(np.argwhere(status)[0])
    batch_label = f" (in entry {format_truncated_list(index)} of the batch)" if index else ""
    chains = np.flatnonzero(failed_at[index] != NO_FAILURE_STEP)
    chains_label = (
        f"{len(chains):,} of {failed_at.shape[-1]:,} chains{batch_label}, numbered "
        f"{format_truncated_list(chains)}"
    )
    if status[index] == Status.BAD_SETTING:
        raise ValueError(
            f"The integrator has a bad setting{batch_label}, given directly or by a schedule. The "
            "step size, temperature and friction must be finite and not negative, the metric "
            "positive definite, and the temperature of a Metropolis step positive."
        )
    if status[index] == Status.BAD_START:
        raise ValueError(
            "The position, the potential or its gradient is not finite at the start of "
            f"{chains_label}. Start inside the support (and strictly inside any constraints), and "
            "check the data for NaN."
        )
    if status[index] == Status.ROUNDING:
        raise ValueError(
            f"Rounding error invalidates {chains_label}. Either the potential is too large for "
            "the accept step: drop its constant terms. Or a coordinate is too large for a step's "
            "noise: centre it, check that the step size does not make it diverge, or set "
            f"temperature=0 to optimise. Or {USE_FLOAT64}."
        )
    if status[index] == Status.DIVERGED:
        step = int(failed_at[index].min())
        raise DivergenceError(
            f"{chains_label}, diverged or left the support, the first by step {step:,}. Likely "
            "causes: the step size is too large; the sign is reversed (a log density needs "
            "lj.LogDensity, not lj.Potential); or a bounded parameter needs constraints=. The "
            "error's `.run` holds the run so far.",
            chains,
            step,
            result,
        )


def finalize_run(
    program: ChainProgram,
    chain_states: ChainState,
    buffers: RecordBuffers,
    step_plan: StepPlan,
    num_records: int,
    completed_steps: Any,
) -> Run:
    """`completed_steps` is less than planned after a failure or an interrupt."""
    plan = program.plan
    final_step = plan.first_step + completed_steps
    steps = plan.first_step + step_plan.record_steps(num_records)
    context = program.get_run_context(final_step)

    settings = program.sample_schedules(final_step)
    has_valid_settings = jax.vmap(lambda integrator: integrator.is_valid())(settings).all()
    is_invalid = ~has_valid_settings | chain_states.has_precision_loss.any()
    # With a minibatch, the gradient's noise may dominate the integrator's.
    if not jax.tree.leaves(program.target.noise()):
        is_invalid |= (completed_steps > 0) & is_noise_below_spacing(settings, chain_states.state)
    first_failure_step = chain_states.failed_at.min()
    status = jnp.select(
        [
            ~has_valid_settings,
            first_failure_step == plan.first_step,
            first_failure_step != NO_FAILURE_STEP,
            is_invalid,
        ],
        [
            np.int32(s)
            for s in (Status.BAD_SETTING, Status.BAD_START, Status.DIVERGED, Status.ROUNDING)
        ],
        np.int32(Status.OK),
    )
    failed_at = jnp.where(
        (first_failure_step == NO_FAILURE_STEP) & is_invalid, final_step, chain_states.failed_at
    )
    records = mask_with_nan(~is_invalid & (steps < first_failure_step), buffers.records)
    per_chain_records = jax.tree.map(lambda x: x[: plan.layout.num_chains], buffers.kept)
    per_chain_records = mask_with_nan(~is_invalid & (steps < failed_at[:, None]), per_chain_records)
    state = build_run_state(program, chain_states.replace(failed_at=failed_at), buffers, final_step)
    tracked = {
        name: program.trackers[name].finish(records[name], per_chain_records[name], context)
        for name in per_chain_records
    }
    report = BackendReport(plan.backend.description)
    return Run(state, tracked, steps, chain_states.invalid_proposals, status, report)


def build_run_state(
    program: ChainProgram, chain_states: ChainState, buffers: RecordBuffers, step: Array
) -> RunState:
    positions = jax.vmap(program.get_run_context(step).target.position)(chain_states.state.position)
    return RunState(
        mask_with_nan(chain_states.failed_at == NO_FAILURE_STEP, positions),
        step,
        program.plan.key,
        chain_states.state,
        chain_states.failed_at,
        chain_states.tracker_states,
        buffers.carries,
        *identify_tracker_functions(program.trackers, chain_states.tracker_states, buffers.carries),
        get_integrator_kind(program.integrator),
        tuple((name, get_tracker_kind(tracker)) for name, tracker in program.trackers.items()),
    )
