"""The quantities that a target derives from each draw, such as NumPyro's deterministic sites."""

import dataclasses

import jax

from langevin_jax.core.pytree import PyTree
from langevin_jax.core.structure import Structure
from langevin_jax.core.target import Target
from langevin_jax.diagnostics import diagnose
from langevin_jax.engine.planning.memory import count_bytes, validate_memory
from langevin_jax.engine.planning.platform import Platform
from langevin_jax.inference.sampling.convergence.verdict import choose_superchain_count
from langevin_jax.inference.sampling.posterior import Posterior


def validate_derived_memory(
    target: Target, structure: Structure, total_draws: int, platform: Platform
) -> None:
    """Raise `MemoryError` if the derived quantities of `total_draws` draws do not fit."""
    validate_memory(
        f"{total_draws:,} draws of the deterministic sites",
        2 * total_draws * count_bytes(_get_derived_shapes(target, structure)),
        "Pass deterministic=False to from_numpyro, or lower num_draws.",
        platform,
    )


def add_derived_draws(target: Target, posterior: Posterior) -> Posterior:
    """Add the target's derived quantities, their diagnostics and its axis names to `posterior`.

    This follows the convergence checks, which a constant or an indicator would fail.
    """
    posterior = dataclasses.replace(posterior, axis_names=target.axis_names)
    if not _get_derived_shapes(target, Structure.of(posterior.draws, batch_axes=2)):
        return posterior
    draws = _compute_derived_draws(target, posterior.draws)
    diagnostics = jax.tree.map(
        dict.__or__,
        posterior.diagnostics,
        diagnose(draws, choose_superchain_count(len(posterior.potentials))),
        is_leaf=lambda node: isinstance(node, dict),
    )
    return dataclasses.replace(posterior, draws=posterior.draws | draws, diagnostics=diagnostics)


def _get_derived_shapes(target: Target, structure: Structure) -> PyTree:
    if type(target).derived is Target.derived:
        return {}
    leaves = map(jax.ShapeDtypeStruct, structure.shapes, structure.dtypes)
    return jax.eval_shape(type(target).derived, target, structure.treedef.unflatten(leaves))


@jax.jit
def _compute_derived_draws(target: Target, draws: PyTree) -> PyTree:
    """Process one chain at a time, because intermediates may be far larger than the results."""
    with jax.default_matmul_precision("highest"):
        return jax.lax.map(jax.vmap(target.derived), draws)
