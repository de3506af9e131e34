"""The operators for which Relax's converters follow the specification.

Some of those converters need fixed shapes, so those operators have a second form here.
"""

from __future__ import annotations

from typing import cast

from onnx.helper import get_attribute_value
from tvm import relax, te, tirx
from tvm.relax.frontend.onnx.onnx_frontend import _get_convert_map, onnx_input

from searchpolicy.graph.frontends.ops.scalars import Scalar, select
from searchpolicy.graph.frontends.ops.scans import running_sum
from searchpolicy.graph.frontends.ops.spans import Span
from searchpolicy.graph.frontends.ops.stages import Index
from searchpolicy.graph.frontends.ops.values import Value, emit, scalar, stage
from searchpolicy.ir.definition.dims import product

from .node import MICROSOFT, Converters, Node, widening

converts = Converters()
_TABLE = _get_convert_map()
_IN_THEIR_TYPE = (
    "Abs", "Neg", "Not", "BitwiseNot", "Relu", "Where", "Transpose", "Trilu", "DepthToSpace",
    f"{MICROSOFT}MatMulInteger16", f"{MICROSOFT}Trilu",
)  # fmt: skip
_WIDENED = (
    "Exp", "Log", "Sqrt", "Reciprocal", "Sigmoid", "Floor", "Ceil", "Round", "IsNaN",
    "Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh",
    "Softsign", "Gelu", "Softmax", "ArgMax", "ArgMin",
    "GridSample", "MaxRoiPool",
)  # fmt: skip


_varying = Converters(Where=lambda node: emit(relax.op.where, *node.tensors))


@_varying("Trilu")
def _triangle(node: Node) -> Value:
    def element(at: Index, x: te.Tensor, shift: te.Tensor) -> tirx.Expr:
        edge = at[-2] + shift()
        is_kept = at[-1] >= edge if node.get("upper", 1) else at[-1] <= edge
        return select(Scalar(is_kept), Scalar(x(*at)), 0).expr

    shift = node[1].reshape([]) if node.optional(1) else scalar(0, "int64")
    return stage("trilu", node[0].shape, element, node[0], shift)


@_varying("Softmax")
def _softmax(node: Node) -> Value:
    x, axis = node[0], node.axis()
    if node.opset < 13:  # All the later axes count as one.
        x = x.reshape([*x.shape[:axis], product(x.shape[axis:])])
    return emit(relax.op.nn.softmax, x, axis).reshape(node[0].shape)


@_varying("ArgMax", "ArgMin")
def _position(node: Node) -> Value:
    x, axis = node[0], node.axis()
    size, operator = x.shape[axis], relax.op.argmax if node.op == "ArgMax" else relax.op.argmin
    if not node.get("select_last_index"):
        return emit(operator, x, axis, bool(node.get("keepdims")))
    found = emit(
        operator, x.sliced({axis: Span(size - 1, size, -1)}), axis, bool(node.get("keepdims"))
    )
    return found.like(size - 1) - found


@_varying("DepthToSpace")
def _depth_to_space(node: Node) -> Value:
    (n, c, h, w), block = node[0].shape, node.get("blocksize")
    if node.get("mode") == "CRD":
        blocks = (
            node[0].reshape([n, c // block**2, block, block, h, w]).transposed([0, 1, 4, 2, 5, 3])
        )
    else:
        blocks = (
            node[0].reshape([n, block, block, c // block**2, h, w]).transposed([0, 3, 4, 1, 5, 2])
        )
    return blocks.reshape([n, c // block**2, h * block, w * block])


@_varying("CumSum")
def _running_sum(node: Node) -> Value:
    axis = node[0].axis(node.numbers(1)[0])
    return running_sum(node[0], axis, bool(node.get("exclusive")), bool(node.get("reverse")))


@converts(*_IN_THEIR_TYPE)
@converts(*_WIDENED, via=widening)
def by_relax(node: Node) -> Value:
    """Convert a node as TVM's ONNX importer does."""
    if node.varies and node.op in _varying:
        return cast(Value, _varying[node.op](node))
    inputs = onnx_input(x.expr if isinstance(x, Value) else None for x in node.operands)
    attributes = {each.name: get_attribute_value(each) for each in node.proto.attribute}
    builder = relax.BlockBuilder.current()
    convert = _TABLE[node.op].get_converter(node.opset)
    return Value(builder.emit(convert(builder, inputs, attributes, [{}, {}])))


@converts(*(f"{MICROSOFT}{op}" for op in ("Gelu", "FastGelu", "BiasGelu", "GridSample")))
def _contributed(node: Node) -> Value:
    return by_relax(node.widened()).cast(node[0].dtype)


@converts("CumSum", via=widening)
def _cumulative_sum(node: Node) -> Value:
    node.constant(1)  # It refuses an axis that is data.
    return by_relax(node)
