"""Maps from unconstrained numbers onto a parameter's support, with their Jacobians."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike

from langevin_jax.core.errors import is_concrete
from langevin_jax.core.pytree import PyTree, pytree_dataclass, static
from langevin_jax.core.traced_function import TracedFunction, trace_function


class Constraint:
    """A smooth bijection from unconstrained arrays onto a support. Subclasses are pytrees."""

    def constrain(self, free: Array) -> tuple[Array, Array]:
        """The constrained value, and the log of the map's absolute Jacobian determinant."""
        raise NotImplementedError

    def unconstrain(self, value: Array) -> Array:
        """The inverse map, not finite outside the support."""
        raise NotImplementedError


@pytree_dataclass
class _Above(Constraint):
    """sign * (value - bound) > 0."""

    bound: ArrayLike
    sign: int = static(default=1)

    def constrain(self, free: Array) -> tuple[Array, Array]:
        return jnp.asarray(self.bound, free.dtype) + self.sign * jnp.exp(free), free.sum()

    def unconstrain(self, value: Array) -> Array:
        return jnp.log(self.sign * (value - jnp.asarray(self.bound, value.dtype)))


@pytree_dataclass
class _Between(Constraint):
    lower: ArrayLike
    upper: ArrayLike

    def constrain(self, free: Array) -> tuple[Array, Array]:
        lower, upper = (jnp.asarray(end, free.dtype) for end in (self.lower, self.upper))
        log_slope = jnp.log(upper - lower) + jax.nn.log_sigmoid(free) + jax.nn.log_sigmoid(-free)
        return lower + (upper - lower) * jax.nn.sigmoid(free), log_slope.sum()

    def unconstrain(self, value: Array) -> Array:
        lower, upper = (jnp.asarray(end, value.dtype) for end in (self.lower, self.upper))
        return jnp.log(value - lower) - jnp.log(upper - value)


@pytree_dataclass
class _Ordered(Constraint):
    def constrain(self, free: Array) -> tuple[Array, Array]:
        gaps = jnp.concatenate([free[..., :1], jnp.exp(free[..., 1:])], -1)
        return jnp.cumsum(gaps, -1), free[..., 1:].sum()

    def unconstrain(self, value: Array) -> Array:
        _require_vector("ordered", value, 1)
        return jnp.concatenate([value[..., :1], jnp.log(jnp.diff(value))], -1)


@pytree_dataclass
class _Simplex(Constraint):
    """Softmax of logits that sum to zero, in an orthonormal basis, so no entry is special."""

    def constrain(self, free: Array) -> tuple[Array, Array]:
        log_value = jax.nn.log_softmax(
            _reflect(jnp.pad(free, [(0, 0)] * (free.ndim - 1) + [(0, 1)]))
        )
        log_size = 0.5 * float(np.log(log_value.shape[-1]))
        return jnp.exp(log_value), (log_value.sum(-1) + log_size).sum()

    def unconstrain(self, value: Array) -> Array:
        _require_vector("simplex", value, 2)
        sums_to_one = jnp.abs(value.sum(-1, keepdims=True) - 1) < 1e-3
        return jnp.where(sums_to_one, _reflect(jnp.log(value))[..., :-1], jnp.nan)


def _reflect(x: Array) -> Array:
    """The reflection that swaps the last axis vector with the direction of all ones."""
    size = x.shape[-1]
    normal = np.full(size, size**-0.5)
    normal[-1] -= 1
    unit = jnp.asarray(normal / np.linalg.norm(normal), x.dtype)
    return x - 2 * (x * unit).sum(-1, keepdims=True) * unit


def _require_vector(name: str, value: Array, least: int) -> None:
    if value.ndim == 0 or value.shape[-1] < least:
        raise ValueError(
            f"lj.{name} needs a last axis of at least {least} entries, not shape {value.shape}."
        )


@pytree_dataclass
class Bijection(Constraint):
    """Your own constraint.

    Attributes:
        forward: From an unconstrained array onto the support.
        inverse: Its inverse.
        log_jacobian: log |det D forward| at an unconstrained array. Left out, it comes from the
            full Jacobian, at a cost cubic in the array's size.
    """

    forward: Callable[[Array], Array] = static()
    inverse: Callable[[Array], Array] = static()
    log_jacobian: Callable[[Array], Array] | None = static(default=None)

    def constrain(self, free: Array) -> tuple[Array, Array]:
        value = jnp.asarray(self.forward(free), free.dtype)
        if self.log_jacobian is not None:
            return value, jnp.sum(self.log_jacobian(free))
        if value.size != free.size:
            raise ValueError(
                f"A Bijection from {free.size} numbers to {value.size} needs log_jacobian=."
            )
        jacobian = jax.jacfwd(self.forward)(free).reshape(free.size, free.size)
        return value, jnp.linalg.slogdet(jacobian)[1]

    def unconstrain(self, value: Array) -> Array:
        return jnp.asarray(self.inverse(value), value.dtype)


