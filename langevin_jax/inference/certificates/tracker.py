"""The per-step bounds, summed along a run."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from langevin_jax.core.pooling import Pooled
from langevin_jax.core.pytree import PyTree, pytree_dataclass
from langevin_jax.core.tracker import ChainContext, RunContext, Tracker
from langevin_jax.inference.certificates.probe import Probe
from langevin_jax.theory import fisher_weights, steps
from langevin_jax.trackers.fisher import (
    GROUPS,
    FisherInformation,
    all_and_leave_one_out,
    jackknife_error,
    probe_jacobian,
)
from langevin_jax.trackers.time_average import CompensatedSum

TERMS = ("girsanov", "fisher", "smoothness", "hessian")
SUMS = ("kl", "kl_mou", "kl_girsanov", "kl_to_target", *TERMS)


@pytree_dataclass
class Totals:
    """Rows are for all chains, and then with each group left out.

    Attributes:
        by_coordinate: The weight recursion's u, with I <= sum(1 / u).
        overall: The same with one weight for all coordinates, with I <= d / u. It can start from
            a total Fisher information that is not known coordinate by coordinate.
        sums: One for each of `SUMS`, along a leading axis.
        slope: The largest slope seen above the limit, or 0.
    """

    by_coordinate: Array
    overall: Array
    sums: CompensatedSum
    slope: Array


@pytree_dataclass
class StepBounds(Tracker):
    """Feeds each step's means over chains, and the Fisher recursion, to the bounds of `theory`.

    Attributes:
        start_fisher: In total, or for each flat coordinate.
        slope_limit: Steeper slopes, at any step of any chain, are reported.
    """

    constants: Any
    start_fisher: Any
    start_kl: Any
    slope_limit: Any

    def noise(self, setup: RunContext) -> PyTree:
        return FisherInformation().noise(setup)

    def start(self, setup: RunContext) -> Totals:
        by_coordinate = FisherInformation(1 / self.start_fisher).start(setup)
        overall = jnp.full_like(by_coordinate[:, 0], by_coordinate.shape[1])
        zeros = jnp.zeros((len(SUMS), 1 + GROUPS), overall.dtype)
        start_kl = 0 if self.start_kl is None else self.start_kl
        sums = CompensatedSum(zeros.at[SUMS.index("kl_to_target")].set(start_kl), zeros)
        return Totals(by_coordinate, overall / jnp.sum(self.start_fisher), sums, zeros[0, 0])

    def observe_step(self, chain: ChainContext) -> PyTree:
        drift, product = probe_jacobian(chain, chain.integrator.metric)
        return Probe(drift, chain.noise, product, self.slope_limit)

    def fold(self, carry: Totals, pooled: Pooled, setup: RunContext) -> Totals:
        known, h, size = self.constants, setup.integrator.step_size, self.constants.dimension
        *jacobian, numbers = jnp.split(all_and_leave_one_out(pooled).mean, [size, 2 * size], 1)
        square, fourth, steep_share, steep_slope = numbers.T
        divergence = jacobian[0].sum(1)
        statistics = steps.StepStatistics(size / carry.overall, square, fourth, divergence)
        formulas = steps.girsanov_step, steps.best_step, steps.mou_step, steps.sharpened_terms
        # Without the barrier, the compiler would work them out again for each sum.
        girsanov, best, mou, terms = lax.optimization_barrier(
            [formula(known, h, statistics) for formula in formulas]
        )
        is_sharp = best < girsanov
        shares = [jnp.where(is_sharp, best * term / sum(terms), 0) for term in terms]
        to_target = carry.sums.total[SUMS.index("kl_to_target")]
        to_target = jnp.expm1(-h * known.log_sobolev) * to_target + 2 * best
        # An infinite term would turn the compensated sum into NaN.
        mou = jnp.where(jnp.isinf(mou), 0, mou)
        added = [best, mou, girsanov, to_target, jnp.where(is_sharp, 0, best), *shares]

        by_coordinate = fisher_weights(h, carry.by_coordinate, *jacobian)
        overall = fisher_weights(h, carry.overall, *(x.mean(1) for x in jacobian))
        return Totals(
            by_coordinate,
            jnp.maximum(overall, 1 / jnp.mean(1 / by_coordinate, 1)),
            carry.sums.add(jnp.stack(added)),
            jnp.fmax(carry.slope, jnp.sqrt(steep_slope[0] / steep_share[0])),
        )

    def report(self, carry: Totals, pooled: None, setup: RunContext) -> dict[str, Array]:
        sums = dict(zip(SUMS, carry.sums.total, strict=True))
        is_unbounded = jnp.isinf(self.constants.hessian_lipschitz)
        return {name: rows[0] for name, rows in sums.items()} | {
            "kl_mou": jnp.where(is_unbounded, jnp.inf, sums["kl_mou"][0]),
            "kl_error": jackknife_error(sums["kl"][1:]),
            "kl_to_target_error": jackknife_error(sums["kl_to_target"][1:]),
            "fisher_information": self.constants.dimension / carry.overall[0],
        }
