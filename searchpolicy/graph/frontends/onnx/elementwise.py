"""Arithmetic, comparisons, casts and activations."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce

import ml_dtypes
import numpy as np
from tvm import relax, tirx

from searchpolicy.graph.frontends.ops import formulas
from searchpolicy.graph.frontends.ops.scalars import HALVES, Scalar, lowest, select
from searchpolicy.graph.frontends.ops.stages import broadcast_shapes
from searchpolicy.graph.frontends.ops.values import Value, emit, mapped, require_supported
from searchpolicy.ir.definition.expr import is_float
from searchpolicy.support.errors import DefinitionError

from .node import Converters, Node, dtype_of, widening

converts = Converters()
_BINARY = {
    "Add": relax.op.add, "Sub": relax.op.subtract, "Mul": relax.op.multiply,
    "Div": relax.op.divide,  # Of integers it rounds towards zero, as ONNX's does.
    "Less": relax.op.less, "LessOrEqual": relax.op.less_equal, "Equal": relax.op.equal,
    "Greater": relax.op.greater, "GreaterOrEqual": relax.op.greater_equal,
    "And": relax.op.logical_and, "Or": relax.op.logical_or, "Xor": relax.op.logical_xor,
    "BitwiseAnd": relax.op.bitwise_and, "BitwiseOr": relax.op.bitwise_or,
    "BitwiseXor": relax.op.bitwise_xor,
}  # fmt: skip


def _pair(node: Node) -> tuple[Value, Value]:
    """The two operands. Before opset 7, an attribute could say where the second's axes begin."""
    a, b = node.tensors
    if node.get("broadcast") and "axis" in node.attributes:
        return a, b.along(node.axis(), a.rank)
    return a, b


@converts(*_BINARY)
def _binary(node: Node) -> Value:
    a, b = _pair(node)
    if node.op == "Equal" and a.dtype == "bool":  # TVM would compare them as floats.
        return emit(relax.op.logical_not, emit(relax.op.logical_xor, a, b))
    return emit(_BINARY[node.op], a, b)


@converts("Max", "Min")
def _extreme(node: Node) -> Value:
    operator = relax.op.maximum if node.op == "Max" else relax.op.minimum
    return reduce(partial(emit, operator), node.tensors)


@converts("Sum", "Mean", via=widening)
def _sum(node: Node) -> Value:
    total = reduce(Value.__add__, node.tensors)
    return total / len(node.operands) if node.op == "Mean" else total


@converts("Mod", via=widening)
def _remainder(node: Node) -> Value:
    a, b = node.tensors
    if not a.is_float:
        return emit(relax.op.mod if node.get("fmod") else relax.op.floor_mod, a, b)
    if node.get("fmod"):
        return mapped("mod", formulas.called("fmod"), a, b)
    return mapped("mod", lambda a, b: formulas.remainder(a, b).call("copysign", b), a, b)


def power(base: Value, exponent: Value | float) -> Value:
    """The power of floats. Relax's operator prints warnings."""
    return mapped("power", formulas.called("pow"), base, base.like(exponent))


def _whole_power(base: Value, exponent: Value) -> Value:
    """The power of integers, by repeated squaring, as float64 cannot hold every int64."""
    if exponent.data is not None and exponent.size == 1 and int(exponent.data.flat[0]) >= 0:
        count, result, square = int(exponent.data.flat[0]), base.like(1), base
        while count:
            result = result * square if count % 2 else result
            count //= 2
            square = square * square if count else square
        return result.broadcast(broadcast_shapes(base.shape, exponent.shape))

    def raised(x: Scalar, n: Scalar) -> Scalar:
        is_odd = n.bit_and(1) > 0
        result, square = select(is_odd, x, 1), x * x
        for bit in range(1, 6):  # With a seventh, only 0, 1 and -1 do not overflow.
            result *= select((n >> bit).bit_and(1) > 0, square, 1)
            square *= square
        is_unit = x.equals(1) | x.equals(-1)
        return select(is_unit, select(is_odd, x, 1), select((n >= 0) & (n < 64), result, 0))

    return mapped("power", raised, base, exponent.cast("int64"))


@converts("Pow", via=widening)
def _power(node: Node) -> Value:
    base, exponent = _pair(node)
    if not base.is_float and not exponent.is_float:
        return _whole_power(base, exponent)
    if exponent.data is not None and base.is_float:
        if np.array_equal(exponent.data.astype(base.dtype), exponent.data):
            exponent = exponent.cast(base.dtype)
    if exponent.dtype == base.dtype:
        return power(base, exponent)
    return cast(power(base.cast("float64"), exponent.cast("float64")), base.dtype)


@converts("BitShift")
def _shift(node: Node) -> Value:
    shift = formulas.shift_left if node.get("direction") == "LEFT" else formulas.shift_right
    return mapped("shift", shift, *node.tensors)


def _truncated(x: Scalar, dtype: str) -> Scalar:
    """A float as an integer. What none holds is undefined in ONNX, and gets x86's value."""
    wide = "int64" if dtype in ("int64", "uint32", "uint64") else "int32"
    limit = -lowest(wide)
    whole = select(abs(x) < limit, x, -limit).astype(wide).astype(dtype)
    if dtype != "uint64":
        return whole
    is_large = (x >= limit) & (x < 2**64)
    return select(is_large, select(is_large, x, limit).astype(dtype), whole)


