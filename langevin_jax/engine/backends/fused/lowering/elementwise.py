"""Rules for the primitives that act on each element alone. The headers define the helpers."""

import functools
import math
from typing import Any

import numpy as np

from langevin_jax.engine.backends.fused.expressions import (
    BOOL,
    SELECT,
    Expression,
    Index,
    Operator,
)
from langevin_jax.engine.backends.fused.graph import Map, Reader, Tensor, UnsupportedProgramError
from langevin_jax.engine.backends.fused.lowering.context import LoweringContext, register_rule
from langevin_jax.engine.backends.fused.lowering.views import broadcast_tensor

_INFIX = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_INFIX |= {"and": "&", "or": "|", "xor": "^"}
_LIBRARY_COSTS = {"exp": 8, "exp2": 4, "expm1": 20, "log": 20, "log2": 20, "log1p": 25}
_LIBRARY_COSTS |= {
    "sqrt": 3,
    "cbrt": 15,
    "erf": 20,
    "erfc": 40,
    "lgamma": 60,
    "digamma": 60,
    "floor": 2,
    "ceil": 2,
}
_LIBRARY_COSTS |= dict.fromkeys(["sin", "cos", "tan", "asin", "acos", "atan"], 25)
_LIBRARY_COSTS |= dict.fromkeys(["sinh", "cosh", "tanh", "asinh", "acosh", "atanh"], 25)

OPERATORS: dict[str, Operator] = {
    **{name: Operator(f"(T)({{0}} {symbol} {{1}})") for name, symbol in _INFIX.items()},
    **{name: Operator(f"{name}({{0}})", cost) for name, cost in _LIBRARY_COSTS.items()},
    "add": Operator("add({0}, {1})", 0.7),
    "add_any": Operator("add({0}, {1})", 0.7),
    "sub": Operator("subtract({0}, {1})", 0.7),
    "mul": Operator("multiply({0}, {1})", 0.6),
    "div": Operator("divide({0}, {1})", 6),
    "rem": Operator("truncated_remainder({0}, {1})", 20),
    "neg": Operator("negate({0})", 0),
    "abs": Operator("absolute({0})", 0),
    "not": Operator("complement({0})", 0),
    "sign": Operator("sign({0})", 3),
    "max": Operator("maximum({0}, {1})"),
    "min": Operator("minimum({0}, {1})"),
    "clamp": Operator("minimum(maximum({1}, {0}), {2})", 2),
    "square": Operator("multiply({0}, {0})"),
    "one_minus_square": Operator("((1 - {0}) * (1 + {0}))", 3),
    "fma": Operator("fma({0}, {1}, {2})"),
    "fmuladd": Operator("({0} * {1} + {2})"),
    "pow": Operator("pow({0}, (T){1})", 60),
    "atan2": Operator("atan2({0}, {1})", 40),
    "nextafter": Operator("nextafter({0}, {1})", 10),
    "rsqrt": Operator("(1 / sqrt({0}))", 4),
    "logistic": Operator("(1 / (1 + exp(-{0})))", 14),
    "sinpi": Operator("sin_pi({0})", 30),
    "cospi": Operator("cos_pi({0})", 30),
    "tanpi": Operator("(sin_pi({0}) / cos_pi({0}))", 66),
    **{
        f"{name}pi": Operator(f"({name}({{0}}) / (T){math.pi})", 30)
        for name in ("asin", "acos", "atan")
    },
    "atan2pi": Operator(f"(atan2({{0}}, {{1}}) / (T){math.pi})", 45),
    "exp2m1": Operator("exp2_minus_one({0})", 30),
    "log2p1": Operator(f"(log1p({{0}}) * (T){math.log2(math.e)})", 26),
    "erf_inv": Operator("invert_erf({0})", 25),
    "bessel_i0e": Operator("scaled_bessel_i<0>({0})", 150),
    "bessel_i1e": Operator("scaled_bessel_i<1>({0})", 150),
    "zeta": Operator("zeta({0}, {1})", 800),
    "polygamma": Operator("polygamma({0}, {1})", 900),
    "igamma": Operator("incomplete_gamma({0}, {1}).lower", 500),
    "igammac": Operator("incomplete_gamma({0}, {1}).upper", 500),
    "igamma_grad_a": Operator("incomplete_gamma({0}, {1}).derivative", 600),
    "regularized_incomplete_beta": Operator("incomplete_beta({0}, {1}, {2})", 800),
    **{
        f"{name}_to": Operator(f"(get_order_key({{0}}) {_INFIX[name]} get_order_key({{1}}))", 5)
        for name in ("eq", "lt", "le")
    },
    "clz": Operator("count_leading_zeros({0})", 2),
    "population_count": Operator("count_set_bits({0})", 2),
    "mulhi": Operator("multiply_high({0}, {1})"),
    "is_finite": Operator("(T)isfinite({0})"),
    "shift_left": Operator("shift_left({0}, {1})", 0.5),
    "shift_right_logical": Operator("shift_right_logical({0}, {1})", 0.5),
    "shift_right_arithmetic": Operator("shift_right_arithmetic({0}, {1})"),
    "convert_element_type": Operator("convert<T>({0})"),
    "bitcast_convert_type": Operator("bitcast<T>({0})", 0),
}
_MAX_INLINED_COST = 2


