"""Linear quantisation, and weights that are stored in blocks of few bits."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import numpy as np
from tvm import relax

from searchpolicy.graph.frontends.ops.formulas import clamp
from searchpolicy.graph.frontends.ops.quantised import BYTES, Codes, Dequantised, unpacked
from searchpolicy.graph.frontends.ops.scalars import Scalar
from searchpolicy.graph.frontends.ops.stages import replaced
from searchpolicy.graph.frontends.ops.values import Value, emit, mapped, require_supported
from searchpolicy.ir.definition.dims import fixed
from searchpolicy.support.errors import DefinitionError
from searchpolicy.support.units import DTYPES

from . import indexing
from .node import MICROSOFT, Converters, Node, dtype_of

converts = Converters()
_FIELD_BITS = {"int4": 4, "uint4": 4, "int2": 2, "uint2": 2}


def _spread(node: Node, parameter: Value) -> Value:
    """A scale or a zero point, for the whole tensor, for each slice or for each block."""
    x, block = node[0], node.get("block_size")
    if parameter.size == 1:
        return parameter.reshape([])
    axis = node.axis(1)
    if not block:
        return parameter.along(axis, x.rank)
    return parameter.viewed("repeat", x.shape, lambda at: replaced(at, axis, at[axis] // block))


def rounded(quotient: Value, zero: Value, dtype: str) -> Value:
    """The nearest integer, with ties to even, plus `zero`, and held within the type's range."""

    def saturated(x: Scalar) -> Scalar:
        return clamp(x, np.iinfo(dtype).min, np.iinfo(dtype).max).astype("int32").astype(dtype)

    whole = emit(relax.op.round, quotient)
    return mapped("quantize", saturated, whole + zero.cast(whole.dtype))


@converts("QuantizeLinear", f"{MICROSOFT}QuantizeLinear")
def _quantise(node: Node) -> Value:
    zero = node.optional(2) or Value(np.zeros((), dtype_of(node.get("output_dtype") or "UINT8")))
    require_supported(zero.dtype)
    precision = dtype_of(node.get("precision")) if node.get("precision") else node[1].dtype
    precision = precision if "float" in precision and "8" not in precision else "float32"
    quotient = node[0].cast(precision) / _spread(node, node[1].cast(precision))
    return rounded(quotient.widened(), _spread(node, zero), zero.dtype)


def _from_fields(node: Node, axis: int, block: int, scale: Value, zero: Value | None) -> Value:
    """The first input, a constant of 2 or 4 bits, packed into bytes along `axis`."""
    data, bits = node.constant(0), _FIELD_BITS[node[0].dtype]
    shift, fields = 0 if node[0].dtype.startswith("u") else 2 ** (bits - 1), 8 // bits
    rows = np.moveaxis(data.astype("int8") + np.int8(shift), axis, -1).view("uint8")
    rows = np.pad(rows, [(0, 0)] * (data.ndim - 1) + [(0, -rows.shape[-1] % fields)])
    packed = np.bitwise_or.reduce([rows[..., n::fields] << n * bits for n in range(fields)])
    points = zero.data.astype("int8") if zero and zero.data is not None else np.int8(0)
    codes = Codes(Value(np.moveaxis(packed, -1, axis)), Value(points + np.int8(shift)))
    return unpacked(codes, scale, data.shape, axis, block, bits)


@converts("DequantizeLinear", f"{MICROSOFT}DequantizeLinear")
def _dequantise(node: Node) -> Value:
    x, block = node[0], node.get("block_size") if node[1].size > 1 else 0
    is_table = x.data is not None and x.rank > 1
    if is_table and x.dtype in _FIELD_BITS:
        zero = node.optional(2) and Value(node.constant(2))
        scale, zero = (p if block or not p else _spread(node, p) for p in (node[1], zero))
        assert scale
        y = _from_fields(node, node.axis(1), block or 1, scale, zero)
    elif is_table and block and x.dtype in BYTES:
        y = unpacked(Codes(x, node.optional(2)), node[1], x.shape, node.axis(1), block)
    else:
        zero = node.optional(2)
        if zero and zero.dtype not in DTYPES:
            zero = zero.cast("float32")
        y = Dequantised(x, _spread(node, node[1]), zero and _spread(node, zero))
    return y.cast(node[1].dtype) if node.proto.domain == MICROSOFT[:-1] else y


