"""One diagnostic at a time. Each takes draws shaped (chain, draw, ...), or a pytree of them."""

from typing import Any

import jax

from langevin_jax.core.errors import validate_count
from langevin_jax.core.pytree import PyTree
from langevin_jax.diagnostics.block import Block
from langevin_jax.diagnostics.dispatch import as_draws, for_each_parameter
from langevin_jax.diagnostics.estimators import LEAST_TO_SPLIT


def rhat(draws: PyTree) -> PyTree:
    """Split R-hat of rank-normalised draws: the larger of that for location and that for scale.

    Stationary chains give about sqrt(1 + 2 / ESS of one chain), so many short chains stay well
    above 1.01 however many there are. Judge those by `nested_rhat`.

    >>> import numpy as np
    >>> draws = np.random.default_rng(0).normal(size=(4, 1000))
    >>> print(rhat(draws).round(2), rhat(draws + [[0], [0], [0], [2]]) > 1.2)
    1.0 True
    """
    return for_each_parameter(_rhat, as_draws(draws, LEAST_TO_SPLIT))[0]


def nested_rhat(draws: PyTree, num_groups: int, *, rank_normalise: bool = True) -> PyTree:
    """R-hat between groups of chains, which needs only one draw a chain.

    Stationary chains give about sqrt(1 + 1 / ESS of one group). It sees a remembered start only if
    the chains of each group shared theirs, and the groups started apart.

    Args:
        draws: Shaped (chain, draw, ...).
        num_groups: How many equal groups of consecutive chains there are; at least two.
        rank_normalise: Whether to split, rank-normalise and fold as `rhat` does.
    """
    draws = as_draws(draws)
    options = require_groups(num_groups, draws), bool(rank_normalise)
    return for_each_parameter(_nested_rhat, draws, *options)[0]


def ess_bulk(draws: PyTree) -> PyTree:
    """The effective sample size of the rank-normalised draws."""
    return for_each_parameter(_ess_bulk, as_draws(draws))[0]


def ess_tail(draws: PyTree) -> PyTree:
    """The smaller of the effective sample sizes for the 5% and 95% quantiles."""
    return for_each_parameter(_ess_tail, as_draws(draws))[0]


def ess_mean(draws: PyTree) -> PyTree:
    """The effective sample size for the mean."""
    return for_each_parameter(_mean_precision, as_draws(draws))[0]


def mcse_mean(draws: PyTree) -> PyTree:
    """The Monte Carlo standard error of the mean."""
    return for_each_parameter(_mean_precision, as_draws(draws))[1]


def mcse_sd(draws: PyTree) -> PyTree:
    """The Monte Carlo standard error of the standard deviation."""
    return for_each_parameter(_mcse_sd, as_draws(draws))[0]


def require_groups(num_groups: Any, draws: PyTree) -> int:
    chains, length = jax.tree.leaves(draws)[0].shape[:2]
    num_groups = validate_count("num_groups", num_groups, least=2)
    if chains % num_groups:
        raise ValueError(f"num_groups ({num_groups}) must divide the number of chains ({chains}).")
    if chains * length == num_groups:
        raise ValueError("With one draw a chain, num_groups must leave two chains or more a group.")
    return num_groups


def _rhat(block: Block) -> tuple[Any]:
    return (block.rhat(),)


def _nested_rhat(block: Block, num_groups: int, rank_normalise: bool) -> tuple[Any]:
    return (block.nested_rhat(num_groups, rank_normalise),)


def _ess_bulk(block: Block) -> tuple[Any]:
    return (block.effective_sizes(block.scores)[0],)


def _ess_tail(block: Block) -> tuple[Any]:
    return (block.xp.fmin(*block.effective_sizes(*block.tail_indicators())),)


def _mean_precision(block: Block) -> tuple[Any, Any]:
    _, sd, standard = block.standardised
    size = block.effective_sizes(standard)[0]
    return size, sd / size**0.5


def _mcse_sd(block: Block) -> tuple[Any]:
    _, sd, standard = block.standardised
    squares = standard**2
    variance = squares.var((1, 2)) / block.effective_sizes(squares)[0]
    return (sd * (variance / squares.mean((1, 2))) ** 0.5 / 2,)
