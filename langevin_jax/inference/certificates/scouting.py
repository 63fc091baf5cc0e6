"""Before the full run: checking or estimating the constants along a few of its paths."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from langevin_jax.core.constants import Constants
from langevin_jax.core.errors import DivergenceError
from langevin_jax.core.integrator import Integrator
from langevin_jax.core.pytree import PyTree
from langevin_jax.core.target import FlatTarget
from langevin_jax.engine.start import Chains, RunState, get_positions
from langevin_jax.inference.certificates.certificate import Claim
from langevin_jax.inference.certificates.curvature import largest_curvature
from langevin_jax.inference.certificates.tracker import StepBounds
from langevin_jax.inference.launcher import Launcher
from langevin_jax.trackers.draws import Draws

SCOUT_TIMES = 15
SLACK = 1e-3
"""A constant is refuted only by more than rounding."""


def scout(
    launcher: Launcher,
    key: Array,
    kernel: Integrator,
    start: Any,
    num_steps: int,
    count: int,
    num_chains: int,
) -> tuple[PyTree, PyTree]:
    """The starts of the first `count` chains, and their positions at times across the run."""
    scouts, times = Chains(_leading(start, min(count, num_chains))), min(SCOUT_TIMES, num_steps)
    every = num_steps // times
    run = functools.partial(launcher.run, key, kernel, num_steps=times * every, record_every=every)
    try:
        return scouts.positions, run(scouts, trackers={"draws": Draws()}).tracked["draws"]
    except (DivergenceError, ValueError) as error:
        failure = error
    run(start, num_chains=num_chains)  # so that the error and its `.run` hold all the user's chains
    raise failure


@functools.partial(jax.jit, static_argnames="count")
def _leading(start: Any, count: int) -> PyTree:
    return jax.tree.map(lambda x: x[:count], get_positions(start, count))


@functools.partial(jax.jit, static_argnames="iterations")
def prepare(
    key: Array,
    flat: FlatTarget,
    start: Any,
    path: tuple[PyTree, PyTree],
    given: Constants,
    start_fisher: Any,
    start_kl: Any,
    iterations: int,
) -> tuple[StepBounds, dict[str, Claim]]:
    dtype = flat.structure.dtype
    given, start_fisher, start_kl = jax.tree.map(
        lambda x: jnp.asarray(x, dtype), (given, start_fisher, start_kl)
    )
    visited = jax.tree.map(lambda first, rest: jnp.concatenate([first[:, None], rest], 1), *path)
    slope, bend = largest_curvature(jax.random.fold_in(key, 1), flat, visited, iterations)
    L: Any = slope if given.smoothness is None else given.smoothness
    M: Any = bend if given.hessian_lipschitz is None else given.hessian_lipschitz
    noise = jnp.finfo(dtype).eps ** 0.5 * slope**1.5
    least_fisher = _least_fisher(flat, start)
    claims = {
        "smoothness": Claim(L, slope / (1 + SLACK)),
        "hessian_lipschitz": Claim(M, jnp.maximum(bend / (1 + SLACK) - noise, 0)),
        "start_fisher": Claim(
            start_fisher, least_fisher if start_fisher.ndim else least_fisher.sum()
        ),
    }
    rate: Any = jnp.zeros((), dtype) if start_kl is None else given.log_sobolev
    if start_kl is not None:
        claims["start_kl"] = Claim(start_kl, jnp.where(jnp.isinf(least_fisher).any(), jnp.inf, 0))
        is_checked = given.is_gradient and given.smoothness is not None
        claims["1 / log_sobolev"] = Claim(1 / rate, (1 - SLACK) / L if is_checked else 0 * rate)
    used = dataclasses.replace(given, smoothness=L, hessian_lipschitz=M, log_sobolev=rate)
    limit = jnp.where(given.smoothness is None, jnp.inf, L * (1 + SLACK))
    return StepBounds(used, start_fisher, start_kl, limit), claims


def _least_fisher(flat: FlatTarget, start: Any) -> Array:
    """By Cramer and Rao, less eight standard errors of a normal sample's variance."""
    if not isinstance(start, Chains | RunState):
        return jnp.full(flat.structure.size, jnp.inf, flat.structure.dtype)
    vectors = jax.vmap(flat.vector)(get_positions(start, 1))
    return 1 / ((vectors - vectors[0]).var(0) * math.exp(8 * math.sqrt(2 / len(vectors))))
