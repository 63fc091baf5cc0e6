"""Rules for calls, loops and branches."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from langevin_jax.engine.backends.fused.expressions import INDEX, Expression, Index
from langevin_jax.engine.backends.fused.graph import (
    Branch,
    Loop,
    Reader,
    Tensor,
    UnsupportedProgramError,
    Variable,
    View,
    Write,
)
from langevin_jax.engine.backends.fused.lowering.context import (
    LoweringContext,
    make_constant,
    register_rule,
)

register_call = functools.partial(register_rule, is_inlined=True)


_CALLEE_PARAMETERS = ("jaxpr", "call_jaxpr", "call", "callee", "fwd_jaxpr")


@register_call("jit", "eval_jaxpr", "remat2", "remat_opt", "composite", "xla_metadata_call")
@register_call("custom_jvp_call", "custom_vjp_call", "custom_vmap_call", "linear_call")
def _lower_call(context: LoweringContext, _: Any, *operands: Tensor, **params: Any) -> Any:
    callee = next(params[name] for name in _CALLEE_PARAMETERS if name in params)
    return context.lower_jaxpr(callee, operands)


@register_rule("call_hi_primitive")
def _lower_expansion(context: LoweringContext, _: Any, *operands: Tensor, _prim: Any) -> Any:
    """`searchsorted`, `einsum` and others stay opaque in a jaxpr until they are expanded."""

    def expand(*leaves: Any) -> Any:
        return _prim.expand(*jax.tree.unflatten(_prim.in_tree, leaves))

    return context.lower_function(expand, *operands)


@register_call("custom_linear_solve")
def _lower_linear_solve(context: LoweringContext, _: Any, *operands: Tensor, **params: Any) -> Any:
    counts = params["const_lengths"]
    start = counts.matvec + counts.vecmat
    arguments = (*operands[start : start + counts.solve], *operands[sum(counts) :])
    return context.lower_jaxpr(params["jaxprs"].solve, arguments)


def _add_loop(
    context: LoweringContext,
    initial: Sequence[Tensor],
    test: Callable[[list[Tensor]], Tensor],
    advance: Callable[[list[Tensor]], Sequence[Tensor]],
    trip_count: int | None = None,
) -> list[Tensor]:
    carries: list[Tensor] = [Variable(x.shape, x.dtype) for x in initial]
    context.block.extend(map(Write, carries, initial))
    with context.open_block() as condition:
        predicate = test(carries)
    with context.open_block() as body:
        pairs = [(old, new) for old, new in zip(carries, advance(carries), strict=True)]
        # A new value may read any carry, so all are computed before the first is overwritten.
        snapshots = [(old, context.add_snapshot(new)) for old, new in pairs if new is not old]
        body.extend(Write(old, snapshot, is_last=True) for old, snapshot in snapshots)
    context.block.append(Loop(condition, predicate, body, trip_count))
    return carries


@register_call("while")
def _lower_while(context: LoweringContext, _: Any, *operands: Tensor, **params: Any) -> Any:
    middle = params["cond_nconsts"]
    end = middle + params["body_nconsts"]

    def compute_predicate(carries: list[Tensor]) -> Tensor:
        return context.lower_jaxpr(params["cond_jaxpr"], [*operands[:middle], *carries])[0]

    def advance(carries: list[Tensor]) -> list[Tensor]:
        return context.lower_jaxpr(params["body_jaxpr"], [*operands[middle:end], *carries])

    if not params["cond_jaxpr"].outvars[0].aval.shape:
        return _add_loop(context, operands[end:], compute_predicate, advance)

    # Under `vmap`, the predicate has batch axes, and finished entries keep their carries.
    def is_any_active(carries: list[Tensor]) -> Tensor:
        return context.lower_function(jnp.any, compute_predicate(carries))[0]

    def advance_active(carries: list[Tensor]) -> list[Tensor]:
        select = functools.partial(context.lower_function, _select_rows, compute_predicate(carries))
        return [select(*pair)[0] for pair in zip(advance(carries), carries, strict=True)]

    return _add_loop(context, operands[end:], is_any_active, advance_active)


def _select_rows(is_active: Array, new: Array, old: Array) -> Array:
    return lax.select(lax.broadcast_in_dim(is_active, new.shape, range(is_active.ndim)), new, old)


@register_call("scan")
def _lower_scan(
    context: LoweringContext, types: list[Tensor], *operands: Tensor, **params: Any
) -> Any:
    jaxpr, length, is_reversed = params["jaxpr"], params["length"], params["reverse"]
    # Constants and carries keep their rank inside the body, and scanned arrays lose an axis.
    end = sum(len(x.shape) == v.aval.ndim for x, v in zip(operands, jaxpr.invars, strict=True))
    carry_count = sum(
        len(x.shape) == v.aval.ndim for x, v in zip(types, jaxpr.outvars, strict=True)
    )
    start = end - carry_count
    stacked = [Variable(x.shape, x.dtype) for x in types[carry_count:]]
    if not length:
        return [*operands[start:end], *stacked]

    def advance(carries: list[Tensor]) -> list[Tensor]:
        def locate(size: int, reader: Reader, index: Index) -> Index:
            iteration = reader.builder.clamp_value(reader.read(carries[0], 0), length - 1)
            return (length - 1 - iteration if is_reversed else iteration) * size + index

        def slice_row(x: Tensor) -> View:
            def element(reader: Reader, index: Index) -> Expression:
                return reader.read(x, locate(x.size // length, reader, index))

            return View(x.shape[1:], x.dtype, element)

        arguments = [*operands[:start], *carries[1:], *map(slice_row, operands[end:])]
        results = context.lower_jaxpr(jaxpr, arguments)
        for target, row in zip(stacked, results[carry_count:], strict=True):
            context.block.append(Write(target, row, functools.partial(locate, row.size)))
        return [*context.lower_function(lambda i: i + 1, carries[0]), *results[:carry_count]]

    carries = _add_loop(
        context,
        [make_constant(0, INDEX), *operands[start:end]],
        lambda carries: context.lower_function(lambda i: i < length, carries[0])[0],
        advance,
        length,
    )
    return [*carries[1:], *stacked]


@register_call("cond")
def _lower_cond(
    context: LoweringContext, types: list[Tensor], index: Tensor, *operands: Tensor, **params: Any
) -> Any:
    if platforms := params.get("branches_platforms"):
        for names, jaxpr in zip(platforms, params["branches"], strict=True):
            if names is None or "cuda" in names:
                return context.lower_jaxpr(jaxpr, operands)
        raise UnsupportedProgramError("`platform_dependent` has no `cuda` or `default` branch")
    results, blocks = [Variable(x.shape, x.dtype) for x in types], []
    for jaxpr in params["branches"]:
        with context.open_block() as block:
            block.extend(list(map(Write, results, context.lower_jaxpr(jaxpr, operands))))
        blocks.append(block)
    context.block.append(Branch(index, blocks))
    return results


@register_call("platform_index")
def _lower_platform_index(_: LoweringContext, types: list[Tensor], **__: Any) -> Tensor:
    """`cond` chooses the branch from its own parameters, and does not read this value."""
    return make_constant(0, types[0].dtype)
