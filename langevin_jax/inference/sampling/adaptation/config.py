"""The constants of warm-up. They are static, and `sample` does not expose them.

Step sizes, trajectory lengths and variances are in whitened coordinates, where a perfectly
preconditioned Gaussian target is a standard normal. `d` is the dimension of the position. An
inlier is a chain whose potential is at most the outlier threshold of `PhaseConfig`.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class StepSizeConfig:
    """Per-chain step sizes in the search phase, and one shared step size in refinement."""

    search_acceptance_rate: float = 0.7
    """Target acceptance probability of each chain in the search phase."""
    search_gain: float = 1.2
    """Change in a chain's log step size per unit of acceptance error."""
    min_acceptance_probability: float = 0.01
    """At or below this probability, `rejection_log_change` replaces the proportional change."""
    rejection_log_change: float = -1.5
    """Change in a chain's log step size after a near-certain rejection."""
    boundary_log_change: float = -0.5
    """Change in a chain's log step size after a trajectory that left the support."""
    max_search_step_size: float = 1.4
    """Upper bound in the search phase. Leapfrog on a standard normal is unstable above 2."""
    min_log_scale: float = -40
    """Lower bound on the log ratio of a chain's step size to the shared step size."""
    max_inlier_log_scale: float = 0.3
    """Upper bound on that ratio for an inlier."""
    max_outlier_log_scale: float = 3.0
    """Upper bound on that ratio for an outlier, which may be in a much flatter region."""
    search_tolerance_offset: float = 3
    """The search accept step ignores any decrease in potential beyond offset + scale sqrt(d)."""
    search_tolerance_scale: float = 2
    """See `search_tolerance_offset`."""
    search_rounding_epsilons: float = 4
    """The search accept step also ignores this many machine epsilons of the potential."""

    target_rejection_rate: float = 0.2
    """Initial target for the mean rejection probability in refinement."""
    non_gaussian_rejection_reduction: float = 0.4
    """Relative reduction of that target at a non-Gaussianity of 1."""
    divergence_penalty: float = 5
    """Additional rejections that one divergent trajectory counts as."""
    error_damping: float = 0.5
    """The relative error is (target - rate) / (target + error_damping * rate)."""
    refinement_gain: float = 0.2
    """Gain on that error when an iteration expects `reference_rejection_count` rejections."""
    reference_rejection_count: float = 6
    """The gain grows with the square root of the expected number of rejections."""
    gain_bounds: tuple[float, float] = (0.05, 0.4)
    """Minimum and maximum gain."""
    final_iteration_count: int = 4
    """The gain is multiplied by `final_gain_factor` in this many final iterations."""
    final_gain_factor: float = 0.5
    """See `final_iteration_count`."""
    acceptance_smoothing: float = 0.3
    """Weight of the latest trajectory in each chain's moving average of acceptance."""
    stuck_acceptance_rate: float = 0.1
    """Below this average, a chain's step size is multiplied by `stuck_scale_factor`."""
    stuck_scale_factor: float = 0.5
    """See `stuck_acceptance_rate`."""
    step_size_bounds: tuple[float, float] = (1e-20, 1e3)
    """Minimum and maximum shared step size in any phase."""


@dataclass(frozen=True)
class MetricConfig:
    """The samples that the metric is fitted to, and the schedule of the fits."""

    min_history_size: int = 512
    """Minimum number of samples, chains times iterations, in the history."""
    samples_per_dimension: int = 8
    """History samples per coordinate, and new samples per coordinate between two search fits."""
    search_window_divisor: int = 3
    """A search fit uses the last `iteration // search_window_divisor` iterations."""
    search_interval_divisor: int = 8
    """Search fits are at least `iteration // search_interval_divisor` iterations apart."""
    first_refinement_fit_divisor: int = 3
    """The first fit in refinement follows `remaining_iterations // divisor` iterations."""
    final_iteration_count: int = 2
    """No fit happens in this many final iterations, so that the step size can adapt."""
    bounded_hit_rate: float = 0.1
    """Above this boundary hit rate, the positions are assumed to cover the target."""
    power_iteration_count: int = 4
    """Power iterations on the principal direction after each fit."""
    max_score_mismatch: float = 0.25
    """The mismatch of whitened positions and gradients that is a non-Gaussianity of 1."""


@dataclass(frozen=True)
class PreconditionerConfig:
    """The structure of the metric, and the regularisation of its fit."""

    max_dense_dimension: int = 128
    """The metric is dense up to this dimension with any number of chains."""
    max_dense_dimension_with_many_chains: int = 512
    """It is dense up to this dimension with `chains_per_dense_dimension` chains per coordinate."""
    chains_per_dense_dimension: int = 4
    """See `max_dense_dimension_with_many_chains`."""
    rank: int = 16
    """A low-rank metric corrects this many wide and this many narrow directions."""
    min_branch_dimension: int = 32
    """Below this dimension, a matrix product costs less than a branch that skips it."""
    max_scale_ratio: float = 1.5
    """Upper bound on scale / position standard deviation if the positions cover the target."""
    max_search_scale_ratio: float = 30
    """The same bound if they may not cover it yet."""
    min_ridge: float = 1e-4
    """The ridge is (min_ridge + ridge_scale (d / sample_count)^2) times the mean variance."""
    ridge_scale: float = 0.1
    """See `min_ridge`."""
    norm_iteration_count: int = 8
    """Power iterations in an estimate of a spectral norm."""
    subspace_iteration_count: int = 3
    """Subspace iterations in an estimate of the principal components."""
    low_rank_stage_count: int = 3
    """Successive fits in the low-rank subspace, each of which corrects the previous one."""
    max_residual_condition: float = 2
    """Upper bound on the anisotropy that a low-rank fit is assumed to leave uncorrected."""


