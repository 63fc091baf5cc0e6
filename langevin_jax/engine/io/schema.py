"""The names that a checkpoint stores (format 2). They do not depend on Python names.

An array's stored name is its path in a pytree, joined by "/". Each field of a registered class
contributes the name that `register_fields` gave it. Dict keys and tuple indices contribute
themselves, and so do the attributes of an unregistered class, such as a user's own state.

A module that defines a stored class registers it. Classes of the layers below the engine are
registered at the end of this module.

    register_fields(BoundaryState, hit_rate="boundary_hit_rate", ...)

* **Rename a field or a class:** change the keyword or the class, and keep the string.
* **Move fields into a nested class:** register that class with the same strings, and register the
  field that holds it as `INLINE`, which adds nothing to the path. A string may contain "/", so a
  field can also move out of a nested class.
* **Add, remove or re-encode an array:** older checkpoints must be converted. For format 1, see
  `format_1.register_upgrade`. Once a format is released, such a change needs a new
  `FORMAT_VERSION`.
* **Add an integrator or a tracker:** call `register_kind`, and register its fields and those of
  its state.

Every field of a registered class must have an entry, or saving raises a `TypeError`.
`tests/engine/checkpoints/write_fixtures.py` writes the fixtures that pin the stored names.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax

from langevin_jax.core.integrator import Info, Integrator, State
from langevin_jax.core.metric import DenseMetric, DiagonalMetric
from langevin_jax.core.pooling import Pooled
from langevin_jax.core.pytree import Data, PyTree
from langevin_jax.core.traced_function import TracedFunction
from langevin_jax.core.tracker import Tracker
from langevin_jax.integrators.averaged_noise import LeimkuhlerMatthews
from langevin_jax.integrators.coupled import Coupled, CoupledState
from langevin_jax.integrators.implicit import ProximalULA
from langevin_jax.integrators.kinetic import BAOAB, Kinetic
from langevin_jax.integrators.ladder import Ladder
from langevin_jax.integrators.linearisation import Ozaki
from langevin_jax.integrators.overdamped import MALA, ULA
from langevin_jax.integrators.position_dependent import (
    Geometry,
    LocalState,
    PositionDependent,
    PositionDependentMALA,
    PositionDependentULA,
)
from langevin_jax.integrators.projection import Projected
from langevin_jax.integrators.runge_kutta import RandomisedMidpoint, ShARK
from langevin_jax.integrators.splittings import OBABO, UBU
from langevin_jax.integrators.tamed import TamedULA
from langevin_jax.integrators.tempering import LadderState, ReplicaExchange
from langevin_jax.integrators.trajectories import MALT, TrajectoryInfo
from langevin_jax.integrators.wrapper import Wrapper
from langevin_jax.trackers.acceptance import Acceptance
from langevin_jax.trackers.best import Best
from langevin_jax.trackers.draws import Draws
from langevin_jax.trackers.exchanges import Exchanges
from langevin_jax.trackers.fisher import FisherInformation, FisherRecords
from langevin_jax.trackers.histogram import Histogram
from langevin_jax.trackers.moments import GradientMoments, Moments
from langevin_jax.trackers.passage import ExitTime, HittingTime
from langevin_jax.trackers.time_average import CompensatedSum, TimeAverage, _Batches

FORMAT_VERSION = 2
INLINE = ""
"""The stored name of a field that adds no component to the paths below it."""
CUSTOM_PREFIX = "custom:"
"""Precedes the kind of a user's own integrator or tracker."""

_FIELD_NAMES: dict[type, dict[str, str]] = {}
_KINDS: dict[type, str] = {}


def register_fields(cls: type, /, **stored_names: str) -> None:
    """Give each field of a dataclass its stored name. Subclasses inherit the entries."""
    _FIELD_NAMES[cls] = stored_names


def register_kind(cls: type, kind: str, /, **stored_names: str) -> None:
    """Give an integrator or tracker class its stored name, and register the fields it adds."""
    _KINDS[cls] = kind
    register_fields(cls, **stored_names)


def get_integrator_kind(integrator: Integrator) -> str:
    """Such as `baoab` or `replica_exchange[4](mala)`. Equal kinds have compatible states."""
    kind = _KINDS.get(type(integrator))
    if kind is None:
        return CUSTOM_PREFIX + integrator.name
    if isinstance(integrator, ReplicaExchange):
        kind += f"[{integrator.num_replicas}]"
    if isinstance(integrator, Wrapper):
        kind += f"({get_integrator_kind(integrator.stripped)})"
    return kind


def get_tracker_kind(tracker: Tracker) -> str:
    return _KINDS.get(type(tracker), CUSTOM_PREFIX + type(tracker).__name__)


def get_field_name(cls: type, attribute: str) -> str:
    """The stored name of a field, which for an unregistered class is the attribute's own."""
    for base in cls.__mro__:
        if attribute in _FIELD_NAMES.get(base, ()):
            return _FIELD_NAMES[base][attribute]
    if cls in _FIELD_NAMES:
        raise TypeError(
            f"{cls.__name__}.{attribute} has no stored name. Add it to the class's "
            "register_fields call."
        )
    return attribute