def _field_width(node: Node) -> int:
    if (bits := node.get("bits", 4)) not in (2, 4, 8):
        raise DefinitionError(f"its attribute bits is {bits}, and must be 2, 4 or 8")
    return int(bits)


def _block_zeros(node: Node, bits: int, shape: Sequence[int]) -> Value:
    """The input 3: a zero point for each block. In bytes, each row of them is packed."""
    if not node.optional(3):
        return Value(np.uint8(2 ** (bits - 1)))
    if node[3].is_float:
        return node[3].reshape(shape).cast("float32")
    rows = node.constant(3).reshape(*shape[:-1], -1, 1)
    fields = rows >> np.arange(0, 8, bits, dtype="uint8") & 2**bits - 1
    return Value(fields.reshape(*shape[:-1], -1)[..., : shape[-1]]).reshape(shape)


@converts(f"{MICROSOFT}MatMulNBits")
def _product_with_blocks(node: Node) -> Value:
    # An accuracy level permits rounding the first operand, and does not ask for it.
    if node.optional(4):
        raise DefinitionError("its input g_idx is not supported")
    terms, outputs, block = (node.get(name, 0) for name in ("K", "N", "block_size"))
    if min(terms, outputs, block) < 1 or block % 8 or node[1].dtype != "uint8":
        raise DefinitionError("it needs K, N, a block_size that 8 divides, and weights in uint8")
    bits, blocks = _field_width(node), [outputs, -(-terms // block)]
    stored = node[1].reshape([outputs, blocks[1] * block * bits // 8])
    codes = Codes(stored, _block_zeros(node, bits, blocks))
    weights = unpacked(codes, node[2].reshape(blocks), [outputs, terms], 1, block, bits)
    y = node[0].widened() @ weights.transposed([1, 0])
    return (y + node[5].widened() if node.optional(5) else y).cast(node[0].dtype)


@converts(f"{MICROSOFT}GatherBlockQuantized")
def _gather_from_blocks(node: Node) -> Value:
    x, scale, block = node[0], node[2], node.get("block_size", 128)
    axis, bits = x.axis(node.get("quantize_axis", 1)), _field_width(node)
    is_packed = x.dtype == "uint8" and axis == x.rank - 1
    shape = replaced(x.shape, axis, x.shape[axis] * (8 // bits if is_packed else 1))
    if block < 1 or scale.shape != replaced(shape, axis, -(-shape[axis] // block)):
        raise DefinitionError(f"its scales do not fit its block_size of {block}")
    if is_packed:
        codes = Codes(x, _block_zeros(node, bits, [*map(fixed, scale.shape)]))
        table = unpacked(codes, scale, shape, axis, block, bits)
    elif x.dtype in _FIELD_BITS:
        table = _from_fields(node, axis, block, scale, node.optional(3) and Value(node.constant(3)))
    else:
        raise DefinitionError(
            f"a table of {x.dtype} with the quantize_axis {axis} is not supported"
        )
    rows = replace(node, operands=[table, node[1]], attributes={"axis": node.get("gather_axis", 0)})
    return cast(Value, indexing.converts["Gather"](rows)).cast(scale.dtype)


@converts("DynamicQuantizeLinear")
def quantise_to_fit(node: Node) -> tuple[Value, Value, Value]:
    x, zero = node[0], node[0].like(0)
    low = emit(relax.op.minimum, emit(relax.op.min, x), zero)
    span = emit(relax.op.maximum, emit(relax.op.max, x), zero) - low
    scale = emit(relax.op.where, emit(relax.op.equal, span, zero), x.like(1), span / 255)
    point = rounded(emit(relax.op.negative, low) / scale, zero, "uint8")
    return rounded(x / scale, point, "uint8"), scale, point
