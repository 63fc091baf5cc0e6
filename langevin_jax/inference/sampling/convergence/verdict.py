"""The convergence checks on a round, and the settings of the next round if they fail."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from langevin_jax.core.errors import Status
from langevin_jax.core.pytree import pytree_dataclass
from langevin_jax.diagnostics import Diagnostics
from langevin_jax.inference.sampling.adaptation.warmup import restart_adaptation
from langevin_jax.inference.sampling.convergence.quantiles import (
    compute_mean_square_quantile,
    compute_student_quantile,
)
from langevin_jax.inference.sampling.rounds import RoundResult
from langevin_jax.inference.sampling.sampler import Sampler
from langevin_jax.inference.sampling.summary import is_constant

FALSE_POSITIVE_RATE = 2e-3
"""The probability that a statistical check fails on a correct run, over all parameters together."""
STUDENT_INFLATION = 1.2
"""Factor on the t threshold, because means of skewed terms have heavier tails than Student's t."""
MAX_DIVERGENCE_RATE = 4e-3
"""The limit with no thinning. With slower mixing, the same rate can hide more mass."""
MAX_NONFINITE_GRADIENT_RATE = 1e-3
"""The limit on the fraction of trajectories rejected only for a non-finite gradient."""
MAX_PRECISION_LOSS_RATE = 0.5
"""The limit on the fraction of accept steps that rounding error invalidates."""
MIN_ESS_PER_CHAIN = 8
"""Without it, thousands of chains would reach `target_ess` without moving."""
PREFERRED_SUPERCHAIN_COUNT = 8
MAX_SUPERCHAIN_COUNT = 64

ESS_SAFETY_FACTOR = 1.3
"""The thinning grows by this factor times required ESS / observed ESS, within the next bounds."""
MIN_THINNING_GROWTH = 1.5
MAX_THINNING_GROWTH = 4
"""A round whose ESS is too small by more than this factor is discarded as warm-up."""
MIN_BUDGET_MULTIPLE = 1.5
"""Another round needs a remaining budget of this many times the last round's gradient count."""


@pytree_dataclass
class Verdict:
    """The checks behind `converged`. A flag is true where its check FAILS.

    Attributes:
        required_ess: The minimum for both bulk and tail ESS.
        least_ess: The smallest bulk or tail ESS over all parameters.
        few_draws: For each entry of the flattened draws: the ESS is too small, or a chain is stuck.
        chains_differ: For each entry: R-hat or nested R-hat is larger than `required_ess` explains.
        drifts: For each unconstrained coordinate: the two halves of the draws differ.
        lingers: For each unconstrained coordinate: a chain's long excursion in a tail makes the
            variance uncertain.
        breaks_stein: For each unconstrained coordinate: a Stein identity fails. It is never set if
            a trajectory left the support, because the identities do not hold with a boundary.
        divergence_rate: The fraction of trajectories that diverged.
        diverges: `divergence_rate` is too large.
        lacks_gradient: Trajectories reached a region with mass where the gradient is not finite.
        status: The resulting `Status`.
    """

    required_ess: Array
    least_ess: Array
    few_draws: Array
    chains_differ: Array
    drifts: Array
    lingers: Array
    breaks_stein: Array
    divergence_rate: Array
    diverges: Array
    lacks_gradient: Array
    status: Array


