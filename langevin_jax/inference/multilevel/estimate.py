"""`estimate`: an expectation under the diffusion, to a requested error."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from langevin_jax.core.errors import ConvergenceWarning, DivergenceError, Status
from langevin_jax.core.pytree import PyTree, pytree_dataclass, static
from langevin_jax.core.target import Target
from langevin_jax.inference.launcher import Launcher
from langevin_jax.inference.multilevel.adjusted import adjusted_level
from langevin_jax.inference.multilevel.arguments import require_eager, require_function
from langevin_jax.inference.multilevel.burn_in import burn_in
from langevin_jax.inference.multilevel.entries import describe, read_tolerance
from langevin_jax.inference.multilevel.ladder import FIRST_PAIRS, Ladder, refine
from langevin_jax.inference.multilevel.levels import Level
from langevin_jax.inference.multilevel.richardson import Combination
from langevin_jax.inference.multilevel.step_search import approach, find_step, pair_at
from langevin_jax.inference.multilevel.workbench import GaveUp, Workbench
from langevin_jax.integrators.overdamped import ula

METHODS = ("auto", "adjusted", "multilevel")
MARGIN = 0.85
"""The share of the tolerance to aim for, since the error is itself an estimate."""
PATIENCE = 10
"""A tolerance that needs this many times the budget is given up without spending it."""
MOST_HALVINGS = 10
RETRY_SHARE = 0.02
"""Of the budget, the part that may go on steps at which the chains keep failing."""


@pytree_dataclass
class Estimate:
    """An expectation, and how far it can be trusted.

    Attributes:
        value: Like the function's value.
        error: Each entry's estimated root-mean-square error, from chance and from the step size
            together. It is infinite if the chains never settled.
        num_gradients: Over all chains, tuning and burn-in included.
        status: `NOT_CONVERGED` unless every error is within the tolerance.
        method: "adjusted" or "multilevel".
        backend: It starts with "fused" or "xla", whichever evaluated the most gradients, and
            gives the reason.
        message: Why the tolerance was not met, if it was not.
    """

    value: PyTree
    error: PyTree
    num_gradients: float
    status: Array
    method: str = static()
    backend: str = static()
    message: str = static(default="")

    @property
    def converged(self) -> Array:
        return self.status == Status.OK

    def check(self) -> "Estimate":
        """Warn if the tolerance was not met."""
        if not self.converged:
            warnings.warn(self.message, ConvergenceWarning, stacklevel=3)
        return self

    def __repr__(self) -> str:
        cost = f"{self.method}, {self.num_gradients:.2g} gradients."
        return f"Estimate({describe(self.value, self.error)}) {cost} {self.message}".rstrip()


def estimate(
    key: Array,
    target: Target,
    function: Callable[[PyTree], PyTree],
    start: Any,
    *,
    tolerance: PyTree,
    time: float | None = None,
    max_gradients: float | None = None,
    method: str = "auto",
    num_chains: int | None = None,
    explore: bool = True,
    mesh: Mesh | None = None,
    precision: str = "highest",
    backend: str = "auto",
) -> Estimate:
    """E function(X) under dX = f(X) dt + sqrt(2) dB, to a requested root-mean-square error.

    It picks its own step sizes, burn-in and run lengths, so it cannot be traced. If the tolerance
    is out of reach, or the chains never settle, `converged` is false and a warning says why.

    Args:
        key: A JAX key.
        target: A potential, a log density or a drift.
        function: From one position to a number, an array or a pytree of them.
        start: One position, `lj.Chains(positions)` or a `run.state`.
        tolerance: One number for every entry of the function's value, or a pytree like that value.
        time: The expectation at this time after the start. By default, in the long run.
        max_gradients: The budget, over all chains. By default, a minute or two's worth.
        method: "adjusted" averages the kernel that `sample` tunes. "multilevel" corrects ULA by
            coupled pairs at smaller steps. "auto" is the first in the long run of a density.
        num_chains: In each run; by default it follows from the cost of a gradient.
        explore: In the long run, heat and cool half of the chains to look for other wells. Turn
            it off to average over the start's own well, where the barriers are never crossed.
        mesh: As for `simulate`.
        precision: As for `simulate`.
        backend: As for `simulate`.

    Raises:
        DivergenceError: If chains blow up or leave the support at every step size it can afford.

    >>> import jax, langevin_jax as lj
    >>> found = estimate(jax.random.key(0), lj.Drift(lambda x: -x), lambda x: x, 2.0, time=1.0,
    ...                  tolerance=0.001)
    >>> bool(abs(found.value - 2 / math.e) < 0.003)
    True
    """
    require_eager("estimate")
    require_function(function)
    launcher = Launcher.of("estimate", target, precision, mesh, start, backend)
    method = _read_method(method, time is None and target.has_density)
    bench = Workbench.of(key, launcher, function, start, time, num_chains, max_gradients)
    tolerance, message = read_tolerance(tolerance, bench.output), ""
    try:
        if method == "adjusted":
            found, needed = _sharpen(bench, adjusted_level(bench, start, explore), None, tolerance)
        else:
            found, needed = _multilevel(bench, time, tolerance, explore)
    except GaveUp as reason:
        value, error, message = reason.value, np.float64(math.inf), str(reason)
    else:
        rounding = np.finfo(bench.output.dtype).eps * np.abs(found.value)
        value, error = found.value, np.maximum(found.error, rounding)
        worst = np.argmax(error / tolerance)
        if (rounding > tolerance).any():
            message = "It is finer than the value's rounding: use float64, or centre the function."
        elif error[worst] > tolerance[worst]:
            message = (
                f"The error is {error[worst]:.2g}, not {tolerance[worst]:g}. It needs about "
                f"{bench.spent + needed:.2g} gradients, and max_gradients is {bench.budget:.2g}."
            )
    status = jnp.int32(Status.NOT_CONVERGED if message else Status.OK)
    message = message and f"The tolerance was not met. {message}"
    parts = bench.unflatten(value), bench.unflatten(error), bench.spent
    return Estimate(*parts, status, method, bench.describe_backends(), message).check()


def _read_method(method: str, can_adjust: bool) -> str:
    if method not in METHODS:
        raise ValueError(f"method must be one of {METHODS}, not {method!r}.")
    if method == "adjusted" and not can_adjust:
        raise ValueError('Adjusted chains need a density, and give only the long run. Use "auto".')
    return method if method != "auto" else "adjusted" if can_adjust else "multilevel"


def _multilevel(
    bench: Workbench, time: float | None, tolerance: np.ndarray, explore: bool
) -> tuple[Combination, float]:
    scheme, positions = ula(1.0), None
    if time is None:
        step, positions = approach(bench, scheme, 1.0)
    else:
        step = find_step(bench, scheme, bench.starts, float(time) / 4, float(time))

    def attempt(step: float, is_last: bool) -> tuple[Combination, float] | None:
        if time is None:
            settled, window = burn_in(bench, pair_at(scheme, step), positions, explore)
            ladder = Ladder(bench, scheme, 1, step, window, settled)
        else:
            ladder = Ladder.until(time, bench, scheme, 1, step)
        if _is_too_coarse(ladder.deepen().pairs[0]) and not is_last:
            return None
        base = ladder.level(ula(ladder.top), ladder.num_steps)
        return _sharpen(bench, base, ladder.deepen(FIRST_PAIRS - 1), tolerance)

    # Instability that builds slowly, or lies where chains rarely go, escapes the step search.
    failures: list[DivergenceError] = []
    halvings = 0
    while True:
        try:
            if result := attempt(step / 2**halvings, is_last=halvings == MOST_HALVINGS):
                return result
        except DivergenceError as failure:
            failures.append(failure)
            is_costly = len(failures) >= 3 and bench.spent > RETRY_SHARE * bench.budget
            if is_costly or halvings == MOST_HALVINGS:
                failure.add_note(f"It failed even at a step size of {step / 2**halvings:.2g}.")
                raise
        except GaveUp as reason:
            if failures:
                hint = "At larger steps chains blew up, or left a support that needs constraints=."
                raise GaveUp(f"{reason} {hint}", reason.value) from failures[-1]
            raise
        halvings += 1


def _is_too_coarse(pair: Level) -> bool:
    chains: Any = pair.run.state.chains
    coarse, fine = (np.asarray(s.position, np.float64).var(0) for s in (chains.coarse, chains.fine))
    return bool(np.any(coarse > 2 * fine))


def _sharpen(
    bench: Workbench, base: Level, ladder: Ladder | None, tolerance: np.ndarray
) -> tuple[Combination, float]:
    """The base level's mean less its bias, refined; and the gradients that it still needs."""

    def total() -> Combination:
        # A function that has never varied may be the indicator of a rare event.
        base.variance = np.where(base.variance > 0, base.variance, base.count**-2.0)
        if ladder is None:
            return Combination(np.ones(1), base.mean, base.variance, np.float64(0), np.False_)
        bias = ladder.differences().bias_at(ladder.top)
        return bias._replace(
            weights=np.append(1, -bias.weights),
            value=base.mean - bias.value,
            variance=base.variance + bias.variance,
        )

    needed = refine(
        bench,
        lambda: [base, *(ladder.pairs if ladder else ())],
        lambda: [(total(), MARGIN * tolerance)],
        lambda: ladder and ladder.deepen(),
        bench.budget,
        PATIENCE,
    )
    return total(), needed
