"""The interpreter that applies the lowering rules to a jaxpr."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from langevin_jax.engine.backends.fused.graph import (
    Argument,
    Block,
    Map,
    Reduction,
    Role,
    Tensor,
    UnsupportedProgramError,
    View,
)

type Rule = Callable[..., Tensor | Sequence[Tensor]]
"""Called as `rule(context, result_types, *operands, **parameters)`."""

RULES: dict[str, Rule] = {}
INLINED: set[str] = set()
"""Primitives that stay in the kernel even if their operands are the same for all chains."""
MIN_HOISTED_SIZE = 32
"""A smaller chain-independent computation costs less in the kernel than as an XLA launch."""
MAX_TENSOR_SIZE = 2**31 - 1


def register_rule(*names: str, is_inlined: bool = False) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, rule))
        INLINED.update(names if is_inlined else ())
        return rule

    return register


def get_tensor_type(aval: Any) -> Tensor:
    """The shape and dtype of an abstract value, if a kernel can hold it."""
    dtype = getattr(aval, "dtype", None)
    if not isinstance(dtype, np.dtype) or not (
        dtype.kind in "biu" or dtype in (np.float32, np.float64)
    ):
        raise UnsupportedProgramError(f"it has values of type {aval if dtype is None else dtype}")
    if math.prod(aval.shape) > MAX_TENSOR_SIZE:
        raise UnsupportedProgramError(f"it has an array of shape {aval.shape}")
    return Tensor(tuple(map(int, aval.shape)), dtype)


def make_constant(value: Any, dtype: np.dtype, shape: tuple[int, ...] = ()) -> View:
    return View(
        shape,
        dtype,
        lambda reader, _: reader.builder.make_constant(value, dtype),
        evaluate=lambda: jnp.full(shape, value, dtype),
    )


def make_shared_input(aval: Any, evaluate: Callable[[], Any]) -> Argument:
    """An argument that is the same for all chains. It is computed only if the kernel reads it."""
    tensor = get_tensor_type(aval)
    return Argument(
        tensor.shape, tensor.dtype, Role.SHARED_INPUT, evaluate=functools.cache(evaluate)
    )


class LoweringContext:
    """Appends the tensors of a program to the current block.

    Attributes:
        row_outputs: The arguments that `write_row` stores into, under its `stream` parameter.
    """

    def __init__(self) -> None:
        self.block: Block = []
        self.row_outputs: dict[Any, Argument] = {}

    def add[T: (Map, Reduction)](self, tensor: T) -> T:
        self.block.append(tensor)
        return tensor

    def add_snapshot(self, x: Tensor) -> Map:
        """A stored copy of `x`, whose elements are computed once and at this point."""
        return self.add(Map(x.shape, x.dtype, lambda reader, index: reader.read(x, index), True))

    @contextlib.contextmanager
    def open_block(self) -> Iterator[Block]:
        outer, self.block = self.block, []
        yield self.block
        self.block = outer

    def lower_function(self, function: Callable[..., Any], *operands: Tensor) -> list[Tensor]:
        """Lower a JAX function of the operands."""
        types = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands)
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            return self.lower_jaxpr(jax.make_jaxpr(function)(*types), operands)

    def lower_jaxpr(self, jaxpr: Any, operands: Sequence[Tensor]) -> list[Tensor]:
        constants = map(_lower_constant, jaxpr.constvars, jaxpr.consts)
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *operands], strict=True))

        def read(atom: Any) -> Tensor:
            return _lower_constant(atom, atom.val) if isinstance(atom, Literal) else values[atom]

        equations = _get_live_equations(jaxpr)
        compared = {id(x) for y in equations if y.primitive.name == "eq" for x in y.invars}
        for equation in equations:
            # The derivative of a maximum looks for the elements that equal it. It is NaN if they
            # are recomputed with other fused multiply-adds.
            if equation.primitive.name in ("reduce_max", "reduce_min"):
                (atom,) = equation.invars
                if id(atom) in compared and not read(atom).evaluate:
                    values[atom] = self.add_snapshot(values[atom])
            results = self._lower_equation(equation, list(map(read, equation.invars)))
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _lower_equation(self, equation: Any, operands: list[Tensor]) -> list[Tensor]:
        name = equation.primitive.name
        types = [get_tensor_type(x.aval) for x in equation.outvars]
        if not any(x.size for x in types):
            return [make_constant(0, x.dtype, x.shape) for x in types]
        evaluators = _make_evaluators(equation, operands)
        is_large = max(x.size for x in (*operands, *types)) >= MIN_HOISTED_SIZE
        if evaluators and (name not in RULES or (is_large and name not in INLINED)):
            return list(map(make_shared_input, types, evaluators))
        if name not in RULES:
            raise UnsupportedProgramError(f"it uses the primitive `{name}`")
        results = RULES[name](self, types, *operands, **equation.params)
        results = [results] if isinstance(results, Tensor) else list(results)
        for result, evaluate in zip(results, evaluators, strict=False):
            result.evaluate = result.evaluate or evaluate
        return results


def _lower_constant(atom: Any, value: Any) -> Tensor:
    tensor = get_tensor_type(atom.aval)
    if isinstance(atom, Literal) and not tensor.shape:
        return make_constant(np.asarray(value, tensor.dtype), tensor.dtype)
    return make_shared_input(tensor, lambda: jnp.asarray(value, tensor.dtype))


def _make_evaluators(equation: Any, operands: list[Tensor]) -> list[Callable[[], Any]]:
    """For each result, the function that computes it outside the kernel, if all operands allow."""
    primitive = equation.primitive
    is_call = primitive.name in INLINED and _get_inner_jaxprs(equation)
    inputs = [x.evaluate for x in operands if x.evaluate]
    if is_call or len(inputs) < len(operands):
        return []

    @functools.cache
    def evaluate() -> Sequence[Any]:
        results = primitive.bind(*(function() for function in inputs), **equation.params)
        return results if primitive.multiple_results else [results]

    return [functools.partial(lambda i: evaluate()[i], i) for i in range(len(equation.outvars))]


def _get_inner_jaxprs(equation: Any) -> list[Any]:
    return [x for x in jax.tree.leaves(equation.params) if hasattr(x, "eqns")]


def _find_effect_source(equation: Any) -> str:
    """The name of the innermost primitive that causes an effect of `equation`."""
    inner = (x for jaxpr in _get_inner_jaxprs(equation) for x in jaxpr.eqns if x.effects)
    return next(map(_find_effect_source, inner), equation.primitive.name)


def _get_live_equations(jaxpr: Any) -> list[Any]:
    live = {atom for atom in jaxpr.outvars if not isinstance(atom, Literal)}
    equations = []
    for equation in reversed(jaxpr.eqns):
        if equation.effects:
            raise UnsupportedProgramError(f"`{_find_effect_source(equation)}` has a side effect")
        if live.intersection(equation.outvars):
            equations.append(equation)
            live.update(atom for atom in equation.invars if not isinstance(atom, Literal))
    return equations[::-1]
