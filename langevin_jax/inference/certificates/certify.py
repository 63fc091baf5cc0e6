"""`certify`: finding or checking the constants, and running ULA with the bounds' tracker."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from langevin_jax.core.constants import Constants
from langevin_jax.core.errors import (
    Status,
    is_eager,
    mask_with_nan,
    validate_count,
    validate_positive,
)
from langevin_jax.core.noise import validate_key
from langevin_jax.core.pytree import PyTree
from langevin_jax.core.target import Target, flatten
from langevin_jax.engine.run import Run
from langevin_jax.engine.start import get_positions, parse_start
from langevin_jax.inference.certificates.arguments import read_constants, read_fisher
from langevin_jax.inference.certificates.certificate import Certificate, Claim, refuse_refuted
from langevin_jax.inference.certificates.scouting import prepare, scout
from langevin_jax.inference.certificates.tracker import TERMS, StepBounds
from langevin_jax.inference.launcher import Launcher
from langevin_jax.integrators.overdamped import ula
from langevin_jax.targets.examples import Example
from langevin_jax.trackers.fisher import GROUPS

LEAST_CHAINS = 2 * GROUPS
TO_CHECK, TO_ESTIMATE = (32, 8), (64, 16)
"""How many chains the drift's derivatives are probed on, and with how many power iterations."""


def certify(
    key: Array,
    target: Target | Example,
    start: Any,
    *,
    step_size: Any,
    num_steps: int,
    num_chains: int | None = None,
    record_every: int | None = None,
    smoothness: Any = None,
    hessian_lipschitz: Any = None,
    constants: Constants | None = None,
    start_fisher: Any = None,
    log_sobolev: Any = None,
    start_kl: Any = None,
    mesh: Mesh | None = None,
    precision: str = "highest",
    backend: str = "auto",
) -> Certificate:
    """Run ULA, and bound how far its law is from the diffusion's. It works under `jit` and `vmap`.

    The drift need be neither a gradient nor convex. Constants that are left out are estimated along
    the chains, and the result then says that it is no certificate. With constraints, they are
    those of the drift in unconstrained coordinates.

    Args:
        key: A JAX key.
        target: A target, or one of `lj.examples`, which brings its constants.
        start: One position (with `num_chains`), `lj.Chains` of independent draws, or a `run.state`.
        step_size: h.
        num_steps: For each chain.
        num_chains: At least 32.
        record_every: As for `simulate`; by default one record, after the last step.
        smoothness: L, a Lipschitz constant of the drift on the whole space.
        hessian_lipschitz: M, one of its Jacobian. With `math.inf` only Girsanov's bound is used.
        constants: A `lj.theory.Constants`, for those that are not given by name.
        start_fisher: E |grad log p|^2 for the law that `start` was drawn from: the total, or a flat
            vector with each coordinate's part, which is tighter. Unknown by default.
        log_sobolev: The target's constant. With `start_kl`, it gives `kl_to_target`.
        start_kl: KL(the start's law, the target), or a bound on it.
        mesh: As for `simulate`.
        precision: As for `simulate`.
        backend: As for `simulate`.

    Raises:
        ValueError: If the chains refute a constant.

    >>> import jax, langevin_jax as lj
    >>> target = lj.Potential(lambda x: x**2 / 2)
    >>> certificate = certify(jax.random.key(0), target, 2.0, num_chains=4096, step_size=0.01,
    ...                       num_steps=100, smoothness=1.0, hessian_lipschitz=0.0)
    >>> print(f"{certificate.kl[-1]:.1e} {certificate.kl_girsanov[-1]:.1e}")
    1.2e-04 2.5e-03
    """
    validate_key(key)
    validate_positive("step_size", step_size)
    num_steps = validate_count("num_steps", num_steps)
    if isinstance(target, Example):
        constants = constants or target.constants
        target = target.target
        if constants.smoothness is None and smoothness is None:
            raise ValueError(
                "This example has no finite smoothness, which the KL bounds assume. Measure its "
                "error with lj.bias."
            )
    launcher = Launcher.of("certify", target, precision, mesh, start, backend)
    start, num_chains = parse_start(launcher.place(start), num_chains)
    if num_chains is None or num_chains < LEAST_CHAINS:
        raise ValueError(
            f"certify averages over chains, and needs at least {LEAST_CHAINS}: give num_chains=, "
            "or a batch of starts as lj.Chains(start)."
        )
    flat, _ = flatten(launcher.target, _first_position(start), precision)
    given = read_constants(flat, constants, smoothness, hessian_lipschitz, log_sobolev, start_kl)
    start_fisher = read_fisher(start_fisher, flat.structure)
    unknown = tuple(n for n in ("smoothness", "hessian_lipschitz") if getattr(given, n) is None)

    # A few of the same paths come first, so that a wrong constant costs little.
    count, iterations = TO_ESTIMATE if unknown else TO_CHECK
    kernel = ula(step_size)
    path = scout(launcher, key, kernel, start, num_steps, count, num_chains)
    tracker, claims = prepare(key, flat, start, path, given, start_fisher, start_kl, iterations)
    if is_eager():
        refuse_refuted(claims)
    options = {"num_chains": num_chains, "record_every": record_every}
    run = launcher.run(key, kernel, start, num_steps, trackers={"bounds": tracker}, **options)
    certificate = _conclude(run, tracker, claims, step_size, record_every or num_steps, unknown)
    return certificate.check() if is_eager() else certificate


@jax.jit
def _first_position(start: Any) -> PyTree:
    return jax.tree.map(lambda x: x[0], get_positions(start, 1))


@functools.partial(jax.jit, static_argnames="estimated")
def _conclude(
    run: Run,
    tracker: StepBounds,
    claims: dict[str, Claim],
    step_size: Any,
    record_every: int,
    estimated: tuple[str, ...],
) -> Certificate:
    slope = claims["smoothness"]
    seen = jnp.maximum(slope.least, run.state.carries["bounds"].slope)
    # Healthy chains give a NaN bound only where the drift has no finite derivative.
    seen = jnp.where(jnp.isnan(run.tracked["bounds"]["kl"][-1]) & (run.status == 0), jnp.inf, seen)
    claims = claims | {"smoothness": Claim(slope.value, seen)}
    is_refuted = jnp.stack([claim.is_refuted.any() for claim in claims.values()]).any()
    status = jnp.where(run.status, run.status, is_refuted * np.int32(Status.ASSUMPTION_FAILED))
    found = mask_with_nan(~is_refuted, run.tracked["bounds"])
    constants = tracker.constants
    if tracker.start_kl is None:
        found |= {"kl_to_target": None, "kl_to_target_error": None}
        constants = dataclasses.replace(constants, log_sobolev=None)
    counts = record_every * jnp.arange(1, len(run.steps) + 1)
    return Certificate(
        times=(counts * step_size).astype(seen.dtype),
        terms={name: found.pop(name) for name in TERMS},
        **found,
        constants=constants,
        claims=claims,
        failed_at=run.state.failed_at,
        status=status,
        backend_report=run.backend_report,
        estimated=estimated,
    )
