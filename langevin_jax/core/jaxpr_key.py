"""Hashable keys that are equal for jaxprs with the same equations and derivative rules."""

import hashlib
import weakref
from collections.abc import Hashable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal

DERIVATIVE_ORDER = 2
"""Custom derivative rules are compared up to this order. Most rules recurse without end."""

_RULE_PARAMETERS = {
    "custom_jvp_call": ("jvp_jaxpr_fun",),
    "custom_vjp_call": ("fwd_jaxpr_thunk", "bwd", "out_trees"),
}
"""Equation parameters that are new Python closures in each trace."""

_nested_keys: weakref.WeakKeyDictionary[Jaxpr, dict[int, Hashable]] = weakref.WeakKeyDictionary()
"""By jaxpr and derivative order. JAX reuses the jaxprs of jitted functions, such as `jnp.where`."""


class RuleReplayError(Exception):
    """A custom derivative rule cannot be traced apart from the function that defines it."""


class IdentityKey:
    """Compares an object by identity, and keeps it alive so that its `id` is not reused."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, IdentityKey) and self.value is other.value


def make_jaxpr_key(jaxpr: Jaxpr, order: int = DERIVATIVE_ORDER) -> Hashable:
    """Key the equations and literal values of `jaxpr`, and the types of its inputs and constants.

    Raises:
        RuleReplayError: If a custom derivative rule closes over a tracer, or raises.
    """
    indices: dict[Any, int] = {}

    def define(variables: Iterable[Any]) -> Hashable:
        indices.update((variable, len(indices)) for variable in variables)
        return tuple(variable.aval for variable in variables)

    def read(atom: Any) -> Hashable:
        return (atom.aval, _make_array_key(atom.val)) if type(atom) is Literal else indices[atom]

    inputs = define([*jaxpr.constvars, *jaxpr.invars])
    equations = tuple(
        (
            _make_operation_key(equation, order),
            *map(read, equation.invars),
            define(equation.outvars),
        )
        for equation in jaxpr.eqns
    )
    return inputs, equations, tuple(map(read, jaxpr.outvars))


def make_value_key(value: Any, order: int = DERIVATIVE_ORDER) -> Hashable:
    """Key an equation parameter or a static leaf. A jaxpr's key includes its constants' values."""
    if isinstance(value, Jaxpr):
        keys = _nested_keys.setdefault(value, {})
        if order not in keys:
            keys[order] = make_jaxpr_key(value, order), tuple(map(_make_array_key, value.consts))
        return keys[order]
    if isinstance(value, tuple | list):
        return tuple(make_value_key(item, order) for item in value)
    if isinstance(value, np.ndarray | jax.Array):
        return _make_array_key(value)
    try:
        hash(value)
    except TypeError:
        return IdentityKey(value)
    return type(value).__name__, value


def _make_array_key(array: Any) -> Hashable:
    if isinstance(array, jax.core.Tracer):
        raise RuleReplayError
    if isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        with jax.core.eval_context():
            return array.dtype, _make_array_key(jax.random.key_data(array))
    if isinstance(array, jax.Ref) or not getattr(array, "is_fully_addressable", True):
        return IdentityKey(array)
    array = np.asarray(array)
    return array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()


def _make_operation_key(equation: JaxprEqn, order: int) -> Hashable:
    rule_names = _RULE_PARAMETERS.get(equation.primitive.name, ())
    parameters = tuple(
        (name, make_value_key(value, order))
        for name, value in equation.params.items()
        if name not in rule_names
    )
    rule = make_value_key(_trace_rule(equation), order - 1) if rule_names and order else None
    return equation.primitive, equation.ctx, parameters, rule


def _trace_rule(equation: JaxprEqn) -> Jaxpr:
    """The derivative of one equation, in which JAX has inlined its custom rule."""
    primitive, constant_count = equation.primitive, equation.params["num_consts"]
    types: list[Any] = [atom.aval for atom in equation.invars]
    active = [index for index in range(constant_count, len(types)) if _is_inexact(types[index])]
    is_forward = primitive.name == "custom_jvp_call"
    seed_types = types[constant_count:] if is_forward else [x.aval for x in equation.outvars]

    def differentiate(operands: list[Any], seeds: list[Any]) -> Any:
        def call(*values: Any) -> Any:
            replaced = dict(zip(active, values, strict=True))
            arguments = (replaced.get(index, operand) for index, operand in enumerate(operands))
            outputs = primitive.bind(*arguments, **primitive.get_bind_params(equation.params))
            return [output for output in outputs if _is_inexact(output)]

        primals = [operands[index] for index in active]
        if is_forward:
            return jax.jvp(call, primals, seeds)
        outputs, pull_back = jax.vjp(call, *primals)
        return outputs, pull_back(seeds)

    try:
        return jax.make_jaxpr(differentiate)(types, list(filter(_is_inexact, seed_types)))
    except Exception as error:
        raise RuleReplayError from error


def _is_inexact(value: Any) -> bool:
    return jnp.issubdtype(value.dtype, jnp.inexact)
