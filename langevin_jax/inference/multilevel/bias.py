"""`bias`: the error that a step size leaves in an expectation, measured."""

import math
import warnings
from collections.abc import Callable
from statistics import NormalDist
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from langevin_jax.core.errors import ConvergenceWarning, DivergenceError, Status, validate_positive
from langevin_jax.core.integrator import Integrator
from langevin_jax.core.pytree import PyTree, pytree_dataclass, static
from langevin_jax.core.structure import Structure
from langevin_jax.core.target import Target
from langevin_jax.inference.launcher import Launcher
from langevin_jax.inference.multilevel.arguments import (
    expansion_order,
    require_eager,
    require_function,
)
from langevin_jax.inference.multilevel.burn_in import burn_in
from langevin_jax.inference.multilevel.entries import describe, read_tolerance
from langevin_jax.inference.multilevel.ladder import FIRST_PAIRS, Goal, Ladder, refine
from langevin_jax.inference.multilevel.richardson import Differences
from langevin_jax.inference.multilevel.step_search import approach, find_step, pair_at
from langevin_jax.inference.multilevel.workbench import GaveUp, Workbench

DEFAULT_SHARE = 0.02
"""Of the default budget, the part that sharpening may use; a bias of zero would take it all."""


@pytree_dataclass
class Bias:
    """The scheme's expectation less the diffusion's. It is a measurement, not a bound.

    Attributes:
        value: Like the function's value.
        error: Its standard error, together with an estimate of what extrapolation misses.
        step_sizes: Of the coarser chain of each measured pair, (level,).
        differences: Each pair's coarse expectation less its fine one, (level, flat entry).
        difference_errors: Their standard errors.
        num_gradients: Over all chains, burn-in included.
        order: p, where the bias is a h^p + b h^(p+1) + ...
        backend: It starts with "fused" or "xla", whichever evaluated the most gradients, and
            gives the reason.
        message: Why there is no measurement, if there is none.
    """

    value: PyTree
    error: PyTree
    step_sizes: np.ndarray
    differences: np.ndarray
    difference_errors: np.ndarray
    num_gradients: float
    status: Array
    order: float = static()
    backend: str = static()
    message: str = static(default="")

    def interval(self, coverage: float = 0.95) -> tuple[PyTree, PyTree]:
        """The lower and upper ends of an interval that holds the true bias at this rate."""
        if not 0 < coverage < 1:
            raise ValueError(f"coverage must be between 0 and 1, not {coverage}.")
        z = NormalDist().inv_cdf((1 + coverage) / 2)
        lower = jax.tree.map(lambda x, error: x - z * error, self.value, self.error)
        return lower, jax.tree.map(lambda x, error: x + z * error, self.value, self.error)

    def step_size_for(self, tolerance: PyTree) -> float:
        """The largest step up to which every entry's bias, plus one error, is within `tolerance`.

        That is one number, or is like `value`. The step is at most twice the largest of
        `step_sizes`. If that is the answer, measure again there.
        """
        tolerance = read_tolerance(tolerance, Structure.of(self.value))
        if self.status != Status.OK:
            raise ValueError(f"No bias was measured. {self.message}")
        top = float(self.step_sizes[0])
        means, errors = (np.asarray(x, float) for x in (self.differences, self.difference_errors))
        measured = Differences(top, self.order, means, errors**2)

        def meets(step: float) -> bool:
            found = measured.bias_at(step)
            return bool(np.all(np.abs(found.value) + found.error <= tolerance))

        # Upwards from where the leading term rules, since further terms can cancel it.
        step = float(self.step_sizes[-1]) / 64
        while not meets(step):
            step /= 2
        while step < 2 * top and meets(1.01 * step):
            step *= 1.01
        return min(step, 2 * top)

    def check(self) -> "Bias":
        """Warn if no bias could be measured."""
        if self.status != Status.OK:
            warnings.warn(f"No bias was measured. {self.message}", ConvergenceWarning, stacklevel=3)
        return self

    def __repr__(self) -> str:
        return f"Bias({describe(self.value, self.error)}) {self.message}".rstrip()


