"""A description of each failed convergence check, with its parameters and a remedy."""

from collections.abc import Iterator, Sequence

from jax import Array

from langevin_jax.core.errors import format_truncated_list
from langevin_jax.inference.sampling.convergence.verdict import Verdict


def describe_failed_checks(
    verdict: Verdict, names: Sequence[str], unconstrained_names: Sequence[str]
) -> Iterator[str]:
    """Yield one message for each check that fails in `verdict`.

    Args:
        verdict: A concrete verdict, not a batch.
        names: The name of each entry of the flattened draws.
        unconstrained_names: The name of each unconstrained coordinate.
    """
    if verdict.lacks_gradient:
        yield (
            "The gradient is not finite in a region that has mass, so no draw lies there. "
            "jnp.where causes this if its unselected branch has a NaN derivative: give that "
            "branch an argument inside its domain."
        )
    if verdict.diverges:
        yield (
            f"{verdict.divergence_rate:.1%} of trajectories diverged, so a region of high "
            "curvature is not sampled: write hierarchical scales in non-centred form, or add "
            "constraints=."
        )
    if flagged := _format_flagged_names(names, verdict.chains_differ):
        yield (
            f"The chains disagree about {flagged} (R-hat is too large): there may be several "
            "modes, which need lj.ordered, a more informative prior or replica exchange."
        )
    if flagged := _format_flagged_names(unconstrained_names, verdict.breaks_stein):
        yield (
            f"The gradients of {flagged} fail the Stein identities: part of the target is not "
            "reached, the density is discontinuous, or a supplied gradient is wrong."
        )
    if flagged := _format_flagged_names(unconstrained_names, verdict.drifts):
        yield (
            f"The draws of {flagged} still drift: start nearer to the mode, raise max_steps, or "
            "check the sign (a log density needs lj.LogDensity)."
        )
    if flagged := _format_flagged_names(unconstrained_names, verdict.lingers):
        yield (
            f"Chains mix slowly in the tails of {flagged}: raise max_steps, or use priors with "
            "lighter tails."
        )
    if flagged := _format_flagged_names(names, verdict.few_draws):
        yield (
            f"The ESS of {flagged} is as low as {verdict.least_ess:,.0f}, but "
            f"{verdict.required_ess:,.0f} is required: raise max_steps, or reparameterise."
        )


def _format_flagged_names(names: Sequence[str], flags: Array) -> str:
    """Return the names whose flag is set, or an empty string if there are none."""
    flagged = [name for name, flag in zip(names, flags, strict=True) if flag]
    return format_truncated_list(flagged) if flagged else ""
