"""What the runs of one `bias` or `estimate` call share: keys, chain count, and a budget."""

import dataclasses
import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from langevin_jax.core.errors import validate_count, validate_positive
from langevin_jax.core.integrator import Integrator
from langevin_jax.core.noise import validate_key
from langevin_jax.core.pytree import PyTree
from langevin_jax.core.structure import Structure
from langevin_jax.core.target import FlatTarget, flatten
from langevin_jax.core.tracing import trace_observable
from langevin_jax.engine.planning.cost_model import GradientCost
from langevin_jax.engine.planning.memory import validate_memory
from langevin_jax.engine.planning.platform import find_platform
from langevin_jax.engine.run import Run
from langevin_jax.engine.sharding import to_host
from langevin_jax.engine.start import Chains, get_positions, parse_start
from langevin_jax.inference.launcher import Launcher
from langevin_jax.inference.multilevel.trackers import COARSE_MINUS_FINE, FinalMean, RunningMean
from langevin_jax.integrators.coupled import Coupled
from langevin_jax.integrators.trajectories import MALT

DEFAULT_WORK = 1e12
"""Elementwise operations in the default budget: a minute or two of a CPU."""
BATCH_WORK = 2**22
"""Those in one step of a batch, which make the cost of a call small beside its steps."""
LEAST_CHAINS = 64


class GaveUp(Exception):
    """No trustworthy answer is within reach. `value` is a guess with no known error."""

    def __init__(self, message: str, value: Any = math.nan) -> None:
        super().__init__(message)
        self.value = value


@dataclasses.dataclass
class Workbench:
    """Every run has the same number of chains and the same trackers, so few programs compile.

    Attributes:
        starts: A position for each chain.
        output: Of the function's value, which is held as a flat float64 vector.
        spent: Gradients so far, over all chains.
        gradients_by_backend: Those of the completed runs, under each `run.backend`.
    """

    key: Array
    launcher: Launcher
    function: Callable[[PyTree], PyTree]
    starts: PyTree
    flat: FlatTarget
    output: Structure
    in_long_run: bool
    num_chains: int
    budget: float
    spent: float = 0
    keys_used: int = 0
    gradients_by_backend: Counter[str] = dataclasses.field(default_factory=Counter)

    @classmethod
    def of(
        cls,
        key: Array,
        launcher: Launcher,
        function: Callable[[PyTree], PyTree],
        start: Any,
        time: float | None,
        num_chains: int | None,
        max_gradients: float | None,
    ) -> "Workbench":
        start, count = parse_start(launcher.place(start), None)
        starts = get_positions(start, count or 1)
        position = take(starts, 0)
        flat, vector = flatten(launcher.target, position, launcher.precision)
        function = trace_observable(function, position, launcher.precision)
        work = GradientCost.of(flat.gradient, (vector,)).flop_count
        for name, value in (("time", time), ("max_gradients", max_gradients)):
            if value is not None:
                validate_positive(name, value)
        budget = max(DEFAULT_WORK / work, 1e7) if max_gradients is None else float(max_gradients)
        if num_chains is None:
            most, least_steps = (1024, 20_000) if time is None else (65_536, 1000)
            wanted = min(BATCH_WORK / work, most, budget / least_steps)
            num_chains = max(256, 4 ** math.floor(math.log(wanted + 1, 4)))
        num_chains = validate_count("num_chains", num_chains, LEAST_CHAINS)
        validate_memory(
            f"{num_chains:,} pairs of chains of {vector.size:,} numbers",
            6 * num_chains * vector.nbytes,
            "Lower num_chains; it sets the size of a batch, not the accuracy.",
            find_platform(launcher.mesh, starts),
        )
        # Whole copies, so that every start that was given has the same weight.
        copies = math.ceil(num_chains / (count or 1))
        starts = take(starts, np.tile(np.arange(count or 1), copies))
        shapes = _evaluate.eval_shape(function, starts)
        found = Structure.of(shapes, batch_axes=1)
        if not found.size:
            raise ValueError("The function returned no numbers.")
        output = dataclasses.replace(found, dtypes=(vector.dtype,) * len(found.dtypes))
        parts = launcher, function, starts, flat, output, time is None
        return cls(validate_key(key), *parts, copies * (count or 1), budget)

    def next_key(self) -> Array:
        self.keys_used += 1
        return jax.random.fold_in(self.key, self.keys_used)

    def cost(self, scheme: Integrator, num_steps: float) -> float:
        """Gradients for all chains, with the one that checks their start."""
        each: float = scheme.gradients_per_step or (3 if isinstance(scheme, Coupled) else 1)
        if isinstance(scheme, MALT):
            each = max(1.0, float(scheme.duration) / float(scheme.step_size))
        return self.num_chains * (1 + each * num_steps)

    def run(self, scheme: Integrator, start: Any, num_steps: int, burn_in: int = 0) -> Run:
        """Run from positions, or go on from a `Run`. Its tracker is named "mean"."""
        if self.spent + (cost := self.cost(scheme, num_steps)) > self.budget:
            raise GaveUp(f"The budget of {self.budget:.3g} gradients ran out; raise max_gradients.")
        self.spent += cost
        weights = COARSE_MINUS_FINE if isinstance(scheme, Coupled) else None
        tracker = (
            RunningMean(self.function, burn_in, weights)
            if self.in_long_run
            else FinalMean(self.function, weights)
        )
        key, start = (
            (None, start.state) if isinstance(start, Run) else (self.next_key(), Chains(start))
        )
        run = self.launcher.run(key, scheme, start, num_steps, trackers={"mean": tracker})
        self.gradients_by_backend[run.backend] += round(cost)
        return run

    def describe_backends(self) -> str:
        """Each run selects its own back end. They are listed by decreasing gradient count."""
        if not self.gradients_by_backend:
            return f"{'fused' if self.launcher.backend == 'fused' else 'xla'}: no run completed"
        return "; also ".join(name for name, _ in self.gradients_by_backend.most_common())

    def values(self, positions: PyTree) -> np.ndarray:
        """The function's, (chain, entry)."""
        return as_rows(_evaluate(self.function, positions))

    def unflatten(self, vector: Any) -> PyTree:
        return self.output.unflatten(jnp.asarray(np.broadcast_to(vector, self.output.size)))


def as_rows(tree: PyTree) -> np.ndarray:
    """Values of the user's function, with leaves (row, ...), as one float64 matrix."""
    leaves = [to_host(x).astype(np.float64).reshape(len(x), -1) for x in jax.tree.leaves(tree)]
    if not np.isfinite(rows := np.concatenate(leaves, 1)).all():
        raise ValueError(
            "The function, or its square, is not finite where some of the chains went."
        )
    return rows


def take(positions: PyTree, index: Any) -> PyTree:
    return jax.tree.map(lambda x: jnp.asarray(to_host(x)[index]), positions)


@jax.jit
def _evaluate(function: Callable[[PyTree], PyTree], positions: PyTree) -> PyTree:
    return jax.vmap(function)(positions)
