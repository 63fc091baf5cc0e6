"""Migration of a format 1 checkpoint, which stored Python names, to the names of `schema`.

The format 1 strings in this module are data. They do not change when Python names do.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from langevin_jax.engine.io.schema import CUSTOM_PREFIX

type Arrays = dict[str, np.ndarray]

_INTEGRATOR_KINDS = {
    "BAOAB": "baoab",
    "LeimkuhlerMatthews": "leimkuhler_matthews",
    "MALA": "mala",
    "MALT": "malt",
    "OBABO": "obabo",
    "Ozaki": "ozaki",
    "PositionDependentMALA": "position_dependent_mala",
    "PositionDependentULA": "position_dependent_ula",
    "ProximalULA": "proximal_ula",
    "RandomisedMidpoint": "randomised_midpoint",
    "ShARK": "shark",
    "TamedULA": "tamed_ula",
    "UBU": "ubu",
    "ULA": "ula",
    "lj.sample": "sample",
}
_WRAPPER_KINDS = {
    "Coupled": "coupled",
    "Projected": "projected",
    "ReplicaExchange": "replica_exchange",
}
_TRACKER_KINDS = {
    "Acceptance": "acceptance",
    "Best": "best",
    "Draws": "draws",
    "Exchanges": "exchanges",
    "ExitTime": "exit_time",
    "FisherInformation": "fisher_information",
    "GradientMoments": "gradient_moments",
    "Histogram": "histogram",
    "HittingTime": "hitting_time",
    "Moments": "moments",
    "TimeAverage": "time_average",
}
_PATH_SUBSTITUTIONS = {
    r"^(state/chains/(?:.*/)?geometry)/push$": r"\1/divergence",
    r"^state/chains/rest_of_fine(?=/)": "state/chains/fine",
    r"^state/chains/ladder/shrink$": "state/chains/ladder/step_size_scale",
    r"^state/chains/ladder/count$": "state/chains/ladder/step_count",
    r"^state/chains/ladder/headings$": "state/chains/ladder/directions",
    r"^state/chains(?=/)": "state/integrator",
    r"^state/failed_at$": "state/failure_step",
    r"^state/memories(?=/)": "state/tracker_states",
    r"^state/carries(?=/)": "state/tracker_carries",
    r"^call/taken$": "call/completed_steps",
    r"^call/kept(?=/)": "call/per_chain_records",
    r"^call/is_unresolved$": "call/has_precision_loss",
    r"^call/probes/target's function$": "fingerprints/gradient",
}
_CHECKSUM_KEYS = {
    "key": "key",
    "target": "target's data",
    "integrator": "integrator's settings",
    "trackers": "trackers",
    "start": "start",
    "chain_data": "chain_data",
}
_OPTION_KEYS = {
    "target": "target's options",
    "integrator": "integrator's options",
    "trackers": "tracker's options",
}
_SCALAR_KEYS = ("num_steps", "record_every", "num_chains", "stream_to", "precision")
_SCHEDULE_SAMPLE_COUNT = 33

_UPGRADES: dict[str, Callable[[Arrays], Arrays]] = {}


def register_upgrade(integrator_kind: str, upgrade: Callable[[Arrays], Arrays]) -> None:
    """Convert the arrays of a state that a higher layer defines, such as that of `sample`.

    `upgrade` maps format 1 paths and values to current ones. It may add, drop and re-encode arrays.
    """
    _UPGRADES[integrator_kind] = upgrade


def upgrade_metadata(facts: dict[str, Any]) -> dict[str, Any]:
    metadata = {
        "integrator": _upgrade_integrator_name(facts["scheme"]),
        "num_chains": facts["num_chains"],
        "trackers": {
            name: _TRACKER_KINDS.get(class_name, CUSTOM_PREFIX + class_name)
            for name, class_name in facts["trackers"]
        },
    }
    if "call" in facts:
        metadata |= {"call": _upgrade_call(facts["call"]), "store_id": facts["store"]}
    return metadata


def upgrade_arrays(arrays: Arrays, metadata: dict[str, Any]) -> Arrays:
    if upgrade := _UPGRADES.get(metadata["integrator"]):
        return upgrade(arrays)
    upgraded = {_upgrade_path(path, arrays): array for path, array in arrays.items()}
    if (schedules := upgraded.pop("call/probes/schedules", None)) is not None:
        for index, row in enumerate(schedules.reshape(-1, _SCHEDULE_SAMPLE_COUNT)):
            upgraded[f"fingerprints/schedules/{index}"] = row
    return upgraded


def _upgrade_integrator_name(name: str) -> str:
    match = re.fullmatch(r"(?:(\d+) x )?(\w+)\((.+)\)", name)
    if match is None or match[2] not in _WRAPPER_KINDS:
        return _INTEGRATOR_KINDS.get(name, CUSTOM_PREFIX + name)
    replica_count = f"[{match[1]}]" if match[1] else ""
    return f"{_WRAPPER_KINDS[match[2]]}{replica_count}({_upgrade_integrator_name(match[3])})"


def _upgrade_path(path: str, arrays: Arrays) -> str:
    # A compensated sum can be in any tracker's state, so it is recognised by its two fields.
    match = re.fullmatch(r"(state/(?:memories|carries)/.+)/lost", path)
    if match and f"{match[1]}/total" in arrays:
        path = f"{match[1]}/compensation"
    for pattern, replacement in _PATH_SUBSTITUTIONS.items():
        path = re.sub(pattern, replacement, path)
    return path


def _upgrade_call(call: dict[str, Any]) -> dict[str, Any]:
    """Format 1 has no names for checksums and options, so they become unordered lists."""
    upgraded = {name: call[name] for name in _SCALAR_KEYS}
    upgraded |= {f"{name}/checksums": call[key] for name, key in _CHECKSUM_KEYS.items()}
    for name, key in _OPTION_KEYS.items():
        upgraded[f"{name}/options"] = list(_iterate_options(call[key]))
    return upgraded


def _iterate_options(node: Any) -> Iterator[str]:
    """The static values in a tree of [class name, static values, children]."""
    if isinstance(node, str):
        yield node
    elif node is not None:
        for item in node[1:] if _is_pytree_node(node) else node:
            yield from _iterate_options(item)


def _is_pytree_node(node: Any) -> bool:
    match node:
        case [str(), _, list(children)]:
            return all(map(_is_pytree_node, children))
    return False