def map_elements(context: LoweringContext, result: Tensor, compute: Any, *operands: Tensor) -> Map:
    """The tensor of `compute(reader, *elements)`, with the operands broadcast to `result`."""
    broadcast = [broadcast_tensor(x, result.shape, range(len(x.shape))) for x in operands]

    def element(reader: Reader, index: Index) -> Expression:
        return compute(reader, *(reader.read(x, index) for x in broadcast))

    return context.add(Map(result.shape, result.dtype, element))


def _apply_operator(
    operator: Operator, context: LoweringContext, types: list[Tensor], *operands: Tensor, **_: Any
) -> Tensor:
    (result,) = types
    if operator is OPERATORS["convert_element_type"] and operands[0].dtype == result.dtype:
        return operands[0]
    if operator is OPERATORS["bitcast_convert_type"] and operands[0].shape != result.shape:
        raise UnsupportedProgramError("it has a bitcast between types of different widths")
    if operator is OPERATORS["mul"]:  # Its `out_dtype` may differ from the operands' dtype.
        convert = functools.partial(_apply_operator, OPERATORS["convert_element_type"], context)
        operands = tuple(convert([Tensor(x.shape, result.dtype)], x) for x in operands)

    def compute(reader: Reader, *elements: Expression) -> Expression:
        return reader.builder.apply(operator, result.dtype, *elements)

    return map_elements(context, result, compute, *operands)


for _name, _operator in OPERATORS.items():
    _rule = functools.partial(_apply_operator, _operator)
    register_rule(_name, is_inlined=_operator.cost <= _MAX_INLINED_COST)(_rule)


@register_rule("round")
def _lower_round(
    context: LoweringContext, types: list[Tensor], x: Tensor, *, rounding_method: Any
) -> Tensor:
    function = "rint" if rounding_method.name == "TO_NEAREST_EVEN" else "round"
    return _apply_operator(Operator(f"{function}({{0}})", 3), context, types, x)


@register_rule("reduce_precision")
def _lower_precision_reduction(
    context: LoweringContext, types: list[Tensor], x: Tensor, **params: Any
) -> Tensor:
    template = f"reduce_precision({{0}}, {params['exponent_bits']}, {params['mantissa_bits']})"
    return _apply_operator(Operator(template, 10), context, types, x)


@register_rule("polynomial")
def _lower_polynomial(
    context: LoweringContext, types: list[Tensor], *operands: Tensor, **_: Any
) -> Tensor:
    def compute(reader: Reader, x: Expression, *coefficients: Expression) -> Expression:
        apply, value = reader.builder.apply, coefficients[-1]
        for coefficient in reversed(coefficients[:-1]):
            product = apply(OPERATORS["mul"], x.dtype, value, x)
            value = apply(OPERATORS["add"], x.dtype, product, coefficient)
        return value

    return map_elements(context, types[0], compute, *operands)


@register_rule("integer_pow", is_inlined=True)
def _lower_power(context: LoweringContext, types: list[Tensor], x: Tensor, *, y: int) -> Tensor:
    def compute(reader: Reader, base: Expression) -> Expression:
        one = reader.builder.make_constant(1, x.dtype)
        multiply = functools.partial(reader.builder.apply, OPERATORS["mul"], x.dtype)
        power = base if y else one
        for digit in np.binary_repr(abs(y))[1:]:
            power = multiply(power, power)
            power = multiply(power, base) if digit == "1" else power
        return power if y >= 0 else reader.builder.apply(OPERATORS["div"], x.dtype, one, power)

    return map_elements(context, types[0], compute, x)


@register_rule("select_n", is_inlined=True)
def _lower_select(context: LoweringContext, types: list[Tensor], *operands: Tensor) -> Tensor:
    def compute(reader: Reader, which: Expression, *cases: Expression) -> Expression:
        apply, selected = reader.builder.apply, cases[0]
        for position, case in enumerate(cases[1:], 1):
            is_chosen = (
                which if which.dtype == BOOL else apply(OPERATORS["ge"], BOOL, which, position)
            )
            selected = apply(SELECT, case.dtype, is_chosen, case, selected)
        return selected

    return map_elements(context, types[0], compute, *operands)
