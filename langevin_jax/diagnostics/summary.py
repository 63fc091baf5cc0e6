"""All the usual diagnostics from two sorts."""

from typing import Any

from langevin_jax.core.pytree import PyTree, pytree_dataclass
from langevin_jax.diagnostics.block import Block
from langevin_jax.diagnostics.dispatch import as_draws, for_each_parameter
from langevin_jax.diagnostics.single import require_groups


@pytree_dataclass
class Diagnostics:
    """Statistics over all chains and draws, each shaped like one draw.

    A parameter with a draw that is not finite has NaN throughout. NaN fails every comparison, so
    test for what you want (`ess_bulk >= 400`), not for its opposite.

    Attributes:
        rhat: NaN for chains of fewer than four draws.
        stuck: Whether a chain never moved, beyond what the others' rejections explain. ESS and
            MCSE are then NaN, and both R-hats infinite.
        nested_rhat: `None` unless the chains were grouped.
    """

    mean: PyTree
    sd: PyTree
    quantile_5: PyTree
    median: PyTree
    quantile_95: PyTree
    mcse_mean: PyTree
    ess_bulk: PyTree
    ess_tail: PyTree
    rhat: PyTree
    stuck: PyTree
    nested_rhat: PyTree = None


def diagnose(draws: PyTree, num_groups: int | None = None) -> Diagnostics:
    """Summarise draws shaped (chain, draw, ...), or a pytree of them.

    Concrete draws on a CPU give NumPy arrays, and compile nothing.

    Args:
        draws: Any number of chains and draws.
        num_groups: For `nested_rhat`: how many equal groups of consecutive chains there are.

    >>> import numpy as np
    >>> found = diagnose({"w": np.random.default_rng(0).normal(size=(64, 64, 3))}, num_groups=8)
    >>> (found.ess_bulk["w"] > 3000).tolist()
    [True, True, True]
    """
    draws = as_draws(draws)
    groups = None if num_groups is None else require_groups(num_groups, draws)
    return Diagnostics(*for_each_parameter(_everything, draws, groups))


def _everything(block: Block, num_groups: int | None) -> tuple[Any, ...]:
    mean, sd, standard = block.standardised
    for_mean, bulk, *tails = block.effective_sizes(standard, block.scores, *block.tail_indicators())
    return (
        *map(block.if_finite, (mean, sd, *map(block.quantile, (0.05, 0.5, 0.95)))),
        sd / for_mean**0.5,
        bulk,
        block.xp.fmin(*tails),
        block.rhat(),
        block.stuck & block.finite,
        *(() if num_groups is None else (block.nested_rhat(num_groups),)),
    )
