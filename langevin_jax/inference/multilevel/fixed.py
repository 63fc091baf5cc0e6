"""Coupled runs of sizes that the user gives: orders of convergence, and extrapolation."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from langevin_jax.core.errors import is_eager, validate_count
from langevin_jax.core.integrator import Integrator
from langevin_jax.core.noise import validate_key
from langevin_jax.core.pytree import PyTree, pytree_dataclass
from langevin_jax.core.target import Target
from langevin_jax.core.traced_function import TracedFunction
from langevin_jax.core.tracing import trace_observable
from langevin_jax.core.tracker import Tracker
from langevin_jax.engine.run import raise_failure
from langevin_jax.engine.start import Chains, RunState, get_structure, parse_start
from langevin_jax.inference.launcher import Launcher
from langevin_jax.inference.multilevel.arguments import expansion_order, require_function
from langevin_jax.inference.multilevel.trackers import COARSE_MINUS_FINE, FinalMean, RunningMean
from langevin_jax.integrators.coupled import coupled


@pytree_dataclass
class _Result:
    status: Array
    failed_at: Array

    def check(self) -> Self:
        """Raise if a run failed. Call it on the result of a `jit` or `vmap`."""
        if np.any(np.asarray(self.status)):
            raise_failure(np.asarray(self.status), np.asarray(self.failed_at), self)
        return self


@pytree_dataclass
class Extrapolation(_Result):
    """Each is like the function's value.

    Attributes:
        value: The extrapolated expectation.
        error: Its standard error, which leaves out the bias of the next order.
    """

    value: PyTree
    error: PyTree


@pytree_dataclass
class Slope:
    """Errors at each step size, (level, ...), and their fitted power of it.

    `order` is NaN unless every level stands clear of its standard error.
    """

    errors: Array
    standard_errors: Array
    order: Array
    order_error: Array


@pytree_dataclass
class Orders(_Result):
    """How fast a chain approaches the one with half its step size.

    Attributes:
        step_sizes: Of the coarser chain, (level,).
        strong: For the root-mean-square distance of the two, in unconstrained coordinates.
        weak: For the difference of their expectations; a `Slope` for each leaf of the function.
    """

    step_sizes: Array
    strong: Slope
    weak: PyTree


def extrapolate(
    key: Array,
    target: Target,
    integrator: Integrator,
    function: Callable[[PyTree], PyTree],
    start: Any,
    num_steps: int,
    *,
    num_chains: int | None = None,
    burn_in: int | None = None,
    precision: str = "highest",
    backend: str = "auto",
) -> Extrapolation:
    """Talay-Tubaro extrapolation: E function(X) with the leading term of its bias removed.

    For a scheme of order p it is (2^p fine - coarse) / (2^p - 1), from chains at steps h/2 and h on
    one Brownian path. It is taken after `num_steps` steps of size h or, given `burn_in`, averaged
    over the steps after that many. It works under `jit`, `vmap` and `grad`. Other arguments are as
    for `simulate`.

    >>> import jax, langevin_jax as lj
    >>> found = extrapolate(jax.random.key(0), lj.Potential(lambda x: x**2 / 2), lj.ula(0.1),
    ...                     lambda x: x**2, 0.0, 4000, num_chains=4096, burn_in=100)
    >>> print(f"{found.value:.2f}")  # ULA alone gives 1.05
    1.00
    """
    gain = 1 / (2 ** expansion_order(integrator, burn_in is not None) - 1)
    launcher, function, start, num_chains = _read(
        "extrapolate", target, function, start, num_chains, precision, backend
    )
    tracker: Tracker = FinalMean(function, (-gain, 1 + gain))
    if burn_in is not None:
        validate_count("burn_in", burn_in, least=0, most=validate_count("num_steps", num_steps) - 1)
        tracker = RunningMean(function, burn_in, (-gain, 1 + gain))
    options = {"num_chains": num_chains, "trackers": {"mean": tracker}}
    run = launcher.run(key, coupled(integrator), start, num_steps, **options)
    found = jax.tree.map(lambda x: x[0], run.tracked["mean"])
    return Extrapolation(run.status, run.state.failed_at, found.mean, found.standard_error)


def orders(
    key: Array,
    target: Target,
    integrator: Integrator,
    function: Callable[[PyTree], PyTree],
    start: Any,
    num_steps: int,
    *,
    num_chains: int | None = None,
    num_levels: int = 4,
    precision: str = "highest",
    backend: str = "auto",
) -> Orders:
    """Measure a scheme's strong and weak order at the time `num_steps` x its step size.

    Each level halves the step size, and compares two chains on one Brownian path, so no exact
    solution is needed. It works under `jit` and `vmap`. Other arguments are as for `simulate`.

    >>> import jax, langevin_jax as lj
    >>> found = orders(jax.random.key(0), lj.Potential(lambda x: x**2 / 2), lj.ula(0.05),
    ...                lambda x: x, 2.0, 20, num_chains=4096)
    >>> print(f"{found.strong.order:.1f} {found.weak.order:.1f}")
    1.0 1.0
    """
    expansion_order(integrator, False)
    launcher, function, start, num_chains = _read(
        "orders", target, function, start, num_chains, precision, backend
    )
    factors = [2**level for level in range(validate_count("num_levels", num_levels, 2, 20))]
    validate_count("num_steps", num_steps, most=10**9 // factors[-1])
    options = {
        "num_chains": num_chains,
        "trackers": {"mean": FinalMean(function, COARSE_MINUS_FINE)},
    }
    levels = []
    for factor in factors:
        pair = coupled(integrator.replace(step_size=integrator.step_size / factor))
        level_key = jax.random.fold_in(validate_key(key), factor)
        run = launcher.run(level_key, pair, start, num_steps * factor, **options)
        levels.append((run.status, run.state.failed_at, run.state.chains, run.tracked["mean"]))
    found = _fit(levels, integrator.step_size)
    return found.check() if is_eager() else found


def _read(
    caller: str,
    target: Target,
    function: Any,
    start: Any,
    num_chains: int | None,
    precision: str,
    backend: str,
) -> tuple[Launcher, TracedFunction, Any, int | None]:
    require_function(function)
    start, num_chains = parse_start(start, num_chains)
    if num_chains == 1:
        raise ValueError("Standard errors come from the spread of the chains, so one is too few.")
    # Both chains of a pair begin afresh, and steps are counted from there.
    start = Chains(start.position) if isinstance(start, RunState) else start
    launcher = Launcher.of(caller, target, precision, None, start, backend)
    function = trace_observable(function, get_structure(start).abstract(), precision)
    return launcher, function, start, num_chains


@jax.jit
def _fit(levels: list[Any], step_size: Any) -> Orders:
    statuses, failed_at, pairs, weak = jax.tree.map(lambda *x: jnp.stack(x), *levels)
    squares = jnp.sum((pairs.coarse.position - pairs.fine.position) ** 2, -1)
    distance = jnp.where(statuses == 0, jnp.sqrt(squares.mean(1)), jnp.nan)
    spread = squares.std(1, ddof=1) / (2 * distance * squares.shape[1] ** 0.5)
    first = jnp.argmax(statuses != 0)
    return Orders(
        statuses[first],
        failed_at[first],
        (step_size * 0.5 ** jnp.arange(len(levels))).astype(distance.dtype),
        _slope(distance, spread),
        jax.tree.map(lambda x, error: _slope(x[:, 0], error[:, 0]), weak.mean, weak.standard_error),
    )


def _slope(errors: Array, standard_errors: Array) -> Slope:
    log_steps = np.log(0.5) * (np.arange(len(errors)) - (len(errors) - 1) / 2)
    weights = (log_steps / np.sum(log_steps**2)).reshape(-1, *[1] * (errors.ndim - 1))
    weights, relative = jnp.asarray(weights, errors.dtype), standard_errors / jnp.abs(errors)
    order = jnp.sum(weights * jnp.log(errors / errors[0]), 0)
    order = jnp.where((relative < 0.5).all(0), order, jnp.nan)
    return Slope(errors, standard_errors, order, jnp.linalg.norm(weights * relative, axis=0))
