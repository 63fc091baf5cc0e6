"""ULA between its steps: the process with a frozen drift, and the drift that its law follows."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from langevin_jax.core.errors import Status, is_eager, mask_with_nan, validate_positive
from langevin_jax.core.pytree import PyTree, pytree_dataclass
from langevin_jax.core.structure import Structure, as_position, get_leading_size
from langevin_jax.core.target import FlatTarget, Target, flatten, validate_target
from langevin_jax.engine.run import Run
from langevin_jax.engine.start import Chains
from langevin_jax.inference.launcher import Launcher
from langevin_jax.integrators.overdamped import ula

LEAST_PARTICLES = 5
"""The effective number that the median point must rest on."""
BLOCK_NUMBERS = 2**20


def interpolate(
    key: Array | None,
    target: Target,
    start: Any,
    elapsed: Any,
    *,
    num_chains: int | None = None,
    backend: str = "auto",
) -> Run:
    """The chains a time s = `elapsed` into a step from Y: X = Y + s f(Y) + sqrt(2s) xi.

    Read the result's `position`. From `run.state`, with None as the key, xi is that of the run's
    next step, so at s = h the chains are where the run would go. Each time has the law of the
    interpolated process of Mou et al., but several times do not make a Brownian path.
    `backend` is as for `simulate`.

    >>> import jax, langevin_jax as lj
    >>> found = interpolate(jax.random.key(0), lj.Drift(lambda x: -x), 2.0, 0.125, num_chains=10**5)
    >>> print(f"{found.position.mean():.2f} {found.position.var():.2f}")
    1.75 0.25
    """
    validate_positive("elapsed", elapsed, allow_zero=True)
    kernel = ula(1.0).replace(step_size=elapsed * 1.0)
    launcher = Launcher.of("interpolate", target, "highest", None, start, backend)
    return launcher.run(key, kernel, start, 1, num_chains=num_chains)


@pytree_dataclass
class BackwardDrift:
    """E[f(Y) | X = x] at each point x.

    Attributes:
        value: Like the points.
        error: Its standard error, which is too small where few particles count.
        effective_particles: How many each point's value rests on, (point,).
    """

    value: PyTree
    error: PyTree
    effective_particles: Array
    status: Array

    def check(self) -> "BackwardDrift":
        """Raise if most points have too few particles near them."""
        if np.any(np.asarray(self.status)):
            raise ValueError(
                f"Most points rest on fewer than {LEAST_PARTICLES} particles, or a value is not "
                "finite. The backward drift needs about (spread / sqrt(elapsed))^dimension "
                "particles for each one that counts, so it is for low dimensions only."
            )
        return self


def backward_drift(
    target: Target, particles: PyTree, elapsed: Any, points: PyTree
) -> BackwardDrift:
    """The drift that the interpolated process's law follows (Lemma 1 of Mou et al.).

    It averages f over the particles, each weighted by its chance of reaching the point. Memory
    does not grow with the number of points. It works under `jit` and `vmap`.

    Args:
        target: Without constraints.
        particles: Draws of Y, the state at the last step, such as `run.position`.
        elapsed: The time since that step.
        points: Where to evaluate it; each leaf has a leading axis.

    >>> import jax, jax.numpy as jnp, langevin_jax as lj
    >>> particles = jax.random.normal(jax.random.key(0), (10**5,))
    >>> found = backward_drift(lj.Drift(lambda x: -x), particles, 0.5, jnp.array([1.0]))
    >>> print(f"{found.value[0]:.1f}")  # -x (1 - s) / (1 + s^2)
    -0.4
    """
    validate_positive("elapsed", elapsed)
    if validate_target(target).is_constrained:
        raise ValueError(
            "Write the target in unconstrained coordinates, where ULA takes its steps."
        )
    particles, points = as_position(particles, "particles"), as_position(points, "points")
    get_leading_size(particles, "particles")
    get_leading_size(points, "points")
    own, other = Structure.of(particles, 1), Structure.of(points, 1)
    if (own.treedef, own.shapes) != (other.treedef, other.shapes):
        raise ValueError(f"A particle has shapes {own.shapes}, but a point has {other.shapes}.")
    target = Launcher.of("backward_drift", target, "highest", None, Chains(particles)).target
    flat, _ = flatten(target, jax.tree.map(lambda x: x[0], particles))
    found = _average(flat, particles, elapsed, points)
    return found.check() if is_eager() else found


@jax.jit
def _average(flat: FlatTarget, particles: PyTree, elapsed: Any, points: PyTree) -> BackwardDrift:
    structure = flat.structure
    sources, elapsed = structure.flatten(particles), jnp.asarray(elapsed, structure.dtype)
    drifts = -jax.vmap(flat.gradient)(sources)
    centres = sources + elapsed * drifts

    def at(point: Array) -> tuple[Array, Array, Array]:
        weights = jax.nn.softmax(-jnp.sum((point - centres) ** 2, 1) / (4 * elapsed))[:, None]
        value = jnp.sum(weights * drifts, 0)
        return value, jnp.linalg.norm(weights * (drifts - value), axis=0), 1 / jnp.sum(weights**2)

    block = math.ceil(BLOCK_NUMBERS / sources.size)
    value, error, counts = lax.map(at, structure.flatten(points), batch_size=block)
    is_usable = (jnp.median(counts) >= LEAST_PARTICLES) & (elapsed > 0)
    value, error = map(structure.unflatten, mask_with_nan(is_usable, (value, error)))
    return BackwardDrift(value, error, counts, ~is_usable * np.int32(Status.ASSUMPTION_FAILED))