@dataclass(frozen=True)
class TrajectoryLengthConfig:
    """The integration time of a trajectory."""

    length_per_std: float = 1.7
    """Trajectory length in standard deviations of the principal direction."""
    non_gaussian_extension: float = 0.3
    """Relative increase of the length at a non-Gaussianity of 1."""
    min_variance: float = 0.25
    """Lower bound on one iteration's estimate of the principal variance."""
    search_smoothing: float = 0.5
    """Weight of that estimate in the geometric moving average, in the search phase."""
    refinement_smoothing: float = 0.2
    """The same weight in refinement."""
    search_iterations_per_leapfrog: int = 5
    """The search starts with one leapfrog step, and allows one more per this many iterations."""
    max_leapfrog_count: int = 1024
    """Upper bound on trajectory length / step size."""


@dataclass(frozen=True)
class BoundaryConfig:
    """The limit on the trajectory length where trajectories leave the support."""

    max_hit_rate: float = 0.4
    """If a larger fraction of inliers leaves the support, the limit shrinks by the excess."""
    length_growth: float = 1.1
    """Otherwise the limit grows by this factor per iteration."""
    smoothing: float = 0.2
    """Weight of the latest iteration in the moving average of the hit rate."""


@dataclass(frozen=True)
class PhaseConfig:
    """Outliers, the stationarity test that ends the search, and the length of refinement."""

    outlier_offset: float = 20
    """An outlier's potential exceeds the median by more than offset + per_dimension * d."""
    outlier_offset_per_dimension: float = 3
    """A mode that high has mass only if it is exp(3) = 20 times wider in every direction."""
    restart_interval: int = 64
    """Search iterations between restarts of the outliers from inliers."""

    std_per_absolute_deviation: float = 1.25
    """sqrt(pi / 2), which converts a normal's mean absolute deviation to its standard deviation."""
    potential_tolerance: float = 0.15
    """Allowed change of the median potential, in standard deviations of the potential."""
    potential_standard_errors: float = 3
    """Standard errors that are added to `potential_tolerance`."""
    virial_tolerance: float = 0.3
    """Allowed relative deviation of the virial from 1."""
    virial_standard_errors: float = 4
    """Standard errors that are added to `virial_tolerance`."""
    bounded_hit_rate: float = 0.02
    """Above this boundary hit rate any low virial passes, since a boundary term lowers it."""
    min_stationary_iterations: int = 3
    """The search ends at a stationary count of minimum + iteration // divisor."""
    stationary_divisor: int = 8
    """See `min_stationary_iterations`."""
    min_stationary_iterations_with_outliers: int = 10
    """The minimum while there are outliers, which need more iterations to equilibrate."""
    stationary_divisor_with_outliers: int = 3
    """The divisor while there are outliers."""

    initial_smoothing: float = 0.6
    """Initial weight of the latest median potential in its moving average."""
    smoothing_decay_iterations: float = 16
    """That weight is divided by 1 + iteration / smoothing_decay_iterations."""
    min_smoothing: float = 0.05
    """Lower bound on that weight."""
    reset_std_count: float = 10
    """The average is reset to a median that is this many standard deviations away."""

    refinement_sample_count: int = 640
    """Minimum chains times iterations in the first refinement, within `refinement_bounds`."""
    refinement_bounds: tuple[int, int] = (4, 60)
    """Bounds on the iteration count that `refinement_sample_count` implies."""
    refinement_divisor: int = 2
    """Refinement also takes at least `search iterations // refinement_divisor` iterations."""


@dataclass(frozen=True)
class FailureConfig:
    """Detection of improper targets and of precision loss."""

    divergence_threshold: float = 1e17
    """The chains have diverged if the median |position| or -potential exceeds this."""
    stall_rounding_multiple: float = 100
    """An iteration stalls if the potential changes by under multiple * rounding error + offset."""
    stall_offset: float = 1e3
    """See `stall_rounding_multiple`. It applies only where rounding invalidates the accept step."""
    max_stalled_iterations: int = 30
    """Warm-up fails after more consecutive stalled iterations than this."""
    divergence_potential_ratio: float = 100
    """A stall is a divergence if the median potential is below -ratio * |initial median|."""


@dataclass(frozen=True)
class RestartConfig:
    """The additional refinement after a round that fails its convergence checks."""

    min_iterations: int = 16
    """It takes as many iterations as all previous warm-up, and at least this many."""
    first_fit_delay: int = 8
    """Iterations before its first fit of the metric."""
    unstable_rejection_factor: float = 0.4
    """Factor on the target rejection rate after divergences or a failed Stein identity."""
    min_rejection_rate: float = 0.005
    """Lower bound on the target rejection rate."""


@dataclass(frozen=True)
class AdaptationConfig:
    """All the constants of warm-up, by component."""

    step_size: StepSizeConfig = StepSizeConfig()
    metric: MetricConfig = MetricConfig()
    preconditioner: PreconditionerConfig = PreconditionerConfig()
    trajectory_length: TrajectoryLengthConfig = TrajectoryLengthConfig()
    boundary: BoundaryConfig = BoundaryConfig()
    phase: PhaseConfig = PhaseConfig()
    failure: FailureConfig = FailureConfig()
    restart: RestartConfig = RestartConfig()
    subsample_size: int = 64
    """Maximum number of chains that devices exchange, for medians and for restarts."""


CONFIG = AdaptationConfig()
