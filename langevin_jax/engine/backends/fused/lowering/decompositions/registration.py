"""The decorator that turns a JAX function into a lowering rule."""

import functools
from collections.abc import Callable
from typing import Any

from langevin_jax.engine.backends.fused.graph import Tensor
from langevin_jax.engine.backends.fused.lowering.context import LoweringContext, register_rule


def register_decomposition[F: Callable[..., Any]](
    name: str, *, stores_operands: bool = False
) -> Callable[[F], F]:
    """Lower the primitive `name` as `function(*operands, **parameters)`.

    Args:
        name: The primitive's name.
        stores_operands: Compute each element of the operands once. A function that compares two
            reads of one element needs this, since a recomputed element may be rounded differently.
    """

    def register(function: F) -> F:
        @register_rule(name)
        def lower(context: LoweringContext, _: Any, *operands: Tensor, **params: Any) -> Any:
            if stores_operands:
                operands = tuple(map(context.add_snapshot, operands))
            return context.lower_function(functools.partial(function, **params), *operands)

        return function

    return register
