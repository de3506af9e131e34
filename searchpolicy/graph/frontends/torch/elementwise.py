"""Operators that work element by element.

As torch does on a CPU, each converts its operands to their common type, computes with halves in
float32, and rounds once.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import partial, reduce

import torch

from searchpolicy.graph.frontends.ops.formulas import (
    called,
    remainder,
    shift_left,
    shift_right,
    signs_differ,
    softplus,
)
from searchpolicy.graph.frontends.ops.scalars import HALVES, Formula, Scalar, select, working_type
from searchpolicy.graph.frontends.ops.values import Value
from searchpolicy.ir.definition.dims import Extent, fixed
from searchpolicy.ir.definition.expr import is_float

from .arrays import type_name
from .call import Call, Converters, Number, cast, number
from .deferred import Deferred, counting, mapped

Operand = Value | float
_HIGHEST_WHOLE_POWER = 64


def pointwise(
    op: Call,
    formula: Formula,
    *operands: Operand,
    scalars: Sequence[Operand] = (),
    common: str = "",
) -> Value:
    """Apply a formula to operands of the type `common`, which is by default that of the result.

    `scalars` follow the operands, and are not rounded to half precision on their way in. A
    converter may apply only one formula, as its layer is shared by the call's key.
    """
    common = common or op.dtype
    working = working_type(common)
    types = [common] * len(operands) + [working if common in HALVES else common] * len(scalars)
    # Numbers are passed as tensors, so that TVM does not simplify with them as with reals.
    values = [
        x if isinstance(x, Value) else number(x, dtype)
        for x, dtype in zip((*operands, *scalars), types, strict=True)
    ]

    def element(*read: Scalar) -> Scalar:
        converted = (x.to(dtype).to(working) for x, dtype in zip(read, types, strict=True))
        return formula(*converted).to(op.dtype)

    return mapped(op.name, element, *values, key=(op.key, op.dtype, *types))


def _common_type(*operands: Operand) -> str:
    def stand_in(x: Operand) -> torch.Tensor | float:
        if not isinstance(x, Value):
            return x
        tensor = torch.zeros([1] * min(x.rank, 1), dtype=getattr(torch, x.dtype))
        return tensor.item() if isinstance(x, Number) else tensor

    stand_ins = [*map(stand_in, operands)]
    if not any(isinstance(x, torch.Tensor) for x in stand_ins):
        return "float64" if any(isinstance(x, float) for x in stand_ins) else "int64"
    return type_name(torch.result_type(*stand_ins))


def _plain(formula: Formula, op: Call, *operands: Operand) -> Value:
    return pointwise(op, formula, *operands)


def _test(formula: Formula, op: Call, *operands: Operand) -> Value:
    return pointwise(op, formula, *operands, common=_common_type(operands[0], operands[-1]))


def _rounded(function: str) -> Formula:
    return lambda x: x.call(function) if x.is_float else x


def _sign(x: Scalar) -> Scalar:
    """Unlike ONNX's, it is 0 at a NaN."""
    return select(x > 0, x.like(1), select(x < 0, x.like(-1), 0))


def _floor_divide(a: Scalar, b: Scalar) -> Scalar:
    """Python's `//`, which is exact where `floor(a / b)` is not: 1 // 0.1 is 9."""
    if not a.is_float:
        return a // b
    rest = a.call("fmod", b)
    whole = ((a - rest) / b - signs_differ(rest, b).to(a.dtype)).call("nearbyint")
    return select(b.equals(0), a / b, whole.call("copysign", a / b))


def _logaddexp(a: Scalar, b: Scalar, unit: float = 1) -> Scalar:
    apart = a.maximum(b) + softplus(-abs(a - b) * unit) / unit
    return select(a.equals(b), a + math.log(2) / unit, apart)


def _ignoring_nan(choose: Formula) -> Formula:
    return lambda a, b: select(a.is_nan, b, select(b.is_nan, a, choose(a, b)))


