"""The state that a run returns, and resuming from it."""

import dataclasses
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import Array

from langevin_jax.core.errors import is_concrete
from langevin_jax.core.integrator import State
from langevin_jax.core.pytree import PyTree, pytree_dataclass, static
from langevin_jax.core.structure import Structure
from langevin_jax.core.target import FlatTarget
from langevin_jax.core.traced_function import collect_functions
from langevin_jax.core.tracker import RunContext, Tracker
from langevin_jax.engine.io.checksums import compute_tree_checksum
from langevin_jax.engine.io.schema import get_integrator_kind, get_tracker_kind, register_fields
from langevin_jax.engine.planning.layout import Layout


class Resumable:
    """A state that a call can resume from, and that a checkpoint can hold."""

    position: PyTree
    step: Array
    integrator_kind: str

    def get_metadata(self) -> dict[str, Any]:
        """What a checkpoint stores beside the arrays."""
        return {
            "integrator": self.integrator_kind,
            "num_chains": len(jax.tree.leaves(self.position)[0]),
            "trackers": {},
        }


@pytree_dataclass
class RunState(Resumable):
    """Where a run stopped. Pass it as the start of another run to resume.

    Attributes:
        position: In the constrained space, with a leading chain axis.
        step: Steps taken so far. Schedules and noise continue from it.
        key: The words of the run's key.
        chains: The integrator's states. Another kind of integrator uses only the positions.
        failed_at: The step at which each chain's failure was detected, or the largest int32.
        tracker_states: Each tracker's per-chain state. A tracker of the same name and kind resumes.
        carries: The carry of each tracker's recursion over time.
        tracker_checksums: Of the arrays that a stateful tracker's functions close over, if any.
        tracker_digests: Of each stateful tracker's functions.
    """

    position: PyTree
    step: Array
    key: Array
    chains: State
    failed_at: Array
    tracker_states: dict[str, PyTree]
    carries: dict[str, PyTree]
    tracker_checksums: dict[str, Array]
    tracker_digests: tuple[tuple[str, str], ...] = static()
    integrator_kind: str = static()
    tracker_kinds: tuple[tuple[str, str], ...] = static()

    def get_metadata(self) -> dict[str, Any]:
        return super().get_metadata() | {
            "trackers": dict(self.tracker_kinds),
            "tracker_digests": dict(self.tracker_digests),
        }

    def select_trackers(self, kinds: dict[str, str]) -> "RunState":
        """This state with only the trackers that have the same name and kind in `kinds`."""
        shared = tuple(item for item in self.tracker_kinds if item in kinds.items())
        names = dict(shared)
        return dataclasses.replace(
            self,
            tracker_checksums={n: x for n, x in self.tracker_checksums.items() if n in names},
            tracker_digests=tuple(item for item in self.tracker_digests if item[0] in names),
            tracker_states={name: self.tracker_states[name] for name, _ in shared},
            carries={name: self.carries[name] for name, _ in shared},
            tracker_kinds=shared,
        )


register_fields(
    RunState,
    position="position",
    step="step",
    key="key",
    chains="integrator",
    failed_at="failure_step",
    tracker_states="tracker_states",
    carries="tracker_carries",
    tracker_checksums="tracker_checksums",
)


def resume_integrator_state(
    previous: RunState, context: RunContext, initial: State
) -> tuple[State, bool]:
    """The chains' states, and whether they hold this integrator's state or only positions."""
    vectors = initial.position
    if previous.chains.position.shape != vectors.shape:
        return initial, False
    if context.target.target.is_constrained:
        vectors = jax.vmap(_select_vector, (None, 0, 0))(
            context.target, previous.chains.position, previous.position
        )
    is_resumed = previous.integrator_kind == get_integrator_kind(context.integrator)
    state = previous.chains if is_resumed else initial
    return dataclasses.replace(state, position=vectors), is_resumed


def resume_trackers(
    previous: RunState,
    trackers: dict[str, Tracker],
    layout: Layout,
    states: dict[str, PyTree],
    carries: dict[str, PyTree],
) -> tuple[dict[str, PyTree], dict[str, PyTree]]:
    """The initial `states` and `carries`, replaced for each tracker that the previous run had."""
    states, carries = dict(states), dict(carries)
    previous = previous.select_trackers({n: get_tracker_kind(t) for n, t in trackers.items()})
    for name, _ in previous.tracker_kinds:
        resumed = layout.split(previous.tracker_states[name])[0], previous.carries[name]
        if Structure.of(resumed) != Structure.of((states[name], carries[name])):
            raise ValueError(
                f"The tracker {name!r} has other shapes than in the run that is being resumed. "
                "Give it another name to restart it."
            )
        states[name], carries[name] = resumed
    for name, digest in previous.tracker_digests:
        if digest != _get_digest(trackers[name]):
            _raise_changed_function(name)
    return states, carries


def identify_tracker_functions(
    trackers: dict[str, Tracker], states: dict[str, PyTree], carries: dict[str, PyTree]
) -> tuple[dict[str, Array], tuple[tuple[str, str], ...]]:
    """`RunState.tracker_checksums` and `RunState.tracker_digests`."""
    names = [name for name in sorted(trackers) if jax.tree.leaves((states[name], carries[name]))]
    leaves = {name: jax.tree.leaves(collect_functions(trackers[name])) for name in names}
    return (
        {name: compute_tree_checksum(leaves[name]) for name in names if leaves[name]},
        tuple((name, _get_digest(trackers[name])) for name in names),
    )


def validate_tracker_arrays(previous: RunState, trackers: dict[str, Tracker]) -> None:
    """Raise if a resumed tracker's function closes over other values. Tracers are not compared."""
    for name, expected in previous.tracker_checksums.items():
        if name in trackers and (name, get_tracker_kind(trackers[name])) in previous.tracker_kinds:
            actual = compute_tree_checksum(jax.tree.leaves(collect_functions(trackers[name])))
            if is_concrete(actual, expected) and int(actual) != int(expected):
                _raise_changed_function(name)


def _get_digest(tracker: Tracker) -> str:
    return ",".join(function.program.digest for function in collect_functions(tracker))


def _raise_changed_function(name: str) -> NoReturn:
    raise ValueError(
        f"The tracker {name!r} has another function than in the run that is being resumed: an "
        "operation, a constant or a closed-over array changed. Give it another name to restart "
        "it. If a saved tracker computes the same values, as after a JAX upgrade, use "
        "lj.checkpoints.load(..., verify_functions=False)."
    )


def _select_vector(target: FlatTarget, vector: Array, position: PyTree) -> Array:
    """The previous run's vector if it still maps to `position`: inverting the map loses digits."""
    tolerance = 16 * jnp.finfo(vector.dtype).eps
    is_close = jax.tree.map(
        lambda a, b: jnp.allclose(a, b, tolerance, 0), target.position(vector), position
    )
    return jnp.where(jnp.stack(jax.tree.leaves(is_close)).all(), vector, target.vector(position))
