"""Sequences of tensors, which exist only while the graph is imported."""

from __future__ import annotations

import numpy as np

from searchpolicy.graph.frontends.ops.stages import replaced
from searchpolicy.graph.frontends.ops.values import Value, concatenated
from searchpolicy.ir.definition.dims import fixed
from searchpolicy.support.errors import DefinitionError

from .movement import pieces, unsqueezed
from .node import Converters, Node

converts = Converters(
    SequenceAt=lambda node: node.sequence(0)[_position(node, 1, len(node.sequence(0)))],
    SequenceConstruct=lambda node: node.tensors,
    SequenceEmpty=lambda node: [],
    SequenceLength=lambda node: Value(np.array(len(node.sequence(0)), "int64")),
)


def _position(node: Node, operand: int, count: int) -> int:
    """The one of `count` places that an operand names, and by default the last."""
    length = len(node.sequence(0))
    (position,) = node.numbers(operand) or [count - 1]
    if not -length <= position < count:
        raise DefinitionError(f"a sequence of {length} has no position {position}")
    return int(position + length if position < 0 else position)


@converts("SequenceInsert")
def _insert(node: Node) -> list[Value]:
    items = [*node.sequence(0)]
    items.insert(_position(node, 2, len(items) + 1), node[1])
    return items


@converts("SequenceErase")
def _erase(node: Node) -> list[Value]:
    items = [*node.sequence(0)]
    del items[_position(node, 1, len(items))]
    return items


@converts("ConcatFromSequence")
def _join(node: Node) -> Value:
    items, axis = node.sequence(0), node.get("axis")
    if node.get("new_axis"):
        items = [unsqueezed(item, [axis]) for item in items]
    return concatenated(items, items[0].axis(axis))


@converts("SplitToSequence")
def _cut(node: Node) -> list[Value]:
    x, split = node[0], node.optional(1)
    axis, sizes = node.axis(), node.numbers(1) or [1]
    if not split or not split.rank:
        sizes = [min(sizes[0], left) for left in range(fixed(x.shape[axis]), 0, -sizes[0])]
    if split or node.get("keepdims"):
        return pieces(x, axis, sizes)
    return [part.reshape(replaced(x.shape, axis)) for part in pieces(x, axis, sizes)]
