"""Detecting a potential whose value is rounded to a type narrower than float32."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend.core import Jaxpr, Literal

from langevin_jax.core.target import Target

_PROPAGATING_PRIMITIVES = frozenset(
    """add broadcast_in_dim convert_element_type copy div mul neg reduce_sum reshape select_n
    squeeze sub""".split()  # noqa: SIM905
)
"""The rounding error of their scalar operands is a rounding error of their result."""


def validate_potential_dtype(target: Target) -> None:
    """Raise if a computed scalar term of a traced target's potential has fewer than 32 bits.

    Arrays are not followed, so a network may use half precision before its last reduction.
    """
    function = target.traced_potential
    if function is None or (jaxpr := function.program.jaxpr) is None:
        return
    if (dtype := _search_terms(jaxpr, jaxpr.outvars)[0]) is not None:
        raise ValueError(
            f"The potential, or a scalar term of it, is computed in {dtype}, whose rounding error "
            "invalidates an accept step. Cast its terms to float32 before they are summed, or use "
            "an unadjusted integrator, such as lj.ula."
        )


def _search_terms(jaxpr: Jaxpr, outputs: Sequence[Any]) -> tuple[Any, set[Any]]:
    """The half-precision dtype or None, and the scalar variables that are terms of `outputs`."""
    terms = set(filter(_is_scalar_variable, outputs))
    for equation in reversed(jaxpr.eqns):
        if terms.isdisjoint(equation.outvars):
            continue
        for dtype in (x.aval.dtype for x in equation.outvars if x in terms):  # type: ignore[attr-defined]
            if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4:
                return dtype, terms
        operands = equation.invars if equation.primitive.name in _PROPAGATING_PRIMITIVES else []
        if equation.primitive.name == "jit":
            inner = equation.params["jaxpr"]
            pairs = zip(inner.outvars, equation.outvars, strict=True)
            dtype, inner_terms = _search_terms(inner, [x for x, outer in pairs if outer in terms])
            if dtype is not None:
                return dtype, terms
            inputs = zip(equation.invars, inner.invars, strict=True)
            operands = [outer for outer, x in inputs if x in inner_terms]
        terms.update(filter(_is_scalar_variable, operands))
    return None, terms


def _is_scalar_variable(atom: Any) -> bool:
    return not isinstance(atom, Literal) and getattr(atom.aval, "size", None) == 1