def choose_superchain_count(num_chains: int) -> int | None:
    """Return the number of groups for nested R-hat, or None if `num_chains` has no usable divisor.

    That is the divisor nearest to `PREFERRED_SUPERCHAIN_COUNT` with at least two chains per group.
    """
    candidates = range(2, min(num_chains // 2, MAX_SUPERCHAIN_COUNT) + 1)
    divisors = [count for count in candidates if num_chains % count == 0]
    return min(
        divisors, key=lambda count: abs(np.log(count / PREFERRED_SUPERCHAIN_COUNT)), default=None
    )


def check_convergence(
    result: RoundResult, diagnostics: Diagnostics, sampler: Sampler, target_ess: Any
) -> Verdict:
    """Run every check on a round.

    Args:
        result: The round's draws and statistics.
        diagnostics: Of the draws, with each field flattened to one vector.
        sampler: The state after the round.
        target_ess: The minimum bulk and tail ESS of every parameter.
    """
    chain_count, draw_count = result.potentials.shape
    stationarity, counts = result.stationarity, result.transition_counts
    dimension, dtype = stationarity.stein_statistic.size, stationarity.stein_statistic.dtype
    required_ess = jnp.maximum(target_ess, chain_count * min(MIN_ESS_PER_CHAIN, draw_count / 4))
    ess = jnp.nan_to_num(jnp.minimum(diagnostics.ess_bulk, diagnostics.ess_tail))
    # A constraint may fix entries, such as a correlation matrix's diagonal, but no more of them
    # than the constrained space has extra dimensions.
    is_fixed = is_constant(diagnostics.mean, diagnostics.sd)
    is_fixed &= is_fixed.sum() <= ess.size - dimension
    ess = jnp.where(is_fixed, jnp.inf, ess)
    significance = FALSE_POSITIVE_RATE / max(ess.size, dimension)

    def compute_rhat_threshold(group_count: int) -> Array:
        """At stationarity, R-hat^2 - 1 is `group_count` / ESS times a mean of squared normals."""
        quantile = compute_mean_square_quantile(group_count - 1, significance)
        return jnp.sqrt(1 + group_count / required_ess * quantile)

    has_large_rhat = diagnostics.rhat > compute_rhat_threshold(2 * chain_count)
    if superchain_count := choose_superchain_count(chain_count):
        has_large_rhat |= diagnostics.nested_rhat > compute_rhat_threshold(superchain_count)
    # Each check has two two-sided tests per coordinate.
    t_quantile = compute_student_quantile(chain_count - 1, FALSE_POSITIVE_RATE / (4 * dimension))
    t_threshold = STUDENT_INFLATION * t_quantile
    square_quantile = compute_mean_square_quantile(chain_count - 1, significance)
    has_boundary = counts.left_support.sum() > 0
    flags = {
        "few_draws": ~(ess >= required_ess),
        "chains_differ": has_large_rhat & ~is_fixed,
        "drifts": stationarity.drift_statistic > t_threshold,
        "lingers": stationarity.square_ess * square_quantile < required_ess,
        "breaks_stein": (stationarity.stein_statistic > t_threshold) & ~has_boundary,
    }

    transition_count = chain_count * jnp.maximum(result.trajectory_count, 1).astype(dtype)
    divergence_rate = counts.divergent.sum() / transition_count
    diverges = divergence_rate > MAX_DIVERGENCE_RATE / jnp.sqrt(sampler.thinning)
    lacks_gradient = (
        counts.nonfinite_gradient.sum() > MAX_NONFINITE_GRADIENT_RATE * transition_count
    )
    has_failed_check = jnp.concatenate(list(flags.values())).any() | diverges | lacks_gradient
    has_precision_loss = counts.precision_loss.sum() > MAX_PRECISION_LOSS_RATE * transition_count
    has_precision_loss |= stationarity.has_precision_loss.any()
    status = jnp.where(has_precision_loss, Status.ROUNDING, has_failed_check * Status.NOT_CONVERGED)
    warmup_status = sampler.adaptation.status
    return Verdict(
        required_ess=required_ess,
        least_ess=ess.min(),
        **flags,
        divergence_rate=divergence_rate,
        diverges=diverges,
        lacks_gradient=lacks_gradient,
        status=jnp.where(warmup_status != Status.OK, warmup_status, status).astype(np.int32),
    )


def should_run_next_round(
    sampler: Sampler, result: RoundResult, verdict: Verdict, max_steps: Array
) -> Array:
    """Return whether another round could converge, and fits in the budget `max_steps`."""
    has_budget = max_steps - sampler.gradient_count > MIN_BUDGET_MULTIPLE * result.gradient_count
    return (verdict.status == Status.NOT_CONVERGED) & has_budget & ~verdict.lacks_gradient


def prepare_next_round(sampler: Sampler, verdict: Verdict) -> Sampler:
    """Return the sampler for another round, with more thinning.

    If the run was only too short, the kernel stays fixed and the run is extended. Otherwise its
    draws count as warm-up, and the kernel is adapted again.
    """
    ess_ratio = verdict.required_ess / jnp.maximum(verdict.least_ess, 1)
    is_unstable = verdict.diverges | verdict.breaks_stein.any()
    should_adapt = is_unstable | (ess_ratio > MAX_THINNING_GROWTH) | verdict.drifts.any()
    min_growth = jnp.where(is_unstable, 1, MIN_THINNING_GROWTH)
    growth = jnp.clip(ESS_SAFETY_FACTOR * ess_ratio, min_growth, MAX_THINNING_GROWTH)
    # An extended run keeps a subset of its draws, so its thinning grows by an integer factor.
    growth = jnp.where(should_adapt, growth, jnp.ceil(growth))
    return sampler.replace(
        adaptation=restart_adaptation(sampler.adaptation, should_adapt, is_unstable),
        thinning=jnp.ceil(sampler.thinning * growth).astype(np.int32),
    )
