"""The names under which a checkpoint stores the state of `sample`. See `engine.io.schema`."""

from langevin_jax.engine.io.format_1 import Arrays, register_upgrade
from langevin_jax.engine.io.schema import INLINE, register_fields
from langevin_jax.inference.sampling.adaptation.boundary import BoundaryState
from langevin_jax.inference.sampling.adaptation.failure import FailureState
from langevin_jax.inference.sampling.adaptation.history import History
from langevin_jax.inference.sampling.adaptation.kernel import ScaledState, TunableKernel
from langevin_jax.inference.sampling.adaptation.metric import MetricState
from langevin_jax.inference.sampling.adaptation.phase import PhaseState
from langevin_jax.inference.sampling.adaptation.preconditioner import FittedDense, FittedLowRank
from langevin_jax.inference.sampling.adaptation.step_size import StepSizeState
from langevin_jax.inference.sampling.adaptation.trajectory_length import TrajectoryLengthState
from langevin_jax.inference.sampling.adaptation.warmup import AdaptationState
from langevin_jax.inference.sampling.draw_buffer import DrawBuffer, DrawRecords, GradientSums
from langevin_jax.inference.sampling.ensemble import Ensemble
from langevin_jax.inference.sampling.rounds import RoundState
from langevin_jax.inference.sampling.sampler import Sampler, SamplerState
from langevin_jax.inference.sampling.transition_counts import TransitionCounts

_FORMAT_1_ADAPTATION_NAMES = {
    "calm": "stationary_iteration_count",
    "settled_at": "equilibration_iteration",
    "remaining": "remaining_iteration_count",
    "next_fit": "next_fit_iteration",
    "first_level": "initial_median_potential",
    "level": "median_potential",
    "roughness": "non_gaussianity",
    "reach": "max_trajectory_length",
    "edges": "boundary_hit_rate",
    "stalled": "stalled_iteration_count",
}


def upgrade_format_1(arrays: Arrays) -> Arrays:
    """Format 1 stored only a `SamplerState`, with the adaptation state under `state/tuner/`."""

    def upgrade_path(path: str) -> str:
        if (name := path.removeprefix("state/tuner/")) == path:
            return path
        return f"state/adaptation/{_FORMAT_1_ADAPTATION_NAMES.get(name, name)}"

    return {upgrade_path(path): array for path, array in arrays.items()}


def register_stored_names() -> None:
    register_upgrade("sample", upgrade_format_1)

    # `posterior.state`
    register_fields(
        SamplerState,
        position="position",
        step="step",
        kernel="kernel",
        adaptation="adaptation",
        thinning="thinning",
    )
    register_fields(TunableKernel, is_searching="is_searching")
    register_fields(FittedDense, inverse="inverse")
    register_fields(FittedLowRank, basis="basis", core="core", inverse_core="inverse_core")
    register_fields(
        AdaptationState,
        progress=INLINE,
        step_size=INLINE,
        metric=INLINE,
        trajectory_length=INLINE,
        boundary=INLINE,
        failure=INLINE,
    )
    register_fields(
        PhaseState,
        iteration="iteration",
        is_searching="is_searching",
        stationary_iteration_count="stationary_iteration_count",
        refinement_start="equilibration_iteration",
        remaining_iterations="remaining_iteration_count",
        smoothed_potential="median_potential",
    )
    register_fields(
        StepSizeState, acceptance_rates="acceptance", target_rejection_rate="rejection_rate"
    )
    register_fields(
        MetricState,
        history="history",
        next_fit_iteration="next_fit_iteration",
        principal_direction="direction",
        non_gaussianity="non_gaussianity",
    )
    register_fields(TrajectoryLengthState, principal_variance="variance")
    register_fields(
        BoundaryState, hit_rate="boundary_hit_rate", max_trajectory_length="max_trajectory_length"
    )
    register_fields(
        FailureState,
        initial_potential="initial_median_potential",
        stalled_iteration_count="stalled_iteration_count",
        status="status",
    )
    register_fields(
        History,
        positions="positions",
        gradients="gradients",
        potentials="potentials",
        iterations="iterations",
    )

    # A call in progress
    register_fields(
        RoundState,
        sampler="sampler",
        transition_counts="transition_counts",
        warmup_gradient_limit="warmup_gradient_limit",
        draw_count="draw_count",
        trajectories_since_draw="trajectories_since_draw",
        trajectory_count="trajectory_count",
        gradient_count="gradient_count",
    )
    register_fields(
        Sampler,
        ensemble=INLINE,
        adaptation="adaptation",
        thinning="thinning",
        gradient_count="gradient_count",
    )
    register_fields(Ensemble, plan="plan", stack="chains", kernel="kernel", step="step")
    register_fields(ScaledState, step_size_scale="step_size_scale")
    register_fields(
        TransitionCounts,
        accepted="accepted",
        divergent="divergent",
        left_support="left_support",
        nonfinite_gradient="nonfinite_gradient",
        precision_loss="precision_loss",
    )
    register_fields(DrawBuffer, records=INLINE, gradient_sums="gradient_sums")
    register_fields(
        DrawRecords, positions="vectors", potentials="potentials", divergence_counts="divergences"
    )
    register_fields(
        GradientSums, count="count", origin="origin", gradient_sum="total", virial_sum="moment"
    )
