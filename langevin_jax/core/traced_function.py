"""A user's function as a jaxpr, with the arrays that it closes over as pytree leaves."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr

from langevin_jax.core.jaxpr_digest import compute_jaxpr_digest
from langevin_jax.core.jaxpr_key import (
    IdentityKey,
    RuleReplayError,
    make_jaxpr_key,
    make_value_key,
)
from langevin_jax.core.pytree import Data, DynamicCallable, PyTree, pytree_dataclass, static


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """The static part of a `TracedFunction`. Programs with equal keys are interchangeable.

    Attributes:
        jaxpr: Its inputs are the function's leaves, then the array leaves of the arguments. It is
            None if a custom derivative rule closes over a tracer. Such a rule is valid only inside
            the trace that defined it, so `source` is called instead.
        signature: The arguments, as returned by `_make_signature`.
        output: The return value, with placeholders for its array leaves.
        source: The Python function, which takes its own leaves and then the arguments.
        constant_count: How many of the leaves are closed-over arrays.
        has_mesh: Whether it was traced under a device mesh.
        source_digest: The `digest` of a program whose `jaxpr` is None.
    """

    key: Hashable
    key_hash: int
    jaxpr: Jaxpr | None
    signature: Any
    output: Data
    source: Callable[..., Any]
    constant_count: int
    has_mesh: bool
    source_digest: str

    @functools.cached_property
    def digest(self) -> str:
        """Identifies the computation between processes, which `key` cannot."""
        return self.source_digest if self.jaxpr is None else compute_jaxpr_digest(self.jaxpr)

    def __hash__(self) -> int:
        return self.key_hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Program) or self.key_hash != other.key_hash:
            return False
        if self.key is not other.key and self.key == other.key:
            # Each jitted dispatch compares programs again; sharing the key makes that O(1).
            shared = min(self.key, other.key, key=id)
            vars(self)["key"] = vars(other)["key"] = shared
        return self.key is other.key


@pytree_dataclass
class TracedFunction(DynamicCallable):
    """The result of `trace_function`. It accepts arguments of the shapes that it was traced for.

    Attributes:
        leaves: The arrays that the function closes over, then its own leaves.
        options: See `collect_options`.
    """

    leaves: tuple[Any, ...]
    program: Program = static()
    options: tuple[str, ...] = static()

    def __call__(self, *arguments: PyTree) -> PyTree:
        program, inputs = self.program, Data.of(arguments)
        if program.jaxpr is None:
            return program.source(self.leaves, *arguments)
        if (signature := _make_signature(inputs)) != program.signature:
            raise TypeError(
                f"The function was traced for arguments of shapes {_format(program.signature)}, "
                f"but was called with {_format(signature)}."
            )
        jaxpr = program.jaxpr
        operands = list(map(_cast, jax.tree.leaves((self.leaves, inputs)), jaxpr.invars))
        if program.has_mesh or _has_mesh(operands):
            jaxpr = self._retrace(inputs, operands)
        outputs = iter(jax.core.eval_jaxpr(jaxpr, (), *operands))
        return jax.tree.map(lambda _: next(outputs), program.output).value

    def _retrace(self, inputs: Data, operands: list[Any]) -> Jaxpr:
        """A jaxpr records its mesh and shardings, so it cannot be evaluated under others."""
        count, leaf_count = self.program.constant_count, len(self.leaves)
        types = operands[count:leaf_count], operands[leaf_count:]
        closed = jax.make_jaxpr(_flatten_call(self.program.source, inputs, []))(*types)
        if list(map(np.shape, closed.consts)) != list(map(np.shape, operands[:count])):
            raise ValueError("The function closes over other arrays each time that it is traced.")
        return _convert_constants_to_inputs(closed)


def trace_function(function: Callable[..., PyTree], *arguments: PyTree) -> TracedFunction:
    """Trace `function` once, with the current values of its globals, closure and attributes.

    Args:
        function: If it is a pytree, such as a `Partial`, its arrays and floats become leaves too.
        arguments: Only the shapes and dtypes of their arrays and floats are used.

    >>> y = np.zeros(3)
    >>> first = trace_function(lambda x: x + y, np.ones(3))
    >>> y = np.ones(3)
    >>> second = trace_function(lambda x: x + y, np.ones(3))
    >>> first.program == second.program, second(np.ones(3)).tolist()
    (True, [2.0, 2.0, 2.0])
    """
    if isinstance(function, TracedFunction):
        return function
    function_leaves, function_treedef = jax.tree.flatten(Data.of(function))
    inputs = Data.of(arguments)
    outputs: list[Data] = []

    def source(leaves: Any, *arguments: PyTree) -> PyTree:
        return jax.tree.unflatten(function_treedef, leaves).value(*arguments)

    call_flat = _flatten_call(source, inputs, outputs)
    types = to_abstract((function_leaves, jax.tree.leaves(inputs)))
    closed = jax.make_jaxpr(call_flat)(*types)
    signature, output, source_digest = _make_signature(inputs), outputs[0], ""
    try:
        jaxpr, constants = _convert_constants_to_inputs(closed), closed.consts
        key = make_jaxpr_key(jaxpr)
    except RuleReplayError:
        jaxpr, constants, source_digest = None, [], compute_jaxpr_digest(closed)
        key = _make_derivative_key(call_flat, types, len(jax.tree.leaves(Data.of(arguments[:1]))))
    key = key, len(constants), make_value_key((signature, output.treedef, output.fixed))
    has_mesh = _has_mesh(constants)
    program = Program(
        key, hash(key), jaxpr, signature, output, source, len(constants), has_mesh, source_digest
    )
    leaves = (*constants, *function_leaves)
    return TracedFunction(leaves, program, collect_options(function_treedef))


def collect_functions(tree: PyTree) -> list[TracedFunction]:
    """The outermost traced functions in `tree`, in the order of its leaves."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, TracedFunction))
    return [node for node in nodes if isinstance(node, TracedFunction)]