def cast(x: Value, dtype: str) -> Value:
    """Convert as ONNX's Cast does."""
    require_supported(dtype)
    if x.dtype == dtype or x.data is not None:
        return x.cast(dtype)
    if x.is_float and dtype == "bool":
        return mapped("cast", lambda x: (abs(x) > 0) | x.is_nan, x.widened())
    if x.is_float and not is_float(dtype):
        return mapped("cast", partial(_truncated, dtype=dtype), x.widened())
    return (x.cast("float32") if dtype in HALVES else x.widened()).cast(dtype)


def through_floats(function: Callable[[Value], Value], x: Value) -> Value:
    """Apply a function of real numbers. Integers go through float64, and come back truncated."""
    return cast(function(x if x.is_float else x.cast("float64")), x.dtype)


@converts("Cast", "CastLike")
def _cast(node: Node) -> Value:
    return cast(node[0], dtype_of(node.get("to")) if node.op == "Cast" else node[1].dtype)


@converts("BitCast")
def _reinterpret(node: Node) -> Value:
    require_supported(dtype := dtype_of(node.get("to")))
    if dtype == node[0].dtype:
        return node[0]
    if dtype == "bool":
        raise DefinitionError("a bool of any bits but 0 and 1 is not supported")
    x = node[0].cast("uint8") if node[0].dtype == "bool" else node[0]
    return mapped("bitcast", lambda x: Scalar(tirx.reinterpret(dtype, x.expr)), x)


@converts("Erf", via=widening)
def _error_function(node: Node) -> Value:
    return through_floats(partial(emit, relax.op.erf), node[0])


@converts("Clip")
def _clip(node: Node) -> Value:
    x = node[0]
    for position, name, operator in ((1, "min", relax.op.maximum), (2, "max", relax.op.minimum)):
        bound = node.optional(position)
        if x.is_float:
            # With no bound, or one that is NaN, the bound is the type's largest finite number.
            widest = float(getattr(ml_dtypes.finfo(x.dtype), name))
            bound = bound or x.like(np.clip(node.get(name, widest), -abs(widest), abs(widest)))
            if bound.data is None or np.isnan(bound.data).any():
                is_nan = emit(relax.op.isnan, bound.widened())
                bound = emit(relax.op.where, is_nan, x.like(widest), bound)
        if bound:
            x = emit(operator, x, bound.reshape([]))
    return x


def _is_infinite(node: Node, x: Scalar) -> Scalar:
    largest = float(np.finfo(x.dtype).max)
    above = x > (largest if node.get("detect_positive") else np.inf)
    return above | (x < (-largest if node.get("detect_negative") else -np.inf))


def _elu(node: Node, x: Scalar) -> Scalar:
    alpha = node.get("alpha")
    exponent = x / alpha if node.op == "Celu" and alpha != 1 else x
    return select(x < 0, alpha * exponent.call("expm1"), x)


def _mish(node: Node, x: Scalar) -> Scalar:
    # tanh(log(1 + e)) is n / (n + 2) for n = e (e + 2), and is 1 long before n overflows.
    e = select(x > 40, 40, x).call("exp")
    n = e * (e + 2)
    return x * (n / (n + 2))


# Each takes the node, for its attributes, and an element of its input.
_UNARY: dict[str, Callable[[Node, Scalar], Scalar]] = {
    "Celu": _elu,
    "Elu": _elu,
    "Expm1": lambda node, x: x.call("expm1"),
    "IsInf": _is_infinite,
    "LeakyRelu": lambda node, x: select(x < 0, node.get("alpha") * x, x),
    "Log1p": lambda node, x: x.call("log1p"),
    "Mish": _mish,
    "Selu": lambda node, x: node.get("gamma") * _elu(node, x),
    "Sign": lambda node, x: formulas.sign(x),
    "Softplus": lambda node, x: select(x < 0, 0, x) + formulas.softplus(-abs(x)),
    "ThresholdedRelu": lambda node, x: select(x > node.get("alpha", 1.0), x, 0),
}
_LAYER_NAMES = {"LeakyRelu": "leaky_relu", "ThresholdedRelu": "threshold"}


@converts(*_UNARY, via=widening)
def _unary(node: Node) -> Value:
    name = _LAYER_NAMES.get(node.op, node.op.lower())
    return mapped(name, partial(_UNARY[node.op], node), node[0])


@converts("HardSigmoid", "HardSwish", via=widening)
def _hard_gate(node: Node) -> Value:
    x, slope = node[0], node.get("alpha", np.float32(1 / 6))  # An attribute is always float32.
    gate = emit(relax.op.clip, x * slope + node.get("beta", 0.5), 0, 1)
    return gate if node.op == "HardSigmoid" else x * gate


@converts("PRelu")
def _parametric_rectifier(node: Node) -> Value:
    x, slope = node.tensors
    if node.opset < 7 and slope.rank == 1 and x.rank > 1:  # One for each channel.
        slope = slope.along(1, x.rank)
    return mapped("prelu", lambda x, slope: select(x < 0, x * slope, x), x, slope)


@converts("Shrink", via=widening)
def _shrink(node: Node) -> Value:
    limit, bias = node.get("lambd"), node.get("bias")

    def shrunk(x: Scalar) -> Scalar:
        raised, lowered = (x + bias, x - bias) if bias else (x, x)
        return select(x < -limit, raised, select(x > limit, lowered, 0))

    return through_floats(partial(mapped, "shrink", shrunk), node[0])