positive: Constraint = _Above(0.0)
"""Every entry is above zero."""
ordered: Constraint = _Ordered()
"""Entries increase along the last axis."""
simplex: Constraint = _Simplex()
"""Entries are positive and sum to one along the last axis."""


def interval(lower: ArrayLike, upper: ArrayLike) -> Constraint:
    """Every entry lies between `lower` and `upper`, one of which may be infinite."""
    if not is_concrete(lower, upper):
        return _Between(lower, upper)
    lower, upper = np.asarray(lower, float), np.asarray(upper, float)
    if not np.all(lower < upper):
        raise ValueError(f"interval needs lower < upper, not {lower} and {upper}.")
    if np.isfinite(lower).all() and np.isfinite(upper).all():
        return _Between(lower, upper)
    if np.isfinite(lower).all() and np.isinf(upper).all():
        return _Above(lower)
    if np.isinf(lower).all() and np.isfinite(upper).all():
        return _Above(upper, sign=-1)
    raise ValueError(
        "interval needs one end finite for every entry, and the other for all or none."
    )


@pytree_dataclass
class _TracedConstraints:
    """Both directions of a tree of constraints, as functions of a whole position."""

    constrain: TracedFunction
    unconstrain: TracedFunction


def trace_constraints(constraints: Any, position: PyTree) -> Any:
    """`constraints`, traced for `position` if any of them runs a user's code."""
    nodes = jax.tree.leaves(constraints, is_leaf=lambda node: isinstance(node, Constraint))
    if all(type(node).__module__ == __name__ and type(node) is not Bijection for node in nodes):
        return constraints
    unconstrain = trace_function(Partial(unconstrain_tree, constraints), position)
    unconstrained = jax.eval_shape(unconstrain, position)
    return _TracedConstraints(
        trace_function(Partial(constrain_tree, constraints), unconstrained), unconstrain
    )


def constrain_tree(constraints: Any, unconstrained: PyTree) -> tuple[PyTree, ArrayLike]:
    """The position for unconstrained coordinates, and the log Jacobian determinant."""
    if isinstance(constraints, _TracedConstraints):
        return constraints.constrain(unconstrained)
    log_jacobians = []

    def apply(constraint: Constraint, leaf: Array) -> Array:
        value, log_jacobian = constraint.constrain(leaf)
        log_jacobians.append(log_jacobian)
        return value

    return map_constraints(apply, constraints, unconstrained), sum(log_jacobians, 0.0)


def unconstrain_tree(constraints: Any, position: PyTree) -> PyTree:
    """The inverse of `constrain_tree`."""
    if isinstance(constraints, _TracedConstraints):
        return constraints.unconstrain(position)
    return map_constraints(lambda c, leaf: c.unconstrain(leaf), constraints, position)


def map_constraints(
    apply: Callable[[Constraint, Array], Any], constraints: Any, tree: PyTree, path: str = ""
) -> PyTree:
    """Apply each constraint to the leaves under it. Leaves that none names are unchanged."""
    if constraints is None:
        return tree
    if isinstance(constraints, Constraint):
        return jax.tree.map(lambda leaf: apply(constraints, leaf), tree)
    if isinstance(constraints, list | tuple):
        constraints = dict(enumerate(constraints))
    if not isinstance(constraints, Mapping):
        raise TypeError(
            f"constraints{path} must be lj.positive, lj.interval(a, b), lj.simplex, lj.ordered, an "
            f"lj.Bijection, or a dict of them, not {constraints!r}."
        )
    children, treedef = jax.tree.flatten_with_path(tree, is_leaf=lambda node: node is not tree)
    names = [jax.tree_util.keystr(key, simple=True) for key, _ in children]
    wanted = {str(name): constraint for name, constraint in constraints.items()}
    if unknown := sorted(wanted.keys() - set(names)):
        raise ValueError(
            f"constraints{path} names {unknown}, but the position there has "
            f"{names if any(names) else 'no named parts'}."
        )
    mapped = [
        map_constraints(apply, wanted.get(name), child, f"{path}[{name!r}]")
        for name, (_, child) in zip(names, children, strict=True)
    ]
    return jax.tree.unflatten(treedef, mapped)