def join_names(*components: str) -> str:
    return "/".join(filter(None, components))


def walk_tree(tree: PyTree, name: str) -> Iterator[tuple[str, Any, Any]]:
    """Yield (stored name, node, its one-level treedef) for each node, leaves in JAX's order."""
    visited = iter([False])  # Only the root is expanded, even if a child is the same object.
    children, treedef = jax.tree.flatten_with_path(tree, lambda _: next(visited, True))
    yield name, tree, treedef
    for path, child in children:
        if not path:
            continue
        if isinstance(path[0], jax.tree_util.GetAttrKey) and dataclasses.is_dataclass(tree):
            child_name = join_names(name, get_field_name(type(tree), path[0].name))
        else:
            child_name = f"{name}/{jax.tree_util.keystr(path, simple=True)}"
        yield from walk_tree(child, child_name)


def name_leaves(tree: PyTree, prefix: str) -> dict[str, Any]:
    """The leaves under their stored names, in the order of `jax.tree.leaves`."""
    leaves: dict[str, Any] = {}
    for name, node, treedef in walk_tree(tree, prefix):
        if treedef.node_data() is None and treedef.num_leaves:
            if name in leaves:
                raise ValueError(
                    f"Two leaves have the stored name {name!r}. Rename a key that contains '/'."
                )
            leaves[name] = node
    return leaves


# Users' functions and data
register_fields(Data, traced="arrays", fixed="static_values", treedef="structure")
register_fields(TracedFunction, leaves="arrays", program="program", options="options")

# Integrator states
register_fields(
    State, position="position", potential="potential", gradient="gradient", momentum="momentum"
)
register_fields(
    Info,
    accepted="accepted",
    probability="probability",
    invalid="invalid",
    unresolved="precision_loss",
)
register_fields(
    TrajectoryInfo,
    divergent="divergent",
    left_support="left_support",
    has_nonfinite_gradient="nonfinite_gradient",
    gradient_count="gradient_count",
)
register_fields(CoupledState, coarse="coarse", rest_of_fine="fine")
register_fields(LocalState, geometry="geometry")
register_fields(Geometry, factor="factor", push="divergence")
register_fields(LadderState, replicas="replicas", ladder="ladder")
register_fields(
    Ladder,
    log_gaps="log_gaps",
    shrink="step_size_scale",
    count="step_count",
    headings="directions",
    round_trips="round_trips",
    swap_rates="swap_rates",
)

# Integrators
register_fields(Integrator, step_size="step_size", temperature="temperature", metric="metric")
register_fields(DiagonalMetric, scale="scale", structure="structure")
register_fields(DenseMetric, factor="factor")
register_fields(Kinetic, friction="friction")
register_fields(PositionDependent, diffusion="diffusion")
register_fields(Wrapper, stripped="inner")
register_kind(BAOAB, "baoab")
register_kind(Coupled, "coupled")
register_kind(LeimkuhlerMatthews, "leimkuhler_matthews")
register_kind(MALA, "mala")
register_kind(MALT, "malt", friction="friction", duration="duration")
register_kind(OBABO, "obabo")
register_kind(Ozaki, "ozaki")
register_kind(PositionDependentMALA, "position_dependent_mala")
register_kind(PositionDependentULA, "position_dependent_ula")
register_kind(Projected, "projected", project="projection", reflects="reflect")
register_kind(ProximalULA, "proximal_ula")
register_kind(RandomisedMidpoint, "randomised_midpoint")
register_kind(
    ReplicaExchange,
    "replica_exchange",
    hottest="hottest",
    adaptation_steps="adaptation_steps",
    num_replicas="num_replicas",
)
register_kind(ShARK, "shark")
register_kind(TamedULA, "tamed_ula", coordinatewise="coordinatewise")
register_kind(UBU, "ubu")
register_kind(ULA, "ula")

# Tracker states and records
register_fields(
    Pooled, count="count", mean="mean", other_mean="other_mean", covariance="covariance"
)
register_fields(CompensatedSum, total="total", lost="compensation")
register_fields(_Batches, totals="totals", times="times", length="length", count="count")
register_fields(
    FisherRecords,
    lower="lower",
    upper="upper",
    lower_error="lower_error",
    upper_error="upper_error",
)

# Trackers
register_kind(Acceptance, "acceptance")
register_kind(Best, "best", function="function")
register_kind(Draws, "draws", function="function")
register_kind(Exchanges, "exchanges")
register_kind(ExitTime, "exit_time", function="function")
register_kind(FisherInformation, "fisher_information", start_variance="start_variance")
register_kind(GradientMoments, "gradient_moments", powers="powers")
register_kind(
    Histogram, "histogram", lower="lower", upper="upper", bins="bins", function="function"
)
register_kind(HittingTime, "hitting_time", function="function")
register_kind(Moments, "moments", covariance="covariance", powers="powers")
register_kind(TimeAverage, "time_average", function="function", burn_in="burn_in")
