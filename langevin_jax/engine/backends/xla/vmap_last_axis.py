"""A `vmap` that keeps the chain axis last in every intermediate array.

`jax.vmap(in_axes=-1)` moves that axis to the front at each sum, broadcast, reshape and
concatenation, and on a CPU the transposes then cost more than the arithmetic. This replays one
chain's program with the axis appended instead. An operation with no rule in `batching_rules` goes
through `jax.vmap`, so the rules change speed and never results. A program that cannot be batched
one operation at a time goes through `jax.vmap` as a whole.
"""

from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Literal, Primitive, primitives

from langevin_jax.core.pytree import PyTree
from langevin_jax.engine.backends.xla.batching_rules import (
    Lanes,
    Value,
    by_rule,
    equations,
    with_lanes,
)

_REPLAYABLE_PRIMITIVES = {
    value.name
    for module in (primitives, lax, lax.linalg)
    for value in vars(module).values()
    if isinstance(value, Primitive)
} | {"platform_index", "pvary", "random_clone", "random_unwrap", "random_wrap"}


def vmap_last_axis(function: Callable[..., PyTree], in_axes: Any) -> Callable[..., PyTree]:
    """Like `jax.vmap(function, in_axes, out_axes=-1)`, where each of `in_axes` is -1 or None."""

    def mapped(*arguments: PyTree) -> PyTree:
        marks = jax.tree.map(
            lambda axis, tree: jax.tree.map(lambda _: axis is not None, tree),
            tuple(in_axes),
            arguments,
            is_leaf=lambda axis: axis is None,
        )
        leaves, treedef = jax.tree.flatten(arguments)
        values = list(map(Value, leaves, jax.tree.leaves(marks)))
        number = next(x.shape[-1] for x, is_batched in values if is_batched)
        one = [jax.ShapeDtypeStruct(x.shape[:-1], x.dtype) if b else x for x, b in values]
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(
            *jax.tree.unflatten(treedef, one)
        )
        if not _is_replayable(closed.jaxpr):
            return jax.vmap(function, in_axes, -1)(*arguments)
        results = _replay(closed, values, Lanes.of(number, closed.jaxpr))
        return jax.tree.unflatten(
            jax.tree.structure(shapes), [with_lanes(x, number) for x in results]
        )

    return mapped


def _is_replayable(jaxpr: Any) -> bool:
    """Whether the replay is equivalent to `jax.vmap`.

    The replay batches every output of an operation that has a batched input. Callbacks and other
    libraries' primitives can observe that: Equinox requires some predicates to stay unbatched. A
    ref must be batched where it is created, and the rules do not propagate explicit shardings.
    """
    return all(
        (equation.primitive.name in _REPLAYABLE_PRIMITIVES or _is_numpy_operation(equation))
        and not equation.effects
        and not any(_is_sharded(atom.aval) for atom in (*equation.invars, *equation.outvars))
        for equation, _ in equations(jaxpr)
    )


def _is_numpy_operation(equation: Any) -> bool:
    """Whether it is a `jax.numpy` function that JAX 0.12 traces as one equation, like `nonzero`."""
    return equation.primitive.name == "call_hi_primitive" and any(
        "numpy" in type(value).__module__.split(".") for value in equation.params.values()
    )


def _is_sharded(aval: Any) -> bool:
    return hasattr(aval, "sharding") and any(aval.sharding.spec.partitions)


def _replay(closed: Any, arguments: Sequence[Value], lanes: Lanes) -> list[Value]:
    jaxpr = closed.jaxpr
    known = {v: Value(x, False) for v, x in zip(jaxpr.constvars, closed.consts, strict=True)}
    known.update(zip(jaxpr.invars, arguments, strict=True))

    def read(atom: Any) -> Value:
        if isinstance(atom, Literal):
            return Value(jnp.asarray(atom.val, cast(Any, atom.aval).dtype), False)
        return known[atom]

    for equation in jaxpr.eqns:
        results = _apply(jaxpr, equation, list(map(read, equation.invars)), lanes)
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _apply(jaxpr: Any, equation: Any, values: list[Value], lanes: Lanes) -> list[Value]:
    is_batched = any(value.is_batched for value in values)
    name, parameters = equation.primitive.name, equation.params
    if is_batched and name == "jit":
        return _replay(parameters["jaxpr"], values, lanes)
    if is_batched and name == "while" and (results := _while(parameters, values, lanes)):
        return results
    arrays = by_rule(equation, values, lanes) if is_batched else None
    if arrays is None:
        variables = _variables(equation, values)
        alone = jaxpr.replace(
            constvars=[],
            invars=list(variables),
            outvars=equation.outvars,
            eqns=[equation],
            effects=equation.effects,
            debug_info=jaxpr.debug_info._replace(arg_names=None, result_paths=None),
        )

        def evaluate(*inputs: Array) -> list[Array]:
            return jax.core.eval_jaxpr(alone, [], *inputs)

        axes = tuple(-1 if value.is_batched else None for value in variables.values())
        run = jax.vmap(evaluate, axes, -1) if is_batched else evaluate
        arrays = run(*(value.array for value in variables.values()))
    return [
        Value(x, is_batched) for x in (arrays if isinstance(arrays, list | tuple) else [arrays])
    ]


def _variables(equation: Any, values: list[Value]) -> dict[Any, Value]:
    pairs = zip(equation.invars, values, strict=True)
    return {atom: value for atom, value in pairs if not isinstance(atom, Literal)}


def _while(parameters: Any, values: list[Value], lanes: Lanes) -> list[Value] | None:
    """A loop that every chain leaves at the same turn."""
    test, body = parameters["cond_jaxpr"], parameters["body_jaxpr"]
    cut = parameters["cond_nconsts"]
    end = cut + parameters["body_nconsts"]
    marks = [value.is_batched for value in values]
    while marks[end:] != (
        grown := [a or b for a, b in zip(marks[end:], _reached(body, marks[cut:]), strict=True)]
    ):
        marks[end:] = grown
    if _reached(test, marks[:cut] + marks[end:])[0]:
        return None

    def carried(state: Sequence[Value]) -> list[Array]:
        return [
            with_lanes(x, lanes.number) if b else x.array
            for x, b in zip(state, marks[end:], strict=True)
        ]

    def marked(arrays: Sequence[Array]) -> list[Value]:
        return list(map(Value, arrays, marks[end:]))

    return marked(
        lax.while_loop(
            lambda state: _replay(test, values[:cut] + marked(state), lanes)[0].array,
            lambda state: carried(_replay(body, values[cut:end] + marked(state), lanes)),
            carried(values[end:]),
        )
    )


def _reached(closed: Any, marks: Sequence[bool]) -> list[bool]:
    """Which outputs may depend on the marked inputs."""
    reached = {v for v, mark in zip(closed.jaxpr.invars, marks, strict=True) if mark}

    def is_reached(atom: Any) -> bool:
        return not isinstance(atom, Literal) and atom in reached

    for equation in closed.jaxpr.eqns:
        if any(map(is_reached, equation.invars)):
            reached.update(equation.outvars)
    return list(map(is_reached, closed.jaxpr.outvars))