_FUNCTIONS = (
    "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "sin", "cos", "tan", "asin",
    "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "erf", "erfc", "lgamma",
    "sigmoid", "atan2", "hypot", "copysign",
)  # fmt: skip
# Their operands have the type of their result.
_FORMULAS: dict[str, Formula] = {
    **{name: called(name) for name in _FUNCTIONS},
    **{name: _rounded(name) for name in ("floor", "ceil", "trunc")},
    **dict.fromkeys(("sign", "sgn"), _sign),
    **dict.fromkeys(("bitwise_left_shift", "__lshift__"), shift_left),
    **dict.fromkeys(("bitwise_right_shift", "__rshift__"), shift_right),
    "abs": abs,
    "neg": operator.neg,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / x.call("sqrt"),
    "relu": lambda x: x.maximum(0),
    "silu": lambda x: x * x.call("sigmoid"),
    "mish": lambda x: x * softplus(x).call("tanh"),
    "hardsigmoid": lambda x: (x + 3).maximum(0).minimum(6) / 6,
    "hardswish": lambda x: x * (x + 3).maximum(0).minimum(6) / 6,
    "maximum": Scalar.maximum,
    "minimum": Scalar.minimum,
    "clamp_min": Scalar.maximum,
    "clamp_max": Scalar.minimum,
    "fmax": _ignoring_nan(Scalar.maximum),
    "fmin": _ignoring_nan(Scalar.minimum),
    "remainder": remainder,
    "fmod": lambda a, b: a.call("fmod", b) if a.is_float else a.truncated_mod(b),
    "logaddexp": _logaddexp,
    "logaddexp2": partial(_logaddexp, unit=math.log(2)),
    "bitwise_and": Scalar.bit_and,
    "bitwise_or": Scalar.bit_or,
    "bitwise_xor": Scalar.bit_xor,
}
# Their operands have their common type, and their result is a bool.
_TESTS: dict[str, Formula] = {
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")},
    "eq": Scalar.equals,
    "ne": Scalar.differs,
    "isnan": lambda x: x.is_nan,
    "isinf": lambda x: abs(x).equals(math.inf) if x.is_float else x.is_nan,
    "signbit": lambda x: (x.like(1).call("copysign", x) if x.is_float else x) < 0,
    "logical_not": lambda x: x.equals(0),
    "logical_and": lambda a, b: a.to("bool") & b.to("bool"),
    "logical_or": lambda a, b: a.to("bool") | b.to("bool"),
    "logical_xor": lambda a, b: (a.to("bool") | b.to("bool")) & ~(a.to("bool") & b.to("bool")),
}
# The operators that may be given a number that was read from a tensor.
TAKE_NUMBERS = frozenset(
    [*_FORMULAS, *_TESTS, "add", "sub", "mul", "div", "floor_divide", "pow", "_to_copy"]
    + ["clamp", "scalar_tensor", "full", "full_like", "fill"]
)
converts = Converters(
    {name: partial(_plain, formula) for name, formula in _FORMULAS.items()}
    | {name: partial(_test, formula) for name, formula in _TESTS.items()},
)


@converts("add", "sub")
def _sum(op: Call, a: Operand, b: Operand, alpha: Operand = 1) -> Value:
    combine = operator.add if op.name == "add" else operator.sub
    if alpha == 1:
        result = pointwise(op, combine, a, b)
        first, second = ((x, x) if type(x) is int else getattr(x, "ends", None) for x in (a, b))
        if isinstance(result, Deferred) and first and second and op.name == "add":
            result.ends = first[0] + second[0], first[1] + second[1]
        return result
    return pointwise(op, lambda a, b, alpha: combine(a, alpha * b), a, b, alpha)


def _is_single(x: Operand) -> bool:
    return not isinstance(x, Value) or x.size == 1


def _scaled(op: Call, formula: Formula, a: Operand, b: Operand) -> Value:
    """A product or a quotient. A single factor or divisor is not rounded to half precision."""
    return pointwise(op, formula, a, scalars=[b]) if _is_single(b) else pointwise(op, formula, a, b)


@converts("div")
def _div(op: Call, a: Operand, b: Operand, rounding_mode: str | None = None) -> Value:
    def truncated(x: Scalar, y: Scalar) -> Scalar:
        quotient = x / y if _is_single(b) else (x / y).to(op.dtype).to(x.dtype)
        return _rounded("trunc")(quotient)

    formulas = {None: operator.truediv, "floor": _floor_divide, "trunc": truncated}
    return _scaled(op, formulas[rounding_mode], a, b)


_POWERS: dict[float, Formula] = {
    0: lambda x: x.like(1),
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: _FORMULAS["sqrt"],
    -0.5: _FORMULAS["rsqrt"],
    -1: _FORMULAS["reciprocal"],
    -2: lambda x: 1 / (x * x),
}


