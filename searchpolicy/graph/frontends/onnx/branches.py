"""An If whose condition is data: both branches are computed, and the results are selected."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tvm import relax

from searchpolicy.graph.frontends.index_operators import INDEX_OPERATORS
from searchpolicy.graph.frontends.ops.values import Value, emit, sources
from searchpolicy.graph.frontends.ops.weights import is_variable
from searchpolicy.graph.relax_form import operator_name

from .node import Node, Operand


def _tensors(operands: Iterable[Operand]) -> list[Value]:
    return [x for each in operands for x in (each if isinstance(each, list) else [each]) if x]


def _may_fail(expr: relax.Expr) -> bool:
    """Whether it is a layer that tests an index from data."""
    is_indexing = operator_name(expr).removeprefix("relax.") in INDEX_OPERATORS
    return is_indexing and is_variable(expr.args[1])


def selected(
    node: Node, then: Sequence[Operand], otherwise: Sequence[Operand], outer: Iterable[Operand]
) -> tuple[Value, ...]:
    """The results of the branch that the condition names, if running the other does no harm."""
    pairs = []
    for a, b in zip(then, otherwise, strict=True):
        if not (isinstance(a, Value) and isinstance(b, Value)):
            raise node.unknown(0, "its branches give something other than tensors")
        if (a.dtype, a.shape) != (b.dtype, b.shape):
            kinds = " and ".join(f"{x.dtype}{list(x.shape)}" for x in (a, b))
            raise node.unknown(0, f"its branches give {kinds}")
        pairs.append((a, b))
    if any(map(_may_fail, sources(_tensors([*then, *otherwise]), _tensors(outer)))):
        raise node.unknown(0, "a branch has an index that may be out of range if it is not taken")
    condition = node[0].reshape([])
    return tuple(emit(relax.op.where, condition, a, b) if a.size else a for a, b in pairs)
