"""Draws and the target's gradient at each, dealt into groups that are nearly independent."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from langevin_jax.core.errors import validate_positive
from langevin_jax.core.pytree import PyTree, pytree_dataclass
from langevin_jax.core.structure import as_position
from langevin_jax.core.target import FlatTarget, Target, flatten, validate_target
from langevin_jax.core.tracing import trace_target
from langevin_jax.diagnostics.dispatch import as_draws

LEAST_GROUPS, MOST_GROUPS = 16, 64
GRADIENTS_AT_ONCE = 1024


@pytree_dataclass
class Scores:
    """In flat, unconstrained coordinates.

    Attributes:
        points: (group, member, coordinate), less their overall mean.
        gradients: Of U / T, in the same shape.
        weights: (group, member). They sum to 1 over all, and are 0 for padding.
    """

    points: Array
    gradients: Array
    weights: Array


def scores_of(target: Target, draws: Any, temperature: Any) -> Scores:
    """`draws` are (chain, draw, ...), or a result that has `draws` or a last `position`."""
    validate_positive("temperature", temperature)
    if hasattr(draws, "status"):
        has_draws = hasattr(draws, "draws")
        draws = draws.draws if has_draws else jax.tree.map(lambda x: x[:, None], draws.position)
    draws = as_draws(draws)
    chains, length = jax.tree.leaves(draws)[0].shape[:2]
    if math.ceil(LEAST_GROUPS / chains) > length:
        raise ValueError(f"Error bars need {LEAST_GROUPS} draws in all, not {chains} x {length}.")
    position = as_position(jax.tree.map(lambda x: x[0, 0], draws), "draws")
    target = trace_target(validate_target(target), position)
    flat, _ = flatten(target, position, temperature=temperature)
    return _scores(flat, draws)


@jax.jit
def _scores(flat: FlatTarget, draws: PyTree) -> Scores:
    vectors = jax.vmap(jax.vmap(flat.vector))(draws)
    chains, length, size = vectors.shape
    # Few chains are cut into batches, which must then be longer than the chains' memory.
    batches = math.ceil(LEAST_GROUPS / chains)
    units = vectors[:, length % batches :].reshape(chains * batches, -1, size)
    groups = math.ceil(len(units) / math.ceil(len(units) / MOST_GROUPS))
    index = np.arange(len(units) + -len(units) % groups).reshape(-1, groups).T
    points = units[index % len(units)].reshape(groups, -1, size)
    is_active = np.repeat(index < len(units), units.shape[1], 1)
    weights = jnp.asarray(is_active / is_active.sum(), vectors.dtype)
    rows = points.reshape(-1, size)
    gradients = lax.map(flat.gradient, rows, batch_size=GRADIENTS_AT_ONCE).reshape(points.shape)
    average = functools.partial(jnp.tensordot, weights, precision="highest")
    points -= points[0, 0]
    return Scores(
        points - average(points), (gradients / flat.temperature).astype(rows.dtype), weights
    )