def collect_options(value: Any) -> tuple[str, ...]:
    """The numbers and strings in a treedef. Checkpoints cannot store jaxprs, so compare these."""
    if isinstance(value, jax.tree_util.PyTreeDef):
        value = (value.node_data() or (None, None))[1], value.children()
    if isinstance(value, tuple | list):
        return tuple(option for item in value for option in collect_options(item))
    return (str(value),) if isinstance(value, int | float | str | np.generic) else ()


def to_abstract(tree: PyTree) -> PyTree:
    """Replace each leaf with a `ShapeDtypeStruct` of its canonical type, without sharding."""

    def convert(leaf: Any) -> jax.ShapeDtypeStruct:
        aval = leaf if isinstance(leaf, jax.ShapeDtypeStruct) else jax.typeof(leaf)
        return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)

    return jax.tree.map(convert, tree)


def _flatten_call(
    source: Callable[..., PyTree], inputs: Data, outputs: list[Data]
) -> Callable[..., list[Any]]:
    """`source` on lists of leaves. It appends the structure of each result to `outputs`.

    JAX's tracing caches key on the function object, so each trace needs a new one.
    """
    treedef = jax.tree.structure(inputs)

    def call_flat(leaves: list[Any], input_leaves: list[Any]) -> list[Any]:
        output = Data.of(source(leaves, *jax.tree.unflatten(treedef, input_leaves).value))
        outputs.append(jax.tree.map(lambda _: 0, output))
        return jax.tree.leaves(output)

    return call_flat


def _convert_constants_to_inputs(closed: Jaxpr) -> Jaxpr:
    return closed.replace(constvars=[], invars=[*closed.constvars, *closed.invars], consts=[])


def _has_mesh(values: list[Any]) -> bool:
    meshes = (jax.typeof(value).sharding.mesh for value in values)
    return not (jax.sharding.get_abstract_mesh().empty and all(mesh.empty for mesh in meshes))


def _make_signature(inputs: Data) -> tuple[Any, ...]:
    shapes = tuple(None if leaf is None else np.shape(leaf) for leaf in inputs.traced)
    return inputs.treedef, shapes, inputs.fixed


def _format(signature: tuple[Any, ...]) -> str:
    return str(signature[0].unflatten(signature[1]))


def _cast(value: Any, variable: Any) -> Any:
    dtype = variable.aval.dtype
    return value if jax.typeof(value).dtype == dtype else jnp.asarray(value, dtype)


def _make_derivative_key(
    call_flat: Callable[..., list[Any]], types: PyTree, count: int
) -> Hashable:
    """Key a function by its VJP in the first `count` inputs, with the values of all constants."""

    def differentiate(leaves: Any, inputs: list[Any], seeds: list[Any]) -> Any:
        others = inputs[count:]
        outputs, pull_back = jax.vjp(lambda x: call_flat(leaves, x + others), inputs[:count])
        return outputs, pull_back(seeds)

    try:
        seeds = jax.eval_shape(call_flat, *types)
        return make_value_key(jax.make_jaxpr(differentiate)(*types, seeds), order=0)
    except Exception:  # Any real error is raised again where the function is called.
        return IdentityKey(call_flat)