def bias(
    key: Array,
    target: Target,
    integrator: Integrator,
    function: Callable[[PyTree], PyTree],
    start: Any,
    *,
    time: float | None = None,
    relative_error: float = 0.05,
    max_gradients: float | None = None,
    num_chains: int | None = None,
    explore: bool = True,
    mesh: Mesh | None = None,
    precision: str = "highest",
    backend: str = "auto",
) -> Bias:
    """Measure the bias that an unadjusted scheme's step size leaves in E function(X).

    It needs no constants and no density. Pairs of chains share a Brownian path at three or more
    step sizes around the scheme's, and their differences are extrapolated to zero step. It chooses
    its own run lengths, so it cannot be traced.

    Args:
        key: A JAX key.
        target: A potential, a log density or a drift.
        integrator: Such as `lj.ula(0.05)`.
        function: From one position to a number, an array or a pytree of them.
        start: One position, `lj.Chains(positions)` or a `run.state`.
        time: The bias at this time after the start. By default, in the long run.
        relative_error: It stops when the error is this share of the largest bias, with each entry
            in units of its standard deviation, or when the budget is spent.
        max_gradients: The budget, over all chains. By default, a few seconds' worth for sharpening
            and a minute or two in all.
        num_chains: In each run; by default it follows from the cost of a gradient.
        explore: As for `estimate`.
        mesh: As for `simulate`.
        precision: As for `simulate`.
        backend: As for `simulate`.

    >>> import jax, langevin_jax as lj
    >>> target = lj.Potential(lambda x: x**2 / 2)
    >>> found = bias(jax.random.key(0), target, lj.ula(0.1), lambda x: x**2, 0.0)
    >>> print(f"{found.value:.2f} {found.step_size_for(0.01):.2f}")  # exactly h / (2 - h)
    0.05 0.02
    """
    require_eager("bias")
    order = expansion_order(integrator, time is None)
    require_function(function)
    validate_positive("relative_error", relative_error)
    launcher = Launcher.of("bias", target, precision, mesh, start, backend)
    bench = Workbench.of(key, launcher, function, start, time, num_chains, max_gradients)
    step = float(integrator.step_size)
    if time is not None and step > time * (1 + 1e-6):
        raise ValueError(f"The step size, {step:g}, is longer than the time, {time:g}.")
    limit = bench.budget * (DEFAULT_SHARE if max_gradients is None else 1)

    def measure(may_coarsen: bool) -> Ladder:
        ladder = _build(bench, integrator, order, time, explore, may_coarsen).deepen(FIRST_PAIRS)
        spread = np.maximum(bench.values(ladder.pairs[-1].run.position).std(0), 1e-100)
        goals = _goals(ladder, step, spread, relative_error)
        refine(bench, lambda: ladder.pairs, goals, ladder.deepen, limit)
        return ladder

    try:
        try:
            ladder = measure(may_coarsen=True)
        except DivergenceError:
            ladder = measure(may_coarsen=False)
    except GaveUp as reason:
        blank, status = np.zeros((0, bench.output.size)), jnp.int32(Status.NOT_CONVERGED)
        unknown = bench.unflatten(math.nan), bench.unflatten(math.inf), np.zeros(0), blank, blank
        return Bias(
            *unknown, bench.spent, status, order, bench.describe_backends(), str(reason)
        ).check()
    measured = ladder.differences()
    found = measured.bias_at(step)
    return Bias(
        bench.unflatten(found.value),
        bench.unflatten(found.error),
        ladder.top * 0.5 ** np.arange(len(ladder.pairs)),
        measured.means,
        np.sqrt(measured.variances),
        bench.spent,
        jnp.int32(Status.OK),
        order,
        bench.describe_backends(),
    )


def _build(
    bench: Workbench,
    scheme: Integrator,
    order: float,
    time: float | None,
    explore: bool,
    may_coarsen: bool,
) -> Ladder:
    """Levels at 4h and 2h cost far less than those at h/2 and h/4, if the scheme can take them."""
    step = largest = float(scheme.step_size)
    positions = bench.starts
    if may_coarsen and time is None:
        largest, positions = approach(bench, scheme, step)
    elif may_coarsen and time is not None:
        largest = find_step(bench, scheme, positions, 4 * step, min(4 * step, float(time)))
    largest = max(largest, step)
    top = step * 2 ** min(math.floor(math.log2(largest / step)), FIRST_PAIRS - 1)
    if time is not None:
        return Ladder.until(time, bench, scheme, order, top)
    positions, window = burn_in(bench, pair_at(scheme, largest), positions, explore)
    return Ladder(bench, scheme, order, top, math.ceil(window * largest / top), positions)


def _goals(
    ladder: Ladder, step: float, spread: np.ndarray, relative_error: float
) -> Callable[[], list[Goal]]:
    def goals() -> list[Goal]:
        # `step_size_for` rests on the bias at far smaller steps, which is harder to measure.
        measured, shrink = ladder.differences(), 64**ladder.order
        here, far = measured.bias_at(step), measured.bias_at(step / 64)
        largest = np.max(np.abs([here.value, shrink * far.value]) / spread)
        goal = relative_error * largest * spread
        return [(here, goal), (far, 2 * goal / shrink)]

    return goals