@converts("pow")
def _pow(op: Call, base: Operand, exponent: Operand) -> Value:
    if not isinstance(exponent, Value) and exponent in _POWERS:
        # In float16, torch takes no root for a power of a half. The two differ at -inf and -0.
        if op.dtype != "float16" or exponent % 1 == 0:
            return pointwise(op, _POWERS[exponent], base)
    if is_float(op.dtype):
        return pointwise(op, called("pow"), base, exponent)
    if isinstance(exponent, Value) or exponent > _HIGHEST_WHOLE_POWER:
        raise ValueError(f"an integer's exponent must be a constant up to {_HIGHEST_WHOLE_POWER}")
    return pointwise(op, lambda x: reduce(operator.mul, [x] * int(exponent)), base)


@converts("round")
def _round(op: Call, x: Value, decimals: int = 0) -> Value:
    nearest, power = _rounded("nearbyint"), 10.0 ** abs(decimals)
    if decimals > 0:
        return pointwise(op, lambda x, power: nearest(x * power) / power, x, scalars=[power])
    if decimals < 0:
        return pointwise(op, lambda x, power: nearest(x / power) * power, x, scalars=[power])
    return pointwise(op, nearest, x)


@converts("clamp")
def _clamp(op: Call, x: Value, low: Operand | None = None, high: Operand | None = None) -> Value:
    bounds = [bound for bound in (low, high) if bound is not None]
    if len(bounds) == 1:
        return pointwise(op, Scalar.minimum if low is None else Scalar.maximum, x, *bounds)
    return pointwise(op, lambda x, low, high: x.maximum(low).minimum(high), x, *bounds)


@converts("leaky_relu")
def _leaky_relu(op: Call, x: Value, slope: float = 0.01) -> Value:
    return pointwise(op, lambda x, slope: select(x > 0, x, x * slope), x, scalars=[slope])


@converts("elu")
def _elu(op: Call, x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    def formula(x: Scalar, below: Scalar, above: Scalar, inner: Scalar) -> Scalar:
        return select(x > 0, x * above, (x * inner).call("expm1") * below)

    return pointwise(op, formula, x, scalars=[alpha * scale, scale, input_scale])


@converts("softplus")
def _softplus(op: Call, x: Value, beta: float = 1, threshold: float = 20) -> Value:
    def formula(x: Scalar, beta: Scalar, threshold: Scalar) -> Scalar:
        return select(x * beta > threshold, x, softplus(x * beta) / beta)

    return pointwise(op, formula, x, scalars=[beta, threshold])


@converts("gelu")
def _gelu(op: Call, x: Value, approximate: str = "none") -> Value:
    def gate(x: Scalar) -> Scalar:
        if approximate == "tanh":
            return (math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))).call("tanh")
        return (x * math.sqrt(0.5)).call("erf")

    return pointwise(op, lambda x: x * 0.5 * (1 + gate(x)), x)


@converts("where")
def _where(op: Call, condition: Value, a: Value, b: Value) -> Value:
    def formula(holds: Scalar, a: Scalar, b: Scalar) -> Scalar:
        return select(holds.to("bool"), a.to(op.dtype), b.to(op.dtype))

    return mapped(op.name, formula, condition, a, b)


@converts("_to_copy", "_local_scalar_dense", "scalar_tensor", "prims_convert_element_type")
def _converted(op: Call, x: Value, dtype: torch.dtype | None = None) -> Value:
    return cast(x, op.dtype)


@converts("full", "full_like", "fill")
def _full(op: Call, like: object, value: Operand, dtype: torch.dtype | None = None) -> Value:
    return (value if isinstance(value, Value) else number(value, op.dtype)).broadcast(op.shape)


@converts("arange")
def _arange(op: Call, *ends: Extent, dtype: torch.dtype | None = None) -> Value:
    if any(isinstance(end, float) for end in ends):
        raise ValueError("if a size in it varies, its start, end and step must be ints")
    start, step = ends[0] if ends[1:] else 0, fixed(ends[2]) if ends[2:] else 1
    return counting(start, op.shape[0], step, op.dtype)


@converts("empty", "empty_like", "empty_strided", "empty_permuted")
def _empty(op: Call, *sizes: object, dtype: torch.dtype | None = None) -> Value:
    return _full(op, None, 0)


converts.update(
    bitwise_not=lambda op, x: mapped(op.name, operator.invert, x),
    celu=lambda op, x, alpha=1: _elu(op, x, alpha, 1, 1 / alpha),
    floor_divide=lambda op, a, b: _div(op, a, b, "floor"),
    hardtanh=lambda op, x, low=-1, high=1: _clamp(op, x, low, high),
    mul=lambda op, a, b: _scaled(op, operator.mul, a, b),
)
