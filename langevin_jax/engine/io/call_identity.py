"""Deciding whether a checkpoint was written by the same call.

A call's description maps a name to a scalar, to a dict under stored names, or to a sorted list.
Format 1 recorded less: it had no names, and no arrays that functions close over. So an entry from
format 1 matches if the current values include it, and an entry that it lacks is not compared.

Functions cannot be stored. They are compared by the digests of their jaxprs, and by fingerprints:
their values at fixed inputs, which also cover callbacks, derivative rules and format 1.
"""

import dataclasses
from collections import Counter
from typing import Any

import jax
import numpy as np

from langevin_jax.core.pytree import PyTree
from langevin_jax.core.traced_function import collect_functions, collect_options
from langevin_jax.engine.io.checksums import compute_checksums
from langevin_jax.engine.io.schema import get_field_name, join_names, name_leaves, walk_tree

FINGERPRINT_RTOL = 1e-3
FINGERPRINT_ATOL = 1e-4
"""Relative to a fingerprint's mean magnitude. Both allow for rounding on other devices."""


def describe_call(
    target: PyTree, components: dict[str, PyTree], arrays: dict[str, PyTree], **scalars: Any
) -> dict[str, Any]:
    """The JSON description of a call's arguments.

    Args:
        target: Its classes have no stored names, so its checksums and options are unordered.
        components: Arguments that have arrays and static options, such as the integrator.
        arrays: Arguments of which only the arrays matter, such as the start.
        scalars: JSON values that are stored as they are.
    """
    target_checksums, checksums = compute_checksums((jax.tree.leaves(target), components | arrays))
    description: dict[str, Any] = scalars | {
        "target/checksums": sorted(target_checksums),
        "target/options": sorted(collect_options(jax.tree.structure(target))),
    }
    for name, tree in checksums.items():
        description[f"{name}/checksums"] = name_leaves(tree, name)
    for name, tree in components.items():
        description[f"{name}/options"] = _name_options(tree, name)
    description["functions"] = {
        name: [function.program.digest for function in collect_functions(tree)]
        for name, tree in ({"target": target} | components).items()
    }
    description["functions"]["target"] += target_checksums  # In order: two arrays may be swapped.
    return description


def find_changed_arguments(
    stored: dict[str, Any], current: dict[str, Any], allows_additions: bool
) -> list[str]:
    """The names of the entries that differ. `allows_additions` is true for format 1."""

    def is_match(name: str) -> bool:
        if name not in stored:
            return allows_additions
        if allows_additions and "/" in name:
            values = current[name]
            values = jax.tree.leaves(values) if isinstance(values, dict) else values
            return Counter(stored[name]) <= Counter(values)
        return stored[name] == current[name]

    return [x.replace("/", " ") for x in current if x != "functions" and not is_match(x)]


def find_changed_functions(stored: dict[str, Any], current: dict[str, Any]) -> list[str]:
    """The arguments, such as `target`, whose functions have other digests."""
    digests = stored.get("functions", {})
    return [name for name in digests if digests[name] != current["functions"].get(name)]


def find_changed_fingerprints(
    stored: dict[str, np.ndarray], current: dict[str, Any], allows_additions: bool
) -> list[str]:
    """The groups, such as `gradient` in `fingerprints/gradient`, whose values differ."""

    def get_group(name: str) -> str:
        return name.split("/")[1]

    def is_match(name: str) -> bool:
        if allows_additions:
            candidates = [x for key, x in current.items() if get_group(key) == get_group(name)]
        else:
            candidates = [current[name]] if name in current else []
        return any(_is_close(np.asarray(x), stored[name]) for x in candidates)

    return sorted({get_group(name) for name in stored if not is_match(name)})


def _is_close(actual: np.ndarray, expected: np.ndarray) -> bool:
    tolerance = FINGERPRINT_ATOL * np.abs(np.nan_to_num(expected, posinf=0, neginf=0)).mean()
    return actual.shape == expected.shape and np.allclose(
        actual, expected, FINGERPRINT_RTOL, tolerance, equal_nan=True
    )


def _name_options(tree: PyTree, prefix: str) -> dict[str, list[str]]:
    options: dict[str, list[str]] = {}
    for name, node, treedef in walk_tree(tree, prefix):
        statics = {name: (treedef.node_data() or (None, None))[1]}
        fields = dataclasses.fields(node) if dataclasses.is_dataclass(node) else ()
        if attributes := [field.name for field in fields if field.metadata.get("static")]:
            statics = {
                join_names(name, get_field_name(type(node), attribute)): getattr(node, attribute)
                for attribute in attributes
            }
        for key, value in statics.items():
            if values := collect_options(value):
                options.setdefault(key, []).extend(values)
    return options
